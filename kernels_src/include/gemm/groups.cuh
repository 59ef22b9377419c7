// Grouped products: each row of the output meets one weight of a stack. Which one is known only to the device.
#pragma once
#include "gemm/epilogue.cuh"

// Sorted rows come with a table of tiles. Its first entry counts them, and each other is (group, first row, rows,
// band). Few rows may instead come unsorted, with the id of each one's group.
struct Groups {
  const int4* tiles;
  const u8* ids;
  const u32* sources;  // for a loader that gathers: the token of each sorted row
  const u8* tokens;
  i64 token_stride;
  int token_bytes;
  i64 b_bytes, scales_bytes, scale_n_bytes, bias_bytes;  // from one weight's to the next's. Its records count as scales
  Divisor repeats;                                       // the rows of the output that a row of tokens serves
  int count, lines_apart, first_id, id_bytes;
};

// Adjacent tiles of one group, which go across the weight's rows together. A group of several tiles has no band of one.
struct Band {
  u32 place, height;  // a tile's in its band, and the band's tiles

  DEVICE explicit Band(u32 word) : place(word & 255), height(word >> 8) {}
};

DEVICE Scales of_group(Scales scales, const Groups& groups, int group) {
  scales.data += group * groups.scales_bytes;
  return scales;
}

DEVICE Records of_group(Records records, const Groups& groups, int group) {
  records.data += group * groups.scales_bytes, records.factors.data += group * groups.scale_n_bytes;
  return records;
}

DEVICE Matrix of_group(const Matrix& b, const Groups& groups, int group) {
  return {b.data + group * groups.b_bytes, b.stride, of_group(b.scales, groups, group),
          of_group(b.records, groups, group)};
}

DEVICE Epilogue of_group(Epilogue e, const Groups& groups, int group) {
  e.scale_n.data += group * groups.scale_n_bytes;
  if (e.bias.data) e.bias.data += group * groups.bias_bytes;
  return e;
}

// How the spans of a transposed input reach their threads: through a tile of ROWS rows by one segment, in shared
// memory. A team of 4 * ROWS adjacent threads copies the tile as it lies, column by column. Each member then reads the
// spans of two adjacent rows, whose values lie side by side, and eight adjacent lanes have the whole segment.
#pragma once
#include "ptx/mma.cuh"
#include "quant/quantizers.cuh"

constexpr int LANES = SEGMENT / SPAN;

template <class Half, int N>
DEVICE Array<Floats<N>, 2> unpack_rows(const Words<N>& pairs) {
  Array<Floats<N>, 2> rows;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float2 pair = Half::unpack(pairs[i]);
    rows[0][i] = pair.x, rows[1][i] = pair.y;
  }
  return rows;
}

// A member's view of the tiles of one strip, which are those with the same rows. A tile of 16-bit values is one panel,
// and a tile of fp32 values two, each with half of the rows.
template <int ROWS>
struct Strip {
  static constexpr int TEAM = 4 * ROWS, COLUMN_BYTES = 2 * ROWS, PANEL_BYTES = SEGMENT * COLUMN_BYTES;
  static constexpr int CHUNKS = COLUMN_BYTES / 16, PASS_COLUMNS = TEAM / CHUNKS;

  const Params& p;
  const u32 top;  // its first row
  // It copies the same 16 bytes of every PASS_COLUMNS-th column of a panel.
  const u32 member = threadIdx.x % TEAM, column = member / CHUNKS, byte = member % CHUNKS * 16;
  const u32 itemsize = source_itemsize(p.x.type);
  const int bytes_left = min(int(p.problem.rows - top), ROWS) * int(itemsize) - int(byte);
  const u8* source =
      p.x.data + (u64(blockIdx.y) * u32(p.problem.columns) + column) * p.x.stride_bytes + (u64(top) * itemsize + byte);

  DEVICE Strip(const Params& p, u32 top) : p(p), top(top) {}

  DEVICE u32 tile_bytes() const { return itemsize / 2 * PANEL_BYTES; }

  // A warp's prefetches are not coalesced, so only a member with a line's first bytes asks for it.
  DEVICE void prefetch(u32 segment) const {
    const u8* from = source + segment * SEGMENT * p.x.stride_bytes;
    if (bytes_left <= 0 || u32(reinterpret_cast<u64>(from)) % 128 >= 16) return;
#pragma unroll
    for (int i = 0; i < SEGMENT; i += PASS_COLUMNS, from += PASS_COLUMNS * p.x.stride_bytes) {
      if (i < columns_left(segment)) prefetch_l2(from);
    }
  }

  // Starts the copy of a tile, with zeros for what lies outside the matrix. `wait_for_tiles` ends it.
  DEVICE void copy(u8* tile, u32 segment) const {
    const u8* from = source + segment * SEGMENT * p.x.stride_bytes;
    copy_panel(tile, from, bytes_left, columns_left(segment));
    if (p.x.type == SOURCE_FP32) {
      copy_panel(tile + PANEL_BYTES, from + COLUMN_BYTES, bytes_left - COLUMN_BYTES, columns_left(segment));
    }
    cp_async_commit();
  }

  DEVICE Array<Span, 2> spans(u32 segment) const {
    return stacked_spans<2>(p.problem, top + member / LANES * 2, segment * SEGMENT + member % LANES * SPAN);
  }

  DEVICE Array<Values, 2> values(const u8* tile) const {
    if (p.x.type != SOURCE_FP32) return widen(pairs_in<u32>(tile));
    const auto pairs = pairs_in<float2>(tile);
    Array<Values, 2> rows;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) rows[0][i] = pairs[i].x, rows[1][i] = pairs[i].y;
    return rows;
  }

  // Two values of each span that reach as far from zero as all of it does, or are NaN if any is. As signed integers,
  // the bits of the positive values sort on top, and as unsigned ones those of the negative.
  DEVICE Array<Floats<2>, 2> extremes(const u8* tile) const {
    if (p.x.type != SOURCE_FP32) {
      const auto pairs = pairs_in<u32>(tile);
      Words<2> found = {pairs[0], pairs[0]};
#pragma unroll
      for (int i = 1; i < SPAN; ++i) found = {__vmaxs2(found[0], pairs[i]), __vmaxu2(found[1], pairs[i])};
      return widen(found);
    }
    const auto pairs = pairs_in<float2>(tile);
    Array<Floats<2>, 2> found = {};
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
      found[0] = {max_nan(found[0][0], pairs[i].x), min_nan(found[0][1], pairs[i].x)};
      found[1] = {max_nan(found[1][0], pairs[i].y), min_nan(found[1][1], pairs[i].y)};
    }
    return found;
  }

 private:
  // The eight lanes of a segment read columns 16 apart, so each 16 columns have their chunks in another order.
  static DEVICE u32 offset(u32 column, u32 byte) { return (column * COLUMN_BYTES + byte) ^ column / SPAN * 16; }

  DEVICE int columns_left(u32 segment) const { return p.problem.columns - (segment * SEGMENT + column); }

  DEVICE void copy_panel(u8* panel, const u8* from, int bytes, int columns) const {
    if (bytes <= 0) columns = 0;
    if (__builtin_expect(p.problem.aligned && (bytes >= 16 || bytes <= 0), true)) {
#pragma unroll
      for (int i = 0; i < SEGMENT; i += PASS_COLUMNS, from += PASS_COLUMNS * p.x.stride_bytes) {
        cp_async_16_or_zeros(shared_address(panel) + offset(column + i, byte), from, i < columns);
      }
      return;
    }
#pragma unroll 2
    for (int i = 0; i < SEGMENT; i += PASS_COLUMNS, from += PASS_COLUMNS * p.x.stride_bytes) {
      const Input<1> chunk = {{from}, {i < columns ? bytes / 2 : 0}};
      store_vector(panel + offset(column + i, byte), load_bits<u16, 8>(chunk)[0]);
    }
  }

  // The member's two values of each of its columns.
  template <class Pair>
  DEVICE Array<Pair, SPAN> pairs_in(const u8* tile) const {
    const u32 own = member / LANES * sizeof(Pair);
    const u32 first = own / COLUMN_BYTES * PANEL_BYTES + offset(member % LANES * SPAN, own % COLUMN_BYTES);
    Array<Pair, SPAN> pairs;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
      pairs[i] = *reinterpret_cast<const Pair*>(tile + (first ^ i * COLUMN_BYTES % 128) + i * COLUMN_BYTES / 128 * 128);
    }
    return pairs;
  }

  template <int N>
  DEVICE Array<Floats<N>, 2> widen(const Words<N>& pairs) const {
    return p.x.type == SOURCE_BF16 ? unpack_rows<Bf16>(pairs) : unpack_rows<Fp16>(pairs);
  }
};

DEVICE void wait_for_tiles() {
  cp_async_wait<0>();
  __syncthreads();
}

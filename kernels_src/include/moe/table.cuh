// Writes the table of tiles that a grouped product walks. In these functions thread g of a block stands for group g,
// and all the block's threads take part.
#pragma once
#include "base.cuh"

constexpr int MAX_GROUPS = 1024;
constexpr u32 BAND_TILES = 8;  // a group's last band also takes those that are left over

// Entry 0 has the number of tiles. Entry 1 + i has tile i's group, its first row, its number of rows, and its Band
// as gemm/groups.cuh reads it.
struct Table {
  int4* entries;
  int tokens;  // the most rows of a tile
  int grain;   // a group's rows are dealt to its tiles in multiples of this, as evenly as can be
};

enum Fold { SUM, MAXIMUM };

// The fold of the values of all threads up to and with this one. None is negative. Each call needs its own `totals`.
template <Fold FOLD>
DEVICE int running(int value, int (&totals)[32]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(~0u, value, distance);
    if (lane >= distance) value = FOLD == SUM ? value + other : max(value, other);
  }
  if (lane == 31) totals[warp] = value;
  __syncthreads();
  const int earlier = lane < warp ? totals[lane] : 0;
  return FOLD == SUM ? value + __reduce_add_sync(~0u, earlier) : max(value, __reduce_max_sync(~0u, earlier));
}

// `end` is the row after the group's last. It never falls from one thread to the next.
DEVICE void write_table(const Table& table, int end) {
  __shared__ int first_rows[MAX_GROUPS + 1], first_tiles[MAX_GROUPS + 1], totals[32];
  if (threadIdx.x == 0) first_rows[0] = first_tiles[0] = 0;
  first_rows[threadIdx.x + 1] = end;
  __syncthreads();
  first_tiles[threadIdx.x + 1] = running<SUM>(ceil_div(u32(end - first_rows[threadIdx.x]), table.tokens), totals);
  __syncthreads();

  // One group may have all the tiles, so the threads share those, and each finds its tile's group by bisection.
  const int count = first_tiles[blockDim.x];
  if (threadIdx.x == 0) table.entries[0] = {count, 0, 0, 0};
  for (int tile = threadIdx.x; tile < count; tile += blockDim.x) {
    int group = 0;
    for (int past = blockDim.x; past - group > 1;) {
      const int middle = (group + past) / 2;
      if (first_tiles[middle] <= tile) {
        group = middle;
      } else {
        past = middle;
      }
    }
    const u32 place = tile - first_tiles[group], tiles = first_tiles[group + 1] - first_tiles[group];
    const u32 units = ceil_div(u32(first_rows[group + 1] - first_rows[group]), table.grain);
    const u32 each = units / tiles, longer = units % tiles;
    const int first = first_rows[group] + (place * each + min(place, longer)) * table.grain;
    const int rows = (each + (place < longer)) * table.grain;
    const u32 last_top = max(tiles / BAND_TILES, 1) * BAND_TILES - BAND_TILES;
    const u32 top = min(place - place % BAND_TILES, last_top), height = top == last_top ? tiles - top : BAND_TILES;
    table.entries[1 + tile] = {group, first, min(rows, first_rows[group + 1] - first), int(place - top | height << 8)};
  }
}

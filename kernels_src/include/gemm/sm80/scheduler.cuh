// Each block has one tile. With gridDim.z above 1, that many blocks split the tile's K.
#pragma once
#include "gemm/sm80/params.cuh"

template <class T>
struct Scheduler {
  int token, row, first_step, steps;
  // This warp's corner within the tile, and its part of each step.
  u32 warp = threadIdx.x / 32;
  u32 warp_row = warp % T::WARPS_N * 16 * T::STRIPS;
  u32 warp_token = warp / T::WARPS_N % T::WARPS_M * 8 * T::GROUPS;
  u32 warp_part = T::WARPS_K > 1 ? warp / (T::WARPS_N * T::WARPS_M) : 0;

  DEVICE explicit Scheduler(const Params& p)
      : token(((blockIdx.y - blockIdx.x / p.band) * p.band.value + blockIdx.x) * T::Tokens::ROWS),
        row(blockIdx.x / p.band * T::Weights::ROWS),
        first_step(blockIdx.z * p.steps + min(blockIdx.z, p.longer_splits)),
        steps(p.steps + (blockIdx.z < p.longer_splits)) {}
};

// The scheduler counts tiles of tokens, and one of these says what such a tile is. `of_tile` gives the parameters as
// they apply to it, with `m` the end of its tokens.
struct InOrder {
  template <class T>
  static DEVICE const Params& of_tile(const Params& p, Scheduler<T>&) {
    return p;
  }
};

// From the table of gemm/groups.cuh. The grid has room for the most tiles that there can be.
struct Grouped {
  template <class T>
  static DEVICE Params of_tile(Params p, Scheduler<T>& tile) {
    const int index = u32(tile.token) / T::Tokens::ROWS;
    const int4 entry = index < p.groups.tiles[0].x ? p.groups.tiles[1 + index] : int4{};
    tile.token = entry.y, p.m = entry.y + entry.z;
    p.b = of_group(p.b, p.groups, entry.x), p.epilogue = of_group(p.epilogue, p.groups, entry.x);
    return p;
  }
};

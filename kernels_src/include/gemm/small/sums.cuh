// Where a block's warps leave their sums in shared memory, for its threads to add up.
#pragma once
#include "gemm/small/params.cuh"

// threadIdx.x, read anew. What follows from it is then worked out after the main loop, and takes no registers in it.
DEVICE u32 thread_again() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

template <int M, int N>
struct WarpSums {
  using OfWarp = float[M][N + 4];  // the padding avoids bank conflicts

  OfWarp* warps;

  template <int STRIPS, int GROUPS>
  DEVICE void leave(const Array<Array<Floats<4>, GROUPS>, STRIPS>& sums, u32 thread) const {
    const int warp = thread / 32, lane = thread % 32;
#pragma unroll
    for (int i = 0; i < STRIPS * GROUPS * 4; ++i) {
      const int strip = i / (4 * GROUPS), group = i / 4 % GROUPS;
      warps[warp][8 * group + lane % 4 * 2 + i % 2][STRIP_ROWS * strip + lane / 4 + i / 2 % 2 * 8] =
          sums[strip][group][i % 4];
    }
  }

  // Those of one output, times `factor`. With a gate it has two parts, of which the up rows' is N / 2 further.
  template <int PARTS, int UNROLLED>
  DEVICE Array<Floats<1>, PARTS> totals(int token, int column, float factor) const {
    Array<Floats<1>, PARTS> parts{};
#pragma unroll UNROLLED
    for (int from = 0; from < blockDim.x / 32; ++from) {
#pragma unroll
      for (int i = 0; i < PARTS; ++i) parts[i][0] += warps[from][token][column + i * N / PARTS];
    }
#pragma unroll
    for (int i = 0; i < PARTS; ++i) parts[i][0] *= factor;
    return parts;
  }
};

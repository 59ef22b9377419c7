// The flat form's epilogue. A tile has few columns, so its terms load before the main loop and its outputs leave
// straight from the accumulators.
//
// Two neighbouring lanes hold four adjacent columns of two rows. They swap halves, so that each has four of one row.
#pragma once
#include "hopper/pipeline.cuh"

template <class C>
struct DirectStore {
  static constexpr int GROUPS = C::WIDTH / 8;

  const Params& p;
  const Epilogue e;
  int m, first_n;
  ColumnTerms<4> columns[GROUPS];
  Outputs<4> outputs[GROUPS];

  DEVICE DirectStore(const Params& p, const Schedule<C>& tile) : p(p), e(C::epilogue(p)) {
    const int lane = threadIdx.x % 32;
    m = tile.row + threadIdx.x / 32 * 16 + lane / 4 + lane % 2 * 8;
    first_n = tile.column + lane % 4 / 2 * 4;
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) {
      if (!exists(j)) continue;
      columns[j] = load_column_terms<4>(e, first_n + 8 * j, p.n);
      outputs[j].load(e, m, first_n + 8 * j, p.n);
    }
  }

  DEVICE bool exists(int j) const { return m < p.m && first_n + 8 * j < p.n; }

  DEVICE void finish(const typename C::Sums& sums) const {
    const bool is_lower = threadIdx.x % 2;
#pragma unroll
    for (int j = 0; j < GROUPS; ++j) {
      Floats<4> four;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float upper = sums[4 * j + i], lower = sums[4 * j + 2 + i];
        const float received = __shfl_xor_sync(~0u, is_lower ? upper : lower, 1);
        four[i] = is_lower ? received : upper, four[2 + i] = is_lower ? lower : received;
      }
      if (exists(j)) outputs[j].store(e, columns[j], m, first_n + 8 * j, p.n, four);
    }
  }
};

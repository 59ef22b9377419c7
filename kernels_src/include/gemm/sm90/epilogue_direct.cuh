// The epilogue for tiles of tokens by few weight rows. Its terms load before the main loop, and its outputs leave
// straight from the accumulators.
//
// Two neighbouring lanes hold four adjacent columns of two rows. They swap halves, so that each has four of one row.
#pragma once
#include "gemm/sm90/pipeline.cuh"

template <class C>
struct DirectEpilogue : PlainEpilogue<C> {
  static constexpr int PARTS = 1 + C::GATED, OCTETS = C::WIDTH / 8 / PARTS;  // of the output's columns
  static_assert(!C::SWAP);

  const Params& p;
  const Epilogue e;
  int m, first_n, n_end;
  Array<ColumnTerms<4>, PARTS> columns[OCTETS];
  Outputs<4> outputs[OCTETS];

  DEVICE DirectEpilogue(const Params& p, const Ring<C>&, const typename C::Scheduler& tile, u32)
      : p(p), e(C::Terms::only(p.epilogue)) {
    const int lane = threadIdx.x % 32;
    m = tile.row + threadIdx.x / 32 * 16 + lane / 4 + lane % 2 * 8;
    first_n = u32(tile.column) / PARTS + lane % 4 / 2 * 4;
    n_end = m < min(p.m, tile.row + p.tile_rows) ? u32(min(p.n, tile.column + p.tile_columns)) / PARTS : 0;
#pragma unroll
    for (int j = 0; j < OCTETS; ++j) {
      if (!exists(j)) continue;
      columns[j] = load_part_terms<4, PARTS>(e, first_n + 8 * j, out_columns());
      outputs[j].load(e, m, first_n + 8 * j, out_columns());
    }
  }

  DEVICE int out_columns() const { return u32(p.n) / PARTS; }
  DEVICE bool exists(int j) const { return first_n + 8 * j < n_end; }

  DEVICE void finish(const typename C::Sums& sums, Cursor&) const {
    const bool is_lower = threadIdx.x % 2;
#pragma unroll
    for (int j = 0; j < OCTETS; ++j) {
      Array<Floats<4>, PARTS> fours;
#pragma unroll
      for (int i = 0; i < 2 * PARTS; ++i) {
        const int first = 4 * (PARTS * j + i / 2) + i % 2;
        const float upper = sums[first], lower = sums[first + 2];
        const float received = __shfl_xor_sync(~0u, is_lower ? upper : lower, 1);
        fours[i / 2][i % 2] = is_lower ? received : upper, fours[i / 2][2 + i % 2] = is_lower ? lower : received;
      }
      if (exists(j)) outputs[j].store(e, columns[j], m, first_n + 8 * j, out_columns(), fours);
    }
  }
};

// The epilogue for a group's few tokens by 128 weight rows. There are so few outputs that each leaves on its own,
// straight from the accumulators.
#pragma once
#include "gemm/sm90/pipeline.cuh"

template <class C>
struct NarrowEpilogue : PlainEpilogue<C> {
  static constexpr int BLOCKS_PER_SM = 2;  // so that one's main loop runs under the other's epilogue
  static constexpr int RUN = 8 * C::GATED;
  static constexpr bool HAS_SPARE_REGISTERS = C::WIDTH < 64 || !C::PACKED;
  static_assert(C::SWAP);

  const Params& p;
  const typename C::Scheduler& tile;
  Array<ColumnTerms<1>, 2> columns;  // of the thread's two rows

  DEVICE int place(int i) const { return tile.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * i; }

  DEVICE void load_columns() {
    const Epilogue e = C::Terms::only(tile.of_tile(p.epilogue));
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = weight_row<RUN>(e.gate, min(place(i), p.n - 1));
      columns[i] = load_column_terms<1>(e, row, row + 1);
    }
  }

  DEVICE NarrowEpilogue(const Params& p, const Ring<C>&, const typename C::Scheduler& tile, u32) : p(p), tile(tile) {
    if (HAS_SPARE_REGISTERS) load_columns();
  }

  DEVICE void finish(const typename C::Sums& sums, Cursor&) {
    if (!HAS_SPARE_REGISTERS) load_columns();
    const Epilogue e = C::Terms::only(p.epilogue);
    const int n = output_column<RUN>(place(0)), n_end = p.n >> C::GATED;
#pragma unroll
    for (int i = 0; i < C::WIDTH / 4; ++i) {
      const int m = tile.column + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (m >= tile.token_end() || n >= n_end) return;
      const float upper = sums[i / 2 * 4 + i % 2], lower = sums[i / 2 * 4 + 2 + i % 2];
      Outputs<1> output;
      output.load(e, m, n, n_end);
      if constexpr (C::GATED) {
        output.store(e, columns, m, n, n_end, {{{upper}, {lower}}});
      } else {
        output.store(e, m, n, n_end, output.values(e, columns[0], {upper}));
        if (n + 8 < n_end) output.store(e, m, n + 8, n_end, output.values(e, columns[1], {lower}));
      }
    }
  }
};

// The epilogue for a group's few tokens by 128 weight rows. There are so few outputs that each leaves on its own,
// straight from the accumulators.
#pragma once
#include "gemm/sm90/pipeline.cuh"
#include "ptx/wgmma.cuh"

template <class C>
struct NarrowEpilogue : PlainEpilogue<C> {
  static constexpr int BLOCKS_PER_SM = 2;  // so that one's main loop runs under the other's epilogue
  // A thread can read a gate row and its up row from two strips only by mixing their bytes, at a sixth of the main
  // loop's instructions. So there a warp has gate rows, the next their up rows, and the two trade half of their values.
  static constexpr bool TRADES = C::GATED && C::LINE_ROWS > 1;
  static constexpr int RUN = TRADES ? STRIP_ROWS : 8 * C::GATED;
  static constexpr bool HAS_SPARE_REGISTERS = C::WIDTH < 64 || !C::PACKED;
  static_assert(C::SWAP);

  const Params& p;
  const Ring<C>& ring;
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

  DEVICE NarrowEpilogue(const Params& p, const Ring<C>& ring, const typename C::Scheduler& tile, u32)
      : p(p), ring(ring), tile(tile) {
    if (HAS_SPARE_REGISTERS) load_columns();
  }

  DEVICE void finish(const typename C::Sums& sums, Cursor&) {
    if (!HAS_SPARE_REGISTERS) load_columns();
    TRADES ? trade_and_store(sums) : store(sums);
  }

 private:
  // A thread's tokens come in adjacent pairs.
  DEVICE int token(int i) const { return tile.column + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  DEVICE void store(const typename C::Sums& sums) const {
    const Epilogue e = C::Terms::only(p.epilogue);
    const int n = output_column<RUN>(place(0)), n_end = p.n >> C::GATED;
#pragma unroll
    for (int i = 0; i < C::WIDTH / 4; ++i) {
      const int m = token(i);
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

  // The warp with the gates finishes the upper rows, and the other the lower ones, 16 tokens at a time.
  DEVICE void trade_and_store(const typename C::Sums& sums) const {
    const Epilogue e = C::Terms::only(p.epilogue);
    const bool is_up = threadIdx.x / 32 % 2;
    const int n = output_column<RUN>(place(is_up)), n_end = p.n / 2;
    float4* mail = reinterpret_cast<float4*>(ring.buffers());
    const Outputs<1> output{1.f};
#pragma unroll
    for (int first = 0; first < C::WIDTH / 4 && 4 * first < tile.columns(); first += 4) {
      Floats<4> kept, sent;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int index = 2 * first + i / 2 * 4 + i % 2;
        const float upper = output.values(e, columns[0], {sums[index]})[0];
        const float lower = output.values(e, columns[1], {sums[index + 2]})[0];
        kept[i] = is_up ? lower : upper, sent[i] = is_up ? upper : lower;
      }
      bar_sync(1 + threadIdx.x / 64, 64);
      mail[threadIdx.x ^ 32] = {sent[0], sent[1], sent[2], sent[3]};
      bar_sync(1 + threadIdx.x / 64, 64);
      const Floats<4> got = to_floats(mail[threadIdx.x]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = activate(e.gate, is_up ? got[i] : kept[i], is_up ? kept[i] : got[i]);
        if (token(first + i) < tile.token_end() && n < n_end) output.store(e, token(first + i), n, n_end, {value});
      }
    }
  }
};

// A thread's sums run along the tokens, and the outputs along N. So they go through shared memory, in rounds of 16
// tokens a warp. A team, the warps that split K for the same outputs, adds them there in a fixed order.
#pragma once
#include "gemm/sm80/scheduler.cuh"

template <class T>
struct Staging {
  static constexpr int TEAMS = T::WARPS_N * T::WARPS_M, TOKENS = 16;
  static constexpr int PITCH = 16 * T::STRIPS + 4;  // floats a token. The padding spreads a store over the banks
  static constexpr int WARP_FLOATS = TOKENS * PITCH;
  static constexpr int BYTES = T::THREADS / 32 * WARP_FLOATS * 4;

  static DEVICE void sync_team() { T::WARPS_K > 1 ? __syncthreads() : __syncwarp(); }

  // Registers have no run-time index, so each round has a branch.
  template <int CASE = 0>
  static DEVICE void write(float* own, const typename T::Sums& sums, int round) {
    if constexpr (2 * CASE + 2 < T::GROUPS) {
      if (round != CASE) return write<CASE + 1>(own, sums, round);
    }
    const u32 first = shared_address(own + threadIdx.x % 4 * 2 * PITCH + threadIdx.x % 32 / 4);
#pragma unroll
    for (int i = 0; i < 8 * T::STRIPS; ++i) {
      const int strip = i / 8, group = i / 4 % 2, place = (8 * group + i % 2) * PITCH + 16 * strip + i / 2 % 2 * 8;
      const float sum = sums[strip][2 * CASE + group][i % 4];
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(first + 4 * place), "f"(sum) : "memory");
    }
  }

  // The team's sums for four adjacent n of one token. `first` is its first warp's.
  static DEVICE Floats<4> total(const float* first) {
    Floats<4> totals = to_floats(*reinterpret_cast<const float4*>(first));
#pragma unroll
    for (int i = 4; i < 4 * T::WARPS_K; ++i) totals[i % 4] += first[i / 4 * TEAMS * WARP_FLOATS + i % 4];
    return totals;
  }
};

// Asks for the terms of the tile's columns before the main loop, a sector a thread, so that its end need not wait.
template <class T, class Terms>
DEVICE void prefetch_terms(const Params& p, const Scheduler<T>& tile) {
  const Epilogue e = Terms::only(p.epilogue);
  if (const int place = tile.row + 8 * threadIdx.x; place < min(p.n, tile.row + T::Weights::ROWS)) {
    const int row = weight_row<Terms::GATED * STRIP_ROWS>(e.gate, place);
    if (e.scale_n.stride) prefetch_l1(entry(e.scale_n, row));
    if (e.bias.data) prefetch_l1(entry(e.bias, row));
  }
}

// A thread finishes four adjacent outputs of a token at a time. With a gate, their up rows are the next strip.
template <class T, class Terms>
struct TileStore {
  using S = Staging<T>;
  static constexpr int PARTS = 1 + Terms::GATED;
  static constexpr int QUADS = 4 * T::STRIPS / PARTS;  // of outputs, in a warp's tile
  static constexpr int PASS_TOKENS = 32 * T::WARPS_K / QUADS, PASSES = ceil_div(S::TOKENS, PASS_TOKENS);
  static_assert(32 % QUADS == 0 && T::STRIPS % PARTS == 0);

  const Params& p;
  const Scheduler<T>& tile;
  float* memory;
  const Epilogue e = Terms::only(p.epilogue);
  const u32 member = tile.warp_part * 32 + threadIdx.x % 32, quad = member % QUADS, first_token = member / QUADS;
  const int n = (tile.row + tile.warp_row) / PARTS + 4 * quad, n_end = u32(p.n) / PARTS;
  const int first_m = tile.token + tile.warp_token, tokens = n < n_end ? min(p.m - first_m, 8 * T::GROUPS) : 0;
  const Array<ColumnTerms<4>, PARTS> columns = load_part_terms<4, PARTS>(e, n, n_end);

  DEVICE void run(const typename T::Sums& sums) const {
    constexpr int USUAL_TYPE = Terms::OUT_TYPE == ANY_TYPE ? BF16 : Terms::OUT_TYPE;
#pragma unroll 1
    for (int i = first_token; e.addend && quad % 4 == 0 && i < tokens; i += PASS_TOKENS) {
      prefetch_l2(e.addend + i64(first_m + i) * e.addend_stride + (i64(n) << size_log2(e.out_type)));
    }
#pragma unroll 1
    for (int round = 0; round < T::GROUPS / 2; ++round) {
      S::write(memory + tile.warp * S::WARP_FLOATS, sums, round);
      S::sync_team();
      const int m = first_m + round * S::TOKENS, count = min(tokens - round * S::TOKENS, S::TOKENS);
      if (!p.planes && e.vectorized && e.out_type == USUAL_TYPE && count == S::TOKENS && PASS_TOKENS <= S::TOKENS) {
        constexpr int BATCH = PASSES < 4 ? PASSES : 4;
#pragma unroll
        for (int pass = 0; pass < PASSES; pass += BATCH) store<USUAL_TYPE, BATCH>(m, first_token + pass * PASS_TOKENS);
      } else {
#pragma unroll 1
        for (int i = first_token; i < count; i += PASS_TOKENS) store<ANY_TYPE, 1>(m, i);
      }
      S::sync_team();
    }
  }

 private:
  // This thread's outputs of COUNT passes, whose loads all come before any store.
  template <int TYPE, int COUNT>
  DEVICE void store(int first_m, int token) const {
    const int place = PARTS == 2 ? quad / 4 * 2 * STRIP_ROWS + quad % 4 * 4 : 4 * quad;
    const float* staged = static_cast<float*>(
        __builtin_assume_aligned(memory + tile.warp % S::TEAMS * S::WARP_FLOATS + token * S::PITCH + place, 16));
    Outputs<4, TYPE> outputs[COUNT];
    Array<Floats<4>, PARTS> totals[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      outputs[i].load(e, first_m + token + i * PASS_TOKENS, n, n_end);
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        totals[i][part] = S::total(staged + i * PASS_TOKENS * S::PITCH + part * STRIP_ROWS);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int m = first_m + token + i * PASS_TOKENS;
      if (TYPE != ANY_TYPE || !p.planes) {
        outputs[i].store(e, columns, m, n, n_end, totals[i]);
      } else {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          store_in_plane(p.planes, blockIdx.z, p.m, p.n, m, n + part * n_end, totals[i][part]);
        }
      }
    }
  }
};

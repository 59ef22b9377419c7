// A thread's registers for the tokens of its warp's present K tile.
#pragma once
#include "gemm/small/params.cuh"

template <class T>
struct Tokens {
  using A = typename T::A;
  static constexpr int WORDS = T::RUNS * A::BITS / 4;

  const u8 *rows[T::GROUPS], *scale_rows[T::GROUPS][2];
  Words<WORDS> words[T::UNITS][T::GROUPS];
  Words<2> scales[T::UNITS][T::GROUPS];

  // Tokens past the end repeat the last one, and their sums are never stored.
  template <class Scheduler>
  DEVICE Tokens(const Params& p, const Position<T>& at, const Scheduler& tile) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < T::GROUPS; ++j) {
      rows[j] = p.a.data + tile.source(min(8 * j + g, tile.count - 1)) * p.a.stride + at.k * A::BITS / 8;
      // An fp32 scale multiplies the accumulators, where a thread holds tokens 2t and 2t + 1. A microscale multiplies
      // the B fragment, where it holds token g.
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scale_rows[j][i] =
            scale_row(p.a.scales, tile.source(min(8 * j + (T::FP32_SCALES ? 2 * t + i : g), tile.count - 1)));
      }
    }
  }

  DEVICE void settle_addresses() {
#pragma unroll
    for (int j = 0; j < T::GROUPS; ++j) {
      settle(rows[j]);
      if (!SAME<typename T::Scale, NoScale>) settle(scale_rows[j][0]);
      if (T::FP32_SCALES) settle(scale_rows[j][1]);
    }
  }

  DEVICE void advance(const Position<T>& at) {
#pragma unroll
    for (const u8*& row : rows) row += at.stride * (T::K * A::BITS / 8);
  }

  DEVICE void move(int along_k) {
#pragma unroll
    for (const u8*& row : rows) row += i64(along_k) * A::BITS / 8;
  }

  DEVICE void load(const Params& p, const Position<T>& at) {
    constexpr int LOAD_WORDS = WORDS < 4 ? WORDS : 4, LOAD_K = T::RUN_STEP * 4 * LOAD_WORDS / A::BITS;
#pragma unroll
    for (int i = 0; i < T::UNITS * T::GROUPS; ++i) {
      const int unit = i / T::GROUPS, j = i % T::GROUPS;
#pragma unroll
      for (int first = 0; first < WORDS; first += LOAD_WORDS) {
        const int offset_k = unit * T::UNIT_K + first / LOAD_WORDS * LOAD_K;
        const bool wanted = at.is_within_k(T::RUN_STEP == 8 ? unit * T::UNIT_K : offset_k);
        const auto loaded = load_or_zeros<4 * LOAD_WORDS>(rows[j] + offset_k * A::BITS / 8, wanted);
#pragma unroll
        for (int word = 0; word < LOAD_WORDS; ++word) words[unit][j][first + word] = loaded[word];
      }
#pragma unroll
      for (int s = 0; s < (T::Scale::MICRO ? T::SCALES : T::FP32_SCALES && unit == 0 ? 2 : 0); ++s) {
        const int offset_k = unit * T::UNIT_K + (T::FP32_SCALES ? 0 : s * T::Scale::BLOCK_K);
        scales[unit][j][s] = at.load_scale(p.a.scales, scale_rows[j][T::FP32_SCALES ? s : 0], offset_k);
      }
    }
  }

  // sums += weights tokens^T, for one run.
  template <bool FOLDED = false>
  DEVICE void multiply(typename T::Sums& sums, const Fragments& weights, int unit, int run) const {
    using Scale = typename T::Scale;
#pragma unroll
    for (int j = 0; j < T::GROUPS; ++j) {
      const Words<4> token = run_of<A, Scale, FOLDED>(words[unit][j], run, scales[unit][j][run * T::SCALES / T::RUNS]);
      multiply_runs<Choose<SAME<Scale, NvScale>, Fp16, Decoded<A, Scale>>>(sums[j], weights, token);
    }
  }
};

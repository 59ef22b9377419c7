// A thread's registers for the strips of weights in its warp's present K tile.
#pragma once
#include "gemm/small/tokens.cuh"

// The codes, which load alike in every format. Rows past the end repeat the last one, and their sums are never stored.
// A strip in HALVES has eight gate rows, and then their up rows.
template <class T, bool HALVES = false>
struct StripCodes {
  static constexpr bool BY_ROWS = T::LINE_ROWS == 1;
  static_assert(BY_ROWS || !HALVES);

  int first_row, last_row;
  u32 to_lower;  // the rows from one half to the other
  const u8* lines[T::LINES];
  Words<4> codes[T::UNITS][T::LINES];

  DEVICE int row(int half, int within = threadIdx.x % 32 / 4) const {
    return HALVES ? first_row + within + half * int(to_lower) : min(first_row + 8 * half + within, last_row);
  }

  DEVICE void start(const Params& p, const Position<T>& at, int first, int last) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    first_row = HALVES ? first : min(first, last / STRIP_ROWS * STRIP_ROWS), last_row = last;
    to_lower = p.epilogue.gate.up_row;
#pragma unroll
    for (int i = 0; i < T::LINES; ++i) {
      lines[i] = p.b.data + (BY_ROWS ? row(i) : u32(first_row) / STRIP_ROWS) * p.b.stride + at.tile * T::BYTES +
                 (BY_ROWS ? 16 * t : chunk_offset(g, t));
    }
  }

  DEVICE void advance(const Position<T>& at) {
#pragma unroll
    for (const u8*& line : lines) line += at.stride * T::BYTES;
  }

  // Prefetches one round of the block's weights, a K tile for each warp, into L2. A thread takes a 128-byte line.
  DEVICE void prefetch(const Params& p, int round) const {
    constexpr int ROWS = STRIP_ROWS / T::LINE_ROWS;
    const int line = BY_ROWS ? row(threadIdx.x / 8 % 2, threadIdx.x % 8) : u32(first_row) / STRIP_ROWS;
    const int bytes = blockDim.x / 32 * T::BYTES, start = (round * gridDim.z + blockIdx.z) * bytes;
    const int offset = start + threadIdx.x / ROWS * 128;
    const i64 line_bytes = BY_ROWS ? i64(p.k) * T::B::BITS / 8 : p.b.stride;
    static_assert(ROWS * T::BYTES <= 32 * 128, "there is a thread for each line");
    if (offset < min(line_bytes, i64(start + bytes))) prefetch_l2(p.b.data + line * p.b.stride + offset);
  }

  DEVICE void load(const Position<T>& at, int unit, int i) {
    constexpr CacheHint HINT = BY_ROWS ? READ_ONCE_BY_HALF_LINES : READ_ONCE;
    // HALVES have no registers for a second address.
    const u8* line = HALVES ? lines[0] + i * u64(to_lower) * u32(at.p.b.stride) : lines[i];
    codes[unit][i] = load_or_zeros<16, HINT>(line + unit * T::UNIT_BYTES, at.is_within_k(unit * T::UNIT_K));
  }
};

// Weights as the caller holds them, with their block scales.
template <class T>
struct RawStrip : StripCodes<T> {
  using A = typename T::A;
  using B = typename T::B;
  using Scale = typename T::Scale;
  using Base = StripCodes<T>;
  static constexpr bool SCALES_SUMS = false;
  static constexpr float SUM_FACTOR = SAME<Scale, NvScale> ? NVFP4_LOSS * NVFP4_LOSS : 1.f;

  const u8* scale_rows[2];
  u32 scales[T::UNITS][2][T::SCALES];

  DEVICE void start(const Params& p, const Position<T>& at, int first, int last) {
    Base::start(p, at, first, last);
#pragma unroll
    for (int i = 0; i < 2; ++i) scale_rows[i] = scale_row(p.b.scales, this->row(i));
  }

  DEVICE void load(const Params& p, const Position<T>& at) {
#pragma unroll
    for (int i = 0; i < 2 * T::UNITS; ++i) {
      const int row = i / T::UNITS, unit = i % T::UNITS;
      Base::load(at, unit, row);
#pragma unroll
      for (int s = 0; s < T::SCALES && (Scale::MICRO || (T::FP32_SCALES && unit == 0)); ++s) {
        scales[unit][row][s] = at.load_scale(p.b.scales, scale_rows[row], unit * T::UNIT_K + s * Scale::BLOCK_K);
      }
    }
  }

  DEVICE void multiply(const Params&, typename T::Sums& sums, const Tokens<T>& tokens) const {
    if constexpr (T::FP32_SCALES) {
      typename T::Sums partials = {};
      accumulate<false>(partials, tokens);
#pragma unroll
      for (int j = 0; j < T::GROUPS; ++j) {
        add_scaled(sums[j], partials[j], {scales[0][0][0], scales[0][1][0]}, tokens.scales[0][j]);
      }
    } else if constexpr (SAME<Scale, MxScale> && (A::BITS == 4 || B::BITS == 4)) {
      folds(tokens) ? accumulate<true>(sums, tokens) : accumulate<false>(sums, tokens);
    } else {
      accumulate<false>(sums, tokens);
    }
  }

 private:
  template <bool FOLDED>
  DEVICE void accumulate(typename T::Sums& sums, const Tokens<T>& tokens) const {
#pragma unroll
    for (int i = 0; i < T::UNITS * T::RUNS; ++i) {
      const int unit = i / T::RUNS, run = i % T::RUNS, s = run * T::SCALES / T::RUNS;
      const Fragments weights =
          interleave_rows(run_of<B, Scale, FOLDED>(this->codes[unit][0], run, scales[unit][0][s]),
                          run_of<B, Scale, FOLDED>(this->codes[unit][1], run, scales[unit][1][s]));
      tokens.template multiply<FOLDED>(sums, weights, unit, run);
    }
  }

  // Whether every MXFP4 scale of the warp's K tile is small enough for mxfp4_to_bf16_folded.
  DEVICE bool folds(const Tokens<T>& tokens) const {
    u32 largest = 0;
#pragma unroll
    for (int unit = 0; unit < T::UNITS; ++unit) {
#pragma unroll
      for (int i = 0; B::BITS == 4 && i < 2; ++i) largest = max(largest, scales[unit][i][0]);
#pragma unroll
      for (int j = 0; A::BITS == 4 && j < T::GROUPS; ++j) largest = max(largest, tokens.scales[unit][j][0]);
    }
    return __all_sync(~0u, largest <= LAST_FOLDING_CODE);
  }
};

// Weights in one of the layouts of include/weights.
template <class T, bool HALVES>
struct PackedStrip : StripCodes<T, HALVES> {
  using B = typename T::B;
  using Base = StripCodes<T, HALVES>;
  static constexpr bool SCALES_SUMS = B::SCALES_SUMS;
  static constexpr float SUM_FACTOR = B::template SUM_FACTOR<typename T::A> * B::template UNSCALED_LOSS<typename T::A>;

  static constexpr int CELL_SCALE_BYTES = Base::BY_ROWS ? 0 : B::CELL_BYTES - 512;

  const u8* records;  // the strip's first; or the thread's scales in its present cell, if they are there
  typename B::Scales scales[T::UNITS];
  Floats<2> inverses;

  DEVICE void start(const Params& p, const Position<T>& at, int first, int last) {
    Base::start(p, at, first, last);
    const u32 strip = u32(this->first_row) / STRIP_ROWS;
    records = B::RECORD_BYTES ? p.b.records.data + i64(strip) * p.b.records.strip_bytes
                              : p.b.data + strip * p.b.stride + at.tile * T::BYTES + 512 +
                                    threadIdx.x % 32 / 4 * CELL_SCALE_BYTES / 8;
  }

  DEVICE void advance(const Position<T>& at) {
    Base::advance(at);
    if (!B::RECORD_BYTES) records += at.stride * T::BYTES;
  }

  DEVICE void load_factors(const Params& p) {
#pragma unroll
    for (int i = 0; B::NORMALIZES && !B::SCALES_SUMS && i < 2; ++i)
      inverses[i] = inverse_factor(p.b.records, this->row(i));
  }

  // In 32 bits, which the host has seen to be enough.
  static DEVICE u64 record_offset(const Records& all, u32 k) {
    const u32 inverse = (all.steps.inverse >> 31) + 1;
    return u64(B::RECORDS_SPAN_STEPS ? __umulhi(k / 32, inverse) : k / 64) * u32(all.stride);
  }

  DEVICE void load(const Params& p, const Position<T>& at) {
#pragma unroll
    for (int i = 0; i < T::LINES * T::UNITS; ++i) Base::load(at, i % T::UNITS, i / T::UNITS);
#pragma unroll
    for (int unit = 0; unit < T::UNITS; ++unit) {
      const int offset_k = unit * T::UNIT_K;
      if constexpr (B::RECORD_BYTES > 0) {
        const u8* own = records + record_offset(p.b.records, at.clamped(offset_k));
        const u32 to_lower = HALVES ? this->to_lower / STRIP_ROWS * p.b.records.strip_bytes : 0;
        const u32 row = threadIdx.x % 32 / 4 + (HALVES ? this->first_row & 8 : 0);
        scales[unit] = B::load_scales(p.b.records, RowPlaces<HALVES>{own, own + to_lower, row});
      } else if constexpr (CELL_SCALE_BYTES > 0) {
        scales[unit] = {load_or_zeros<CELL_SCALE_BYTES / 8>(records + unit * T::UNIT_BYTES, at.is_within_k(offset_k))};
      }
    }
  }

  DEVICE void multiply(const Params& p, typename T::Sums& sums, const Tokens<T>& tokens) const {
#pragma unroll
    for (int unit = 0; unit < T::UNITS; ++unit) {
      const typename B::template Decoder<typename T::A, true> decoder(p.b.records, scales[unit], inverses);
      const auto& codes = reinterpret_cast<const Words<4 * T::LINES>&>(this->codes[unit]);
      typename T::Sums partials = {};
#pragma unroll
      for (int run = 0; run < T::RUNS; ++run) {
        tokens.multiply(B::SCALES_SUMS ? partials : sums, decode_block(decoder, codes, run), unit, run);
        if constexpr (B::SCALES_SUMS) {
          if (B::GROUPS == 1 && run == 0) continue;
#pragma unroll
          for (int i = 0; i < 4 * T::GROUPS; ++i) {
            sums[i / 4][i % 4] = fmaf(partials[i / 4][i % 4], decoder.scale(run, i / 2 % 2), sums[i / 4][i % 4]);
          }
          partials = {};
        }
      }
    }
  }
};

// All of a block's. With a gate there are two PARTS: the second half of the rows are the up rows of the first.
template <class T, int PARTS>
struct Strips {
  using Strip = Choose<IS_PACKED<typename T::B>, PackedStrip<T, (PARTS > T::STRIPS)>, RawStrip<T>>;
  static_assert(IS_PACKED<typename T::B> || PARTS <= T::STRIPS);
  static constexpr float SUM_FACTOR = Strip::SUM_FACTOR;

  Array<Strip, T::STRIPS> strips;

  // At the output's column n0.
  DEVICE void start(const Params& p, const Position<T>& at, int n0) {
    constexpr int COLUMNS = T::N / PARTS;
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) {
      const int offset = STRIP_ROWS * i < COLUMNS ? 0 : p.epilogue.gate.up_row;
      strips[i].start(p, at, offset + n0 + STRIP_ROWS * i % COLUMNS, offset + u32(p.n) / PARTS - 1);
    }
  }

  DEVICE void advance(const Position<T>& at) {
#pragma unroll
    for (Strip& strip : strips) strip.advance(at);
  }

  DEVICE void prefetch(const Params& p, int round) {
#pragma unroll
    for (Strip& strip : strips) strip.prefetch(p, round);
  }

  DEVICE void load(const Params& p, const Position<T>& at) {
#pragma unroll
    for (Strip& strip : strips) strip.load(p, at);
  }

  DEVICE void load_factors(const Params& p) {
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) {
      if constexpr (IS_PACKED<typename T::B>) strips[i].load_factors(p);
    }
  }

  DEVICE void multiply(const Params& p, Array<typename T::Sums, T::STRIPS>& sums, const Tokens<T>& tokens) const {
    // Where registers are short, the compiler spills some in order to decode both strips at once. A second
    // launch_dependents does nothing on the GPU, but keeps the two apart.
    constexpr bool IS_CROWDED =
        Strip::SCALES_SUMS && (T::UNITS > 2 || T::GROUPS > 1 || Lines<typename T::B>::RECORD_BYTES > 32);
#pragma unroll
    for (int i = 0; i < T::STRIPS; ++i) {
      if (IS_CROWDED && i > 0) griddep_launch_dependents();
      strips[i].multiply(p, sums[i], tokens);
    }
  }
};

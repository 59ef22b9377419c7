// e4m3 weights, row-major, so that FP8 tokens can meet the same bytes with no decoding. Of each 16 values along K, word
// t has pairs t and t + 4, which is what ldmatrix has to give a thread.
#pragma once
#include "weights/packing.cuh"

// `codes` is a block from ldmatrix, 16 values of each row in turn; or two runs of the upper row and two of the lower.
template <class Half, int WORDS>
DEVICE u32 fp8_pair(const Words<WORDS>& codes, int block, int index, int row) {
  const int half = WORDS == 8 ? block : index % 2;
  return spread_e4m3<Half>(codes[WORDS == 8 ? 4 * row + index : index / 2 * 2 + row], 2 * half, 2 * half + 1);
}

// One scale for each row, which is its factor.
struct Fp8 : Packing<8, 1, 32, 0> {
  template <class Half>
  static constexpr float SUM_FACTOR = SAME<Half, Bf16> ? 1.f : E4M3_LOSS<Half>;

  struct Scales {};

  template <bool APART>
  static DEVICE Scales load_scales(const Records&, const RowPlaces<APART>&) {
    return {};
  }

  template <class Half, bool RUNS>
  struct Decoder {
    DEVICE Decoder(const Records&, const Scales&, Floats<2>) {}

    // Left at 2^-120 of its value, a bf16 weight's products would underflow.
    template <int WORDS>
    DEVICE u32 pair(const Words<WORDS>& codes, int block, int index, int row) const {
      const u32 spread = fp8_pair<Half>(codes, block, index, row);
      return SAME<Half, Bf16> ? Half::multiply(spread, POWER_OF_TWO<Bf16, 120>) : spread;
    }
  };
};

// An fp32 scale for each 128 values of a row. A record has its rows' in order, or one for all of them.
struct BlockFp8 : Packing<8, 1, 32, 4 * STRIP_ROWS> {
  static constexpr bool RECORDS_SPAN_STEPS = true, NORMALIZES = true;

  using Scales = Floats<2>;

  template <bool APART>
  static DEVICE Scales load_scales(const Records& records, const RowPlaces<APART>& places) {
    const u32 row_bytes = records.strip_bytes == RECORD_BYTES ? 4 : 0;
    return {*reinterpret_cast<const float*>(places.upper + places.row * row_bytes),
            *reinterpret_cast<const float*>(places.lower + places.lower_row() * row_bytes)};
  }

  template <class Half, bool RUNS>
  struct Decoder {
    SplitScales<Half> split;

    DEVICE Decoder(const Records&, const Scales& scales, Floats<2> inverses)
        : split(scales[0] * inverses[0] * E4M3_LOSS<Half>, scales[1] * inverses[1] * E4M3_LOSS<Half>) {}

    template <int WORDS>
    DEVICE u32 pair(const Words<WORDS>& codes, int block, int index, int row) const {
      return split.times(fp8_pair<Half>(codes, block, index, row), row);
    }
  };
};

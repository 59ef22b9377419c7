// MXFP4 and NVFP4 weights, with their codes laid out as in weights/int4.cuh. Both decode exactly.
#pragma once
#include "weights/packing.cuh"

// A pair's values over 2^126 (bf16) or 2^14 (fp16).
template <class Half>
DEVICE u32 fp4_pair(u32 word, int block, int row) {
  if constexpr (SAME<Half, Bf16>) return spread_e2m1(word, 2 * row + block);
  const Words<4> pairs = E2m1::to_fp16(word);
  return block ? pairs[2 * row + 1] : pairs[2 * row];
}

// A record has each row's two e8m0 codes, shifted as in weights/mxfp8.cuh.
struct Mxfp4 : Packing<4, STRIP_ROWS, 512, 2 * STRIP_ROWS> {
  static constexpr int TOP_CODE = 254;  // a weight under it counts twice its value
  // In fp16 the top code's weights decode to 2^13 times their value, which leaves the most room below them.
  template <class Half>
  static constexpr float SUM_FACTOR = SAME<Half, Bf16> ? 1.f : 0x1p-12f;

  using Scales = RowPair<2>;

  template <bool APART>
  static DEVICE Scales load_scales(const Records&, const RowPlaces<APART>& places) {
    return places.template load<2>();
  }

  template <class Half, bool RUNS>
  struct Decoder {
    Words<2> multipliers;  // by block, for the two rows

    DEVICE Decoder(const Records&, const Scales& scales, Floats<2>) {
      const auto power = [](int code) { return __uint_as_float(max((code & 255) - (TOP_CODE - 127 - 13), 0) << 23); };
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        multipliers[block] = SAME<Half, Bf16>
                                 ? (block ? scales.words[0] >> 1 : scales.words[0] << 7) & 0x7F807F80
                                 : Half::pack(power(scales.part<1>(0, block)), power(scales.part<1>(1, block)));
      }
    }

    DEVICE u32 pair(const Words<4>& codes, int block, int index, int row) const {
      u32 values = fp4_pair<Half>(codes[index], block, row);
      if (SAME<Half, Fp16>) values = Half::multiply(values, POWER_OF_TWO<Fp16, 14>);
      return Half::multiply(values, doubled(block ? multipliers[1] : multipliers[0], row));
    }
  };
};

// A record has each row's four e4m3 scales. The second scale is the row's factor.
struct Nvfp4 : Packing<4, STRIP_ROWS, 512, 4 * STRIP_ROWS> {
  template <class Half>
  static constexpr float SUM_FACTOR = 128.f;  // which keeps the largest scale's multiplier finite

  using Scales = RowPair<4>;

  template <bool APART>
  static DEVICE Scales load_scales(const Records&, const RowPlaces<APART>& places) {
    return places.template load<4>();
  }

  // A block has two scales. From ldmatrix a thread gets values under both, and in RUNS under one.
  template <class Half, bool RUNS>
  struct Decoder {
    u32 multipliers[2][2];  // by row and by half of a block, for the two blocks

    DEVICE Decoder(const Records&, const Scales& scales, Floats<2>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32 half = RUNS ? threadIdx.x / 2 % 2 : i % 2;
        u32 scale = spread_e4m3<Half>(scales.words[i / 2], half, half + 2);
        if (SAME<Half, Bf16>) scale = Half::multiply(scale, POWER_OF_TWO<Bf16, 120>);
        multipliers[i / 2][i % 2] =
            Half::multiply(scale, SAME<Half, Bf16> ? POWER_OF_TWO<Bf16, 119> : POWER_OF_TWO<Fp16, 15>);
      }
    }

    DEVICE u32 pair(const Words<4>& codes, int block, int index, int row) const {
      return Half::multiply(fp4_pair<Half>(codes[index], block, row),
                            doubled(multipliers[row][RUNS ? 0 : index / 2], block));
    }
  };
};

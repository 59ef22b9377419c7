// MXFP8, [strips][K / 32][CELL_BYTES]. A word of a chunk has a pair of the upper row, and then one of the lower.
//
// A cell ends with its rows' e8m0 scale codes. A constant is added to all the codes of a row so that its largest is
// TOP_CODE. The epilogue undoes that with an fp32 factor for the row.
#pragma once
#include "weights/packing.cuh"

struct Mxfp8 : Packing<8, STRIP_ROWS, 512 + STRIP_ROWS, 0> {
  static constexpr int TOP_CODE = 254;  // a weight under it decodes to 2^7 times its value

  using Scales = RowPair<1>;

  template <bool APART>
  static DEVICE Scales load_scales(const Records&, const RowPlaces<APART>& cells) {
    return cells.template load<1>(512);
  }

  // One multiplication applies the scale and removes E4M3_LOSS.
  template <class Half, bool RUNS>
  struct Decoder {
    Words<2> multipliers;

    DEVICE Decoder(const Records&, const Scales& scales, Floats<2>) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int code = row ? scales.words[0] >> 8 : scales.words[0] & 255;
        multipliers[row] = SAME<Half, Bf16> ? code * 0x00800080 : max(code - (TOP_CODE - 30), 0) * 0x04000400;
      }
    }

    DEVICE u32 pair(const Words<4>& codes, int, int index, int row) const {
      return Half::multiply(spread_e4m3<Half>(codes[index], 2 * row, 2 * row + 1), multipliers[row]);
    }
  };
};

// INT4 weights, (code - zero) * scale, as [strips][K / 64][512].
//
// As in every 4-bit format, nibbles i and i + 4 of a chunk's word are a pair, of block i % 2 and row i / 2.
// A record has each row's scales, one for each GROUP_K of a step, and then with ZEROS its zero points. MIXED scales are
// fp32 or of the other 16-bit type than the tokens.
#pragma once
#include "weights/packing.cuh"

// Decodes the low or the HIGH nibbles of bytes 0 and 2 where they lie, to (code - zero) / 2^LOSS_LOG2.
//
// Under a negative exponent, a nibble's complement is a multiple of code - 15 - BASE. With the signs so, the offset
// that makes it code - zero is exact for every zero point up to 255. Among the subnormals, which are linear into bf16's
// exponent, BASE is 0 and both nibbles take one offset, but a larger loss is left. Only fp32 sums have range for that.
template <class Half, bool RUNS, int HIGH>
struct NibbleValue {
  static constexpr bool IS_BF16 = SAME<Half, Bf16>, IS_SUBNORMAL = RUNS || (IS_BF16 && HIGH);
  static constexpr int LOSS_LOG2 = RUNS ? (IS_BF16 ? 6 : 9) : IS_BF16 ? 2 : 0;
  static constexpr int BASE_LOG2 = (IS_BF16 ? 7 : 10) - 4 * HIGH, BASE = IS_SUBNORMAL ? 0 : 1 << BASE_LOG2;
  static constexpr int FACTOR_LOG2 = IS_SUBNORMAL ? (IS_BF16 ? 133 : 24) - 4 * HIGH - LOSS_LOG2 : 0;

  static DEVICE u32 steps(u32 bits, u32 offset) {
    constexpr u32 MASK = 0x000F000F << 4 * HIGH;
    constexpr u32 EXPONENT = 0x80008000 | (IS_SUBNORMAL ? 0 : POWER_OF_TWO<Half, BASE_LOG2 - LOSS_LOG2>);
    u32 biased;  // ~bits & MASK | EXPONENT, of which the compiler would make two instructions
    asm("lop3.b32 %0, %1, %2, %3, 0xAE;" : "=r"(biased) : "r"(bits), "r"(MASK), "r"(EXPONENT));
    return Half::fma(biased, POWER_OF_TWO<Half, FACTOR_LOG2>, offset);
  }
};

template <bool ZEROS, int GROUP_K, bool MIXED>
struct Int4 : Packing<4, STRIP_ROWS, 512, STRIP_ROWS * 64 / GROUP_K * (2 + 2 * MIXED + ZEROS)> {
  static constexpr int GROUPS = 64 / GROUP_K;
  static constexpr bool RECORDS_SPAN_STEPS = GROUPS == 1, NORMALIZES = MIXED, SCALES_SUMS = true;

  struct Scales {
    RowPair<(MIXED ? 4 : 2) * GROUPS> scales;
    RowPair<GROUPS> zeros;
  };

  static DEVICE bool has_fp32(const Records& records) { return MIXED && records.strip_bytes == Int4::RECORD_BYTES; }

  template <bool APART>
  static DEVICE Scales load_scales(const Records& records, const RowPlaces<APART>& places) {
    Scales loaded{};
    if (!has_fp32(records)) {
      reinterpret_cast<RowPair<2 * GROUPS>&>(loaded.scales) = places.template load<2 * GROUPS>();
    } else if constexpr (MIXED) {
      loaded.scales = places.template load<4 * GROUPS>();
    }
    if (ZEROS) loaded.zeros = places.template load<GROUPS>((has_fp32(records) ? 4 : 2) * GROUPS * STRIP_ROWS);
    return loaded;
  }

  template <class Half>
  static constexpr float UNSCALED_LOSS = 1 << NibbleValue<Half, true, 0>::LOSS_LOG2;

  template <class Half, bool RUNS>
  struct Decoder {
    using Low = NibbleValue<Half, RUNS, 0>;
    using High = NibbleValue<Half, RUNS, 1>;
    static constexpr float LOSS = 1 << Low::LOSS_LOG2;

    struct Group {
      Words<2> offsets;  // by block
      Floats<2> scales;
      Words<2> multipliers;
      SplitScales<Half> split;
    } groups[GROUPS];

    DEVICE Decoder(const Records& records, const Scales& stored, Floats<2> inverses) {
      using Stored = Choose<SAME<Half, Bf16> != MIXED, Bf16, Fp16>;
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        Group& group = groups[i];
        Floats<2> zeros;  // plus 2^23
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const int place = row * GROUPS + i;
          const u32 zero = ZEROS ? prmt(stored.zeros.words[0], 0x4B000000, 0x7440 + place) : 0x4B000008;
          zeros[row] = __uint_as_float(zero);
          const u32 word = stored.scales.words[place / 2];
          const float2 halves = Stored::unpack(word);
          group.multipliers[row] =
              doubled(LOSS > 1 ? Half::multiply(word, POWER_OF_TWO<Half, Low::LOSS_LOG2>) : word, place % 2);
          group.scales[row] = place % 2 ? halves.y : halves.x;
          if constexpr (MIXED) {
            if (has_fp32(records)) group.scales[row] = __uint_as_float(stored.scales.words[place]);
          }
        }
        const auto offset = [&](int row) { return fmaf(zeros[row], -1 / LOSS, (0x1p23f + Low::BASE + 15) / LOSS); };
        const u32 low = Half::pack(offset(0), offset(1));
        constexpr float APART = (High::BASE - Low::BASE) / LOSS;
        group.offsets = {low, RUNS ? low : Half::fma(low, POWER_OF_TWO<Half, 0>, Half::pack(APART, APART))};
        group.split = {group.scales[0] * inverses[0] * LOSS, group.scales[1] * inverses[1] * LOSS};
      }
    }

    DEVICE Group group(int block) const { return block ? groups[GROUPS - 1] : groups[0]; }
    DEVICE float scale(int block, int row) const { return group(block).scales[row]; }

    DEVICE u32 pair(const Words<4>& codes, int block, int index, int row) const {
      const Group own = group(block);
      const u32 bits = codes[index] >> 8 * row;
      const u32 steps =
          block ? High::steps(bits, doubled(own.offsets[1], row)) : Low::steps(bits, doubled(own.offsets[0], row));
      return RUNS ? steps : MIXED ? own.split.times(steps, row) : Half::multiply(steps, own.multipliers[row]);
    }
  };
};

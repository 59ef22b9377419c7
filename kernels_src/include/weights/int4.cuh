// INT4 weights, (code - zero) * scale, as [strips][K / 64][512].
//
// As in every 4-bit format, nibbles i and i + 4 of a chunk's word are a pair, of block i % 2 and row i / 2.
// A record has each row's scales, one for each GROUP_K of a step, and then with ZEROS its zero points. MIXED scales are
// fp32 or of the other 16-bit type than the tokens.
#pragma once
#include "weights/packing.cuh"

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

  // A nibble's complement, under the exponent of -BASE, is code - 15 - BASE. With the signs so, the offset that makes
  // it code - zero is exact in bf16 for every zero point up to 255.
  template <class Half, bool RUNS>
  struct Decoder {
    static constexpr int BASE = SAME<Half, Bf16> ? 128 : 1024;
    static constexpr u32 MINUS_BASE = 0x80008000 | (SAME<Half, Bf16> ? POWER_OF_TWO<Half, 7> : POWER_OF_TWO<Half, 10>);

    struct Group {
      u32 offsets;
      Floats<2> scales;
      Words<2> multipliers;
      SplitScales<Half> split;
    } groups[GROUPS];

    DEVICE Decoder(const Records& records, const Scales& stored, Floats<2> inverses) {
      using Stored = Choose<SAME<Half, Bf16> != MIXED, Bf16, Fp16>;
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        Group& group = groups[i];
        Floats<2> offsets;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const int place = row * GROUPS + i;
          const u32 zero = ZEROS ? prmt(stored.zeros.words[0], 0x4B000000, 0x7440 + place) : 0x4B000008;
          offsets[row] = 0x1p23f + BASE + 15 - __uint_as_float(zero);
          const u32 word = stored.scales.words[place / 2];
          const float2 halves = Stored::unpack(word);
          group.multipliers[row] = doubled(word, place % 2);
          group.scales[row] = place % 2 ? halves.y : halves.x;
          if constexpr (MIXED) {
            if (has_fp32(records)) group.scales[row] = __uint_as_float(stored.scales.words[place]);
          }
        }
        group.offsets = Half::pack(offsets[0], offsets[1]);
        group.split = {group.scales[0] * inverses[0], group.scales[1] * inverses[1]};
      }
    }

    DEVICE Group group(int block) const { return block ? groups[GROUPS - 1] : groups[0]; }
    DEVICE float scale(int block, int row) const { return group(block).scales[row]; }

    DEVICE u32 pair(const Words<4>& codes, int block, int index, int row) const {
      const Group own = group(block);
      const u32 biased = complement_under(0x000F000F, codes[index] >> 4 * block >> 8 * row, MINUS_BASE);
      const u32 steps = Half::fma(biased, POWER_OF_TWO<Half, 0>, doubled(own.offsets, row));
      return RUNS ? steps : MIXED ? own.split.times(steps, row) : Half::multiply(steps, own.multipliers[row]);
    }
  };

 private:
  // ~bits & mask | rest, of which the compiler would make two instructions.
  static DEVICE u32 complement_under(u32 mask, u32 bits, u32 rest) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xAE;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
  }
};

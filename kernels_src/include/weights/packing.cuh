// What the traits of packed weights have in common. Each describes a layout, and decodes it for the tensor cores.
//
// A strip is 16 rows, of which a thread has lane / 4, its upper row, and the lower one 8 further. A block is 32 values
// of K, and a step 64. A cell is 512 bytes of a strip's codes: one block of 8-bit codes, or one step of 4-bit ones.
// A thread gets four pairs of values of each row in each block, in one of two orders:
//   from ldmatrix  pair `index` is at K = 8 index + 2 (lane % 4), as mma and wgmma define
//   in RUNS        it is at K = 2 index of the thread's own run (gemm/decode.cuh), which one global load brings
//
// A trait has, beside the constants of Packing:
//   Scales              the stored scales of a thread's two rows, and `load_scales`, which fetches them
//   Decoder<Half, RUNS> made from those; its `pair(codes, block, index, row)` gives two weights of type Half
#pragma once
#include "gemm/decode.cuh"

constexpr int STRIP_ROWS = 16;

template <int BITS_, int LINE_ROWS_, int CELL_BYTES_, int RECORD_BYTES_>
struct Packing {
  static constexpr int BITS = BITS_;
  static constexpr int LINE_ROWS = LINE_ROWS_;  // the rows that lie together in memory: a strip, or one
  static constexpr int CELL_K = 256 / BITS;
  static constexpr int CELL_BYTES = CELL_BYTES_;      // of a line
  static constexpr int RECORD_BYTES = RECORD_BYTES_;  // the most of a strip. With none, any scales follow each cell
  static constexpr bool RECORDS_SPAN_STEPS = false;
  static constexpr bool NORMALIZES = false;   // whether the Decoder needs the inverses of its rows' factors
  static constexpr bool SCALES_SUMS = false;  // whether, in RUNS, it leaves its `scale(block, row)` to the caller
  template <class Half>
  static constexpr float SUM_FACTOR = 1.f;  // by which the decoded weights are too small
  template <class Half>
  static constexpr float UNSCALED_LOSS = 1.f;  // the same, but only where it leaves its scales to the caller
};

template <class B, class = void>
constexpr bool IS_PACKED = false;
template <class B>
constexpr bool IS_PACKED<B, decltype(void(B::CELL_K))> = true;

// How any operand lies in memory. A line is what is contiguous: a row, or a strip of a packed weight.
template <class B, bool = IS_PACKED<B>>
struct Lines {
  static constexpr int ROWS = 1, STEP_BYTES = 64 * B::BITS / 8, RECORD_BYTES = 0;
};
template <class B>
struct Lines<B, true> {
  static constexpr int ROWS = B::LINE_ROWS, STEP_BYTES = 64 / B::CELL_K * B::CELL_BYTES, RECORD_BYTES = B::RECORD_BYTES;
};

// In a strip's cell, chunk (g, c) has 16 bytes of rows g and g + 8: those of run c of each block. Its word t has their
// pairs t. The XOR puts the eight chunks of one c in different shared-memory banks.
DEVICE int chunk_offset(int g, int c) { return 64 * g + 16 * (c ^ g / 2); }

// The entries, of BYTES each, of a thread's two rows.
template <int BYTES>
struct RowPair {
  Words<ceil_div(BYTES, 2)> words;

  // One of the row's parts, in the low bits. The bits above it are any.
  template <int PART_BYTES>
  DEVICE u32 part(int row, int index = 0) const {
    const int byte = row * BYTES + index * PART_BYTES;
    u32 word = words[0];
#pragma unroll
    for (int i = 1; i < BYTES / 2; ++i) word = byte / 4 == i ? words[i] : word;
    return word >> byte % 4 * 8;
  }
};

template <int BYTES>
DEVICE Words<ceil_div(BYTES, 4)> load_bytes(const u8* source) {
  if constexpr (BYTES == 1) return {*source};
  if constexpr (BYTES == 2) return {*reinterpret_cast<const u16*>(source)};
  if constexpr (BYTES >= 4) {
    const auto loaded = *reinterpret_cast<const Choose<BYTES == 4, u32, Choose<BYTES == 8, uint2, uint4>>*>(source);
    return reinterpret_cast<const Words<BYTES / 4>&>(loaded);
  }
}

// Where a thread's scales lie. APART, its two rows have the same number in two strips; else they are of one strip.
template <bool APART>
struct RowPlaces {
  const u8 *upper, *lower;  // the strips' records
  u32 row;                  // the upper one's number in its strip

  DEVICE u32 lower_row() const { return APART ? row : row + 8; }

  // From 16 entries in the order of rows 0, 8, 1, 9..., which start at `offset` of a record.
  template <int BYTES>
  DEVICE RowPair<BYTES> load(int offset = 0) const {
    if constexpr (!APART) return {load_bytes<2 * BYTES>(upper + offset + 2 * BYTES * row)};
    offset += (row % 8 * 2 + row / 8) * BYTES;
    const auto first = load_bytes<BYTES>(upper + offset), second = load_bytes<BYTES>(lower + offset);
    RowPair<BYTES> pair{{BYTES < 4 ? first[0] | second[0] << 8 * BYTES % 32 : 0}};
#pragma unroll
    for (int i = 0; i < BYTES / 4; ++i) pair.words[i] = first[i], pair.words[BYTES / 4 + i] = second[i];
    return pair;
  }
};

// The low or the high half of a word, twice. An arithmetic instruction takes either for free.
DEVICE u32 doubled(u32 word, int half) {
  u32 low, high;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; mov.b32 %0, {a, a}; mov.b32 %1, {b, b}; }"
      : "=r"(low), "=r"(high)
      : "r"(word));
  return half ? high : low;
}

// The fp32 scales of two rows, each as the sum of two 16-bit values, so that a product is rounded only once.
template <class Half>
struct SplitScales {
  u32 high, low;

  SplitScales() = default;
  DEVICE SplitScales(float upper, float lower) : high(Half::pack(upper, lower)) {
    const float2 rounded = Half::unpack(high);
    low = Half::pack(upper - rounded.x, lower - rounded.y);
  }

  DEVICE u32 times(u32 pair, int row) const {
    return Half::fma(pair, doubled(high, row), Half::multiply(pair, doubled(low, row)));
  }
};

// Two e4m3 codes, the word's bytes FIRST and SECOND, moved to the low end of Half's exponent. That gives their values
// over E4M3_LOSS, subnormals included. A NaN code gives a number, so packing makes the factor of its row NaN.
template <class Half>
DEVICE u32 spread_e4m3(u32 word, u32 first, u32 second) {
  const u32 spread = prmt(word, 0, 0x8080 + 0x11 * first + 0x1100 * second);
  return SAME<Half, Bf16> ? spread << 4 & 0x87F087F0 : spread << 7 & 0xBF80BF80;
}

template <class Half>
constexpr float E4M3_LOSS = SAME<Half, Bf16> ? 0x1p120f : 0x1p8f;

// 2^LOG2 in both halves of a word.
template <class Half, int LOG2>
constexpr u32 POWER_OF_TWO = SAME<Half, Bf16> ? (127 + LOG2) * 0x00800080 : (15 + LOG2) * 0x04000400;

// What a NORMALIZES trait multiplies a row's scales by. The row's factor, a power of two, undoes it in the epilogue.
DEVICE float inverse_factor(const Records& records, int row) {
  return __uint_as_float(0x7F000000 - *reinterpret_cast<const u32*>(entry(records.factors, row)));
}

template <class B>
DEVICE u32 record_of(const Records& records, u32 step) {
  return B::RECORDS_SPAN_STEPS ? step / records.steps : step;
}

template <class Decoder, int WORDS>
DEVICE Fragments decode_block(const Decoder& decoder, const Words<WORDS>& codes, int block) {
  Fragments fragments;
#pragma unroll
  for (int i = 0; i < 8; ++i) fragments[i / 4][i % 4] = decoder.pair(codes, block, i / 2, i % 2);
  return fragments;
}

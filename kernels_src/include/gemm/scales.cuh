// Block scales along K, and the operands that carry them. Scales load as 32-bit words: one fp32 scale, or four one-byte
// scales.
#pragma once
#include "ptx/mma.cuh"

// BLOCK_K values along K share a scale, and a word of scales covers WORD_K. MICRO marks the microscaled formats, MX and
// NVFP4, whose scales are bytes. SPAN adjacent rows are known to share their scales.
template <int BLOCK, int WORD>
struct ScaleFormat {
  static constexpr int BLOCK_K = BLOCK;
  static constexpr int WORD_K = WORD;
  static constexpr bool MICRO = BLOCK < WORD;
  static constexpr int SPAN = 1;
};

struct NoScale : ScaleFormat<128, 128> {};
struct Fp32Scale : ScaleFormat<128, 128> {};

// Fp32Scale, where each SPAN adjacent weight rows of a tile share their scale, as they do under 128x128 scales.
template <int SPAN_>
struct Fp32SpanScale : Fp32Scale {
  static constexpr int SPAN = SPAN_;
};

struct MxScale : ScaleFormat<32, 128> {
  // The e8m0 scale in both halves of a Bf16 pair. Shifting the code into the exponent is right but for code 0 (2^-127,
  // a subnormal) and code 255 (NaN). Those two also need the mantissa's top bit.
  static DEVICE u32 to_bf16_pair(u32 code) { return code * 0x00800080 + (code - 1 < 254 ? 0 : 0x00400040); }
};

struct NvScale : ScaleFormat<16, 64> {
  static DEVICE u32 to_bf16_pair(u32 code) {
    const float value = Fp16::unpack(E4m3::to_fp16(code)).x;
    return Bf16::pack(value, value);
  }
};

// Where an operand's scales lie. Plain, swizzled and fp32 layouts all fit one formula: byte c of row r's scales is at
//   r % 32 * row_stride + r / 32 % 4 * band_stride + r / 128 * tile_stride + c / 4 * word_stride + c % 4 * byte_stride.
struct Scales {
  const u8* data;
  i64 band_stride, tile_stride;
  int row_stride, word_stride, byte_stride;
  int bytes;        // of scales in a row, counting repeats; any padding after them is never read
  int repeat_log2;  // each stored byte is the scale of 2^repeat_log2 adjacent blocks
  int whole_words;  // how many of a row's first words are four adjacent, aligned bytes, and so take one load
};

struct Vector {
  const u8* data;
  int stride;  // in bytes; 0 gives one value for all
};

DEVICE const u8* entry(const Vector& v, int i) { return v.data + i64(i) * v.stride; }

// A division instruction is some 25 others.
struct Divisor {
  int value;
  i64 inverse;  // 2^62 / value + 1
};

DEVICE u32 operator/(u32 x, const Divisor& d) { return __umul64hi(u64(x) << 2, d.inverse); }

// A packed weight's scales, [records along K][strips of 16 rows][strip_bytes]. Its trait knows what a record holds.
struct Records {
  const u8* data;
  i64 stride;      // from a strip's record to its next along K
  Divisor steps;   // of 64 values, that share a record
  Vector factors;  // the epilogue's scale_n
  int strip_bytes;
};

struct Matrix {
  const u8* data;
  i64 stride;  // bytes between rows, or between a packed weight's lines
  Scales scales;
  Records records;
};

DEVICE const u8* scale_row(const Scales& s, int row) {
  return s.data + i64(row & 31) * s.row_stride + (row >> 5 & 3) * s.band_stride + (row >> 7) * s.tile_stride;
}

DEVICE i64 scale_byte_offset(const Scales& s, u32 index) {
  const u32 c = index >> s.repeat_log2;
  return i64(int(c / 4)) * s.word_stride + i64(int(c % 4)) * s.byte_stride;
}

// Loads a word byte by byte, for those past `whole_words`. Padding becomes zero.
DEVICE u32 gather_scale_word(const Scales& s, const u8* row, int word) {
  u32 bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (4 * word + i < s.bytes) bytes |= row[scale_byte_offset(s, 4 * word + i)] << 8 * i;
  }
  return bytes;
}

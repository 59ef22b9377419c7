// Number formats. A pair of 16-bit values is one u32, with the earlier value in the low half. A code is the bit pattern
// of a value in a format of 8 bits or fewer.
#pragma once
#include "base.cuh"

struct Bf16 {
  static constexpr int BITS = 16;

  static DEVICE float2 unpack(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)}; }

  static DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }

  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }

  // sm_80 has no bf16 mul, so it takes an fma that adds -0. That changes nothing, not even the sign of a zero.
  static DEVICE u32 multiply(u32 a, u32 b) {
    u32 product;
#if NVKERN_LEVEL >= 90
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
    product = fma(a, b, 0x80008000);
#endif
    return product;
  }
};

struct Fp16 {
  static constexpr int BITS = 16;

  static DEVICE float2 unpack(u32 pair) {
    float2 values;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }

  static DEVICE u32 pack(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }

  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
  }

  static DEVICE u32 multiply(u32 a, u32 b) {
    u32 product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
  }
};

// The eight values of a 16-byte vector of Bf16 or Fp16.
template <class Half>
DEVICE Floats<8> unpack8(uint4 vector) {
  const float2 a = Half::unpack(vector.x), b = Half::unpack(vector.y);
  const float2 c = Half::unpack(vector.z), d = Half::unpack(vector.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

template <class Half>
DEVICE uint4 pack8(const Floats<8>& v) {
  return {Half::pack(v[0], v[1]), Half::pack(v[2], v[3]), Half::pack(v[4], v[5]), Half::pack(v[6], v[7])};
}

// The code of |value| in a small float format, rounded to nearest even and saturated at `largest`. Not for NaN.
template <int MANTISSA_BITS, int BIAS>
DEVICE u32 encode_magnitude(float value, float largest) {
  constexpr int DROPPED = 23 - MANTISSA_BITS;
  constexpr u32 SMALLEST_NORMAL = u32(128 - BIAS) << 23;
  const float magnitude = fminf(fabsf(value), largest);
  const u32 bits = __float_as_uint(magnitude);
  if (bits < SMALLEST_NORMAL) {
    // In a sum with this power of two, one ulp is the format's smallest subnormal, so the adder does the rounding.
    constexpr u32 ANCHOR = SMALLEST_NORMAL + (DROPPED << 23);
    return __float_as_uint(__fadd_rn(magnitude, __uint_as_float(ANCHOR))) - ANCHOR;
  }
  const u32 rounded = bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1);
  return (rounded >> DROPPED) - ((127 - BIAS) << MANTISSA_BITS);
}

template <int MANTISSA_BITS, int BIAS>
DEVICE u32 encode_fp8(float value, float largest) {
  if (value != value) return 0x7F;
  return encode_magnitude<MANTISSA_BITS, BIAS>(value, largest) | (__float_as_uint(value) >> 24 & 0x80);
}

struct E4m3 {
  static constexpr int BITS = 8;
  static constexpr float LARGEST = 448.f;

  // Gives the two codes in the low 16 bits. It saturates, and keeps NaN.
  static DEVICE u32 pack(float first, float second) {
#if NVKERN_LEVEL >= 89
    u16 bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(second), "f"(first));
    return bytes;
#else
    return encode_fp8<3, 7>(first, LARGEST) | encode_fp8<3, 7>(second, LARGEST) << 8;
#endif
  }

  // The two bytes in the low half of `bytes`, as an exact Fp16 pair.
  static DEVICE u32 to_fp16(u32 bytes) {
#if NVKERN_LEVEL >= 89
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bytes)));
    return pair;
#else
    const u32 shifted = prmt(bytes, 0, 0x9180) << 7 & 0xBF80BF80;        // the value times 2^-8
    const u32 nan = ((shifted & 0x3F803F80) + 0x00800080) & 0x40004000;  // only NaN's all-ones code carries this far
    return Fp16::multiply(shifted | nan, 0x5C005C00);
#endif
  }
};

struct E5m2 {
  static constexpr int BITS = 8;
  static constexpr float LARGEST = 57344.f;

  static DEVICE u32 pack(float first, float second) {
#if NVKERN_LEVEL >= 89
    u16 bytes;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(second), "f"(first));
    return bytes;
#else
    return encode_fp8<2, 15>(first, LARGEST) | encode_fp8<2, 15>(second, LARGEST) << 8;
#endif
  }

  static DEVICE u32 to_fp16(u32 bytes) { return prmt(bytes, 0, 0x1404); }
};

struct E2m1 {
  static constexpr int BITS = 4;
  static constexpr float LARGEST = 6.f;
  static constexpr float FP16_FACTOR = 0x1p14f;  // what to_fp16's values have to be multiplied by

  // Eight 4-bit codes as the Fp16 pairs of values (0, 4), (1, 5), (2, 6), (3, 7), each times 2^-14.
  static DEVICE Words<4> to_fp16(u32 nibbles) {
    const u32 even = select_bits(0x80808080, nibbles << 4, nibbles << 1);
    const u32 odd = select_bits(0x80808080, nibbles, nibbles >> 3);
    constexpr u32 MASK = 0x8E008E00;
    return {even << 8 & MASK, odd << 8 & MASK, even & MASK, odd & MASK};
  }
};

struct E8m0 {
  // Code 0 is 2^-127, a subnormal. Code 255 shifts to infinity, which the fma turns into NaN.
  static DEVICE float to_float(u32 code) {
    const float value = __uint_as_float(max(code << 23, 0x00400000u));
    return fmaf(value, 0.f, value);
  }
};

// The steps of quantisation: from values to their amax (largest magnitude), a scale and codes. Every rounding is an
// explicit intrinsic, so that the compiler cannot fuse operations differently in two kernels.
#pragma once
#include "ptx/approx.cuh"
#include "quant/spans.cuh"

constexpr float LARGEST_FLOAT = 0x1.fffffep127f;
constexpr u32 NAN_BITS = 0x7FFFFFFF;

DEVICE float infinity_to_nan(float value) { return __fmaf_rn(value, 0.f, value); }

template <int N>
DEVICE float amax_of(const Floats<N>& values) {
  float amax = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) amax = max_nan(amax, fabsf(values[i]));
  return amax;
}

// The maximum over each group of LANES lanes. The bits of magnitudes sort as integers, with NaN on top.
template <int LANES>
DEVICE float lanes_amax(float amax) {
  if constexpr (LANES == 32) {
    amax = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(amax)));
  } else {
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) amax = max_nan(amax, __shfl_xor_sync(~0u, amax, step));
  }
  return amax;
}

// The factor that takes `amax` to an element's largest value; the scale is its inverse. It is 1 for zero, NaN if amax
// is not finite, and never infinite.
DEVICE float fp8_multiplier(float amax, float largest, bool power_of_two = false) {
  const float exact = fminf(__fdiv_rn(largest, amax == 0.f ? largest : amax), LARGEST_FLOAT);
  const u32 bits = __float_as_uint(exact) & (power_of_two ? 0x7F800000 : ~0u);
  return __uint_as_float(amax <= LARGEST_FLOAT ? bits : NAN_BITS);
}

template <int N>
DEVICE Floats<N> times(Floats<N> values, float factor) {
#pragma unroll
  for (float& value : values) value = __fmul_rn(value, factor);
  return values;
}

// A conversion can merge its two codes with an earlier one's, but the compiler sees that only in this form.
template <class Element, int N>
DEVICE Words<N / 4> encode_bytes(const Floats<N>& v) {
  Words<N / 4> codes;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const u16 low = Element::pack(v[i], v[i + 1]), high = Element::pack(v[i + 2], v[i + 3]);
    asm("mov.b32 %0, {%1, %2};" : "=r"(codes[i / 4]) : "h"(low), "h"(high));
  }
  return codes;
}

// e2m1's code is piecewise linear in the magnitude: it rises by 4 from 0 to 2, by 2 from there to 4, and by 1 from
// there to 6. Summing these three ramps in units of fp32's smallest subnormal rounds to nearest even, and leaves the
// code as the sum's bits. All of it runs on the FMA pipe; with integer rounding the ALU pipe could not keep up with
// memory. NaN saturates to 0.
template <int N>
DEVICE Words<N / 8> encode_e2m1(const Floats<N>& values) {
  Words<N / 8> codes = {};
#pragma unroll
  for (int i = N - 1; i >= 0; --i) {
    const float magnitude = fabsf(values[i]);
    float sum = __fmul_rn(__saturatef(__fmul_rn(magnitude, 0.5f)), 0x4p-149f);
    sum = __fmaf_rn(__saturatef(__fmaf_rn(magnitude, 0.5f, -1.f)), 0x2p-149f, sum);
    sum = __fmaf_rn(__saturatef(__fmaf_rn(magnitude, 0.5f, -2.f)), 0x1p-149f, sum);
    codes[i / 8] = __funnelshift_l(__float_as_uint(values[i]), codes[i / 8], 1) * 8 + __float_as_uint(sum);
  }
  return codes;
}

// Quantises a segment to e4m3 with one fp32 scale. Whole warps call it.
template <int N>
DEVICE void store_fp8_segment(const Target& data, const Target& scale, const Span& span, const Floats<N>& values,
                              bool power_of_two, bool aligned) {
  const float multiplier = fp8_multiplier(lanes_amax<SEGMENT / N>(amax_of(values)), E4m3::LARGEST, power_of_two);
  store_codes<8>(data, span, encode_bytes<E4m3>(times(values, multiplier)), aligned);
  if (span.count > 0 && span.column % SEGMENT == 0) {
    store_scale(scale, span.row, span.column / SEGMENT, __frcp_rn(multiplier));
  }
}

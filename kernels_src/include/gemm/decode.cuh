// Dequantises operands into tensor-core fragments. The unit is a run: eight adjacent values of one row, along K.
//
// A thread feeds a run to two m16n8k16 instructions, as four 16-bit pairs. That permutes K against the order that the
// instruction defines, which leaves a dot product the same as long as both operands are permuted alike.
#pragma once
#include "gemm/scales.cuh"

// The A fragments of those two instructions: 16 weight rows by 32 values of K, over a warp.
using Fragments = Array<Words<4>, 2>;

// Builds them from a thread's runs in its two rows, lane / 4 and lane / 4 + 8.
DEVICE Fragments interleave_rows(const Words<4>& upper, const Words<4>& lower) {
  return {Words<4>{upper[0], lower[0], upper[1], lower[1]}, Words<4>{upper[2], lower[2], upper[3], lower[3]}};
}

// Loads run i of an array of runs. An FP4 run is four bytes, and fills only x.
template <class Element>
DEVICE uint2 load_run(const void* runs, int i) {
  if constexpr (Element::BITS == 4) return {static_cast<const u32*>(runs)[i], 0};
  return static_cast<const uint2*>(runs)[i];
}

// Nibbles i and i + 4 as a Bf16 pair, times 2^-126. One integer multiplication copies a nibble both to the sign bit and
// to the low end of the exponent.
DEVICE u32 spread_e2m1(u32 word, int i) {
  return (word >> i / 2 * 8 & 0x000F000F << i % 2 * 4) * (0x1040 >> i % 2 * 4) & 0x81C081C0;
}

// An FP4 run as the Bf16 pairs of values (0, 4), (1, 5), (2, 6), (3, 7), times 2^-126 and the Bf16 pair `factor`.
DEVICE Words<4> fp4_to_bf16(u32 run, u32 factor) {
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = Bf16::multiply(spread_e2m1(run, i), factor);
  return pairs;
}

// An MX or NVFP4 run as Bf16 pairs in fp4_to_bf16's order, times the pair `scale`. It is exact within bf16's range.
template <class Element>
DEVICE Words<4> run_to_bf16(uint2 run, u32 scale) {
  Words<4> pairs;
  if constexpr (Element::BITS == 4) {
    pairs = fp4_to_bf16(run.x, MxScale::to_bf16_pair(127 + 126));
  } else {
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float2 low = Fp16::unpack(Element::to_fp16(run.x >> 8 * i));
      const float2 high = Fp16::unpack(Element::to_fp16(run.y >> 8 * i));
      pairs[i] = Bf16::pack(low.x, high.x), pairs[i + 1] = Bf16::pack(low.y, high.y);
    }
  }
#pragma unroll
  for (u32& pair : pairs) pair = Bf16::multiply(pair, scale);
  return pairs;
}

// FP4 takes two multiplications: by 2^126, to undo fp4_to_bf16's factor, and by the scale. Up to this e8m0 code the
// product of the two fits in bf16, so they fold into one.
constexpr u32 LAST_FOLDING_CODE = 128;

DEVICE Words<4> mxfp4_to_bf16_folded(u32 run, u32 code) { return fp4_to_bf16(run, (code + 126) * 0x00800080); }

// nvfp4_to_fp16 gives a run as Fp16 pairs, times its scale and divided by this factor. Every such value is exact in
// fp16. The caller multiplies the sums by the factor, once for each operand.
constexpr float NVFP4_LOSS = E2m1::FP16_FACTOR / 128;

DEVICE Words<4> nvfp4_to_fp16(u32 run, u32 code) {
  const u32 scale = Fp16::multiply(E4m3::to_fp16(code * 0x0101), 0x58005800);  // by 128, so that few are subnormal
  Words<4> pairs = E2m1::to_fp16(run);
#pragma unroll
  for (u32& pair : pairs) pair = Fp16::multiply(pair, scale);
  return pairs;
}

// A run as 16-bit pairs for mma.sync. With microscaling they are Bf16, times the scale whose code is `scale`. Other FP8
// becomes Fp16, in the order of memory, and `scale` is ignored.
template <class Element, class Scale>
DEVICE Words<4> decode_run(uint2 run, u32 scale) {
  if constexpr (Scale::MICRO) {
    return run_to_bf16<Element>(run, Scale::to_bf16_pair(scale));
  } else {
    return {Element::to_fp16(run.x), Element::to_fp16(run.x >> 16), Element::to_fp16(run.y),
            Element::to_fp16(run.y >> 16)};
  }
}

// The 16-bit type that the tensor cores multiply: what decode_run gives, or the tokens' type A if that has 16 bits.
template <class A, class Scale>
using Decoded = Choose<SAME<A, Bf16> || Scale::MICRO, Bf16, Fp16>;

// d += weights tokens^T, for 32 values along K.
template <class Half>
DEVICE void multiply_runs(Floats<4>& d, const Fragments& weights, const Words<4>& tokens) {
  mma_m16n8k16<Half>(d, weights[0], tokens[0], tokens[1]);
  mma_m16n8k16<Half>(d, weights[1], tokens[2], tokens[3]);
}

// Adds a partial sum from multiply_runs, times the fp32 scales of its weight row and its token. The two scales are
// multiplied first, so that a huge one and a tiny one cancel before either can overflow the sum.
DEVICE void add_scaled(Floats<4>& sums, const Floats<4>& partial, Words<2> row_scales, Words<2> token_scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    sums[i] = fmaf(partial[i], __uint_as_float(row_scales[i / 2]) * __uint_as_float(token_scales[i % 2]), sums[i]);
  }
}

// What each format makes of a thread's spans: value = element * scale. quant/quantize.cu and quant/transposed.cu differ
// only in how the spans reach the threads.
//
// A NaN or an infinity makes all the values that share its scale NaN, if they lie within one row. A scale that covers
// several rows is taken from the finite values alone, and only that element becomes NaN.
#pragma once
#include "quant/scaling.cuh"
#include "quant/spans.cuh"

constexpr int SPAN = 16;
constexpr int MAX_PARTIALS = 128;

using Values = Floats<SPAN>;

// Each 64-byte line of these costs a short kernel one more miss in the constant cache. So what most threads read comes
// first, and ends with the second line, 112 bytes in.
struct Params {
  Source x;            // if it is transposed, the stride is from one column to the next
  Target data, scale;  // a row of swizzled scales is those of a whole matrix
  Problem problem;     // its `aligned` tells only of x
  int data_aligned;    // whether a whole span's codes can be stored as a vector
  int is_e5m2;         // whether FP8 elements are
  int swizzled_tiles;  // side by side in swizzled scales; 0 for plain scales
  int padded_rows;     // of swizzled scales
  int partial_count;   // of each matrix
  float* partials;
  const float* given_scale;  // one for each matrix
  int group_size, groups;    // where a row has scales of its own: the most values that share one, and their number
  int band_log2, ranks_log2, rank_tiles, slots;  // as quant/transposed.cu explains
  Target global_scale;                           // a row for each matrix
  Target zero_point;
  u32 lanes,
      last_group;  // for quantize_rows: those that share a group, or 0 for a thread block; the last of all groups
};

template <int BITS, int WORDS>
DEVICE void store_data(const Params& p, const Span& span, const Words<WORDS>& codes) {
  if (span.count > 0) store_codes<BITS>(p.data, span, codes, p.data_aligned && span.count >= SPAN);
}

// The two kinds of element. Which FP8 type it is, is a run-time value.
struct Fp8 {
  static DEVICE float largest(const Params& p) { return p.is_e5m2 ? E5m2::LARGEST : E4m3::LARGEST; }
  static DEVICE float multiplier(const Params& p, float amax) { return fp8_multiplier(amax, largest(p)); }

  static DEVICE void store(const Params& p, const Span& span, const Values& scaled) {
    store_data<8>(p, span, p.is_e5m2 ? encode_bytes<E5m2>(scaled) : encode_bytes<E4m3>(scaled));
  }
};

struct Fp4 {
  static DEVICE float largest(const Params&) { return E2m1::LARGEST; }

  static DEVICE void store(const Params& p, const Span& span, const Values& scaled) {
    store_data<4>(p, span, encode_e2m1(scaled));
  }
};

// The lane with the first of the BLOCK values that share a one-byte scale writes it. Past the matrix's edge, it writes
// the zero that pads the swizzled layout.
template <int BLOCK>
DEVICE void store_scale_byte(const Params& p, const Span& span, u8 code) {
  const u32 row = span.row - first_row(p.problem), block = span.column / BLOCK;
  if (span.column % BLOCK != 0) return;
  if (!p.swizzled_tiles) {
    if (span.count > 0) store_scale(p.scale, span.row, block, code);
  } else if (row < p.padded_rows && block / 4 < p.swizzled_tiles) {
    u8* scales = p.scale.data + blockIdx.y * p.scale.stride_bytes;
    scales[swizzled_offset(row, block, p.swizzled_tiles)] = span.count > 0 ? code : 0;
  }
}

// The orders in which a span's e4m3 codes can be stored.
struct InOrder {
  static DEVICE Values arrange(const Values& values) { return values; }
};

// That of packed FP8 weights: place 4 t + 2 h + e has column 8 h + 2 t + e.
struct AsPacked {
  static DEVICE Values arrange(const Values& values) {
    Values placed;
#pragma unroll
    for (int i = 0; i < SPAN; ++i) placed[i] = values[i / 2 % 2 * 8 + i / 4 * 2 + i % 2];
    return placed;
  }
};

DEVICE Values infinities_to_nan(Values values) {
#pragma unroll
  for (float& value : values) value = infinity_to_nan(value);
  return values;
}

template <int COUNT>
DEVICE float finite_amax(const Array<Values, COUNT>& values) {
  float amax = 0.f;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
#pragma unroll
    for (int j = 0; j < SPAN; ++j) amax = fmaxf(amax, fabsf(infinity_to_nan(values[i][j])));
  }
  return amax;
}

// The maximum over the thread block, in every thread. Each call in a kernel needs a number of its own: no barrier would
// keep a second call from overwriting `of_warp` while other warps still read it.
template <int CALL = 0>
DEVICE float cta_amax(float amax) {
  __shared__ float of_warp[32];
  const u32 lane = threadIdx.x % 32;
  amax = lanes_amax<32>(amax);
  if (lane == 0) of_warp[threadIdx.x / 32] = amax;
  __syncthreads();
  return lanes_amax<32>(lane < blockDim.x / 32 ? of_warp[lane] : 0.f);
}

DEVICE float* own_partials(const Params& p) { return p.partials + blockIdx.y * p.partial_count; }

DEVICE bool is_first_thread() { return blockIdx.x == 0 && threadIdx.x == 0 && blockIdx.z == 0; }

// A caller's scale cannot be checked on the host. One that is negative, or beyond `most`, shows as NaN.
DEVICE float usable(float scale, float least, float most) {
  return scale >= 0.f && scale <= most ? fmaxf(scale, least) : __uint_as_float(NAN_BITS);
}

// The quantisers of blocks. A thread constructs one before its values have come, and ends with `quantize_spans`. Both
// may shuffle, so whole warps call them.

// For a Rule that has a scale for the whole tensor, these only start to load what it comes from.
template <class Rule>
struct FromAmax {
  Floats<MAX_PARTIALS / 32> partials;

  DEVICE FromAmax(const Params& p) {
#pragma unroll
    for (int i = 0; i < MAX_PARTIALS / 32; ++i) {
      partials[i] = own_partials(p)[min(32 * i + int(threadIdx.x % 32), p.partial_count - 1)];
    }
  }
};

// If there are `partials`, each thread block leaves its amax in them.
template <class Rule>
struct FromScale {
  float scale;

  DEVICE FromScale(const Params& p) : scale(p.given_scale[blockIdx.y]) {}
};

struct Fp8Tensor {
  float scale, multiplier;

  static DEVICE Fp8Tensor from_amax(const Params& p, float amax) {
    const float multiplier = Fp8::multiplier(p, amax);
    return {__frcp_rn(multiplier), multiplier};
  }

  static DEVICE Fp8Tensor from_scale(float given) {
    const float scale = usable(given, 0x1p-126f, LARGEST_FLOAT);
    return {scale, __frcp_rn(scale)};
  }

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    Fp8::store(p, span, times(infinities_to_nan(values), multiplier));
  }
};

struct Fp8Tile {
  DEVICE Fp8Tile(const Params&) {}
};

// AsPacked is for the tokens of a product with packed weights. Their scales are transposed, since a warp of the GEMM
// copies one block's scales of 32 tokens at a time.
template <class Order>
struct Fp8Block {
  DEVICE Fp8Block(const Params&) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    constexpr bool TRANSPOSED = SAME<Order, AsPacked>;
    const float multiplier = Fp8::multiplier(p, lanes_amax<SEGMENT / SPAN>(amax_of(values)));
    Fp8::store(p, span, Order::arrange(times(values, multiplier)));
    if (span.count > 0 && span.column % SEGMENT == 0) {
      const u32 block = span.column / SEGMENT;
      store_scale(p.scale, TRANSPOSED ? block : span.row, TRANSPOSED ? span.row : block, __frcp_rn(multiplier));
    }
  }
};

template <class Element>
struct Mx {
  static constexpr int BLOCK = 32;

  DEVICE Mx(const Params&) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    const float amax = lanes_amax<BLOCK / SPAN>(amax_of(values));
    // ceil(log2(amax / largest)), exactly: any excess of one mantissa over the other carries into the exponent.
    const int exponent = max((__float_as_int(amax) - __float_as_int(Element::largest(p)) + 0x7FFFFF) >> 23, -127);
    const bool finite = amax <= LARGEST_FLOAT;
    Element::store(p, span, times(values, __uint_as_float(finite ? (127 - exponent) << 23 : NAN_BITS)));
    store_scale_byte<BLOCK>(p, span, finite ? exponent + 127 : 255);
  }
};

struct Nvfp4 {
  // It keeps the remainders in `quantize` from underflow, and gives a tensor of zeros a usable scale.
  static constexpr float LEAST = 0x1p-90f;
  float scale;
  bool may_overflow;  // whether a quotient may

  static DEVICE Nvfp4 from_amax(const Params&, float amax) {
    return {fmaxf(__fdiv_rn(amax, E2m1::LARGEST * E4m3::LARGEST), LEAST), false};
  }

  // No amax gives a scale above this bound, up to which a step has a normal inverse.
  static DEVICE Nvfp4 from_scale(float given) { return {usable(given, LEAST, 0x1p117f), true}; }

  DEVICE void quantize(const Params& p, const Span& span, Values values) const {
    const float amax = infinity_to_nan(amax_of(values));
    const float unit = __fmul_rn(E2m1::LARGEST, scale);
    const u32 code = E4m3::pack(max_nan(__fdiv_rn(amax == 0.f ? unit : amax, unit), 0x1p-9f), 0.f);
    const float step = __fmul_rn(Fp16::unpack(E4m3::to_fp16(code)).x, scale), inverse = __frcp_rn(step);
    if (may_overflow) {
#pragma unroll
      for (float& value : values) value = min_nan(max_nan(value, -8.f * step), 8.f * step);
    }
    // 16-bit inputs often land on e2m1's ties, where a product with the inverse rounds either way. One correction by
    // the exact remainder gives the true quotient.
#pragma unroll
    for (float& value : values) {
      const float estimate = __fmul_rn(value, inverse);
      value = __fmaf_rn(-__fmaf_rn(estimate, step, -value), inverse, estimate);
    }
    Fp4::store(p, span, values);
    store_scale_byte<SPAN>(p, span, code);
  }
};

// How far some values reach from zero, or NaN. With one side, `above` is their amax and `below` is not used.
template <bool TWO_SIDES>
struct Reach {
  float below = 0.f, above = 0.f;

  template <int N>
  DEVICE void include(const Floats<N>& values) {
    if constexpr (TWO_SIDES) {
#pragma unroll
      for (int i = 0; i < N; ++i) below = max_nan(below, -values[i]), above = max_nan(above, values[i]);
    } else {
      above = max_nan(above, amax_of(values));
    }
  }

  DEVICE void include_lane(int distance) {
    if constexpr (TWO_SIDES) below = max_nan(below, __shfl_xor_sync(~0u, below, distance));
    above = max_nan(above, __shfl_xor_sync(~0u, above, distance));
  }

  DEVICE void include_thread_block() {
    if constexpr (TWO_SIDES) below = cta_amax<1>(fabsf(below));
    above = cta_amax(TWO_SIDES ? fabsf(above) : above);
  }
};

// The rules for a group of any length. Each thread makes one from the whole group's reach, and quantises its own spans.
// One of them calls `store_scales`.
template <class Order>
struct Fp8Row {
  static constexpr bool TWO_SIDES = false, WHOLE_ROW = true;
  float multiplier;

  DEVICE Fp8Row(const Params& p, Reach<false> reach) : multiplier(Fp8::multiplier(p, reach.above)) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    Fp8::store(p, span, Order::arrange(times(values, multiplier)));
  }

  DEVICE void store_scales(const Params& p, u32 row, u32 group) const {
    store_scale(p.scale, row, group, __frcp_rn(multiplier));
  }
};

// value = (code - zero) * scale, with 15 steps across the reach. The codes come from the scale as it is stored, in x's
// type.
template <bool ZERO_POINTS>
struct Integers {
  static constexpr bool TWO_SIDES = ZERO_POINTS, WHOLE_ROW = false;
  float scale, zero = 8.f;
  u32 scale_bits;

  DEVICE Integers(const Params& p, Reach<TWO_SIDES> reach) {
    // The halves' sum cannot overflow.
    const float half = TWO_SIDES ? __fadd_rn(__fmul_rn(reach.below, 0.5f), __fmul_rn(reach.above, 0.5f)) : reach.above;
    scale = max_nan(__fdiv_rn(infinity_to_nan(half), 7.5f), p.x.type == SOURCE_FP16 ? 0x1p-24f : 0x1p-126f);
    scale_bits = __float_as_uint(scale);
    if (p.x.type == SOURCE_BF16) scale = Bf16::unpack(scale_bits = Bf16::pack(scale, 0.f)).x;
    if (p.x.type == SOURCE_FP16) scale = Fp16::unpack(scale_bits = Fp16::pack(scale, 0.f)).x;
    if constexpr (ZERO_POINTS) zero = fminf(fmaxf(rintf(__fdiv_rn(reach.below, scale)), 0.f), 15.f);
  }

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    constexpr float ROUNDER = 0x1.8p23f;  // a sum with it is rounded to an integer, which its low bits hold
    Words<SPAN / 8> codes = {};
#pragma unroll
    for (int i = 0; i < SPAN; ++i) {
      const float steps = fminf(fmaxf(__fdiv_rn(values[i], scale), -zero), 15.f - zero);  // NaN gets the code 0
      codes[i / 8] |= (__float_as_uint(__fadd_rn(__fadd_rn(steps, ROUNDER), zero)) & 15) << i % 8 * 4;
    }
    store_data<4>(p, span, codes);
  }

  DEVICE void store_scales(const Params& p, u32 row, u32 group) const {
    if (p.x.type == SOURCE_FP32) {
      store_scale(p.scale, row, group, scale_bits);
    } else {
      store_scale(p.scale, row, group, u16(scale_bits));
    }
    if constexpr (ZERO_POINTS) store_scale(p.zero_point, row, group, u8(zero));
  }
};

using Int4 = Integers<false>;
using Uint4 = Integers<true>;

// Such a rule as a quantiser of blocks, for groups of 32, 64 or 128 values, or a whole row of at most 128.
template <class Rule>
struct ShortGroups {
  DEVICE ShortGroups(const Params&) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    const int shift = p.group_size <= 32 ? 5 : p.group_size <= 64 ? 6 : 7;
    Reach<Rule::TWO_SIDES> reach;
    reach.include(values);
#pragma unroll
    for (int distance = 1; distance < SEGMENT / SPAN; distance *= 2) {
      if (distance * SPAN < 1 << shift) reach.include_lane(distance);
    }
    const Rule rule(p, reach);
    rule.quantize(p, span, values);
    const u32 group = span.column >> shift;
    if (span.count > 0 && span.column == group << shift) rule.store_scales(p, span.row, group);
  }
};

// Most quantisers take one span at a time.
template <class Quantizer, int COUNT>
DEVICE void quantize_spans(const Quantizer& quantizer, const Params& p, const Array<Span, COUNT>& spans,
                           const Array<Values, COUNT>& values) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) quantizer.quantize(p, spans[i], values[i]);
}

template <class Rule, int COUNT>
DEVICE void quantize_spans(const FromAmax<Rule>& from, const Params& p, const Array<Span, COUNT>& spans,
                           const Array<Values, COUNT>& values) {
  const Rule rule = Rule::from_amax(p, lanes_amax<32>(amax_of(from.partials)));
  if (is_first_thread()) store_scale(p.global_scale, blockIdx.y, 0, rule.scale);
  quantize_spans(rule, p, spans, values);
}

template <class Rule, int COUNT>
DEVICE void quantize_spans(const FromScale<Rule>& from, const Params& p, const Array<Span, COUNT>& spans,
                           const Array<Values, COUNT>& values) {
  const Rule rule = Rule::from_scale(from.scale);
  if (is_first_thread()) store_scale(p.global_scale, blockIdx.y, 0, rule.scale);
  const bool leaves_amax = SAME<Rule, Fp8Tensor> && p.partials;
  float amax = leaves_amax ? finite_amax(values) : 0.f;
  quantize_spans(rule, p, spans, values);
  if (!leaves_amax) return;
  amax = cta_amax(amax);
  if (threadIdx.x == 0) own_partials(p)[blockIdx.z * gridDim.x + blockIdx.x] = amax;
}

// For a thread block that has a tile of 128 x 128. Returns the multiplier.
template <int COUNT>
DEVICE float quantize_tile(const Params& p, const Array<Span, COUNT>& spans, const Array<Values, COUNT>& values) {
  const float multiplier = Fp8::multiplier(p, cta_amax(finite_amax(values)));
#pragma unroll
  for (int i = 0; i < COUNT; ++i) Fp8::store(p, spans[i], times(infinities_to_nan(values[i]), multiplier));
  return multiplier;
}

// Thread 0 has the tile's first span.
template <int COUNT>
DEVICE void quantize_spans(Fp8Tile, const Params& p, const Array<Span, COUNT>& spans,
                           const Array<Values, COUNT>& values) {
  const float multiplier = quantize_tile(p, spans, values);
  if (threadIdx.x != 0 || spans[0].count <= 0) return;
  const u32 down = blockIdx.y * ceil_div(u32(p.problem.rows), 128) + (spans[0].row - first_row(p.problem)) / 128;
  store_scale(p.scale, down, spans[0].column / SEGMENT, __frcp_rn(multiplier));
}

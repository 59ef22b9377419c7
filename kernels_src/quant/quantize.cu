// The quantisers: value = element * scale. A thread owns spans of 16 adjacent values (quant/spans.cuh), which it reads
// once and keeps in registers. A format with a tensor-wide scale takes two launches: partial_amax, then
// quantize_blocks, in which every warp reduces the partial maxima for itself.
//
// A NaN or an infinity makes all the values that share its scale NaN, if they lie within one row. A scale that covers
// several rows is taken from the finite values alone, and only that element becomes NaN.
#include "quant/scaling.cuh"
#include "quant/spans.cuh"

constexpr int SPAN = 16;
constexpr int MAX_PARTIALS = 128;

using Values = Floats<SPAN>;

struct Params {
  Source x;
  Target data, scale, zero_point;  // a row of swizzled scales is those of a whole matrix
  Target global_scale;             // a row for each matrix
  float* partials;
  Problem problem;
  int partial_count;       // of each matrix
  int group_size, groups;  // in the integer formats: the most values that share a scale, and the scales of a row
  int swizzled_tiles;      // side by side in swizzled scales; 0 for plain scales
  int padded_rows;         // of swizzled scales
};

template <int COUNT>
DEVICE Input<COUNT> wait_for_input(const Params& p, const Array<Span, COUNT>& spans) {
  const auto input = locate(p.x, spans, p.problem.aligned);
  if (blockIdx.x < p.problem.prefetching_blocks) prefetch<SPAN>(input);
  griddep_wait();
  griddep_launch_dependents();
  return input;
}

DEVICE void store_elements(E4m3, const Params& p, const Span& span, const Values& scaled) {
  store_codes<8>(p.data, span, encode_e4m3(scaled), p.problem.aligned);
}

DEVICE void store_elements(E2m1, const Params& p, const Span& span, const Values& scaled) {
  store_codes<4>(p.data, span, encode_e2m1(scaled), p.problem.aligned);
}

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

DEVICE float tensor_amax(const Params& p) {
  float amax = 0.f;
#pragma unroll
  for (int first = 0; first < MAX_PARTIALS; first += 32) {
    amax = fmaxf(amax, own_partials(p)[min(first + int(threadIdx.x % 32), p.partial_count - 1)]);
  }
  return lanes_amax<32>(amax);
}

DEVICE void store_global_scale(const Params& p, float scale) {
  if (blockIdx.x == 0 && threadIdx.x == 0) store_scale(p.global_scale, blockIdx.y, 0, scale);
}

// The quantisers of quantize_blocks, one a format. A thread constructs one, and then calls `quantize` on each of its
// spans. Both may shuffle, so whole warps call them.
struct Fp8Tensor {
  float multiplier;

  DEVICE Fp8Tensor(const Params& p) : multiplier(fp8_multiplier(tensor_amax(p))) {
    store_global_scale(p, __frcp_rn(multiplier));
  }

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    store_elements(E4m3{}, p, span, times(infinities_to_nan(values), multiplier));
  }
};

struct Fp8Block {
  DEVICE Fp8Block(const Params&) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    store_fp8_segment(p.data, p.scale, span, values, false, p.problem.aligned);
  }
};

// Fp8Block for the tokens of a product with packed weights. Its scales are transposed, since a warp of the GEMM copies
// one block's scales of 32 tokens at a time.
struct Fp8TokenBlock {
  DEVICE Fp8TokenBlock(const Params&) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    store_fp8_segment<true>(p.data, p.scale, span, AsPacked::arrange(values), false, p.problem.aligned);
  }
};

template <class Element>
struct Mx {
  static constexpr int BLOCK = 32;

  DEVICE Mx(const Params&) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    const float amax = lanes_amax<BLOCK / SPAN>(amax_of(values));
    // ceil(log2(amax / LARGEST)), exactly: any excess of one mantissa over the other carries into the exponent.
    const int exponent = max((__float_as_int(amax) - __float_as_int(Element::LARGEST) + 0x7FFFFF) >> 23, -127);
    const bool finite = amax <= LARGEST_FLOAT;
    store_elements(Element{}, p, span, times(values, __uint_as_float(finite ? (127 - exponent) << 23 : NAN_BITS)));
    store_scale_byte<BLOCK>(p, span, finite ? exponent + 127 : 255);
  }
};

struct Nvfp4 {
  float global;

  // The lower bound keeps the remainders in `quantize` from underflow, and gives a tensor of zeros a usable scale.
  DEVICE Nvfp4(const Params& p) : global(fmaxf(__fdiv_rn(tensor_amax(p), E2m1::LARGEST * E4m3::LARGEST), 0x1p-90f)) {
    store_global_scale(p, global);
  }

  DEVICE void quantize(const Params& p, const Span& span, Values values) const {
    const float amax = infinity_to_nan(amax_of(values));
    const float unit = __fmul_rn(E2m1::LARGEST, global);
    const u32 code = E4m3::pack(max_nan(__fdiv_rn(amax == 0.f ? unit : amax, unit), 0x1p-9f), 0.f);
    const float step = __fmul_rn(Fp16::unpack(E4m3::to_fp16(code)).x, global), inverse = __frcp_rn(step);
    // 16-bit inputs often land on e2m1's ties, where a product with the inverse rounds either way. One correction by
    // the exact remainder gives the true quotient.
#pragma unroll
    for (float& value : values) {
      const float estimate = __fmul_rn(value, inverse);
      value = __fmaf_rn(-__fmaf_rn(estimate, step, -value), inverse, estimate);
    }
    store_elements(E2m1{}, p, span, values);
    store_scale_byte<SPAN>(p, span, code);
  }
};

// How far some values reach from zero, or NaN. With one side, `above` is their amax and `below` is not used.
template <bool TWO_SIDES>
struct Reach {
  float below = 0.f, above = 0.f;

  DEVICE void include(const Values& values) {
    if constexpr (TWO_SIDES) {
#pragma unroll
      for (int i = 0; i < SPAN; ++i) below = max_nan(below, -values[i]), above = max_nan(above, values[i]);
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

  DEVICE Fp8Row(const Params&, Reach<false> reach) : multiplier(fp8_multiplier(reach.above)) {}

  DEVICE void quantize(const Params& p, const Span& span, const Values& values) const {
    store_elements(E4m3{}, p, span, Order::arrange(times(values, multiplier)));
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
    store_codes<4>(p.data, span, codes, p.problem.aligned);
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

// Such a rule as a quantiser of quantize_blocks, for groups of 32, 64 or 128 values, or a whole row of at most 128.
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

template <class Quantizer, int ROWS>
__global__ void __launch_bounds__(512) quantize_blocks(const __grid_constant__ Params p) {
  const auto spans = own_spans<SPAN, ROWS>(p.problem);
  const auto input = wait_for_input(p, spans);
  const auto values = load_values<SPAN>(input);
  const Quantizer quantizer(p);
#pragma unroll
  for (int i = 0; i < ROWS; ++i) quantizer.quantize(p, spans[i], values[i]);
}

// One thread block for each row, or each group of more than 128 values. What the registers cannot hold is read twice:
// for the scale, and to quantise.
// 64 registers allow a block of 1024 threads, and 56 leave an SM room for four more warps.
template <class Rule, int SPANS>
__global__ void __maxnreg__(Rule::WHOLE_ROW ? 56 : 64) quantize_rows(const __grid_constant__ Params p) {
  const u32 row = Rule::WHOLE_ROW ? blockIdx.x : blockIdx.x / p.groups;
  const u32 group = Rule::WHOLE_ROW ? 0 : blockIdx.x % p.groups, start = group * p.group_size;
  const u32 step = blockDim.x * SPAN, first = start + threadIdx.x * SPAN, rest = first + SPANS * step;
  Problem problem = p.problem;  // its rows end where the group does
  if constexpr (!Rule::WHOLE_ROW) problem.columns = min(u32(problem.columns), start + p.group_size);
  Array<Span, SPANS> spans;
#pragma unroll
  for (int i = 0; i < SPANS; ++i) spans[i] = span_at(problem, row, first + i * step);
  const auto load_at = [&](u32 column) {
    return load_values<SPAN>(locate<1>(p.x, {span_at(problem, row, column)}, problem.aligned))[0];
  };
  const auto input = wait_for_input(p, spans);

  Reach<Rule::TWO_SIDES> reach;
#pragma unroll 1
  for (u32 column = rest; column < problem.columns; column += step) reach.include(load_at(column));
  const auto values = load_values<SPAN>(input);
#pragma unroll
  for (int i = 0; i < SPANS; ++i) reach.include(values[i]);
  reach.include_thread_block();
  const Rule rule(p, reach);

#pragma unroll
  for (int i = 0; i < SPANS; ++i) rule.quantize(p, spans[i], values[i]);
#pragma unroll 1
  for (u32 column = rest; column < problem.columns; column += step) {
    rule.quantize(p, span_at(problem, row, column), load_at(column));
  }
  if (threadIdx.x == 0) rule.store_scales(p, spans[0].row, group);
}

// One scale, and one thread block, for each tile of 128 x 128.
template <int THREADS>
__global__ void __launch_bounds__(THREADS, 2) quantize_tiles(const __grid_constant__ Params p) {
  constexpr int LANES = SEGMENT / SPAN, ROWS = 128 * LANES / THREADS;
  const u32 down = blockIdx.x / p.problem.segments, across = blockIdx.x % p.problem.segments;
  const auto spans = stacked_spans<ROWS>(p.problem, down * 128 + threadIdx.x / LANES * ROWS,
                                         across * SEGMENT + threadIdx.x % LANES * SPAN);
  const auto input = wait_for_input(p, spans);
  const auto values = load_values<SPAN>(input);
  const float multiplier = fp8_multiplier(cta_amax(finite_amax(values)));
#pragma unroll
  for (int i = 0; i < ROWS; ++i) store_elements(E4m3{}, p, spans[i], times(infinities_to_nan(values[i]), multiplier));
  const u32 tiles_above = blockIdx.y * ceil_div(u32(p.problem.rows), 128) + down;
  if (threadIdx.x == 0) store_scale(p.scale, tiles_above, across, __frcp_rn(multiplier));
}

// Each thread block writes the amax of the finite values in its chunks of x. The chunks are taken last to first: the
// end of x is what the kernel that wrote it left in L2, and the start is what the next launch reads first.
template <int THREADS, int ROWS>
__global__ void __launch_bounds__(THREADS) partial_amax(const __grid_constant__ Params p) {
  const u32 groups = ceil_div(u32(p.problem.rows), ROWS) * p.problem.segments;
  const int chunks = ceil_div(groups, THREADS * SPAN / SEGMENT);
  griddep_wait();
  griddep_launch_dependents();
  float amax = 0.f;
#pragma unroll 1
  for (int chunk = chunks - 1 - int(blockIdx.x); chunk >= 0; chunk -= gridDim.x) {
    const auto spans = own_spans<SPAN, ROWS>(p.problem, chunk);
    amax = fmaxf(amax, finite_amax(load_values<SPAN>(locate(p.x, spans, p.problem.aligned))));
  }
  amax = cta_amax(amax);
  if (threadIdx.x == 0) own_partials(p)[blockIdx.x] = amax;
}

// out = element * its block's scale * the global scale, in fp32, for every format. A thread owns four adjacent values
// in each of four rows, so that a warp stores whole cache lines. The formats are run-time values: the kernel is bound
// by its stores, so the branches cost nothing.
#include "quant/spans.cuh"

constexpr int SPAN = 4, ROWS = 4;

enum ElementType { ELEMENT_E4M3, ELEMENT_E5M2, ELEMENT_E2M1, ELEMENT_INTEGER };
enum ScaleType { SCALE_FP32, SCALE_E8M0, SCALE_E4M3, SCALE_BF16, SCALE_FP16 };

struct Params {
  Source data, scale;  // their types are an ElementType and a ScaleType
  Target zero_point;   // of integers; null means 8
  Target out;
  const float* global_scale;  // one for each matrix; null means 1
  i64 scale_matrix_bytes;     // from one matrix's scales to the next one's
  Problem problem;
  int row_shift;        // log2 of the rows that share a scale
  int block_columns;    // that share a scale
  int swizzled_tiles;   // side by side in swizzled scales; 0 for plain scales
  int has_row_factors;  // whether global_scale has one for each row instead
};

DEVICE u32 load_codes(const Params& p, const Span& span) {
  const bool packed = p.data.type >= ELEMENT_E2M1;
  const u8* bytes = p.data.data + span.row * p.data.stride_bytes + (span.column >> packed);
  if (p.problem.aligned) return packed ? *reinterpret_cast<const u16*>(bytes) : *reinterpret_cast<const u32*>(bytes);
  u32 codes = 0;
#pragma unroll
  for (int i = 0; i < SPAN; ++i) {
    if (i << packed < min(span.count, SPAN)) codes |= u32(bytes[i]) << 8 * i;
  }
  return codes;
}

DEVICE u32 load_scale(const Params& p, const Span& span, u32 block) {
  const u32 row = (span.row - first_row(p.problem)) >> p.row_shift;
  const u8* bytes = p.scale.data + blockIdx.y * p.scale_matrix_bytes;
  if (p.swizzled_tiles) return bytes[swizzled_offset(row, block, p.swizzled_tiles)];
  bytes += row * p.scale.stride_bytes;
  if (p.scale.type == SCALE_FP32) return reinterpret_cast<const u32*>(bytes)[block];
  return p.scale.type >= SCALE_BF16 ? reinterpret_cast<const u16*>(bytes)[block] : bytes[block];
}

DEVICE float decode_scale(u32 bits, int type) {
  if (type == SCALE_FP32) return __uint_as_float(bits);
  if (type >= SCALE_BF16) return (type == SCALE_BF16 ? Bf16::unpack(bits) : Fp16::unpack(bits)).x;
  return type == SCALE_E8M0 ? E8m0::to_float(bits) : Fp16::unpack(E4m3::to_fp16(bits)).x;
}

template <class Fp8>
DEVICE Floats<SPAN> decode_fp8(u32 codes) {
  const float2 low = Fp16::unpack(Fp8::to_fp16(codes)), high = Fp16::unpack(Fp8::to_fp16(codes >> 16));
  return {low.x, low.y, high.x, high.y};
}

DEVICE Floats<SPAN> decode(u32 codes, int type, u32 zero) {
  if (type == ELEMENT_E4M3) return decode_fp8<E4m3>(codes);
  if (type == ELEMENT_E5M2) return decode_fp8<E5m2>(codes);
  if (type == ELEMENT_INTEGER) {
    const auto integer = [&](int i) { return float(int((codes >> 4 * i & 15) - zero)); };
    return {integer(0), integer(1), integer(2), integer(3)};
  }
  const Words<4> pairs = E2m1::to_fp16(codes);
  const auto value = [&](int i) { return Fp16::unpack(pairs[i]).x * E2m1::FP16_FACTOR; };
  return {value(0), value(1), value(2), value(3)};
}

__global__ void __launch_bounds__(256) dequantize(const __grid_constant__ Params p) {
  const auto spans = own_spans<SPAN, ROWS>(p.problem);
  const u32 block = spans[0].column / p.block_columns;
  griddep_wait();
  griddep_launch_dependents();

  Words<ROWS> codes = {}, scales = {}, zeros = {8, 8, 8, 8};
  Floats<ROWS> factors = {1.f, 1.f, 1.f, 1.f};
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    if (spans[i].count > 0) codes[i] = load_codes(p, spans[i]), scales[i] = load_scale(p, spans[i], block);
  }
  if (p.zero_point.data) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (spans[i].count > 0) zeros[i] = p.zero_point.data[spans[i].row * p.zero_point.stride_bytes + block];
    }
  } else if (p.global_scale) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      if (spans[i].count > 0) factors[i] = p.global_scale[p.has_row_factors ? spans[i].row : blockIdx.y];
    }
  }
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    if (spans[i].count <= 0) return;
    const float scale = decode_scale(scales[i], p.scale.type);
    Floats<SPAN> values = decode(codes[i], p.data.type, zeros[i]);
    // Only NVFP4 has a global scale, and there value * scale is exact. So every format rounds once.
#pragma unroll
    for (float& value : values) value = value * scale * factors[i];
    float* out = reinterpret_cast<float*>(p.out.data + spans[i].row * p.out.stride_bytes) + spans[i].column;
    if (p.problem.aligned) {
      *reinterpret_cast<float4*>(out) = {values[0], values[1], values[2], values[3]};
    } else {
#pragma unroll
      for (int j = 0; j < SPAN; ++j) {
        if (j < spans[i].count) out[j] = values[j];
      }
    }
  }
}

// out[m, n] = alpha * scale_m[m] * scale_n[n] * sum + bias[n] + beta * addend[m, n], in fp32 with one rounding.
// Each term but the sum may be absent. Loads are apart from their use, so that a kernel can hide their latency.
#pragma once
#include "gemm/scales.cuh"

enum ValueType { BF16, FP16, FP32, E4M3, E5M2, ANY_TYPE };

// Offsets and strides count bytes.
struct Vector {
  const u8* data;
  int offset, stride;
};

struct Epilogue {
  u8* out;
  const u8* addend;  // of the output's type
  int out_stride, addend_stride;
  Vector scale_m, scale_n, bias;
  int out_type, bias_type;
  float alpha, beta;
  int by_fours;  // whether N, and the rows of out and addend, are aligned to four values
};

// The same epilogue, with what the operands' formats imply spelled out, so that the compiler leaves the rest out.
// It is not for gemm_tiled.cu, whose dense kernel also stands in for every format where K is 0.
template <class A, class B, class Scale>
DEVICE Epilogue settle(Epilogue e) {
  if constexpr (A::BITS == 16 && SAME<Scale, NoScale>) {
    e.out_type = SAME<A, Fp16> ? FP16 : BF16, e.addend = nullptr, e.alpha = 1.f, e.beta = 0.f;
    if (SAME<A, B>) e.scale_n = {}, e.bias_type = e.out_type;
    if (!SAME<A, B>) e.scale_m = {}, e.bias_type = FP32;
  }
  if (!SAME<Scale, NoScale> && !Scale::MICRO) e.scale_m = e.scale_n = {};
  return e;
}

DEVICE const u8* entry(const Vector& v, int i) { return v.data + v.offset + i64(i) * v.stride; }

DEVICE float load_scale(const Vector& v, int i) { return v.data ? *reinterpret_cast<const float*>(entry(v, i)) : 1.f; }

DEVICE int size_log2(int type) { return type == FP32 ? 2 : type < FP32; }

DEVICE u32 load_bits(const u8* address, int type) {
  return type == FP32 ? *reinterpret_cast<const u32*>(address) : *reinterpret_cast<const u16*>(address);
}

DEVICE float bits_to_float(u32 bits, int type) {
  return type == FP16 ? Fp16::unpack(bits).x : __uint_as_float(type == BF16 ? bits << 16 : bits);
}

// What depends on n alone, for COUNT adjacent columns.
template <int COUNT>
struct ColumnTerms {
  Floats<COUNT> scales;
  Words<COUNT> biases;
};

template <int COUNT>
DEVICE ColumnTerms<COUNT> load_column_terms(const Epilogue& e, int n, int n_end) {
  ColumnTerms<COUNT> terms;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const int column = min(n + i, n_end - 1);
    terms.scales[i] = load_scale(e.scale_n, column);
    terms.biases[i] = e.bias.data ? load_bits(entry(e.bias, column), e.bias_type) : 0;
  }
  return terms;
}

// The rest, for one or four adjacent outputs of row m. The first of them must exist.
// A TYPE other than ANY_TYPE is the caller's word that the output has that type and goes by fours.
template <int COUNT, int TYPE = ANY_TYPE>
struct Outputs {
  float scale;
  Words<COUNT> addends;  // as they lie in memory

  DEVICE void load(const Epilogue& e, int m, int n, int n_end) {
    scale = load_scale(e.scale_m, m), addends = {};
    if (!e.addend) return;
    const u8* source = e.addend + i64(m) * e.addend_stride + (i64(n) << size_log2(type(e)));
    if constexpr (COUNT == 1) {
      addends[0] = load_bits(source, type(e));
    } else if (!by_fours(e)) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        if (n + i < n_end && type(e) == FP32) addends[i] = load_bits(source + 4 * i, FP32);
        if (n + i < n_end && type(e) != FP32) addends[i / 2] |= load_bits(source + 2 * i, BF16) << i % 2 * 16;
      }
    } else if (type(e) == FP32) {
      const uint4 four = *reinterpret_cast<const uint4*>(source);
      addends[0] = four.x, addends[1] = four.y, addends[2] = four.z, addends[3] = four.w;
    } else {
      const uint2 pairs = *reinterpret_cast<const uint2*>(source);
      addends[0] = pairs.x, addends[1] = pairs.y;
    }
  }

  DEVICE void store(const Epilogue& e, const ColumnTerms<COUNT>& columns, int m, int n, int n_end,
                    const Floats<COUNT>& sums) const {
    Floats<4> v{};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      v[i] = fmaf(sums[i] * scale, e.alpha * columns.scales[i], bits_to_float(columns.biases[i], e.bias_type));
    }
    u8* row = e.out + i64(m) * e.out_stride;
    if (type(e) == BF16) {
      write<u16, uint2>(e, row, n, n_end, add_pairs<Bf16>(e, v));
    } else if (type(e) == FP16) {
      write<u16, uint2>(e, row, n, n_end, add_pairs<Fp16>(e, v));
    } else if (type(e) == FP32) {
      Words<4> bits{};
#pragma unroll
      for (int i = 0; i < COUNT; ++i) bits[i] = __float_as_uint(fmaf(e.beta, __uint_as_float(addends[i]), v[i]));
      write<u32, uint4>(e, row, n, n_end, bits);
    } else {  // FP8 never has an addend
      const auto pack = [&](int i) {
        return type(e) == E4M3 ? E4m3::pack(v[i], v[i + 1]) : E5m2::pack(v[i], v[i + 1]);
      };
      write<u8, u32>(e, row, n, n_end, {pack(0) | pack(2) << 16});
    }
  }

 private:
  static DEVICE int type(const Epilogue& e) { return TYPE == ANY_TYPE ? e.out_type : TYPE; }
  static DEVICE bool by_fours(const Epilogue& e) { return TYPE != ANY_TYPE || e.by_fours; }

  template <class Half>
  DEVICE Words<4> add_pairs(const Epilogue& e, const Floats<4>& v) const {
    Words<4> bits{};
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
      const float2 addend = Half::unpack(addends[i / 2]);
      bits[i / 2] = Half::pack(fmaf(e.beta, addend.x, v[i]), fmaf(e.beta, addend.y, v[i + 1]));
    }
    return bits;
  }

  template <class One, class Four>
  static DEVICE void write(const Epilogue& e, u8* row, int n, int n_end, const Words<4>& bits) {
    One* place = reinterpret_cast<One*>(row) + n;
    if (COUNT == 4 && by_fours(e)) {
      const uint4 vector = {bits[0], bits[1], bits[2], bits[3]};
      *reinterpret_cast<Four*>(place) = reinterpret_cast<const Four&>(vector);
      return;
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (i == 0 || n + i < n_end) place[i] = bits[i * sizeof(One) / 4] >> i * sizeof(One) % 4 * 8;
    }
  }
};

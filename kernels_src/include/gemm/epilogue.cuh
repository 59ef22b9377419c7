// out[m, n] = alpha * scale_m[m] * scale_n[n] * sum + bias[n] + beta * addend[m, n], in fp32 with one rounding.
// Any term but the sum may be absent; with no addend, beta is -0. Every GEMM's epilogue takes the same steps in the
// same order, so equal sums give equal bits. The terms load in a step of their own, whose latency a kernel can hide.
//
// With a gate, the values of weight rows n and up_row + n make output n, between the bias and the addend.
#pragma once
#include "gemm/scales.cuh"
#include "ptx/approx.cuh"

enum ValueType { BF16, FP16, FP32, E4M3, E5M2, ANY_TYPE };

// gate * sigmoid(gate * (linear + cubic * gate^2)) * (up + shift), after `limit` has bounded both.
struct Gate {
  int up_row;
  float linear, cubic, shift, limit;
};

// Whether `activate` may be PLAIN, which gives the same bits in half the instructions. No shift is a shift of -0.
DEVICE bool is_plain(const Gate& g) { return g.cubic == 0.f && g.shift == 0.f && g.limit > 0x1.FFFFFEp127f; }

template <bool PLAIN = false>
DEVICE float activate(const Gate& g, float gate, float up) {
  if (PLAIN) return __fmul_rn(gate * rcp_approx(1.f + ex2_approx(gate * (-LOG2_E * g.linear))), up);
  gate = min_nan(gate, g.limit), up = max_nan(min_nan(up, g.limit), -g.limit);
  const float exponent = gate * fmaf(fminf(gate * gate, 1e30f), -LOG2_E * g.cubic, -LOG2_E * g.linear);
  return __fmul_rn(gate * rcp_approx(1.f + ex2_approx(exponent)), up + g.shift);
}

// A gated kernel takes the weight rows in an order of its own: RUN gate rows, their RUN up rows, and so on. These turn
// a place in that order into the output's column and the weight's row. With RUN 0 there is no gate.
template <int RUN>
DEVICE int output_column(u32 place) {
  return RUN ? place >> 1 & ~u32(RUN - 1) | place & u32(RUN - 1) : place;
}

template <int RUN>
DEVICE int weight_row(const Gate& g, u32 place) {
  return output_column<RUN>(place) + (place & RUN ? g.up_row : 0);
}

struct Epilogue {
  u8* out;
  const u8* addend;  // of the output's type
  int out_stride, addend_stride;
  Vector scale_m, scale_n, bias;
  int out_type, bias_type;
  float alpha, beta;
  Gate gate;
  int vectorized;  // whether N and the rows of out and addend allow loads and stores of four values
};

// The epilogue terms that a kernel is compiled with; the host chooses them. OUT_TYPE and BIAS_TYPE each fix a type at
// compile time, or are ANY_TYPE to read it from the Epilogue. ADDEND covers beta, and with any OUT_TYPE alpha too.
template <bool SCALE_M, bool SCALE_N, bool ADDEND, int OUT_TYPE_, int BIAS_TYPE, bool GATED_ = false>
struct Terms {
  static constexpr int OUT_TYPE = OUT_TYPE_;
  static constexpr bool GATED = GATED_;

  // The same epilogue with constants in place of the other terms, so that the compiler leaves their code out.
  static DEVICE Epilogue only(Epilogue e) {
    if (!SCALE_M) e.scale_m = {};
    if (!SCALE_N) e.scale_n = {};
    if (!ADDEND) e.addend = nullptr, e.alpha = 1.f, e.beta = -0.f;
    if (OUT_TYPE != ANY_TYPE) e.out_type = OUT_TYPE, e.alpha = 1.f;
    if (BIAS_TYPE != ANY_TYPE) e.bias_type = BIAS_TYPE;
    return e;
  }
};

DEVICE float load_scale(const Vector& v, int i) { return v.data ? *reinterpret_cast<const float*>(entry(v, i)) : 1.f; }

// log2 of the bytes of an addend's element, which is never FP8.
DEVICE int size_log2(int type) { return type == FP32 ? 2 : 1; }

DEVICE const u8* addend_at(const Epilogue& e, int m, int n) {
  return e.addend + i64(m) * e.addend_stride + (i64(n) << size_log2(e.out_type));
}

// alpha * scale_m, split into `main` * `rest`, where `rest` is 1 unless the product is beyond fp32's range.
// An output is (sum * rest) * (main * scale_n). The scales are multiplied first, so that a huge one and a tiny one
// cancel before either can overflow a sum.
struct RowFactor {
  float main, rest = 1.f;

  DEVICE RowFactor(float alpha, float scale_m) : main(alpha * scale_m) {
    if (alpha == 1.f || (fabsf(main) >= 0x1p-126f && fabsf(main) <= 0x1.FFFFFEp127f)) return;
    // The product is beyond fp32's range, so the more extreme of the two is left for scale_n to cancel.
    const bool alpha_is_extreme = (fabsf(alpha) > fabsf(scale_m)) == (fabsf(main) > 1.f);
    main = alpha_is_extreme ? alpha : scale_m, rest = alpha_is_extreme ? scale_m : alpha;
  }
};

// The bits of -0, which stands in for an absent bias: adding it changes nothing, not even the sign of a zero.
DEVICE u32 no_bias(int type) { return type == FP32 ? 0x80000000 : 0x80008000; }

DEVICE u32 load_bits(const u8* address, int type) {
  return type == FP32 ? *reinterpret_cast<const u32*>(address) : *reinterpret_cast<const u16*>(address);
}

DEVICE float bits_to_float(u32 bits, int type) {
  return type == FP16 ? Fp16::unpack(bits).x : __uint_as_float(type == BF16 ? bits << 16 : bits);
}

// The terms that depend on the column alone, scale_n and the bias, for COUNT adjacent columns.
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
    terms.biases[i] = e.bias.data ? load_bits(entry(e.bias, column), e.bias_type) : no_bias(e.bias_type);
  }
  return terms;
}

// The same for the weight rows that make outputs n onwards, of `n_end`.
template <int COUNT, int PARTS>
DEVICE Array<ColumnTerms<COUNT>, PARTS> load_part_terms(const Epilogue& e, int n, int n_end) {
  Array<ColumnTerms<COUNT>, PARTS> terms;
#pragma unroll
  for (int i = 0; i < PARTS; ++i)
    terms[i] = load_column_terms<COUNT>(e, n + i * e.gate.up_row, n_end + i * e.gate.up_row);
  return terms;
}

// One or four adjacent outputs of row m, with the terms that depend on the row: scale_m and the addend. The first
// output must lie within the matrix. With a TYPE other than ANY_TYPE, the caller promises that the output has that type
// and that `vectorized` holds.
template <int COUNT, int TYPE = ANY_TYPE>
struct Outputs {
  float scale;
  Words<COUNT> addends;  // raw bits, so four 16-bit values fill two words

  DEVICE void load(const Epilogue& e, int m, int n, int n_end) {
    scale = load_scale(e.scale_m, m), addends = {};
    if (!e.addend) return;
    const u8* source = e.addend + i64(m) * e.addend_stride + (i64(n) << size_log2(type(e)));
    if constexpr (COUNT == 1) {
      addends[0] = load_bits(source, type(e));
    } else if (!vectorized(e)) {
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

  // The sums under their scales, plus their biases.
  DEVICE Floats<4> values(const Epilogue& e, const ColumnTerms<COUNT>& columns, const Floats<COUNT>& sums) const {
    const RowFactor factor(e.alpha, scale);
    Floats<4> v{};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      v[i] =
          fmaf(sums[i] * factor.rest, factor.main * columns.scales[i], bits_to_float(columns.biases[i], e.bias_type));
    }
    return v;
  }

  static DEVICE Floats<4> activated(const Epilogue& e, const Floats<4>& gates, const Floats<4>& ups) {
    Floats<4> v{};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) v[i] = activate(e.gate, gates[i], ups[i]);
    return v;
  }

  // From the sums of the outputs' weight rows: one part, or with a gate two.
  template <int PARTS>
  DEVICE void store(const Epilogue& e, const Array<ColumnTerms<COUNT>, PARTS>& columns, int m, int n, int n_end,
                    const Array<Floats<COUNT>, PARTS>& sums) const {
    const Floats<4> v = values(e, columns[0], sums[0]);
    store(e, m, n, n_end, PARTS == 2 ? activated(e, v, values(e, columns[PARTS - 1], sums[PARTS - 1])) : v);
  }

  DEVICE void store(const Epilogue& e, int m, int n, int n_end, const Floats<4>& v) const {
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
  static DEVICE bool vectorized(const Epilogue& e) { return TYPE != ANY_TYPE || e.vectorized; }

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
    if (COUNT == 4 && vectorized(e)) {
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

// Leaves four adjacent sums for gemm/sum.cu, which applies the epilogue. With a gate, the up rows' start at n_end / 2.
DEVICE void store_in_plane(float* planes, int plane, int m_end, int n_end, int m, int n, const Floats<4>& sums) {
  const i64 quad = (i64(plane) * m_end + m) * ceil_div(n_end, 4) + n / 4;
  reinterpret_cast<float4*>(planes)[quad] = {sums[0], sums[1], sums[2], sums[3]};
}

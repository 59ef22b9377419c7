// How the quantisers share a matrix among threads. A span is the N adjacent values of a row that one thread owns. A
// segment is 128 adjacent values of a row, owned by 128 / N adjacent lanes. Spans load and store as vectors if the host
// found everything aligned, and else one element at a time.
//
// The grid's y counts the matrices of a stack. Their rows are evenly spaced, so a span's row is one of the whole stack.
#pragma once
#include "formats.cuh"

constexpr int SEGMENT = 128;

enum SourceType { SOURCE_BF16, SOURCE_FP16, SOURCE_FP32 };

DEVICE u32 source_itemsize(int type) { return type == SOURCE_FP32 ? 4 : 2; }

struct Source {
  const u8* data;
  i64 stride_bytes;
  int type;
};

struct Target {
  u8* data;
  i64 stride_bytes;
};

struct Span {
  u32 row, column;
  int count;  // the values from here to the row's end; 0 or less outside the matrix
};

struct Problem {
  int rows, columns;       // of one matrix
  int segments;            // in a row
  int aligned;             // whether every span is whole, and aligned for vectors in the input and the output
  int prefetching_blocks;  // how many of the first blocks prefetch their input into L2 before the PDL wait
};

DEVICE u32 first_row(const Problem& problem) { return blockIdx.y * problem.rows; }

// `row` counts from the start of this block's matrix.
DEVICE Span span_at(const Problem& problem, u32 row, u32 column) {
  return {first_row(problem) + row, column, row < problem.rows ? int(problem.columns - column) : 0};
}

template <int ROWS>
DEVICE Array<Span, ROWS> stacked_spans(const Problem& problem, u32 row, u32 column) {
  Array<Span, ROWS> spans;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) spans[i] = span_at(problem, row + i, column);
  return spans;
}

// This thread's spans: the same columns of ROWS adjacent rows. Segments are numbered on from row to row, so short rows
// leave no warp idle.
template <int N, int ROWS>
DEVICE Array<Span, ROWS> own_spans(const Problem& problem, u32 block = blockIdx.x) {
  constexpr u32 LANES = SEGMENT / N;
  const u32 group = block * (blockDim.x / LANES) + threadIdx.x / LANES;
  const u32 column = group % problem.segments * SEGMENT + threadIdx.x % LANES * N;
  return stacked_spans<ROWS>(problem, group / problem.segments * ROWS, column);
}

template <int WORDS>
DEVICE Words<WORDS> load_vectors(const u8* address) {
  if constexpr (WORDS == 2) {
    const uint2 vector = *reinterpret_cast<const uint2*>(address);
    return {vector.x, vector.y};
  } else {
    Words<WORDS> words;
#pragma unroll
    for (int i = 0; i < WORDS; i += 4) {
      const uint4 vector = reinterpret_cast<const uint4*>(address)[i / 4];
      words[i] = vector.x, words[i + 1] = vector.y, words[i + 2] = vector.z, words[i + 3] = vector.w;
    }
    return words;
  }
}

DEVICE void store_vector(u8* address, const Words<1>& w) { *reinterpret_cast<u32*>(address) = w[0]; }
DEVICE void store_vector(u8* address, const Words<2>& w) { *reinterpret_cast<uint2*>(address) = {w[0], w[1]}; }
DEVICE void store_vector(u8* address, const Words<4>& w) {
  *reinterpret_cast<uint4*>(address) = {w[0], w[1], w[2], w[3]};
}

// Where a thread's spans lie in the input. It is worked out before griddep_wait, while the preceding kernel still runs.
template <int COUNT>
struct Input {
  const u8* addresses[COUNT];
  int counts[COUNT];
  int type;
  bool aligned;
};

template <int COUNT>
DEVICE Input<COUNT> locate(const Source& x, const Array<Span, COUNT>& spans, bool aligned) {
  Input<COUNT> input = {{}, {}, x.type, aligned};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    input.addresses[i] = x.data + spans[i].row * x.stride_bytes + u64(spans[i].column) * source_itemsize(x.type);
    input.counts[i] = spans[i].count;
  }
  return input;
}

// L2 is coherent, so a prefetch may come before griddep_wait: a later load still sees the preceding kernel's writes.
template <int N, int COUNT>
DEVICE void prefetch(const Input<COUNT>& input) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (input.counts[i] > 0) prefetch_line(input.addresses[i], N * source_itemsize(input.type));
  }
}

// The bits of N elements of type T from each span, with zeros for what lies outside the matrix.
template <class T, int N, int COUNT, int WORDS = N * sizeof(T) / 4>
DEVICE Array<Words<WORDS>, COUNT> load_bits(const Input<COUNT>& input) {
  Array<Words<WORDS>, COUNT> bits = {};
  if (input.aligned) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (input.counts[i] > 0) bits[i] = load_vectors<WORDS>(input.addresses[i]);
    }
    return bits;
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const T* elements = reinterpret_cast<const T*>(input.addresses[i]);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (j < input.counts[i]) bits[i][j * sizeof(T) / 4] |= u32(elements[j]) << j * sizeof(T) % 4 * 8;
    }
  }
  return bits;
}

template <class Half, int PAIRS, int COUNT>
DEVICE Array<Floats<2 * PAIRS>, COUNT> unpack_spans(const Array<Words<PAIRS>, COUNT>& pairs) {
  Array<Floats<2 * PAIRS>, COUNT> values;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
#pragma unroll
    for (int j = 0; j < PAIRS; ++j) {
      const float2 pair = Half::unpack(pairs[i][j]);
      values[i][2 * j] = pair.x, values[i][2 * j + 1] = pair.y;
    }
  }
  return values;
}

// Loads 16-bit input as floats. It takes all of a thread's spans at once, so that every load is in flight before the
// first value is needed.
template <int N, int COUNT>
DEVICE Array<Floats<N>, COUNT> load_halves(const Input<COUNT>& input) {
  const auto pairs = load_bits<u16, N>(input);
  return input.type == SOURCE_BF16 ? unpack_spans<Bf16>(pairs) : unpack_spans<Fp16>(pairs);
}

template <int N, int COUNT>
DEVICE Array<Floats<N>, COUNT> load_values(const Input<COUNT>& input) {
  if (input.type != SOURCE_FP32) return load_halves<N>(input);
  const auto bits = load_bits<u32, N>(input);
  Array<Floats<N>, COUNT> values;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
#pragma unroll
    for (int j = 0; j < N; ++j) values[i][j] = __uint_as_float(bits[i][j]);
  }
  return values;
}

// Writes a span's codes of BITS bits each, but none past the row's end.
template <int BITS, int WORDS>
DEVICE void store_codes(const Target& out, const Span& span, const Words<WORDS>& codes, bool aligned) {
  constexpr int PER_BYTE = 8 / BITS;
  u8* bytes = out.data + span.row * out.stride_bytes + span.column / PER_BYTE;
  if (aligned) {
    if (span.count > 0) store_vector(bytes, codes);
    return;
  }
#pragma unroll
  for (int i = 0; i < 4 * WORDS; ++i) {
    if (i * PER_BYTE < span.count) bytes[i] = codes[i / 4] >> i % 4 * 8;
  }
}

template <class T>
DEVICE void store_scale(const Target& scale, u32 row, u32 block, T value) {
  reinterpret_cast<T*>(scale.data + row * scale.stride_bytes)[block] = value;
}

// The offset of a block's scale in the swizzled layout. That has tiles of 128 rows by 4 scales, `tiles` of them side by
// side.
DEVICE i64 swizzled_offset(u32 row, u32 block, int tiles) {
  return (i64(row / 128) * tiles + block / 4) * 512 + (row % 32 * 16 + row / 32 % 4 * 4 + block % 4);
}

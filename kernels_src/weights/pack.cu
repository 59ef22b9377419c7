// Packs a quantised weight [N, K], or a stack of them, into the layout that the GEMM kernels read, or unpacks it.
// nvkern/weights/description.py says where each region lies, and nvkern/reference/packing.py gives the same bytes.
//
// A thread block takes a strip of 16 rows. It first scans each row for its factor, and then moves the codes and the
// block scales. Rows past N and columns past K are packed as zeros.
#include "formats.cuh"

enum Type { FP32, BF16, FP16, BYTE };

// An array of the caller's, with its strides in bytes. `data` is null if there is none.
struct Plain {
  u8* data;
  i64 matrix_stride, row_stride, column_stride;
  int type;
};

// The bytes from a region's end to the next one's start
struct Gap {
  u8* start;
  int bytes;
};

struct Params {
  Plain data, scale, zeros, row_scale, bias;
  const int* given_order;
  u8* codes;
  u8* records;
  u32* factors;
  u32* row_scales;
  int* order;
  Gap after_codes, after_records, after_factors, after_row_scales;
  i64 strip_bytes;                  // of the codes
  i64 strip_stride, record_stride;  // of the records
  int factor_stride;                // in words. With 2, a row's bias follows its factor
  int n, k, matrix_strips;
  int blocks, record_blocks, record_rows;  // the block scales of a row, those in one record, and a record's rows
  int block_rows_log2;                     // of the rows that share a plain scale
  int top_bias;
};

constexpr int ROWS = 16, THREADS = 32 * ROWS;
constexpr u32 TOP_CODE = 254;
constexpr u32 ONE = 0x3F800000, INFINITE = 0x7F800000, QUIET_NAN = 0x7FC00000;

DEVICE int size_of(int type) { return type == FP32 ? 4 : type == BYTE ? 1 : 2; }

DEVICE u32 load(const u8* source, int bytes) {
  if (bytes == 1) return *source;
  return bytes == 2 ? *reinterpret_cast<const u16*>(source) : *reinterpret_cast<const u32*>(source);
}

DEVICE void store(u8* target, int bytes, u32 bits) {
  if (bytes == 1) *target = bits;
  if (bytes == 2) *reinterpret_cast<u16*>(target) = bits;
  if (bytes == 4) *reinterpret_cast<u32*>(target) = bits;
}

// The fp32 bits of a scale. A byte is e8m0. A NaN keeps its payload, so that `narrowed` restores it.
DEVICE u32 widened(u32 bits, int type) {
  if (type == BYTE) return bits << 23 | u32(bits == 0 || bits == 255) << 22;
  if (type != FP16) return type == BF16 ? bits << 16 : bits;
  if ((bits & 0x7C00) == 0x7C00) return bits >> 15 << 31 | INFINITE | (bits & 0x3FF) << 13;
  return __float_as_uint(Fp16::unpack(bits).x);
}

DEVICE u32 narrowed(u32 wide, int type) {
  if (type != FP16) return wide >> (type == BYTE ? 23 : type == BF16 ? 16 : 0);
  if ((wide & INFINITE) == INFINITE) return wide >> 31 << 15 | 0x7C00 | (wide >> 13 & 0x3FF);
  return Fp16::pack(__uint_as_float(wide), 0.f);
}

// This block's rows, numbered from 0
struct Strip {
  i64 index, matrix;
  int first_row, rows;  // in its matrix, and how many of its own are not padding

  DEVICE Strip(const Params& p)
      : index(blockIdx.x),
        matrix(blockIdx.x / p.matrix_strips),
        first_row(blockIdx.x % p.matrix_strips * ROWS),
        rows(min(p.n - first_row, ROWS)) {}

  DEVICE u8* at(const Plain& array, int row, i64 column, int rows_log2 = 0) const {
    return array.data + matrix * array.matrix_stride + ((first_row + row) >> rows_log2) * array.row_stride +
           column * array.column_stride;
  }
};

// A cell of codes is 32 chunks of 16 bytes, and chunk (g, c) has a part of rows g and g + 8. The XOR puts the eight
// chunks of one c in different shared-memory banks.
DEVICE uint4& chunk(u8* cell, int g, int c) { return *reinterpret_cast<uint4*>(cell + 64 * g + 16 * (c ^ g / 2)); }

// Each layout's `move` takes a strip's codes from their plain rows to `packed`, or back.

// 4-bit codes. A cell is 64 columns. Nibble i + 4e of a chunk's word t is the code of row g + 8 (i / 2) and column
// 32 (i % 2) + 8c + 2t + e.
struct Nibbles {
  static constexpr bool ARE_E4M3 = false, PAIRS_ROWS = true;

  // Nibble i + 4e of word t, from nibble 2t + e of word i, or the reverse
  template <bool UNPACK>
  static DEVICE Words<4> shuffled(const Words<4>& from) {
    Words<4> to{};
#pragma unroll
    for (int index = 0; index < 32; ++index) {
      const int i = index / 8, t = index / 2 % 4, e = index % 2;
      const int plain = 4 * (2 * t + e), packed = 4 * (i + 4 * e);
      to[UNPACK ? i : t] |= UNPACK ? (from[t] >> packed & 15) << plain : (from[i] >> plain & 15) << packed;
    }
    return to;
  }

  template <bool UNPACK>
  static DEVICE void move(const Params& p, const Strip& strip, u8* packed, int warp, int lane) {
    const int g = lane / 4, c = lane % 4;
    for (int cell = warp; cell < ceil_div(p.k, 64); cell += THREADS / 32) {
      uint4& stored = chunk(packed + i64(cell) * 512, g, c);
      Words<4> words{};
      if (UNPACK) {
        const uint4 v = stored;
        words = shuffled<true>({v.x, v.y, v.z, v.w});
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = g + 8 * (i / 2), column = 64 * cell + 32 * (i % 2) + 8 * c;
        if (row >= strip.rows || column >= p.k) continue;
        u32& plain = *reinterpret_cast<u32*>(strip.at(p.data, row, 0) + column / 2);
        UNPACK ? plain = words[i] : words[i] = plain;
      }
      if (!UNPACK) {
        words = shuffled<false>(words);
        stored = {words[0], words[1], words[2], words[3]};
      }
    }
  }
};

// The 16-bit halves of two pairs of words, in turn
DEVICE uint4 zipped(uint2 a, uint2 b) {
  return {prmt(a.x, b.x, 0x5410), prmt(a.x, b.x, 0x7632), prmt(a.y, b.y, 0x5410), prmt(a.y, b.y, 0x7632)};
}

// Its inverse, which gives a and then b
DEVICE uint4 unzipped(uint4 v) {
  return {prmt(v.x, v.y, 0x5410), prmt(v.z, v.w, 0x5410), prmt(v.x, v.y, 0x7632), prmt(v.z, v.w, 0x7632)};
}

// e4m3 codes, row by row. Within each 16, byte 4t + 2h + e is column 8h + 2t + e.
struct Bytes {
  static constexpr bool ARE_E4M3 = true, PAIRS_ROWS = false;

  template <bool UNPACK>
  static DEVICE void move(const Params& p, const Strip& strip, u8* packed, int warp, int lane) {
    uint4* stored = reinterpret_cast<uint4*>(packed + i64(warp) * p.k);
    uint4* plain = reinterpret_cast<uint4*>(strip.at(p.data, warp, 0));
    const bool is_row = warp < strip.rows;
    for (int i = lane; i < p.k / 16; i += 32) {
      if (UNPACK && is_row) plain[i] = unzipped(stored[i]);
      if (!UNPACK) {
        uint4 v{};
        if (is_row) v = plain[i];
        stored[i] = zipped({v.x, v.y}, {v.z, v.w});
      }
    }
  }
};

// MXFP8. A cell is 32 columns, and its record follows it. A chunk has columns 8c to 8c + 7, two from each row in turn.
struct BytesAndScales {
  static constexpr bool ARE_E4M3 = true, PAIRS_ROWS = true;

  template <bool UNPACK>
  static DEVICE void move(const Params& p, const Strip& strip, u8* packed, int warp, int lane) {
    const int g = lane / 4, c = lane % 4;
    for (int cell = warp; cell < p.k / 32; cell += THREADS / 32) {
      uint4& stored = chunk(packed + i64(cell) * (512 + ROWS), g, c);
      uint2* upper = reinterpret_cast<uint2*>(strip.at(p.data, g, 0) + 32 * cell + 8 * c);
      uint2* lower = reinterpret_cast<uint2*>(strip.at(p.data, g + 8, 0) + 32 * cell + 8 * c);
      if (UNPACK) {
        const uint4 v = unzipped(stored);
        if (g < strip.rows) *upper = {v.x, v.y};
        if (g + 8 < strip.rows) *lower = {v.z, v.w};
      } else {
        uint2 a{}, b{};
        if (g < strip.rows) a = *upper;
        if (g + 8 < strip.rows) b = *lower;
        stored = zipped(a, b);
      }
    }
  }
};

// What a row's factor is. It is NaN if the row has a NaN code or scale that the GEMM kernels would decode to a number.
enum Factor {
  ROW_SCALE,  // the scale of the whole row or matrix
  TOP,        // 2^(top - top_bias), for a row whose largest e8m0 code is `top`. A NaN has `top` as its low byte
  MAGNITUDE,  // 2^-6 of the power of two under the row's largest finite scale, but at least 2^-126
};

template <class Layout, Factor KIND>
struct Format {
  using Codes = Layout;
  static constexpr Factor FACTOR = KIND;
  static constexpr bool WIDENS = SAME<Layout, Bytes>;  // whether block scales are stored as fp32
};

using Int4 = Format<Nibbles, MAGNITUDE>;
using Mxfp4 = Format<Nibbles, TOP>;
using Nvfp4 = Format<Nibbles, ROW_SCALE>;
using Mxfp8 = Format<BytesAndScales, TOP>;
using Fp8 = Format<Bytes, ROW_SCALE>;
using BlockFp8 = Format<Bytes, MAGNITUDE>;

// Finds NaN in four e4m3 codes at once: only its magnitude, 0x7F, carries into the byte's top bit when 1 is added.
DEVICE u32 nan_bits(u32 codes) { return (codes & 0x7F7F7F7F) + 0x01010101 & 0x80808080; }

// A warp scans one row that is not padding, and gives the bits of its factor.
template <class F>
DEVICE u32 factor_of(const Params& p, const Strip& strip, u32 row_scale, int row, int lane) {
  u32 largest = 0, nan = 0;
  for (int block = lane; block < p.blocks; block += 32) {
    u32 bits = load(strip.at(p.scale, row, block, p.block_rows_log2), size_of(p.scale.type));
    if (F::FACTOR == ROW_SCALE) nan |= nan_bits(bits);
    if (F::FACTOR == MAGNITUDE) bits = widened(bits, p.scale.type) & 0x7FFFFFFF;
    if (bits < INFINITE) largest = max(largest, bits);
  }
  for (int i = lane; F::Codes::ARE_E4M3 && i < p.k / 16; i += 32) {
    const uint4 v = reinterpret_cast<const uint4*>(strip.at(p.data, row, 0))[i];
    nan |= nan_bits(v.x) | nan_bits(v.y) | nan_bits(v.z) | nan_bits(v.w);
  }
  largest = __reduce_max_sync(~0u, largest);
  const bool has_nan = __any_sync(~0u, nan);
  if (F::FACTOR == TOP) {
    return has_nan || largest == 255 ? QUIET_NAN | largest : __float_as_uint(ldexpf(1.f, int(largest) - p.top_bias));
  }
  if (has_nan) return QUIET_NAN;
  return F::FACTOR == ROW_SCALE ? row_scale : largest == 0 ? ONE : (max(largest >> 23, 7u) - 6) << 23;
}

// A warp moves all that one row has once, and gives the bits of its factor.
template <class F, bool UNPACK>
DEVICE u32 move_row(const Params& p, const Strip& strip, int row, int lane) {
  const i64 index = strip.index * ROWS + row;
  const bool is_row = row < strip.rows, has_scale = F::FACTOR == ROW_SCALE && is_row;
  u32* factor = p.factors + index * p.factor_stride;
  u8* plain = strip.at(p.row_scale, row, 0);
  const int type = p.row_scale.type;
  if (UNPACK) {
    if (has_scale && lane == 0) store(plain, size_of(type), narrowed(p.row_scales[index], type));
    return *factor;
  }
  const u32 row_scale = has_scale ? widened(load(plain, size_of(type)), type) : 0;
  const u32 bits = is_row ? factor_of<F>(p, strip, row_scale, row, lane) : ONE;
  if (lane == 0) {
    *factor = bits;
    if (F::FACTOR == ROW_SCALE) p.row_scales[index] = row_scale;
    if (p.factor_stride == 2) {
      factor[1] = p.bias.data ? widened(load(strip.at(p.bias, row, 0), size_of(p.bias.type)), p.bias.type) : 0;
    }
  }
  return bits;
}

// A record has `record_blocks` scales for each of its rows, and then as many zero points. Where a strip's rows share
// their scale, it has four copies of that.
template <class F, bool UNPACK>
DEVICE void move_records(const Params& p, const Strip& strip, const u32* shifts) {
  const int type = p.scale.type, plain_bytes = size_of(type), stored_bytes = F::WIDENS ? 4 : plain_bytes;
  const int entries = ROWS * p.record_blocks;  // it divides THREADS, so a thread keeps its place in every record
  const int row = threadIdx.x % entries / p.record_blocks, within = threadIdx.x % p.record_blocks;
  const int place = (F::Codes::PAIRS_ROWS ? row % 8 * 2 + row / 8 : row % p.record_rows) * p.record_blocks + within;
  const bool is_copy = !UNPACK && p.record_rows < ROWS;
  if (is_copy && row >= p.record_rows) return;

  for (int index = threadIdx.x / entries; index < ceil_div(p.blocks, p.record_blocks); index += THREADS / entries) {
    const int block = index * p.record_blocks + within;
    const bool exists = block < p.blocks && (is_copy || row < strip.rows);
    u8* record = p.records + strip.index * p.strip_stride + index * p.record_stride;
    u8* stored = record + place * stored_bytes;
    u8* stored_zero = record + entries * stored_bytes + place;
    u8* plain = strip.at(p.scale, row, block, p.block_rows_log2);
    u8* plain_zero = strip.at(p.zeros, row, block);
    if (!UNPACK) {
      const u32 bits = exists ? load(plain, plain_bytes) : 0;
      store(stored, stored_bytes, !exists ? 0 : F::WIDENS ? widened(bits, type) : bits + shifts[row]);
      if (p.zeros.data) *stored_zero = exists ? *plain_zero : 0;
    } else if (exists) {
      const u32 bits = load(stored, stored_bytes);
      store(plain, plain_bytes, F::WIDENS ? narrowed(bits, type) : bits - shifts[row]);
      if (p.zeros.data) *plain_zero = *stored_zero;
    }
  }
}

DEVICE void clear(const Gap& gap) {
  if (threadIdx.x < gap.bytes) gap.start[threadIdx.x] = 0;
}

template <class F, bool UNPACK>
__global__ void __launch_bounds__(THREADS, 1) pack_weight(const __grid_constant__ Params p) {
  __shared__ u32 shifts[ROWS];  // what is added to a row's e8m0 codes, so that its largest is TOP_CODE
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Strip strip(p);
  griddep_wait();

  const u32 factor = move_row<F, UNPACK>(p, strip, warp, lane);
  const u32 top = factor > INFINITE ? factor & 255 : ilogbf(__uint_as_float(factor)) + p.top_bias;
  if (lane == 0) shifts[warp] = F::FACTOR == TOP ? TOP_CODE - top : 0;
  __syncthreads();
  F::Codes::template move<UNPACK>(p, strip, p.codes + strip.index * p.strip_bytes, warp, lane);
  if (p.blocks) move_records<F, UNPACK>(p, strip, shifts);

  if (!UNPACK && blockIdx.x == 0) {
    for (int i = threadIdx.x; p.given_order && i < p.k; i += THREADS) p.order[i] = p.given_order[i];
    clear(p.after_codes);
    clear(p.after_records);
    clear(p.after_factors);
    clear(p.after_row_scales);
  }
}

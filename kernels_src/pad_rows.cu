// Copies rows of bytes, at any alignment, into dense rows of whole 16-byte chunks that end in zeros. A thread writes
// one chunk, and reads nothing outside its row.
#include "base.cuh"

struct Params {
  const u8* source;
  uint4* out;
  i64 stride_bytes;  // of the source
  i64 chunks;        // of all rows
  int row_chunks, row_bytes;
};

constexpr int THREADS = 256;

__global__ void __launch_bounds__(THREADS) pad_rows(const __grid_constant__ Params p) {
  const u64 chunk = u64(blockIdx.x) * THREADS + threadIdx.x, row = chunk / p.row_chunks;
  const int first = (chunk - row * p.row_chunks) * 16, count = p.row_bytes - first;
  const u8* bytes = p.source + row * p.stride_bytes + first;
  griddep_wait();
  griddep_launch_dependents();
  if (chunk >= p.chunks) return;

  Words<4> words = {};
  if (first > 0 && count >= 20) {  // the five aligned words around the chunk lie within the row
    const u32 offset = reinterpret_cast<u64>(bytes) % 4;
    const u32* around = reinterpret_cast<const u32*>(bytes - offset);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(around[i], around[i + 1], 8 * offset);
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i < count) words[i / 4] |= u32(bytes[i]) << i % 4 * 8;
    }
  }
  p.out[chunk] = {words[0], words[1], words[2], words[3]};
}

// out[i, j] = x[i, order[j]], for 16-bit values: the tokens in the order of a weight's stored columns.
//
// A block takes one row, and a thread 8 adjacent outputs at a time. If the launch has shared memory, the row goes there
// first, since L1 would take a turn for each of a warp's 32 scattered loads.
#include "base.cuh"

struct Params {
  const u8* x;
  i64 stride_bytes;
  const int4* order;
  uint4* out;
  int vectors;  // of 8 values, in a row
};

__global__ void __launch_bounds__(1024) gather_columns(const __grid_constant__ Params p) {
  extern __shared__ uint4 staged[];
  const uint4* row = reinterpret_cast<const uint4*>(p.x + blockIdx.x * p.stride_bytes);
  if (threadIdx.x < p.vectors) prefetch_line(p.order + 2 * threadIdx.x, 32);
  griddep_wait();
  griddep_launch_dependents();  // The product can fetch its first weights meanwhile.

  if (dynamic_shared_bytes()) {
    for (int i = threadIdx.x; i < p.vectors; i += blockDim.x) staged[i] = row[i];
    __syncthreads();
    row = staged;
  }
  const u16* values = reinterpret_cast<const u16*>(row);
  const auto pair = [&](int first, int second) { return values[first] | u32(values[second]) << 16; };
  for (int i = threadIdx.x; i < p.vectors; i += blockDim.x) {
    const int4 a = p.order[2 * i], b = p.order[2 * i + 1];
    p.out[i64(blockIdx.x) * p.vectors + i] = {pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
  }
}

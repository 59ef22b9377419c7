// Prepares a grouped product whose groups end at given offsets: block 0 writes its table, and all blocks zero the rows
// of the output that no group has. An offset counts as the largest so far, clamped to [0, m].
#include "moe/table.cuh"

struct Params {
  const int* offsets;
  Table table;
  u8* out;
  i64 stride_bytes, row_bytes;
  int groups, m;
  int aligned;  // whether the rows are made of whole, aligned 16-byte vectors
};

template <class Unit>
DEVICE void zero_rows(const Params& p, int first) {
  const int warps = blockDim.x / 32;
  for (int row = first + blockIdx.x + threadIdx.x / 32 * gridDim.x; row < p.m; row += warps * gridDim.x) {
    Unit* units = reinterpret_cast<Unit*>(p.out + row * p.stride_bytes);
    for (i64 i = threadIdx.x % 32; i < p.row_bytes / sizeof(Unit); i += 32) units[i] = {};
  }
}

__global__ void __launch_bounds__(MAX_GROUPS) tiles_from_offsets(const __grid_constant__ Params p) {
  __shared__ int totals[32];
  griddep_wait();
  griddep_launch_dependents();

  const int offset = threadIdx.x < p.groups ? p.offsets[threadIdx.x] : 0;
  const int end = running<MAXIMUM>(min(max(offset, 0), p.m), totals);
  if (blockIdx.x == 0) write_table(p.table, end);

  const int lane = threadIdx.x % 32, last = __reduce_max_sync(~0u, lane < blockDim.x / 32 ? totals[lane] : 0);
  if (p.aligned) {
    zero_rows<uint4>(p, last);
  } else {
    zero_rows<u16>(p, last);
  }
}

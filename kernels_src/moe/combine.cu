// out[t] = addend[t] + the sum, in slot order and in fp32, of each of token t's slots' results times its weight.
//
// A thread has 8 adjacent outputs. This is never a call's first launch, and only the results come from the launch just
// before it. So all else loads ahead of the wait.
#include "formats.cuh"
#include "moe/slots.cuh"

struct Params {
  SlotIds ids;  // if the results are sorted, the slots' rows. Else their experts, and a slot is its own row
  const uint4* results;
  const u8* weights;
  const u8* addend;
  u8* out;
  i64 weights_stride_bytes, addend_stride_bytes, out_stride_bytes;
  int is_sorted, has_fp32_weights;
  int top_k, vectors, row_blocks;
};

constexpr int THREADS = 128;

template <class Half>
DEVICE float load_weight(const Params& p, u32 token, int j) {
  const u8* row = p.weights + token * p.weights_stride_bytes;
  if (p.has_fp32_weights) return reinterpret_cast<const float*>(row)[j];
  return Half::unpack(reinterpret_cast<const u16*>(row)[j]).x;
}

template <class Half>
DEVICE Floats<8> to_floats(const Words<4>& words) {
  return unpack8<Half>({words[0], words[1], words[2], words[3]});
}

// The bounds grant the registers to have all slots in flight at once. Without them the compiler loads a few at a time.
template <class Half, int MOST_SLOTS>
__global__ void __launch_bounds__(THREADS, 64 / MOST_SLOTS) combine_slots(const __grid_constant__ Params p) {
  const u32 token = blockIdx.x / p.row_blocks, column = blockIdx.x % p.row_blocks * THREADS + threadIdx.x;
  const bool is_inside = column < p.vectors;

  // Lane j looks up slot j. One with no expert has the weight 0 and loads zeros, whatever its own weight and row hold.
  const int lane = threadIdx.x % 32, slot = token * p.top_k + lane;
  const float given = lane < p.top_k ? load_weight<Half>(p, token, lane) : 0.f;
  const int index = index_of(p.ids, slot, lane < p.top_k), own_row = index < 0 || p.is_sorted ? index : slot;
  const float own_weight = index < 0 ? 0.f : given;
  const auto addend = load_or_zeros<16>(p.addend + token * p.addend_stride_bytes + 16 * column, is_inside && p.addend);
  Array<int, MOST_SLOTS> rows;
#pragma unroll
  for (int j = 0; j < MOST_SLOTS; ++j) rows[j] = __shfl_sync(~0u, own_row, j);
  griddep_wait();
  griddep_launch_dependents();

  Array<Words<4>, MOST_SLOTS> results;
#pragma unroll
  for (int j = 0; j < MOST_SLOTS; ++j) {
    results[j] = load_or_zeros<16, READ_ONCE>(p.results + i64(rows[j]) * p.vectors + column, is_inside && rows[j] >= 0);
  }
  Floats<8> sums{};
#pragma unroll
  for (int j = 0; j < MOST_SLOTS; ++j) {
    const float weight = __shfl_sync(~0u, own_weight, j);
    const Floats<8> values = to_floats<Half>(results[j]);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
  }
  const Floats<8> addends = to_floats<Half>(addend);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] += addends[i];
  if (is_inside) reinterpret_cast<uint4*>(p.out + token * p.out_stride_bytes)[column] = pack8<Half>(sums);
}

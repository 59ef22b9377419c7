// The quantisers of a row-major input. A thread owns spans of 16 adjacent values (quant/spans.cuh), which it reads once
// and keeps in registers. Unless the caller gives it, a tensor-wide scale takes two launches: partial_amax, then
// quantize_blocks, in which every warp reduces the partial maxima for itself.
#include "quant/quantizers.cuh"

template <int COUNT>
DEVICE Input<COUNT> wait_for_input(const Params& p, const Array<Span, COUNT>& spans) {
  const auto input = locate(p.x, spans, p.problem.aligned);
  if (blockIdx.x < p.problem.prefetching_blocks) prefetch<SPAN>(input);
  griddep_wait();
  griddep_launch_dependents();
  return input;
}

// The compiler would take a few more than these, and an SM would then hold fewer blocks.
template <class Quantizer, int ROWS>
constexpr int REGISTERS = ROWS == 1 ? 40 : 64;
template <class Order>
constexpr int REGISTERS<Fp8Block<Order>, 1> = NVKERN_LEVEL == 90 ? 32 : 40;
template <class Element>
constexpr int REGISTERS<Mx<Element>, 1> = 32;
template <>
constexpr int REGISTERS<FromAmax<Nvfp4>, 2> = NVKERN_LEVEL == 90 ? 56 : 64;

template <class Quantizer, int ROWS>
__global__ void __maxnreg__((REGISTERS<Quantizer, ROWS>)) quantize_blocks(const __grid_constant__ Params p) {
  const auto spans = own_spans<SPAN, ROWS>(p.problem);
  const auto input = wait_for_input(p, spans);
  const Quantizer quantizer(p);
  quantize_spans(quantizer, p, spans, load_values<SPAN>(input));
}

// The same value, from a shuffle, so that it stays in a register. The compiler would work an index out again before a
// store, from special registers and constants, whose reads then queue behind other warps' loads and stores.
DEVICE u32 pinned(u32 value) { return __shfl_xor_sync(~0u, value, 0); }

// One thread block for each row, or each group of more than 128 values; a stack is one tall matrix. A short group has
// only some `lanes` of a warp. What the registers cannot hold is read twice: for the scale, and to quantise.
// 64 registers allow a block of 1024 threads, and 56 leave an SM room for four more warps.
template <class Rule, int SPANS>
__global__ void __maxnreg__(Rule::WHOLE_ROW ? 56 : 64) quantize_rows(const __grid_constant__ Params p) {
  const u32 lanes = Rule::WHOLE_ROW ? 0 : p.lanes, member = lanes ? threadIdx.x & (lanes - 1) : threadIdx.x;
  // The lanes past the last group repeat it.
  const u32 unit = lanes ? min(blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes, p.last_group) : blockIdx.x;
  const u32 row = Rule::WHOLE_ROW ? unit : unit / p.groups;
  const u32 group = Rule::WHOLE_ROW ? 0 : unit % p.groups, start = group * p.group_size;
  const u32 step = (lanes ? lanes : blockDim.x) * SPAN, first = pinned(start + member * SPAN);
  const u32 rest = pinned(first + SPANS * step);
  const u32 end = Rule::WHOLE_ROW ? p.problem.columns : min(u32(p.problem.columns), start + p.group_size);
  const auto span_from = [&](u32 column) { return Span{row, column, int(end - column)}; };
  Array<Span, SPANS> spans;
#pragma unroll
  for (int i = 0; i < SPANS; ++i) spans[i] = span_from(first + i * step);
  const auto load_at = [&](u32 column) {
    return load_values<SPAN>(locate<1>(p.x, {span_from(column)}, p.problem.aligned))[0];
  };
  const auto input = wait_for_input(p, spans);

  Reach<Rule::TWO_SIDES> reach;
#pragma unroll 1
  for (u32 column = rest; column < end; column += step) reach.include(load_at(column));
  const auto values = load_values<SPAN>(input);
#pragma unroll
  for (int i = 0; i < SPANS; ++i) reach.include(values[i]);
  if (!lanes) reach.include_thread_block();
#pragma unroll 1
  for (int distance = 1; distance < int(lanes); distance *= 2) reach.include_lane(distance);
  const Rule rule(p, reach);
  if (first == start) rule.store_scales(p, row, group);

#pragma unroll
  for (int i = 0; i < SPANS; ++i) rule.quantize(p, spans[i], values[i]);
#pragma unroll 1
  for (u32 column = rest; column < end; column += step) rule.quantize(p, span_from(column), load_at(column));
}

// One scale, and one thread block, for each tile of 128 x 128. The grid's x runs through a whole stack. With a y, the
// compiler would read it and the rows again between the barrier and the stores.
template <int THREADS>
__global__ void __launch_bounds__(THREADS, 2) quantize_tiles(const __grid_constant__ Params p) {
  constexpr int LANES = SEGMENT / SPAN, ROWS = 128 * LANES / THREADS;
  const u32 down = blockIdx.x / p.problem.segments, across = blockIdx.x % p.problem.segments;
  const u32 column = across * SEGMENT + threadIdx.x % LANES * SPAN, height = ceil_div(u32(p.problem.rows), 128);
  u32 top = down * 128, bottom = p.problem.rows;
  if (down >= height) {
    const u32 matrix = down / height;
    top = matrix * bottom + (down - matrix * height) * 128, bottom *= matrix + 1;
  }
  Array<Span, ROWS> spans;
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    const u32 row = top + threadIdx.x / LANES * ROWS + i;
    spans[i] = {row, column, row < bottom ? int(p.problem.columns - column) : 0};
  }
  const float multiplier = quantize_tile(p, spans, load_values<SPAN>(wait_for_input(p, spans)));
  if (threadIdx.x == 0) store_scale(p.scale, down, across, __frcp_rn(multiplier));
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

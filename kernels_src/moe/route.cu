// Chooses each token's top_k experts and their weights. A thread block has one token at a time, and its thread t the
// experts t, t + blockDim.x, and so on: COUNT of them.
//
// Taking the best expert top_k times would be a long chain of reductions. Instead, the experts form 32 columns, one a
// lane. At least top_k experts are as good as the top_k-th best of the columns' maxima, and seldom many more. Those are
// the candidates, and each finds its place by counting the better ones.
//
// No result depends on the block's size: ranks are exact, and softmax's denominator is summed in integers.
#include "ptx/approx.cuh"
#include "quant/scaling.cuh"

constexpr int MAX_WARPS = 8, MAX_TOP_K = 16;
constexpr int LAST_INDEX = 1023;  // of an expert, and also the mask of its bits

enum Scoring { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

struct Params {
  Source logits, bias;  // the bias may be null
  Target ids, weights;
  u32 tokens, experts, top_k;
  u32 groups, top_groups, group_size;
  u32 group_inverse;     // 2^20 / group_size, rounded up, which divides every expert's index exactly
  int group_lanes_log2;  // of the lanes that find one group's score
  int scoring, renormalize;
  float scale;
};

// A key is an integer that sorts as its float does, with NaN on top.
constexpr int NO_KEY = -0x7FFFFFFF - 1;  // below that of -infinity

// Any NaN has to come from an addition, which clears its sign.
DEVICE int key_of(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? NO_KEY - bits : min(bits, 0x7FC00000);
}

DEVICE float value_of(int key) { return __int_as_float(key < 0 ? NO_KEY - key : key); }

// An entry is a key followed by ten bits for an index. Of two with equal keys, the one with the lower index is greater.
DEVICE i64 entry_of(int key, u32 index) { return i64(key) * (LAST_INDEX + 1) + (LAST_INDEX - index); }
DEVICE u32 index_of(i64 entry) { return ~entry & LAST_INDEX; }

constexpr int ENTRIES_AT_ONCE = 4, KEYS_AT_ONCE = 8;

// It is followed by an entry, and then a key, for each of the COUNT * blockDim.x experts.
struct Shared {
  int column_best[32];
  u32 chosen[MAX_TOP_K];
  int warp_best[MAX_WARPS];
  uint2 warp_sums[MAX_WARPS];
  u32 candidates;
  i64 least[ENTRIES_AT_ONCE];  // they lie before the entries, so that a count needs no remainder loop

  DEVICE i64* entries() { return reinterpret_cast<i64*>(this + 1); }
};
static_assert(sizeof(Shared) == 328, "SHARED_BYTES in ops/moe/route.py");

// How many of the first `count` entries are greater. A difference's sign takes fewer instructions than a comparison.
DEVICE u32 rank_of(i64 entry, const i64* entries, int count) {
  u32 rank = 0;
#pragma unroll 1
  do {
#pragma unroll
    for (int i = 1; i <= ENTRIES_AT_ONCE; ++i) rank += opaque((entry - entries[count - i]) >> 32) >> 31;
  } while ((count -= ENTRIES_AT_ONCE) > 0);
  return rank;
}

// Loading and converting are apart, so that several loads can be in flight.
template <int N>
DEVICE Words<N> load_row(const Source& source, u32 row, const Words<N>& columns) {
  const u8* data = source.data + row * source.stride_bytes;
  Words<N> bits;
  if (source.type == SOURCE_FP32) {
#pragma unroll
    for (int i = 0; i < N; ++i) bits[i] = reinterpret_cast<const u32*>(data)[columns[i]];
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) bits[i] = reinterpret_cast<const u16*>(data)[columns[i]];
  }
  return bits;
}

template <int N>
DEVICE Floats<N> convert(const Words<N>& bits, int type) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = type == SOURCE_FP16 ? Fp16::unpack(bits[i]).x : __uint_as_float(bits[i] << 16 * (type == SOURCE_BF16));
  }
  return values;
}

DEVICE float exponential(float x) { return ex2_approx(__fmul_rn(x, LOG2_E)); }

// log(1 + t) is 2 atanh(z), with z = t / (2 + t) at most 1/3. Its series keeps the digits of a small t, which the
// hardware's logarithm would lose.
DEVICE float softplus(float x) {
  const float t = exponential(-fabsf(x)), z = __fmul_rn(t, rcp_approx(__fadd_rn(2.f, t))), square = __fmul_rn(z, z);
  float series = 2.f / 13;
#pragma unroll
  for (int power = 11; power > 0; power -= 2) series = __fmaf_rn(series, square, 2.f / power);
  return __fmaf_rn(series, z, fmaxf(x, 0.f));
}

// softmax(x) = exp(x - top) * factor
struct Softmax {
  float top = 0.f, factor = 1.f;

  DEVICE float operator()(float logit) const { return __fmul_rn(exponential(__fsub_rn(logit, top)), factor); }
};

template <int N>
DEVICE Floats<N> scores_of(Floats<N> values, int scoring, const Softmax& softmax) {
  if (scoring == SIGMOID) {
#pragma unroll
    for (float& value : values) value = rcp_approx(__fadd_rn(1.f, exponential(-value)));
  } else if (scoring == SOFTMAX) {
#pragma unroll
    for (float& value : values) value = softmax(value);
  } else {
#pragma unroll
    for (float& value : values) value = sqrt_approx(softplus(value));
  }
  return values;
}

DEVICE u32 own_expert(int i) { return threadIdx.x + i * blockDim.x; }

// A thread's logits past the last expert repeat that one's.
template <int COUNT>
DEVICE Softmax softmax_of(const Params& p, Shared& shared, const Floats<COUNT>& logits) {
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const bool has_warp = lane < blockDim.x / 32;
  float top = logits[0];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) top = max_nan(top, logits[i]);
  const int warp_best = __reduce_max_sync(~0u, key_of(__fadd_rn(top, 0.f)));
  if (lane == 0) shared.warp_best[warp] = warp_best;
  __syncthreads();
  Softmax softmax = {infinity_to_nan(value_of(__reduce_max_sync(~0u, has_warp ? shared.warp_best[lane] : NO_KEY)))};

  // In units of 2^-40 the sum has at most 51 bits, which go through the reductions in two parts.
  u64 sum = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sum += own_expert(i) < p.experts ? __float2ull_rn(softmax(logits[i]) * 0x1p40f) : 0;
  uint2 parts = {__reduce_add_sync(~0u, u32(sum) & 0xFFFFF), __reduce_add_sync(~0u, u32(sum >> 20))};
  if (lane == 0) shared.warp_sums[warp] = parts;
  __syncthreads();
  parts = has_warp ? shared.warp_sums[lane] : uint2{0, 0};
  sum = __reduce_add_sync(~0u, parts.x) + (u64(__reduce_add_sync(~0u, parts.y)) << 20);
  softmax.factor = rcp_approx(__ull2float_rn(sum) * 0x1p-40f);
  return softmax;
}

// The two greatest keys of a group.
struct BestTwo {
  int first = NO_KEY, second = NO_KEY;

  DEVICE void include(int key) { second = max(second, min(first, key)), first = max(first, key); }

  DEVICE i64 entry(const Params& p, u32 group) const {
    return entry_of(p.bias.data ? key_of(__fadd_rn(value_of(first), value_of(second))) : first, group);
  }
};

// These two write an entry for each group. With 32 experts a group, as in DeepSeek-V3, a warp has whole groups.
template <int COUNT>
DEVICE void score_groups_of_32(const Params& p, i64* entries, const Array<int, COUNT>& keys) {
  BestTwo own;  // lane i keeps those of keys[i]
  const u32 lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const int first = __reduce_max_sync(~0u, keys[i]);
    const bool is_only_best = __ballot_sync(~0u, keys[i] == first) == 1u << lane;
    const int second = __reduce_max_sync(~0u, is_only_best ? NO_KEY : keys[i]);
    if (lane == i) own = {first, second};
  }
  const u32 group = own_expert(lane) / 32;
  if (lane < COUNT) entries[group] = own.entry(p, group);
}

template <int COUNT>
DEVICE void score_any_groups(const Params& p, i64* entries, const Array<int, COUNT>& keys) {
  int* all_keys = reinterpret_cast<int*>(entries + COUNT * blockDim.x);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) all_keys[own_expert(i)] = keys[i];
  __syncthreads();

  const int lanes = 1 << p.group_lanes_log2, place = threadIdx.x & (lanes - 1);
#pragma unroll 1
  for (u32 first = 0; first < p.groups; first += blockDim.x >> p.group_lanes_log2) {
    const u32 group = first + (threadIdx.x >> p.group_lanes_log2);
    const int size = group < p.groups ? p.group_size : 0;
    BestTwo best;
#pragma unroll 1
    for (int member = place * KEYS_AT_ONCE; member < size; member += lanes * KEYS_AT_ONCE) {
      const int* next = all_keys + group * size + member;
#pragma unroll
      for (int i = 0; i < KEYS_AT_ONCE; ++i) best.include(i < size - member ? next[i] : NO_KEY);
    }
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const BestTwo other = {__shfl_xor_sync(~0u, best.first, distance), __shfl_xor_sync(~0u, best.second, distance)};
      best.second = max(best.second, other.second);
      best.include(other.first);
    }
    if (place == 0 && size > 0) entries[group] = best.entry(p, group);
  }
}

// Clears the keys of the experts outside the best groups. Each warp ranks the groups for itself.
template <int COUNT>
DEVICE void keep_best_groups(const Params& p, i64* entries, Array<int, COUNT>& keys) {
  p.group_size == 32 ? score_groups_of_32(p, entries, keys) : score_any_groups(p, entries, keys);
  __syncthreads();
#pragma unroll 1
  for (u32 first = 0; first < p.groups; first += 32) {
    const i64 entry = entries[min(first + threadIdx.x % 32, p.groups - 1)];
    const u32 dropped = __ballot_sync(~0u, rank_of(entry, entries, p.groups) >= p.top_groups);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u32 group = own_expert(i) * p.group_inverse >> 20;
      if (__funnelshift_rc(dropped, 0, group - first) & 1) keys[i] = NO_KEY;  // a shift of 32 or more gives 0
    }
  }
}

// An entry that at least top_k experts reach. The columns compare entries cut to 32 bits, in which the index takes the
// place of the key's last bits. So no two are equal, and a row of equal 16-bit logits still has few candidates.
template <int COUNT>
DEVICE i64 threshold_of(const Params& p, Shared& shared, const Array<int, COUNT>& keys) {
  int best = NO_KEY, *column_best = &shared.column_best[threadIdx.x % 32];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) best = max(best, int(select_bits(LAST_INDEX, ~own_expert(i), keys[i])));
  atomicMax(column_best, best);
  __syncthreads();

  // Taking the maximum from all makes it 0, and the lesser ones wrap round to the top. So the next is then greatest.
  best = *column_best;
  u32 shifted = u32(best) - u32(NO_KEY);
#pragma unroll 1
  for (u32 rank = 0; rank < p.top_k; ++rank) shifted -= __reduce_max_sync(~0u, shifted);
  const int cut = best - shifted;
  return entry_of(cut & ~LAST_INDEX, ~cut & LAST_INDEX);
}

// Fills `chosen`. It finds `column_best` and `candidates` cleared, and leaves them so.
template <int COUNT>
DEVICE void choose(const Params& p, Shared& shared, const Array<int, COUNT>& keys) {
  const i64 threshold = threshold_of(p, shared, keys);
  i64* entries = shared.entries();
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) own += entry_of(keys[i], own_expert(i)) >= threshold;
  u32 slot = own ? atomicAdd(&shared.candidates, own) : 0;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (const i64 entry = entry_of(keys[i], own_expert(i)); entry >= threshold) entries[slot++] = entry;
  }
  __syncthreads();

  const u32 candidates = shared.candidates;
  if (threadIdx.x < 32) shared.column_best[threadIdx.x] = NO_KEY;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < candidates; i += blockDim.x) {
    const u32 rank = rank_of(entries[i], entries, candidates);
    if (rank < p.top_k) shared.chosen[rank] = index_of(entries[i]);
  }
  __syncthreads();
  if (threadIdx.x == 0) shared.candidates = 0;
}

// Softmax's denominator cancels in renormalised weights, and without a bias the first expert has the top logit.
DEVICE bool needs_whole_softmax(const Params& p) { return p.scoring == SOFTMAX && (p.bias.data || !p.renormalize); }

// One warp calls it. The chosen logits come from L1 again.
DEVICE void store_chosen(const Params& p, const Shared& shared, u32 token, Softmax softmax) {
  const u32 slot = threadIdx.x, expert = shared.chosen[min(slot, p.top_k - 1)];
  const auto logit = convert(load_row<1>(p.logits, token, {expert}), p.logits.type);
  if (p.scoring == SOFTMAX && !needs_whole_softmax(p)) softmax.top = infinity_to_nan(__shfl_sync(~0u, logit[0], 0));
  float weight = scores_of(logit, p.scoring, softmax)[0];
  if (p.renormalize) {
    float sum = slot < p.top_k ? weight : 0.f;
#pragma unroll
    for (int distance = 1; distance < MAX_TOP_K; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
    if (slot < p.top_k) weight = __fdiv_rn(weight, sum + 1e-20f);
  }
  if (slot < p.top_k) {
    store_scale(p.ids, token, slot, expert);
    store_scale(p.weights, token, slot, weight * p.scale);
  }
}

DEVICE void prefetch_row(const Source& source, u32 row, u32 columns) {
  const u32 offset = threadIdx.x * 128;
  if (offset < columns * source_itemsize(source.type)) prefetch_l2(source.data + row * source.stride_bytes + offset);
}

template <int COUNT>
__global__ void __launch_bounds__(32 * MAX_WARPS, 4) moe_route(const __grid_constant__ Params p) {
  extern __shared__ int4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  prefetch_row(p.logits, blockIdx.x, p.experts);
  if (p.bias.data && blockIdx.x == 0) prefetch_row(p.bias, 0, p.experts);
  Words<COUNT> experts;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) experts[i] = min(own_expert(i), p.experts - 1);
  griddep_wait();
  griddep_launch_dependents();

  auto bits = load_row(p.logits, blockIdx.x, experts);
  const auto bias_bits = p.bias.data ? load_row(p.bias, 0, experts) : Words<COUNT>{};
  if (threadIdx.x < 32) shared.column_best[threadIdx.x] = NO_KEY;
  if (threadIdx.x < ENTRIES_AT_ONCE) shared.least[threadIdx.x] = entry_of(NO_KEY, LAST_INDEX);
  if (threadIdx.x == 0) shared.candidates = 0;
  __syncthreads();
  const auto bias = convert(bias_bits, p.bias.type);

#pragma unroll 1
  for (u32 token = blockIdx.x; token < p.tokens; token += gridDim.x) {
    auto values = convert(bits, p.logits.type);
    if (token + gridDim.x < p.tokens) bits = load_row(p.logits, token + gridDim.x, experts);
    const Softmax softmax = needs_whole_softmax(p) ? softmax_of(p, shared, values) : Softmax{};
    // Every score rises with its logit. So without a bias the logits are ranked, and no rounding makes two equal.
    if (p.bias.data) values = scores_of(values, p.scoring, softmax);
    Array<int, COUNT> keys;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      keys[i] = own_expert(i) < p.experts ? key_of(__fadd_rn(values[i], bias[i])) : NO_KEY;
    if (p.top_groups < p.groups) keep_best_groups(p, shared.entries(), keys);
    choose(p, shared, keys);
    if (threadIdx.x < 32) store_chosen(p, shared, token, softmax);
  }
}

// Which tokens a block has. `row(i)` is the output's row for its token i, and `source(i)` that token's own.
// `params` are the launch's, as they apply to the block.
#pragma once
#include "gemm/small/params.cuh"

// blockIdx.y counts tiles of adjacent tokens.
template <class T>
struct InOrder {
  static constexpr bool MAY_BE_EMPTY = false;

  const Params& params;
  const int first = blockIdx.y * T::M, count = min(T::M, params.m - first);

  DEVICE InOrder(const Params& p) : params(p) {}
  DEVICE int row(int i) const { return first + i; }
  DEVICE int source(int i) const { return row(i); }
};

// For unsorted groups, blockIdx.y is a row. Of the rows of one group, every T::M-th takes itself and those that follow,
// and the others' blocks have nothing to do. Each warp finds that out for itself, so none waits for another.
template <class T>
struct ByIds {
  static constexpr bool MAY_BE_EMPTY = true;

  Params params;
  int count = 0;

  DEVICE ByIds(const Params& p) : params(p) {
    __shared__ u16 lists[32][T::M];
    rows = lists[threadIdx.x / 32];
    if (!p.early) griddep_wait();
    const int lane = threadIdx.x % 32, own = blockIdx.y, group = group_of(own);
    int earlier = 0;
#pragma unroll 1
    for (int start = lane; start - lane < p.m; start += 32 * LOADS) {
      int groups[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) groups[i] = group_of(start + 32 * i);
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const int row = start + 32 * i;
        const u32 later = __ballot_sync(~0u, groups[i] == group && row >= own);
        const int place = count + __popc(later & (1u << lane) - 1);
        if (later >> lane & 1 && place < T::M) rows[place] = row;
        earlier += __popc(__ballot_sync(~0u, groups[i] == group && row < own)), count += __popc(later);
      }
    }
    __syncwarp();
    count = group < 0 || earlier % T::M ? 0 : min(count, T::M);
    params.b = of_group(p.b, p.groups, group), params.epilogue = of_group(p.epilogue, p.groups, group);
  }

  DEVICE int row(int i) const { return rows[i]; }
  DEVICE int source(int i) const { return rows[i] / params.groups.repeats; }

 private:
  static constexpr int LOADS = 4;  // in flight together
  u16* rows;

  // -1 for none.
  DEVICE int group_of(int row) const {
    const Groups& groups = params.groups;
    const u8* place = groups.ids + min(row, params.m - 1) * groups.id_bytes;
    const int low = *reinterpret_cast<const int*>(place);
    const int high = *reinterpret_cast<const int*>(place + groups.id_bytes - 4);
    const u32 group = u32(low) - groups.first_id;
    return row < params.m && group < groups.count && low >= 0 && (groups.id_bytes == 4 || high == 0) ? int(group) : -1;
  }
};

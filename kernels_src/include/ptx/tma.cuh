// 2-D copies by the Tensor Memory Accelerator (TMA). x counts elements along a row, and y rows.
#pragma once
#include "ptx/cluster.cuh"

// The driver's CUtensorMap. TMA cannot read it from a local copy, so it must stay in the kernel's __grid_constant__
// parameter.
struct alignas(128) TensorMap {
  u64 opaque[16];
};

DEVICE void prefetch_tensormap(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// An INTERLEAVED map has two more dimensions between x and y, which a box covers whole.
#define TMA(INSTRUCTION, BEFORE, AFTER, ...)                                                                         \
  if constexpr (INTERLEAVED) {                                                                                       \
    asm volatile(INSTRUCTION ".4d" BEFORE "[%0, {%1, 0, 0, %2}]" AFTER ::"l"(&map), "r"(x), __VA_ARGS__ : "memory"); \
  } else {                                                                                                           \
    asm volatile(INSTRUCTION ".2d" BEFORE "[%0, {%1, %2}]" AFTER ::"l"(&map), "r"(x), __VA_ARGS__ : "memory");       \
  }

template <bool INTERLEAVED = false>
DEVICE void tma_load(u32 destination, const TensorMap& map, int x, int y, u32 barrier) {
  TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%3], ", ", [%4];", "r"(y),
      "r"(destination), "r"(barrier));
}

// One load that lands at the same address, and counts on the same mbarrier, in both blocks of a cluster of two.
template <bool INTERLEAVED = false>
DEVICE void tma_load_multicast(u32 destination, const TensorMap& map, int x, int y, u32 barrier) {
  TMA("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%3], ",
      ", [%4], %5;", "r"(y), "r"(destination), "r"(barrier), "h"(u16(3)));
}

template <bool INTERLEAVED = false>
DEVICE void tma_prefetch_l2(const TensorMap& map, int x, int y) {
  TMA("cp.async.bulk.prefetch.tensor", ".L2.global ", ";", "r"(y));
}
#undef TMA

DEVICE void tma_store(const TensorMap& map, int x, int y, u32 source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
               :
               : "l"(&map), "r"(x), "r"(y), "r"(source)
               : "memory");
}

// Stores only the first `rows` of a box of `box_rows`. The map's rows have two dimensions of the same stride, and start
// a box early. The inner one is a box long, so the other rows lie outside it.
DEVICE void tma_store_rows(const TensorMap& map, int x, int y, int rows, int box_rows, u32 source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(x), "r"(box_rows - rows), "r"(y + rows), "r"(source)
      : "memory");
}

// Waits until this thread's TMA stores have read their source, so that the shared memory can be reused.
DEVICE void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Goes between a thread's own writes to shared memory and the barrier after which TMA reads them.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The inverse of ldmatrix_x4.
template <bool TRANSPOSE>
DEVICE void stmatrix_x4(u32 address, const Words<4>& r) {
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
                 : "memory");
  }
}

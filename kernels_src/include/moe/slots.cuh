// A slot is one of a token's top_k choices of an expert. Token t has slots t * top_k to t * top_k + top_k - 1.
#pragma once
#include "base.cuh"

// An integer for each slot, of which only the `count` values from `first` on mean anything.
struct SlotIds {
  const void* data;
  int has_64_bits, first, count;
};

// The slot's id less `first`, or -1 if it has none.
DEVICE int index_of(const SlotIds& ids, u32 slot, bool exists) {
  i64 id = -1;
  if (exists && ids.has_64_bits) id = static_cast<const i64*>(ids.data)[slot];
  if (exists && !ids.has_64_bits) id = static_cast<const int*>(ids.data)[slot];
  const u64 index = u64(id) - ids.first;
  return index < ids.count ? int(index) : -1;
}

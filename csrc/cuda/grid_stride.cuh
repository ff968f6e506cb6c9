// Grid-stride loops, for the kernels that prepare a graph.
#pragma once

#include "platform.cuh"

namespace jc {

JC_DEVICE int64_t get_thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Calls function(i) for this thread's indices in [0, count).
template <class Function>
JC_DEVICE void for_each_index(int64_t count, Function function) {
  for (int64_t i = get_thread_index(); i < count; i += int64_t(gridDim.x) * blockDim.x) function(i);
}

// The first index from 0 to `count` for which is_before(index) is false.
template <class Predicate>
JC_DEVICE int64_t find_partition_point(int64_t count, Predicate is_before) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (is_before(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

}  // namespace jc

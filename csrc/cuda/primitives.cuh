// The sort and the prefix sum, from CUB. The tests replace both with the standard library's.
#pragma once

#include "platform.cuh"

#ifndef JC_HOST_THREADS

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

namespace jc {

// A stable sort by the low `key_bits`. `keys` and `values` each point at two arrays of `count`, the
// first of which is the input, and are set to the one that holds the output.
inline cudaError_t sort_pairs(int32_t*& keys, int32_t*& values, int count, int key_bits,
                              void* temporary, size_t temporary_bytes, cudaStream_t stream) {
  auto* unsigned_keys = reinterpret_cast<uint32_t*>(keys);
  cub::DoubleBuffer<uint32_t> key_buffers(unsigned_keys, unsigned_keys + count);
  cub::DoubleBuffer<int32_t> value_buffers(values, values + count);
  const cudaError_t error = cub::DeviceRadixSort::SortPairs(
      temporary, temporary_bytes, key_buffers, value_buffers, count, 0, key_bits, stream);
  keys = reinterpret_cast<int32_t*>(key_buffers.Current()), values = value_buffers.Current();
  return error;
}

inline cudaError_t exclusive_sum(int32_t* values, int count, void* temporary,
                                 size_t temporary_bytes, cudaStream_t stream) {
  return cub::DeviceScan::ExclusiveSum(temporary, temporary_bytes, values, values, count, stream);
}

}  // namespace jc

#endif

// The channels that one lane holds, and access to tensors whose dtype is known only at run time.
#pragma once

#include "abi.h"
#include "platform.cuh"

namespace jc {

constexpr unsigned kFullWarpMask = 0xffffffff;

// Aligned so that it moves in one instruction.
template <class T, int V>
struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
  T data[V];

  JC_DEVICE void operator+=(const Pack& other) {
    JC_UNROLL
    for (int i = 0; i < V; ++i) data[i] += other.data[i];
  }
  JC_DEVICE void add_product(const Pack a, T b) {
    JC_UNROLL
    for (int i = 0; i < V; ++i) data[i] += a.data[i] * b;
  }
  JC_DEVICE void add_product(const Pack a, const Pack b) {
    JC_UNROLL
    for (int i = 0; i < V; ++i) data[i] += a.data[i] * b.data[i];
  }
};

// Sums over the lanes that are a multiple of `stride` apart, within aligned runs of `span` lanes.
// The whole warp must call it with one `max_span`, the largest of its spans.
template <class T, int V>
JC_DEVICE Pack<T, V> warp_reduce_sum(Pack<T, V> sum, int stride, int span, int max_span) {
  JC_NO_UNROLL
  for (int offset = stride; offset < max_span; offset *= 2) {
    Pack<T, V> other;
    JC_UNROLL
    for (int i = 0; i < V; ++i) other.data[i] = __shfl_xor_sync(kFullWarpMask, sum.data[i], offset);
    if (offset < span) sum += other;
  }
  return sum;
}

// Calls function(a null pointer to the stored type). Half types are supported only if T is float.
template <class T, class Function>
JC_DEVICE void dispatch_dtype(JcDtype dtype, Function function) {
  if constexpr (sizeof(T) == sizeof(float)) {
    if (dtype == JC_FLOAT16) return function(static_cast<__half*>(nullptr));
    if (dtype == JC_BFLOAT16) return function(static_cast<__nv_bfloat16*>(nullptr));
  }
  function(static_cast<T*>(nullptr));
}

JC_DEVICE double load_as_double(const void* data, JcDtype dtype, int64_t i) {
  if (dtype == JC_FLOAT64) return static_cast<const double*>(data)[i];
  float value;
  dispatch_dtype<float>(dtype, [&](auto* type) {
    value = float(static_cast<decltype(type)>(const_cast<void*>(data))[i]);
  });
  return value;
}

JC_DEVICE void store_from_double(void* data, JcDtype dtype, int64_t i, double value) {
  if (dtype == JC_FLOAT64) {
    static_cast<double*>(data)[i] = value;
    return;
  }
  dispatch_dtype<float>(dtype,
                        [&](auto* type) { static_cast<decltype(type)>(data)[i] = float(value); });
}

// Element i of one of the matrix's arrays, which no launch writes. A null array is all ones.
template <class T>
JC_DEVICE T load_scale(const void* array, uint32_t i) {
  return array ? load_readonly(static_cast<const T*>(array) + i) : T(1);
}

}  // namespace jc

// Several dot products at once, so that they share the shuffles of their horizontal sums.
#pragma once

#include <cstdint>
#include <utility>

#include "simd_row.h"

namespace jc {

// The dot products that are computed together. They fill 16 bytes, across which shuffles are slow.
template <class T>
constexpr int kDotCount = 16 / sizeof(T);
template <class T>
using Dots = SimdRow<T, kDotCount<T>>;

// In each 16 bytes, the even (or odd) lanes of `a` and then those of `b`.
template <class T, int kParity, class Vector, int... kLane>
JC_INLINE Vector deinterleave(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = kDotCount<T>, kWidth = sizeof...(kLane);
#define JC_SOURCE_LANE \
  (kLane / kCount * kCount + 2 * kLane % kCount + kParity + kLane % kCount / (kCount / 2) * kWidth)
#ifdef __clang__
  return __builtin_shufflevector(a, b, JC_SOURCE_LANE...);
#else
  using Index = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  return __builtin_shuffle(a, b, typename Register<Index, kWidth>::type{JC_SOURCE_LANE...});
#endif
#undef JC_SOURCE_LANE
}

// Lane i of the result is the sum of the lanes of get_row(i), a SimdRow<T, W>.
template <class T, int W, class GetRow>
JC_INLINE Dots<T> sum_each_row(GetRow get_row) {
  using R = SimdRow<T, W>;
  constexpr int kCount = kDotCount<T>, kWidth = R::kLanesPerRegister;
  typename R::RegisterType::type sums[kCount];
  JC_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const R row = get_row(i);
    sums[i] = row.registers[0];
    JC_UNROLL
    for (int j = 1; j < R::kRegisterCount; ++j) sums[i] += row.registers[j];
  }
  if constexpr (kWidth < kCount) {
    Dots<T> dots;
    JC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kWidth == 1)
        dots.registers[0][i] = sums[i];
      else
        dots.registers[0][i] = sums[i][0] + sums[i][1];
    }
    return dots;
  } else {
    constexpr auto kLaneIndices = std::make_integer_sequence<int, kWidth>();
    JC_UNROLL
    for (int count = kCount / 2; count > 0; count /= 2) {
      JC_UNROLL
      for (int i = 0; i < count; ++i)
        sums[i] = deinterleave<T, 0>(sums[2 * i], sums[2 * i + 1], kLaneIndices) +
                  deinterleave<T, 1>(sums[2 * i], sums[2 * i + 1], kLaneIndices);
    }
    Dots<T> parts[kWidth / kCount];
    std::memcpy(parts, &sums[0], sizeof(parts));
    JC_UNROLL
    for (int i = 1; i < kWidth / kCount; ++i) parts[0] = parts[0] + parts[i];
    return parts[0];
  }
}

}  // namespace jc

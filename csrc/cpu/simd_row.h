// W channels of one node, held in as many vector registers as this build's instructions need.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#ifdef __FMA__
#include <immintrin.h>
#endif

#define JC_INLINE inline __attribute__((always_inline))
// Without it, GCC does not inline a lambda whose rows take two registers, at 2.6 times the cost.
#define JC_INLINE_LAMBDA __attribute__((always_inline))
#define JC_UNROLL _Pragma("GCC unroll 16")

namespace jc {

#if defined(__AVX512F__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif
constexpr int kCacheLineBytes = 64;

template <class T, int N>
struct Register {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
  typedef T unaligned_type
      __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T)), may_alias));
};
template <class T>
struct Register<T, 1> {
  using type = T;
  using unaligned_type = T;
};

// a * b + c for a register of T. A compiler may contract that expression for one register size and
// not for another, and a channel's bits must not depend on the width of its slice.
template <class T, class V>
JC_INLINE V multiply_add_register(V a, V b, V c) {
#ifdef __FMA__
  constexpr bool kIsFloat = std::is_same_v<T, float>;
  if constexpr (std::is_same_v<V, T>)
    return std::fma(a, b, c);
  else if constexpr (sizeof(V) == 8)
    return V{std::fma(a[0], b[0], c[0]), std::fma(a[1], b[1], c[1])};
  else if constexpr (sizeof(V) == 16 && kIsFloat)
    return _mm_fmadd_ps(a, b, c);
  else if constexpr (sizeof(V) == 16)
    return _mm_fmadd_pd(a, b, c);
  else if constexpr (sizeof(V) == 32 && kIsFloat)
    return _mm256_fmadd_ps(a, b, c);
  else if constexpr (sizeof(V) == 32)
    return _mm256_fmadd_pd(a, b, c);
  else if constexpr (kIsFloat)
    return _mm512_fmadd_ps(a, b, c);
  else
    return _mm512_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

template <class T, int W>
struct SimdRow {
  static constexpr int kLanesPerRegister = std::min<int>(W, kRegisterBytes / sizeof(T));
  static constexpr int kRegisterCount = W / kLanesPerRegister;
  using RegisterType = Register<T, kLanesPerRegister>;

  typename RegisterType::type registers[kRegisterCount];

  static JC_INLINE SimdRow load(const T* input) {
    SimdRow row;
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i)
      row.registers[i] = *reinterpret_cast<const typename RegisterType::unaligned_type*>(
          input + i * kLanesPerRegister);
    return row;
  }
  JC_INLINE void store(T* output) const {
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i)
      *reinterpret_cast<typename RegisterType::unaligned_type*>(output + i * kLanesPerRegister) =
          registers[i];
  }
  friend JC_INLINE SimdRow operator+(SimdRow a, const SimdRow& b) {
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i) a.registers[i] += b.registers[i];
    return a;
  }
  friend JC_INLINE SimdRow operator*(SimdRow a, const SimdRow& b) {
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i) a.registers[i] *= b.registers[i];
    return a;
  }
  friend JC_INLINE SimdRow operator*(SimdRow a, T b) {
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i) a.registers[i] *= b;
    return a;
  }
  friend JC_INLINE SimdRow multiply_add(SimdRow a, const SimdRow& b, const SimdRow& c) {
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i)
      a.registers[i] = multiply_add_register<T>(a.registers[i], b.registers[i], c.registers[i]);
    return a;
  }
  friend JC_INLINE SimdRow multiply_add(SimdRow a, T b, const SimdRow& c) {
    const auto broadcast = b - typename RegisterType::type{};
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i)
      a.registers[i] = multiply_add_register<T>(a.registers[i], broadcast, c.registers[i]);
    return a;
  }
  // NaN stays NaN.
  JC_INLINE SimdRow clamp(T low, T high) const {
    const auto lows = low - typename RegisterType::type{},
               highs = high - typename RegisterType::type{};
    SimdRow row;
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i) {
      const auto raised = registers[i] < lows ? lows : registers[i];
      row.registers[i] = raised > highs ? highs : raised;
    }
    return row;
  }
  // `a` in the lanes where `condition` is nonzero, and `b` in the others.
  friend JC_INLINE SimdRow select(const SimdRow& condition, SimdRow a, const SimdRow& b) {
    JC_UNROLL
    for (int i = 0; i < kRegisterCount; ++i)
      a.registers[i] = condition.registers[i] != 0 ? a.registers[i] : b.registers[i];
    return a;
  }
  JC_INLINE void add_to(double* totals) const {
    T lanes[W];
    store(lanes);
    for (int lane = 0; lane < W; ++lane) totals[lane] += lanes[lane];
  }
};

template <class T>
constexpr int kCacheLineWidth = kCacheLineBytes / sizeof(T);

// A cache line of a buffer: one row at the widest, and several whole rows otherwise.
template <class T>
using CacheLine = SimdRow<T, kCacheLineWidth<T>>;

}  // namespace jc

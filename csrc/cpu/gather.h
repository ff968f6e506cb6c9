// The row gather: the only loop over the matrix's entries.
#pragma once

#include <array>

#include "layout.h"
#include "simd_row.h"

namespace jc {

// A `Weights` type defines the factor on each gathered row, and on each row's sum.
template <class T>
struct UnitWeights {
  const T* output_scale;
  template <class R>
  JC_INLINE R apply_entry(R row, int64_t) const {
    return row;
  }
  template <class R>
  JC_INLINE R apply_output_scale(R sum, int64_t position) const {
    return sum * output_scale[position];
  }
};

template <class T>
struct ExplicitWeights {
  const T* values;
  template <class R>
  JC_INLINE R apply_entry(R row, int64_t slot) const {
    return row * values[slot];
  }
  template <class R>
  JC_INLINE R apply_output_scale(R sum, int64_t) const {
    return sum;
  }
};

// Calls function(the UnitWeights or ExplicitWeights of `layout`).
template <class T, class Function>
JC_INLINE void dispatch_weights(const JcLayout& layout, Function function) {
  if (layout.values) return function(ExplicitWeights<T>{static_cast<const T*>(layout.values)});
  function(UnitWeights<T>{static_cast<const T*>(layout.output_scale)});
}

template <class T, int W>
JC_INLINE const T* get_row_address(const T* source, uint32_t col_index) {
  constexpr size_t kBytes = W * sizeof(T);
  const size_t offset = kBytes >= kColIndexMultiplier ? col_index * (kBytes / kColIndexMultiplier)
                                                      : col_index / (kColIndexMultiplier / kBytes);
  return reinterpret_cast<const T*>(reinterpret_cast<const char*>(source) + offset);
}

// Returns `sum` plus the weighted `row`.
template <class Weights, class R>
JC_INLINE R add_entry(const Weights& weights, R sum, R row, int64_t slot) {
  return sum + weights.apply_entry(row, slot);
}
template <class T, class R>
JC_INLINE R add_entry(const ExplicitWeights<T>& weights, R sum, R row, int64_t slot) {
  return multiply_add(row, weights.values[slot], sum);
}

// Reads kCount column indices, two with each load. A load for each index takes 1.5 times as long as
// this on Zen 2, for rows that are in L1.
template <int kCount>
JC_INLINE std::array<uint32_t, kCount> load_indices(const uint32_t* col_indices) {
  std::array<uint32_t, kCount> indices = {col_indices[0]};
  constexpr bool kIsBigEndian = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__;
  JC_UNROLL
  for (int i = 0; i + 1 < kCount; i += 2) {
    uint64_t pair;
    std::memcpy(&pair, col_indices + i, sizeof(pair));
    indices[i + kIsBigEndian] = uint32_t(pair), indices[i + !kIsBigEndian] = uint32_t(pair >> 32);
  }
  return indices;
}

// Calls consume(lane, sum) for each lane of the slots from `begin` to `end`. Rows that need several
// registers are summed kLanesPerPass lanes at a time, so that the sums stay in registers.
template <class T, int W, bool kPrefetch, class Weights, class Consumer>
JC_INLINE void sum_lanes(const uint32_t* col_indices, const Weights& weights, const T* source,
                         int64_t begin, int64_t end, Consumer consume) {
  using R = SimdRow<T, W>;
  constexpr int kLanesPerPass = kLanes / R::kRegisterCount;
  JC_UNROLL
  for (int first = 0; first < kLanes; first += kLanesPerPass) {
    R sum[kLanesPerPass] = {};
    for (int64_t slot = begin + first; slot < end; slot += kLanes) {
      if (kPrefetch) {
        __builtin_prefetch(col_indices + slot + 4 * kPrefetchSlots);
        const auto later = load_indices<kLanesPerPass>(col_indices + slot + kPrefetchSlots);
        JC_UNROLL
        for (int i = 0; i < kLanesPerPass; ++i)
          __builtin_prefetch(get_row_address<T, W>(source, later[i]));
      }
      const auto indices = load_indices<kLanesPerPass>(col_indices + slot);
      JC_UNROLL
      for (int i = 0; i < kLanesPerPass; ++i)
        sum[i] = add_entry(weights, sum[i], R::load(get_row_address<T, W>(source, indices[i])),
                           slot + i);
    }
    JC_UNROLL
    for (int i = 0; i < kLanesPerPass; ++i) consume(first + i, sum[i]);
  }
}

template <class T, int W, bool kPrefetch, class Weights>
SimdRow<T, W> sum_long_row(const uint32_t* col_indices, const Weights& weights, const T* source,
                           int64_t begin, int64_t end) {
  using R = SimdRow<T, W>;
  constexpr int64_t kChunkSlots = kLanes * kMaxSumLength;
  const auto sum_chunk = [&](int64_t chunk_begin) {
    R total = {};
    sum_lanes<T, W, kPrefetch>(col_indices, weights, source, chunk_begin,
                               std::min(chunk_begin + kChunkSlots, end),
                               [&](int, R sum) { total = total + sum; });
    return total;
  };
  if (end - begin <= kChunkSlots) return sum_chunk(begin);
  double totals[W] = {};
  for (int64_t chunk_begin = begin; chunk_begin < end; chunk_begin += kChunkSlots)
    sum_chunk(chunk_begin).add_to(totals);
  T lanes[W];
  std::copy_n(totals, W, lanes);
  return R::load(lanes);
}

template <class T, int W, bool kPrefetch, class Weights, class Epilogue>
__attribute__((noinline)) void sum_rows(const JcLayout& layout, const Weights weights,
                                        const T* source, int64_t begin, int64_t end,
                                        const Epilogue epilogue) {
  const uint32_t* col_indices = layout.col_indices;
  const int64_t* strip = layout.strip_ptr + layout.get_strip_index(begin);
  int64_t position = begin;
  for (; position < std::min(end, layout.long_row_count); ++position, ++strip)
    epilogue(position,
             weights.apply_output_scale(
                 sum_long_row<T, W, kPrefetch>(col_indices, weights, source, strip[0], strip[1]),
                 position));
  for (; position < end; position += kLanes, ++strip) {
    sum_lanes<T, W, kPrefetch>(col_indices, weights, source, strip[0], strip[1],
                               [&](int lane, SimdRow<T, W> sum) JC_INLINE_LAMBDA {
                                 epilogue(position + lane,
                                          weights.apply_output_scale(sum, position + lane));
                               });
  }
}

// Prefetching gains 10 to 25% when each row is a cache line and they overflow L2 by far, and loses
// up to 40% otherwise.
template <class T, int W>
bool exceeds_l2_cache(const JcLayout& layout) {
  return W == kCacheLineWidth<T> && layout.cols * kCacheLineBytes > 2 << 20;
}

// Calls epilogue(position, row) for rows `begin` to `end` of (the matrix times `source`).
template <class T, int W, class Weights, class Epilogue>
void gather(const JcLayout& layout, Weights weights, const T* source, int64_t begin, int64_t end,
            Epilogue epilogue) {
  if constexpr (W == kCacheLineWidth<T>) {
    if (exceeds_l2_cache<T, W>(layout))
      return sum_rows<T, W, true>(layout, weights, source, begin, end, epilogue);
  }
  sum_rows<T, W, false>(layout, weights, source, begin, end, epilogue);
}

// Overload that uses the weights of `layout`.
template <class T, int W, class Epilogue>
void gather(const JcLayout& layout, const T* source, int64_t begin, int64_t end,
            Epilogue epilogue) {
  dispatch_weights<T>(
      layout, [&](auto weights) { gather<T, W>(layout, weights, source, begin, end, epilogue); });
}

// The epilogue that stores rows from position `first` on.
template <class T, int W>
struct StoreEpilogue {
  T* out;
  int64_t first;
  JC_INLINE void operator()(int64_t position, SimdRow<T, W> row) const {
    row.store(out + (position - first) * W);
  }
};

}  // namespace jc

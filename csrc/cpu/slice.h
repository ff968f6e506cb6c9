// Moves a slice of channels between a user's strided tensor and rows of W lanes.
//
// Batches count as further channels. A slice has from W/2 to W channels: the first half of the
// lanes holds its first W/2, and the second half its last W/2. So any width moves as two whole
// vectors with no mask, and the lanes in the overlap compute the same numbers twice.
#pragma once

#include "abi.h"
#include "simd_row.h"

namespace jc {

struct Slice {
  enum Part { kWhole, kFirstHalf, kSecondHalf };

  int64_t first, count;
  Part part = kWhole;

  bool is_half() const { return part != kWhole; }

  // One of two slices with half as many lanes, for two thread groups. Requires count > 1.
  Slice get_half(Part half) const {
    const int64_t first_count = (count + 1) / 2;
    if (half == kFirstHalf) return {first, first_count, half};
    return {first + first_count, count - first_count, half};
  }

  // The channel that a lane holds, counted across batches.
  template <int W>
  int64_t get_channel(int lane) const {
    lane %= W;
    return first + (lane < W / 2 ? lane : lane + count - W);
  }
};

template <class T, int W>
class SliceAccessor {
 public:
  SliceAccessor(const JcSignal& signal, int64_t channels, Slice slice, int64_t term = 0)
      : data_(static_cast<T*>(const_cast<void*>(signal.data)) + term * signal.term_stride),
        row_stride_(signal.row_stride) {
    int64_t batch = slice.first / channels, channel = slice.first % channels, offsets[W] = {};
    for (int64_t i = 0; i < slice.count; ++i) {
      offsets[i] = batch * signal.batch_stride + channel * signal.channel_stride;
      is_contiguous_ &= offsets[i] == offsets[0] + i;
      if (++channel == channels) channel = 0, ++batch;
    }
    for (int lane = 0; lane < W; ++lane)
      offset_[lane] = offsets[slice.get_channel<W>(lane) - slice.first];
  }

  // The size of the address range of `rows` rows.
  int64_t get_span_bytes(int64_t rows) const { return rows * row_stride_ * int64_t(sizeof(T)); }

  JC_INLINE void prefetch(int64_t node, bool is_write = false) const {
    for (int lane : {0, W - 1}) {
      const T* address = data_ + node * row_stride_ + offset_[lane];
      is_write ? __builtin_prefetch(address, 1) : __builtin_prefetch(address, 0);
    }
  }

  // Prefetches the first lane of rows `begin` to `end`, once for each cache line.
  void prefetch_for_write(int64_t begin, int64_t end) const {
    const int64_t step = std::max<int64_t>(row_stride_, kCacheLineWidth<T>);
    for (int64_t i = begin * row_stride_; i < end * row_stride_; i += step)
      __builtin_prefetch(data_ + i + offset_[0], 1);
  }

  JC_INLINE void read(int64_t node, T scale, T* output) const {
    const T* input = data_ + node * row_stride_;
    if (is_contiguous_) {
      JC_UNROLL
      for (int lane = 0; lane < W; lane += kHalf)
        (Half::load(input + offset_[lane]) * scale).store(output + lane);
    } else {
      JC_UNROLL
      for (int lane = 0; lane < W; ++lane) output[lane] = input[offset_[lane]] * scale;
    }
  }

  // Writes `input` times `lane_scales` times `scale`.
  JC_INLINE void write(int64_t node, const T* input, const T* lane_scales, T scale) const {
    T* output = data_ + node * row_stride_;
    if (is_contiguous_) {
      JC_UNROLL
      for (int lane = 0; lane < W; lane += kHalf)
        (Half::load(input + lane) * Half::load(lane_scales + lane) * scale)
            .store(output + offset_[lane]);
    } else {
      JC_UNROLL
      for (int lane = 0; lane < W; ++lane)
        output[offset_[lane]] = input[lane] * lane_scales[lane] * scale;
    }
  }

 private:
  static constexpr int kHalf = (W + 1) / 2;
  using Half = SimdRow<T, kHalf>;

  T* data_;
  int64_t row_stride_, offset_[W];
  bool is_contiguous_ = true;
};

// Calls function(std::integral_constant<int, W>) with the smallest power of two W that holds
// `count`.
template <int W, class Function>
void dispatch_width(int64_t count, Function function) {
  if constexpr (W > 1) {
    if (count <= W / 2) return dispatch_width<W / 2>(count, function);
  }
  function(std::integral_constant<int, W>{});
}

}  // namespace jc

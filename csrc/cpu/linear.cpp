// X Wᵀ + b and its gradients in W and b, for the entries X of a JcFeatures.
//
// Output channels run in slices of W lanes; see slice.h. The sums' order depends on the sizes
// alone, so results do not change with the number of threads.
#include "feature_entries.h"
#include "parallel.h"
#include "slice.h"
#include "workspace.h"

struct JcLinear {
  int64_t channels, entry_count;
  double scale;  // on every entry
  void* signal;  // [rows, channels]: the output, or in the backward pass its gradient
  void* weight;  // [channels, cols], or its gradient
  void* bias;    // [channels], or its gradient; or null
};

namespace jc {
namespace {

// Eight registers hold a row's sum, and its entries' indices are read once for all of them.
template <class T>
constexpr int kMaxWidth = std::min(8 * kRegisterBytes, 256) / sizeof(T);
constexpr int64_t kTransposeTile = 64;  // columns of the weight

// Calls function(width, slice, offset) for slice `index`. In a buffer with `rows` rows for each
// slice, the slice starts at `offset`.
template <class T, class Function>
void dispatch_slice(int64_t channels, int64_t index, int64_t rows, Function function) {
  const int64_t first = index * kMaxWidth<T>;
  const Slice slice = {first, std::min<int64_t>(kMaxWidth<T>, channels - first)};
  dispatch_width<kMaxWidth<T>>(slice.count,
                               [&](auto width) { function(width, slice, first * rows); });
}

template <class T>
int64_t count_slices(int64_t channels) {
  return (channels + kMaxWidth<T> - 1) / kMaxWidth<T>;
}

// The elements of a buffer with `rows` rows for each slice, in whole cache lines.
template <class T>
int64_t count_elements(int64_t channels, int64_t rows) {
  int64_t count = 0;
  dispatch_slice<T>(channels, count_slices<T>(channels) - 1, rows,
                    [&](auto width, Slice, int64_t offset) { count = offset + width() * rows; });
  return round_up(count, kCacheLineWidth<T>);
}

// Calls function(W, slice, offset, begin, end) on tiles of the weight's columns.
template <class T, class Function>
void for_each_weight_tile(int64_t channels, int64_t cols, int64_t depth, Function function) {
  const int64_t tiles = (cols + kTransposeTile - 1) / kTransposeTile;
  const int64_t tile_size = depth * kTransposeTile * std::min<int64_t>(channels, kMaxWidth<T>);
  parallel_for_each(count_slices<T>(channels) * tiles, 1 + (1 << 15) / tile_size, [&](int64_t i) {
    const int64_t begin = i % tiles * kTransposeTile, end = std::min(begin + kTransposeTile, cols);
    dispatch_slice<T>(channels, i / tiles, cols + 1, [&](auto width, Slice slice, int64_t offset) {
      function(width, slice, offset, begin, end);
    });
  });
}

template <class T, int W>
void multiply_block(const JcFeatures& x, int64_t block, const T* weights,
                    const SliceAccessor<T, W>& output) {
  using Row = SimdRow<T, W>;
  constexpr int kUnroll = Row::kRegisterCount >= 4 ? 1 : 4;  // independent sums
  const uint32_t* offsets = x.offsets;
  const T* values = static_cast<const T*>(x.values);
  const int64_t cols = x.cols, end = x.ranges[2 * block + 1], first = block * x.block_rows;
  alignas(kCacheLineBytes) T result[W], ones[W];
  std::fill_n(ones, W, T(1));
  int64_t i = x.ranges[2 * block], row_begin = 0;
  for (int64_t row = first; row < std::min(first + x.block_rows, x.rows); ++row) {
    const int64_t row_end = row_begin + cols;
    const auto load_term = [&](int64_t entry) JC_INLINE_LAMBDA {
      return Row::load(weights + (offsets[entry] - row_begin) * W) * values[entry];
    };
    Row sums[kUnroll] = {Row::load(weights + cols * W)};  // the bias
    for (; i + kUnroll <= end && offsets[i + kUnroll - 1] < row_end; i += kUnroll) {
      JC_UNROLL
      for (int j = 0; j < kUnroll; ++j) sums[j] = sums[j] + load_term(i + j);
    }
    if constexpr (kUnroll > 1) {
      for (; i < end && offsets[i] < row_end; ++i) sums[0] = sums[0] + load_term(i);
      sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    sums[0].store(result);
    output.write(row, result, ones, 1);
    row_begin = row_end;
  }
}

template <class T>
void multiply(const JcFeatures& x, const JcLinear& call) {
  const int64_t channels = call.channels, cols = x.cols, block_count = x.count_blocks();
  const Workspace workspace(count_elements<T>(channels, cols + 1) * sizeof(T));
  T* packed = reinterpret_cast<T*>(workspace.data());  // [slices, cols + 1, W], the bias last
  const T *weight = static_cast<T*>(call.weight), *bias = static_cast<T*>(call.bias);
  const T scale = T(call.scale);
  for_each_weight_tile<T>(channels, cols, 1,
                          [&](auto width, Slice slice, int64_t offset, int64_t begin, int64_t end) {
                            constexpr int W = width();
                            for (int lane = 0; lane < W; ++lane) {
                              const int64_t channel = slice.get_channel<W>(lane);
                              T* column = packed + offset + lane;
                              for (int64_t j = begin; j < end; ++j)
                                column[j * W] = weight[channel * cols + j] * scale;
                              if (end == cols) column[cols * W] = bias ? bias[channel] : 0;
                            }
                          });
  const JcSignal signal = {call.signal, 0, channels, 0, 1};
  const int64_t work = (call.entry_count + 4 * x.rows) * (channels + 16);
  const int64_t task_count = std::clamp<int64_t>(work >> 18, 1, block_count);
  parallel_for_each(task_count, 1, [&](int64_t task) {
    for (int64_t index = 0; index < count_slices<T>(channels); ++index) {
      dispatch_slice<T>(channels, index, cols + 1, [&](auto width, Slice slice, int64_t offset) {
        const SliceAccessor<T, width()> output(signal, channels, slice);
        const int64_t end = (task + 1) * block_count / task_count;
        for (int64_t block = task * block_count / task_count; block < end; ++block)
          multiply_block<T, width()>(x, block, packed + offset, output);
      });
    }
  });
}

template <class T, int W>
void scatter_block(const JcFeatures& x, int64_t block, const SliceAccessor<T, W>& grad, T* sums) {
  using Row = SimdRow<T, W>;
  const uint32_t* offsets = x.offsets;
  const T* values = static_cast<const T*>(x.values);
  const int64_t cols = x.cols, end = x.ranges[2 * block + 1], first = block * x.block_rows;
  const int64_t last = std::min(first + x.block_rows, x.rows);
  alignas(kCacheLineBytes) T lanes[W];
  int64_t i = x.ranges[2 * block];
  for (int64_t row = first, row_begin = 0; row < last; ++row, row_begin += cols) {
    grad.read(row, 1, lanes);
    const Row term = Row::load(lanes);
    (Row::load(sums + cols * W) + term).store(sums + cols * W);  // the bias
    // Four addresses are known before the first store, so no load waits for them.
    for (; W <= 16 && i + 4 <= end && offsets[i + 3] - row_begin < cols; i += 4) {
      T *targets[4], factors[4];
      for (int j = 0; j < 4; ++j)
        targets[j] = sums + (offsets[i + j] - row_begin) * W, factors[j] = values[i + j];
      JC_UNROLL
      for (int j = 0; j < 4; ++j) (Row::load(targets[j]) + term * factors[j]).store(targets[j]);
    }
    for (int64_t offset; i < end && (offset = offsets[i] - row_begin) < cols; ++i)
      (Row::load(sums + offset * W) + term * values[i]).store(sums + offset * W);
  }
}

// Each partition of the rows sums into a gradient of its own, and those are then added up.
template <class T>
void multiply_transposed(const JcFeatures& x, const JcLinear& call) {
  constexpr int64_t kMaxPartitions = 16, kEntriesPerColumn = 8, kMaxSumLength = 4096;
  const int64_t channels = call.channels, cols = x.cols, block_count = x.count_blocks();
  const int64_t slice_count = count_slices<T>(channels), work = call.entry_count + x.rows;
  int64_t partition_count = 1;  // A partition must repay zeroing and adding its gradient.
  while (2 * partition_count * slice_count <= kMaxPartitions &&
         work >=
             partition_count * partition_count * std::max<int64_t>(cols, 1024) * kEntriesPerColumn)
    partition_count *= 2;
  // A long partition is summed in segments, which limits the rounding error.
  const int64_t segment_rows = std::max(kMaxSumLength, x.rows * cols * kEntriesPerColumn / work);
  const int64_t segment_blocks = std::max<int64_t>(segment_rows / x.block_rows, 1);
  const bool has_segments = segment_blocks * partition_count < block_count;
  const int64_t stride = count_elements<T>(channels, cols + 1);
  const Workspace workspace((1 + has_segments) * partition_count * stride * sizeof(T));
  T* partials = reinterpret_cast<T*>(workspace.data());
  const JcSignal signal = {call.signal, 0, channels, 0, 1};
  parallel_for_each(partition_count * slice_count, 1, [&](int64_t task) {
    const int64_t partition = task / slice_count;
    const int64_t first = partition * block_count / partition_count;
    const int64_t last = (partition + 1) * block_count / partition_count;
    dispatch_slice<T>(
        channels, task % slice_count, cols + 1, [&](auto width, Slice slice, int64_t offset) {
          const SliceAccessor<T, width()> grad(signal, channels, slice);
          const int64_t size = (cols + 1) * width();
          T* total = partials + partition * stride + offset;
          if (first == last) std::fill_n(total, size, T(0));
          for (int64_t begin = first; begin < last; begin += segment_blocks) {
            T* sums = begin == first ? total : total + partition_count * stride;
            std::fill_n(sums, size, T(0));
            for (int64_t block = begin; block < std::min(begin + segment_blocks, last); ++block)
              scatter_block<T, width()>(x, block, grad, sums);
            if (sums != total) std::transform(sums, sums + size, total, total, std::plus<>());
          }
        });
  });
  T *weight = static_cast<T*>(call.weight), *bias = static_cast<T*>(call.bias);
  const T scale = T(call.scale);
  for_each_weight_tile<T>(channels, cols, partition_count,
                          [&](auto width, Slice slice, int64_t offset, int64_t begin, int64_t end) {
                            constexpr int W = width();
                            T *total = partials + offset, *tile = total + begin * W;
                            const int64_t size = (end + (end == cols) - begin) * W;
                            for (const T* other = tile + stride;
                                 other < tile + partition_count * stride; other += stride)
                              std::transform(other, other + size, tile, tile, std::plus<>());
                            for (int lane = 0; lane < W; ++lane) {
                              const int64_t channel = slice.get_channel<W>(lane);
                              const T* column = total + lane;
                              for (int64_t j = begin; j < end; ++j)
                                weight[channel * cols + j] = column[j * W] * scale;
                              if (bias && end == cols) bias[channel] = column[cols * W];
                            }
                          });
}

}  // namespace
}  // namespace jc

JC_EXPORT int jc_cpu_multiply_features(const JcFeatures* x, const JcLinear* call,
                                       int64_t is_backward) {
  const bool is_double = x->dtype == JC_FLOAT64;
  const auto forward = is_double ? jc::multiply<double> : jc::multiply<float>;
  const auto backward =
      is_double ? jc::multiply_transposed<double> : jc::multiply_transposed<float>;
  return jc::catch_exceptions([&] { (is_backward ? backward : forward)(*x, *call); });
}

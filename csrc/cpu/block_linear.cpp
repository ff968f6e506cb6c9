// relu(X Wᵀ + bias + addend) and all its gradients, each way in one pass over a tall dense X. W is
// block-diagonal, with blocks that fit in the L2 cache.
//
// BLAS would take three passes for the products, and one each for the sums, ReLU and their
// gradients. The order of each sum depends on the sizes alone, not on the number of threads.
#include "abi.h"
#include "parallel.h"
#include "workspace.h"

// [blocks, out_channels, in_channels]
struct JcBlockWeight {
  void* data;
  int64_t block_stride, out_stride, in_stride;
};

// The arrays with no stride are contiguous. Those after `weight` may be null.
struct JcBlockLinear {
  JcDtype dtype;
  int64_t rows, blocks, in_channels, out_channels, rectify;
  JcSignal input;  // [rows, blocks * in_channels], with contiguous channels
  JcBlockWeight weight;
  void* bias;    // [blocks * out_channels]; in the backward pass it receives its gradient
  void* addend;  // [rows, blocks * out_channels]; likewise
  void* output;  // The backward pass reads it if `rectify` is set.
  JcSignal grad_output;
  void* grad_input;
  JcBlockWeight grad_weight;
};

namespace jc {
namespace {

// A tile's sums fill most of the registers.
template <class T>
constexpr int kTileWidth = 2 * kRegisterBytes / sizeof(T);
constexpr int kTileHeight = kRegisterBytes == 64 ? 8 : 6;
constexpr int64_t kChunkRows = 96, kMaxPartitions = 64, kMinWorkPerThread = 1 << 20;

template <class T>
using TileRow = SimdRow<T, kTileWidth<T>>;

template <class T>
struct Strided {
  const T* data;
  int64_t row_stride, col_stride;
};

// Calls consume(i, row i of A B) for i under `height`. B is `depth` rows of kTileWidth.
template <class T, class Consumer>
JC_INLINE void multiply_panel(Strided<T> a, const T* b, int64_t b_stride, int64_t height,
                              int64_t depth, Consumer consume) {
  for (int64_t first = 0; first < height; first += kTileHeight) {
    int64_t offsets[kTileHeight];  // Rows past the end repeat the last.
    JC_UNROLL
    for (int i = 0; i < kTileHeight; ++i)
      offsets[i] = std::min<int64_t>(i, height - 1 - first) * a.row_stride;
    TileRow<T> sums[kTileHeight] = {};
    const T *column = a.data + first * a.row_stride, *row = b;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth;
                                 ++k, column += a.col_stride, row += b_stride) {
      const auto factor = TileRow<T>::load(row);
      JC_UNROLL
      for (int i = 0; i < kTileHeight; ++i)
        sums[i] = multiply_add(factor, column[offsets[i]], sums[i]);
    }
    JC_UNROLL
    for (int i = 0; i < kTileHeight; ++i) {
      if (first + i < height) consume(first + i, sums[i]);
    }
  }
}

template <class T>
JC_INLINE TileRow<T> load_lanes(const T* input, int64_t count) {
  if (count == kTileWidth<T>) return TileRow<T>::load(input);
  T lanes[kTileWidth<T>] = {};
  std::copy_n(input, count, lanes);
  return TileRow<T>::load(lanes);
}

template <class T>
JC_INLINE void store_lanes(TileRow<T> row, T* output, int64_t count) {
  if (count == kTileWidth<T>) return row.store(output);
  T lanes[kTileWidth<T>];
  row.store(lanes);
  std::copy_n(lanes, count, output);
}

// The blocks as right-hand factors of `depth` rows: [blocks, panels, depth, kTileWidth].
template <class T>
class PackedWeight {
 public:
  PackedWeight(const JcBlockLinear& call, bool is_backward)
      : blocks_(call.blocks),
        depth_(is_backward ? call.out_channels : call.in_channels),
        width_(is_backward ? call.in_channels : call.out_channels),
        weight_(call.weight) {
    if (is_backward) std::swap(weight_.out_stride, weight_.in_stride);
  }

  int64_t count_elements() const { return blocks_ * round_up(width_, kTileWidth<T>) * depth_; }

  void pack(T* memory) {
    data_ = memory;
    for_each_panel([&](int64_t block, int64_t first, int64_t count, T* panel) {
      const T* source = static_cast<const T*>(weight_.data) + block * weight_.block_stride;
      if (count < kTileWidth<T>) std::fill_n(panel, depth_ * kTileWidth<T>, T(0));
      for (int64_t k = 0; k < depth_; ++k, panel += kTileWidth<T>) {
        for (int64_t i = 0; i < count; ++i)
          panel[i] = source[(first + i) * weight_.out_stride + k * weight_.in_stride];
      }
    });
  }

  // Calls consume(row, first column, column count, sums) for the product of `height` rows of `a`.
  // Block i of those rows starts at column i * `block_stride`.
  template <class Consumer>
  void multiply(const T* a, int64_t row_stride, int64_t block_stride, int64_t height,
                Consumer consume) const {
    for_each_panel([&](int64_t block, int64_t first, int64_t count, const T* panel) {
      const int64_t column = block * width_ + first;
      multiply_panel<T>({a + block * block_stride, row_stride, 1}, panel, kTileWidth<T>, height,
                        depth_, [=](int64_t row, TileRow<T> sums) JC_INLINE_LAMBDA {
                          consume(row, column, count, sums);
                        });
    });
  }

 private:
  template <class Function>
  void for_each_panel(Function function) const {
    T* panel = data_;
    for (int64_t block = 0; block < blocks_; ++block) {
      for (int64_t first = 0; first < width_; first += kTileWidth<T>) {
        function(block, first, std::min<int64_t>(kTileWidth<T>, width_ - first), panel);
        panel += depth_ * kTileWidth<T>;
      }
    }
  }

  int64_t blocks_, depth_, width_;
  JcBlockWeight weight_;
  T* data_ = nullptr;
};

// A power of two, so that the usual numbers of threads get equal shares. The backward pass clears
// and adds a gradient of the weight for each partition.
int64_t count_partitions(const JcBlockLinear& call) {
  const int64_t work = call.rows * call.blocks * call.in_channels * call.out_channels;
  int64_t count = 1;
  while (count < kMaxPartitions && 2 * count * kMinWorkPerThread <= work &&
         count * count * kChunkRows <= call.rows)
    count *= 2;
  return count;
}

// Calls function(first row, row count) for each chunk of a partition.
template <class Function>
void for_each_chunk(int64_t rows, int64_t partition, int64_t partition_count, Function function) {
  const int64_t end = rows * (partition + 1) / partition_count;
  for (int64_t row = rows * partition / partition_count; row < end; row += kChunkRows)
    function(row, std::min(kChunkRows, end - row));
}

template <class T>
void run_forward(const JcBlockLinear& call) {
  PackedWeight<T> weight(call, false);
  const Workspace workspace(weight.count_elements() * sizeof(T));
  weight.pack(reinterpret_cast<T*>(workspace.data()));
  const int64_t width = call.blocks * call.out_channels, stride = call.input.row_stride;
  const int64_t partition_count = count_partitions(call);
  const T *bias = static_cast<T*>(call.bias), *addend = static_cast<T*>(call.addend);
  T* output = static_cast<T*>(call.output);
  const bool rectify = call.rectify;
  advise_huge_pages(output, call.rows * width * sizeof(T));
  parallel_for_each(partition_count, 1, [&](int64_t partition) {
    for_each_chunk(call.rows, partition, partition_count, [&](int64_t first, int64_t height) {
      weight.multiply(
          static_cast<const T*>(call.input.data) + first * stride, stride, call.in_channels, height,
          [=](int64_t row, int64_t column, int64_t count, TileRow<T> sums) JC_INLINE_LAMBDA {
            const int64_t index = (first + row) * width + column;
            if (bias) sums = sums + load_lanes(bias + column, count);
            if (addend) sums = sums + load_lanes(addend + index, count);
            store_lanes(rectify ? sums.clamp(0, INFINITY) : sums, output + index, count);
          });
    });
  });
}

template <class T>
class Backward {
 public:
  explicit Backward(const JcBlockLinear& call)
      : call_(call),
        weight_(call, true),
        block_width_(round_up(call.out_channels, kTileWidth<T>)),
        grad_stride_(call.blocks * block_width_ + kCacheLineWidth<T>),
        sums_size_(call.blocks * block_width_ * (call.in_channels + 1)),
        partition_size_(sums_size_ + kChunkRows * grad_stride_) {}

  void run() {
    const int64_t count = count_partitions(call_), weight_size = weight_.count_elements();
    const Workspace workspace((weight_size + count * partition_size_) * sizeof(T));
    T *memory = reinterpret_cast<T*>(workspace.data()), *partitions = memory + weight_size;
    if (call_.grad_input) weight_.pack(memory);
    parallel_for_each(count, 1, [&](int64_t partition) {
      T *sums = partitions + partition * partition_size_, *grad = sums + sums_size_;
      std::fill_n(sums, partition_size_, T(0));
      for_each_chunk(call_.rows, partition, count, [&](int64_t first, int64_t height) {
        load_gradient(first, height, grad);
        if (call_.grad_input) write_input_gradient(first, height, grad);
        add_parameter_gradients(first, height, grad, sums);
      });
    });
    for (const T* other = partitions + partition_size_;
         other < partitions + count * partition_size_; other += partition_size_)
      std::transform(other, other + sums_size_, partitions, partitions, std::plus<>());
    write_parameter_gradients(partitions);
  }

 private:
  // Copies the gradient before ReLU to `grad`, where each block is padded to whole tiles.
  void load_gradient(int64_t first, int64_t height, T* grad) const {
    const JcSignal signal = call_.grad_output;
    const int64_t count = call_.out_channels, blocks = call_.blocks, step = signal.channel_stride;
    for (int64_t row = first; row < first + height; ++row, grad += grad_stride_) {
      for (int64_t block = 0; block < blocks; ++block) {
        const T* input =
            static_cast<const T*>(signal.data) + row * signal.row_stride + block * count * step;
        T* copy = grad + block * block_width_;
        if (step == 1)
          std::copy_n(input, count, copy);
        else
          for (int64_t i = 0; i < count; ++i) copy[i] = input[i * step];
        if (!call_.rectify) continue;
        const int64_t index = (row * blocks + block) * count;
        const T* output = static_cast<const T*>(call_.output) + index;
#pragma omp simd
        for (int64_t i = 0; i < count; ++i) copy[i] = output[i] <= 0 ? 0 : copy[i];
        if (call_.addend) std::copy_n(copy, count, static_cast<T*>(call_.addend) + index);
      }
    }
  }

  void write_input_gradient(int64_t first, int64_t height, const T* grad) const {
    const int64_t width = call_.blocks * call_.in_channels;
    T* output = static_cast<T*>(call_.grad_input) + first * width;
    weight_.multiply(
        grad, grad_stride_, block_width_, height,
        [=](int64_t row, int64_t column, int64_t count, TileRow<T> sums)
            JC_INLINE_LAMBDA { store_lanes(sums, output + row * width + column, count); });
  }

  // `sums` is [panels, in_channels + 1, kTileWidth], with the bias's gradient last.
  void add_parameter_gradients(int64_t first, int64_t height, const T* grad, T* sums) const {
    const int64_t in_channels = call_.in_channels, stride = call_.input.row_stride;
    const T* input = static_cast<const T*>(call_.input.data) + first * stride;
    for (int64_t column = 0; column < call_.blocks * block_width_; column += kTileWidth<T>) {
      const auto add = [panel = sums + column * (in_channels + 1)](
                           int64_t row, TileRow<T> sum) JC_INLINE_LAMBDA {
        (TileRow<T>::load(panel + row * kTileWidth<T>) + sum).store(panel + row * kTileWidth<T>);
      };
      if (call_.grad_weight.data)
        multiply_panel<T>({input + column / block_width_ * in_channels, 1, stride}, grad + column,
                          grad_stride_, in_channels, height, add);
      if (!call_.bias) continue;
      TileRow<T> sum = {};
      for (int64_t row = 0; row < height; ++row)
        sum = sum + TileRow<T>::load(grad + row * grad_stride_ + column);
      add(in_channels, sum);
    }
  }

  void write_parameter_gradients(const T* sums) const {
    const JcBlockWeight weight = call_.grad_weight;
    const int64_t in_channels = call_.in_channels;
    for (int64_t block = 0; block < call_.blocks; ++block) {
      for (int64_t channel = 0; channel < call_.out_channels; ++channel) {
        const int64_t lane = channel % kTileWidth<T>;
        const T* column = sums + (block * block_width_ + channel - lane) * (in_channels + 1) + lane;
        if (T* bias = static_cast<T*>(call_.bias))
          bias[block * call_.out_channels + channel] = column[in_channels * kTileWidth<T>];
        if (!weight.data) continue;
        T* output = static_cast<T*>(weight.data) + block * weight.block_stride +
                    channel * weight.out_stride;
        for (int64_t i = 0; i < in_channels; ++i)
          output[i * weight.in_stride] = column[i * kTileWidth<T>];
      }
    }
  }

  const JcBlockLinear& call_;
  PackedWeight<T> weight_;
  const int64_t block_width_, grad_stride_, sums_size_, partition_size_;
};

template <class T>
void run(const JcBlockLinear& call) {
  call.grad_output.data ? Backward<T>(call).run() : run_forward<T>(call);
}

}  // namespace
}  // namespace jc

// Runs the backward pass if `call` has a `grad_output`. No size is zero.
JC_EXPORT int jc_cpu_run_block_linear(const JcBlockLinear* call) {
  const auto run = call->dtype == JC_FLOAT64 ? jc::run<double> : jc::run<float>;
  return jc::catch_exceptions([&] { run(*call); });
}

// A few steps on a wide signal, gathered from the caller's own tensors through a CSR matrix.
//
// The sliced kernel copies each slice into buffers and back, which pays when a row is then gathered
// many times. Here nothing is copied or permuted, and the layout is one counting sort. Each row
// adds its entries in their given order, so the bits do not depend on the number of threads.
#include <numeric>

#include "parallel.h"
#include "slice.h"
#include "workspace.h"

struct JcDirectLayout {
  JcDtype dtype;  // of `values`
  int64_t rows, cols, entry_count;
  int32_t* row_ptr;      // [rows + 2]; the last element is scratch
  int32_t* col_indices;  // [entry_count + kPrefetchEntries]
  void* values;          // [entry_count]
};

namespace jc {
namespace {

constexpr int64_t kPrefetchEntries = 16;
constexpr int64_t kMinWorkPerThread = 1 << 17;  // entries times channels
constexpr int64_t kTileRows = 32;
constexpr size_t kMinPrefetchedBytes = 1 << 20;  // of a term
// All rows of a block of channels are gathered before the next, so that it stays in the L3 cache.
constexpr int64_t kMaxBlockBytes = 4 << 20, kMinBlockRowBytes = 512;

template <class T, class GetValue>
void sort_entries(const JcDirectLayout& layout, const int32_t* rows, const int32_t* cols,
                  GetValue get_value) {
  int32_t *row_ptr = layout.row_ptr, *col_indices = layout.col_indices;
  T* values = static_cast<T*>(layout.values);
  const int64_t count = layout.entry_count;
  std::fill_n(row_ptr, layout.rows + 2, 0);
  for (int64_t entry = 0; entry < count; ++entry) ++row_ptr[rows[entry] + 2];
  std::partial_sum(row_ptr, row_ptr + layout.rows + 2, row_ptr);
  for (int64_t entry = 0; entry < count; ++entry) {
    const int32_t index = row_ptr[rows[entry] + 1]++;
    col_indices[index] = cols[entry], values[index] = T(get_value(entry));
  }
  std::fill_n(col_indices + count, kPrefetchEntries, 0);
}

// Rows with contiguous channels. `data` is null for an operand that is absent.
template <class T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;
  JC_INLINE T* get_row(int64_t row) const { return data + row * stride; }
};

// output = (s A + t) term - u previous + addend. `output` may be `previous`.
template <class T>
struct DirectStep {
  Rows<T> output, term, previous, addend;
  T s = 1, t = 0, u = 0;
};

// A slice's channels, as two halves that may overlap; see slice.h.
template <class T, int W>
struct Panel {
  static constexpr int kHalf = (W + 1) / 2;
  using Half = SimdRow<T, kHalf>;
  Half low = {}, high = {};

  JC_INLINE void add(const T* row, int64_t offset, T factor) {
    low = multiply_add(Half::load(row), factor, low);
    high = multiply_add(Half::load(row + offset), factor, high);
  }
};

template <class T, int W, bool kPrefetch>
JC_INLINE Panel<T, W> sum_entries(const JcDirectLayout& layout, Rows<T> term, int64_t offset,
                                  int64_t begin, int64_t end) {
  const T* values = static_cast<const T*>(layout.values);
  Panel<T, W> sum;
  for (int64_t entry = begin; entry < end; ++entry) {
    if (kPrefetch) {
      const T* later = term.get_row(layout.col_indices[entry + kPrefetchEntries]);
      JC_UNROLL
      for (int lane = 0; lane < W; lane += kCacheLineWidth<T>) __builtin_prefetch(later + lane);
    }
    sum.add(term.get_row(layout.col_indices[entry]), offset, values[entry]);
  }
  return sum;
}

// A row of more than kMaxSumLength entries adds its partial sums in double precision.
template <class T, int W>
__attribute__((noinline)) void sum_long_row(const JcDirectLayout& layout, Rows<T> term,
                                            int64_t offset, int64_t begin, int64_t end, T* lanes) {
  constexpr int kHalf = Panel<T, W>::kHalf;
  double totals[2 * kHalf] = {};
  for (; begin < end; begin += kMaxSumLength) {
    const int64_t last = std::min(begin + kMaxSumLength, end);
    const auto sum = sum_entries<T, W, false>(layout, term, offset, begin, last);
    sum.low.add_to(totals), sum.high.add_to(totals + kHalf);
  }
  std::copy_n(totals, 2 * kHalf, lanes);
}

template <class T, int W, bool kPrefetch>
__attribute__((noinline)) void run_tile(const JcDirectLayout& shared_layout,
                                        const DirectStep<T>& shared_step, Slice slice,
                                        int64_t begin, int64_t end) {
  using Half = typename Panel<T, W>::Half;
  constexpr int kHalf = Panel<T, W>::kHalf;
  // The stores may alias anything but these copies.
  const JcDirectLayout layout = shared_layout;
  const DirectStep<T> step = shared_step;
  const int64_t first = slice.first, offset = slice.count - kHalf;
  const Rows<T> term = {step.term.data ? step.term.data + first : nullptr, step.term.stride};
  for (int64_t row = begin; row < end; ++row) {
    Panel<T, W> sum;
    if (term.data) {
      const int64_t first_entry = layout.row_ptr[row], end_entry = layout.row_ptr[row + 1];
      if (__builtin_expect(end_entry - first_entry <= kMaxSumLength, 1)) {
        sum = sum_entries<T, W, kPrefetch>(layout, term, offset, first_entry, end_entry);
      } else {
        T lanes[2 * kHalf];
        sum_long_row<T, W>(shared_layout, term, offset, first_entry, end_entry, lanes);
        sum = {Half::load(lanes), Half::load(lanes + kHalf)};
      }
      sum = {sum.low * step.s, sum.high * step.s};
      if (step.t != 0) sum.add(term.get_row(row), offset, step.t);
    }
    if (step.u != 0) sum.add(step.previous.get_row(row) + first, offset, -step.u);
    if (step.addend.data) sum.add(step.addend.get_row(row) + first, offset, 1);
    T* output = step.output.get_row(row) + first;
    sum.low.store(output), sum.high.store(output + offset);
  }
}

template <class T>
class DirectRecurrence {
 public:
  DirectRecurrence(const JcCall& call, const JcDirectLayout& layout, int64_t thread_count)
      : call_(call), layout_(layout) {
    const int64_t work = (layout.entry_count + 2 * layout.rows) * (call.channels + 16);
    task_count_ = std::clamp<int64_t>(work / kMinWorkPerThread, 1, thread_count);
    const int64_t row_bytes = std::max(kMaxBlockBytes / layout.cols, kMinBlockRowBytes);
    block_width_ = round_up(row_bytes / sizeof(T), kMaxWidth);
    prefetches_ = layout.cols * call.channels * sizeof(T) > kMinPrefetchedBytes;
  }

  void run() {
    const int64_t channels = call_.channels, cols = layout_.cols;
    const bool is_sum = call_.kind == JC_SUM;
    const int64_t input_terms = is_sum ? call_.K + 1 : 1,
                  output_terms = call_.kind == JC_STACK ? call_.K + 1 : 1;
    const int64_t buffer_size = is_sum ? cols * channels : 0,
                  copy_size = call_.input.channel_stride == 1 ? 0 : cols * input_terms * channels,
                  output_size = layout_.rows * output_terms * channels;
    const Workspace workspace((buffer_size + copy_size) * sizeof(T));
    T* buffer = reinterpret_cast<T*>(workspace.data());
    advise_huge_pages(call_.output, call_.batch * output_size * sizeof(T));
    for (int64_t batch = 0; batch < call_.batch; ++batch) {
      JcSignal input = call_.input;
      input.data = static_cast<const T*>(input.data) + batch * input.batch_stride;
      if (copy_size) input = copy_signal(input, input_terms, buffer + buffer_size);
      const Rows<T> output = {static_cast<T*>(call_.output) + batch * output_size,
                              output_terms * channels};
      if (is_sum)
        run_sum(input, output, {buffer, channels});
      else if (call_.kind == JC_STACK)
        run_stack(get_term(input, 0), output);
      else
        run_step({output, get_term(input, 0), {}, {}});
    }
  }

 private:
  static constexpr int kMaxWidth = std::min(8 * kRegisterBytes, 256) / sizeof(T);

  static Rows<T> get_term(const JcSignal& signal, int64_t k) {
    return {static_cast<T*>(const_cast<void*>(signal.data)) + k * signal.term_stride,
            signal.row_stride};
  }

  JcSignal copy_signal(const JcSignal& signal, int64_t term_count, T* copy) const {
    const int64_t channels = call_.channels;
    parallel_for_each(layout_.cols, 1 + kMinWorkPerThread / channels, [&](int64_t row) {
      for (int64_t k = 0; k < term_count; ++k) {
        const T* input = get_term(signal, k).get_row(row);
        T* output = copy + (row * term_count + k) * channels;
        for (int64_t i = 0; i < channels; ++i) output[i] = input[i * signal.channel_stride];
      }
    });
    return {copy, 0, term_count * channels, channels, 1};
  }

  // Each term is gathered from the output.
  void run_stack(Rows<T> input, Rows<T> output) {
    const auto get_output = [&](int64_t k) {
      return Rows<T>{output.data + k * call_.channels, output.stride};
    };
    run_step({output, {}, {}, input});
    for (int64_t k = 0; k < call_.K; ++k) {
      const double* row = call_.table + 3 * k;
      run_step({get_output(k + 1),
                k ? get_output(k) : input,
                k ? get_output(k - 1) : input,
                {},
                T(row[0]),
                T(row[1]),
                T(k ? row[2] : 0)});
    }
  }

  // Clenshaw's recurrence, from k = K down. Its terms alternate between the two arrays.
  void run_sum(const JcSignal& input, Rows<T> output, Rows<T> buffer) {
    const int64_t K = call_.K;
    const auto get_array = [&](int64_t k) {
      return k >= K ? get_term(input, K) : k % 2 ? buffer : output;
    };
    if (K == 0) run_step({output, {}, {}, get_term(input, 0)});
    for (int64_t k = K - 1; k >= 0; --k) {
      const double* row = call_.table + 3 * k;
      run_step({get_array(k), get_array(k + 1), get_array(k + 2), get_term(input, k), T(row[0]),
                T(row[1]), T(k + 1 < K ? row[5] : 0)});
    }
  }

  // The first row of a task. A row's own loads and stores cost as much as two entries.
  int64_t find_first_row(int64_t task) const {
    const int32_t* row_ptr = layout_.row_ptr;
    const int64_t cost = (layout_.entry_count + 2 * layout_.rows) * task / task_count_;
    const auto is_earlier = [&](const int32_t& end) { return end + 2 * (&end - row_ptr) < cost; };
    return std::partition_point(row_ptr, row_ptr + layout_.rows, is_earlier) - row_ptr;
  }

  void run_step(const DirectStep<T>& step) const {
    parallel_for_each(task_count_, 1, [&](int64_t task) {
      const int64_t begin = find_first_row(task), end = find_first_row(task + 1);
      for (int64_t block = 0; block < call_.channels; block += block_width_) {
        const int64_t block_end = std::min(block + block_width_, call_.channels);
        for (int64_t row = begin; row < end; row += kTileRows) {
          for (int64_t first = block; first < block_end; first += kMaxWidth) {
            const Slice slice = {first, std::min<int64_t>(kMaxWidth, block_end - first)};
            dispatch_width<kMaxWidth>(slice.count, [&](auto width) {
              const auto run =
                  prefetches_ ? run_tile<T, width(), true> : run_tile<T, width(), false>;
              run(layout_, step, slice, row, std::min(row + kTileRows, end));
            });
          }
        }
      }
    });
  }

  const JcCall& call_;
  const JcDirectLayout& layout_;
  int64_t task_count_, block_width_;
  bool prefetches_;
};

}  // namespace
}  // namespace jc

// Fills the arrays of `layout` from a `graph.Matrix`, which has `values` or else ones between two
// scales. A null scale stands for ones.
JC_EXPORT int jc_cpu_build_direct_layout(const JcDirectLayout* layout, const int32_t* rows,
                                         const int32_t* cols, const void* values,
                                         JcDtype values_dtype, const double* row_scale,
                                         const double* col_scale) {
  const auto sort = [&](auto get_value) {
    if (layout->dtype == JC_FLOAT64)
      return jc::sort_entries<double>(*layout, rows, cols, get_value);
    jc::sort_entries<float>(*layout, rows, cols, get_value);
  };
  if (!values) {
    sort([=](int64_t entry) {
      return (row_scale ? row_scale[rows[entry]] : 1) * (col_scale ? col_scale[cols[entry]] : 1);
    });
  } else if (values_dtype == JC_FLOAT64) {
    sort([=](int64_t entry) { return static_cast<const double*>(values)[entry]; });
  } else {
    sort([=](int64_t entry) { return static_cast<const float*>(values)[entry]; });
  }
  return jc::kOk;
}

// `call` is a JC_PRODUCT, or a JC_STACK or JC_SUM with no gamma.
JC_EXPORT int jc_cpu_run_direct(const JcCall* call, const JcDirectLayout* layout,
                                int64_t thread_count) {
  return jc::catch_exceptions([&] {
    if (call->dtype == JC_FLOAT64)
      return jc::DirectRecurrence<double>(*call, *layout, thread_count).run();
    jc::DirectRecurrence<float>(*call, *layout, thread_count).run();
  });
}

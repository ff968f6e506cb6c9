// Flat loops over an edge list, which need no layout.
#include "abi.h"
#include "dot_products.h"
#include "parallel.h"
#include "slice.h"

namespace jc {
namespace {

template <class Snapshot, class Element>
bool compare_bits(const void* snapshot, const void* tensor, int64_t stride, int64_t count) {
  const Snapshot* expected = static_cast<const Snapshot*>(snapshot);
  const Element* actual = static_cast<const Element*>(tensor);
  std::atomic<bool> is_equal{true};
  parallel_for_chunks(count, 1 << 14, [&](int64_t begin, int64_t end) {
    if (!is_equal.load(std::memory_order_relaxed)) return;
    Element differences = 0;
    if (stride == 1) {
      for (int64_t i = begin; i < end; ++i) differences |= expected[i] ^ actual[i];
    } else {
      for (int64_t i = begin; i < end; ++i) differences |= expected[i] ^ actual[i * stride];
    }
    if (differences) is_equal.store(false, std::memory_order_relaxed);
  });
  return is_equal;
}

// A row is read as vectors of W <= `width` lanes. The last one overlaps its predecessor, and masks
// the lanes that they share.
template <class T, int W>
void compute_dots(const int32_t* rows, const int32_t* cols, int64_t begin, int64_t end,
                  const T* left, const T* right, int64_t width, T* out) {
  using R = SimdRow<T, W>;
  constexpr int kCount = kDotCount<T>;
  const int64_t body = (width - 1) / W * W, tail = width - W;
  T lanes[W];
  for (int lane = 0; lane < W; ++lane) lanes[lane] = tail + lane >= body;
  const R mask = R::load(lanes);
  for (int64_t entry = begin; entry < end; entry += kCount) {
    const T *a[kCount], *b[kCount];
    R sums[kCount];
    JC_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int64_t index = std::min(entry + i, end - 1);
      a[i] = left + rows[index] * width, b[i] = right + cols[index] * width;
      sums[i] = R::load(a[i] + tail) * mask * R::load(b[i] + tail);
    }
    for (int64_t c = 0; c < body; c += W) {
      JC_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] = sums[i] + R::load(a[i] + c) * R::load(b[i] + c);
    }
    const Dots<T> dots = sum_each_row<T, W>([&](int i) JC_INLINE_LAMBDA { return sums[i]; });
    if (entry + kCount <= end) {
      dots.store(out + entry);
    } else {
      T last[kCount];
      dots.store(last);
      std::copy_n(last, end - entry, out + entry);
    }
  }
}

template <class T>
void compute_sddmm(const int32_t* rows, const int32_t* cols, int64_t entry_count, const void* left,
                   const void* right, int64_t width, void* out) {
  if (width == 0) return void(std::fill_n(static_cast<T*>(out), entry_count, T(0)));
  parallel_for_chunks(entry_count, (1 << 18) / (width + 8) + 1, [&](int64_t begin, int64_t end) {
    // The largest power of two that is at most `width`, within a register.
    dispatch_width<kRegisterBytes / sizeof(T)>(width / 2 + 1, [&](auto lanes) {
      compute_dots<T, lanes()>(rows, cols, begin, end, static_cast<const T*>(left),
                               static_cast<const T*>(right), width, static_cast<T*>(out));
    });
  });
}

template <class T, class Value>
void gather_values(const int32_t* indices, int64_t count, const void* input, int64_t value_count,
                   void* output) {
  parallel_for_chunks(count, 1 << 15, [&](int64_t begin, int64_t end) {
    const Value *values = static_cast<const Value*>(input), zero = 0;
    for (int64_t i = begin; i < end; ++i)
      static_cast<T*>(output)[i] = T(*(indices[i] < value_count ? values + indices[i] : &zero));
  });
}

}  // namespace
}  // namespace jc

// A contiguous snapshot and a strided vector. Elements have 4 or 8 bytes, and a narrower snapshot
// holds integers.
struct JcComparison {
  const void* snapshot;
  int64_t snapshot_itemsize;
  const void* tensor;
  int64_t tensor_itemsize, stride, count;
};

// Returns 0 if both have the same bits, -1 if they differ, or a positive jc::Status.
JC_EXPORT int jc_cpu_compare_bits(const JcComparison* request) {
  const auto compare_bits = request->snapshot_itemsize == 8 ? jc::compare_bits<int64_t, int64_t>
                            : request->tensor_itemsize == 8 ? jc::compare_bits<int32_t, int64_t>
                                                            : jc::compare_bits<int32_t, int32_t>;
  bool is_equal = true;
  const int status = jc::catch_exceptions([&] {
    is_equal = compare_bits(request->snapshot, request->tensor, request->stride, request->count);
  });
  return is_equal ? status : -1;
}

// out[e] is the dot product of left[rows[e]] and right[cols[e]], which are contiguous matrices.
JC_EXPORT int jc_cpu_sddmm(const int32_t* rows, const int32_t* cols, int64_t entry_count,
                           JcDtype dtype, const void* left, const void* right, int64_t width,
                           void* out) {
  const auto compute_sddmm =
      dtype == JC_FLOAT64 ? jc::compute_sddmm<double> : jc::compute_sddmm<float>;
  return jc::catch_exceptions(
      [&] { compute_sddmm(rows, cols, entry_count, left, right, width, out); });
}

// out[i] is values[indices[i]] as a `dtype`, or zero if the index is `value_count`.
JC_EXPORT int jc_cpu_gather_values(const int32_t* indices, int64_t count, const void* values,
                                   int64_t value_count, JcDtype values_dtype, JcDtype dtype,
                                   void* out) {
  const bool is_wide = dtype == JC_FLOAT64;
  const auto gather_values =
      values_dtype == JC_FLOAT64
          ? (is_wide ? jc::gather_values<double, double> : jc::gather_values<float, double>)
          : (is_wide ? jc::gather_values<double, float> : jc::gather_values<float, float>);
  return jc::catch_exceptions([&] { gather_values(indices, count, values, value_count, out); });
}

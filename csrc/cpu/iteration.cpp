// K steps of z = clamp(alpha A z + restart x, low, high) from z = x, in which some elements may be
// fixed at x. Label and feature propagation have this form.
#include "slice_runner.h"
#include "term_buffers.h"

struct JcIteration {
  JcDtype dtype;
  int64_t channels, K;
  JcSignal input;
  JcSignal fixed;  // nonzero at each fixed element, in the same dtype; or null
  void* output;    // contiguous
  double alpha, restart, low, high;
};

namespace jc {
namespace {

template <class T>
struct IterationBuffers {
  IterationBuffers(const JcIteration& call, const JcLayout& layout, RegionAllocator&& allocator) {
    const int64_t rows = layout.zero_row() + 1 + layout.pair_count();
    for (T** buffer : {&term, &next, &input, &fixed})
      *buffer = allocator.allocate<T>(rows * get_max_lanes<T>(call.channels));
    bytes = allocator.get_bytes();
  }

  T *term, *next, *input, *fixed;
  int64_t bytes;
};

// The terms are multiplied by `col_scale`, apart from the last. x is not, so that the bounds and
// the fixed elements are exact.
template <class T, int W, bool kHasFixed>
void run_slice(const JcIteration& call, const JcLayout& layout, Slice slice,
               IterationBuffers<T> buffers, Worker& worker) {
  using R = SimdRow<T, W>;
  TermBuffers<T, W> terms(layout, worker, buffers.term, buffers.next);
  const SliceAccessor<T, W> input(call.input, call.channels, slice),
      fixed(kHasFixed ? call.fixed : call.input, call.channels, slice),
      output({call.output, 0, call.channels, 0, 1}, call.channels, slice);
  worker.run_phase([&](int64_t block) {
    const int64_t begin = layout.block_ptr[block], end = layout.block_ptr[block + 1];
    terms.load_first_term(block, input);
    load_rows(layout, input, nullptr, begin, end, buffers.input + begin * W);
    if (kHasFixed) load_rows(layout, fixed, nullptr, begin, end, buffers.fixed + begin * W);
  });
  const T alpha = T(call.alpha), restart = T(call.restart), low = T(call.low), high = T(call.high);
  const T* inv_scale = static_cast<const T*>(layout.inv_col_scale);
  for (int64_t k = 1; k <= call.K; ++k) {
    const T* scale = k < call.K ? static_cast<const T*>(layout.col_scale) : nullptr;
    const auto compute_row = [=, last = layout.rows - 1](int64_t position, R sum) JC_INLINE_LAMBDA {
      const int64_t index = std::min(position, last);  // The scales have no padding.
      const R x = R::load(buffers.input + position * W);
      R z = multiply_add(sum, inv_scale ? alpha * inv_scale[index] : alpha, x * restart);
      z = z.clamp(low, high);
      if (kHasFixed) z = select(R::load(buffers.fixed + position * W), x, z);
      return scale ? z * scale[index] : z;
    };
    terms.advance([&](int64_t block) { terms.multiply(block, compute_row); });
  }
  worker.run_phase([&](int64_t block) { write_nodes(layout, terms.current(), block, output); });
}

template <class T>
void iterate(const JcIteration& call, const JcLayout& layout, int64_t thread_count) {
  JcCall sizes = {};
  sizes.kind = JC_PRODUCT, sizes.batch = 1, sizes.channels = call.channels, sizes.K = call.K;
  const int64_t bytes = IterationBuffers<T>(call, layout, RegionAllocator()).bytes;
  run_slices<T>(sizes, layout, thread_count, {layout.block_count, bytes, false},
                [&](auto lanes, Slice slice, char* workspace, Worker& worker) {
                  const auto run =
                      call.fixed.data ? run_slice<T, lanes(), true> : run_slice<T, lanes(), false>;
                  run(call, layout, slice, {call, layout, RegionAllocator(workspace)}, worker);
                });
}

}  // namespace
}  // namespace jc

// `layout` is square, and K > 0.
JC_EXPORT int jc_cpu_iterate(const JcIteration* call, const JcLayout* layout,
                             int64_t thread_count) {
  const auto run = call->dtype == JC_FLOAT64 ? jc::iterate<double> : jc::iterate<float>;
  return jc::catch_exceptions([&] { run(*call, *layout, thread_count); });
}

// K steps of z = (1 - alpha) A_k z + alpha x, where A_k is the matrix after the dropout that key k
// selects. masks.h has the masks.
//
// All channels share a mask. So a block's values are masked first, a vector of slots at a time, and
// the gather then reads them from L1.
#include "gather.h"
#include "masks.h"
#include "signal_io.h"
#include "slice_runner.h"

namespace jc {
namespace {

struct Pagerank {
  const JcDropout& call;
  const JcLayout& layout;
  const uint32_t* tags;
  int64_t K;
  double alpha;
  bool is_adjoint;
};

template <class T>
struct PagerankBuffers {
  PagerankBuffers(const Pagerank& problem, RegionAllocator&& allocator) {
    const JcLayout& layout = problem.layout;
    const int64_t count = (layout.zero_row() + 1) * get_max_lanes<T>(problem.call.masks.width);
    for (T** buffer : {&term, &next, &total}) *buffer = allocator.allocate<T>(count);
    values = allocator.allocate<T>(layout.slot_count + kPrefetchSlots);
    bytes = allocator.get_bytes();
  }

  T *term, *next;
  T* total;   // x, or in the adjoint the sum of the terms so far
  T* values;  // masked
  int64_t bytes;
};

// The values of the slots from `first_slot` on.
template <class T>
struct MaskedWeights {
  const T* values;
  int64_t first_slot;
  template <class R>
  JC_INLINE R apply_entry(R row, int64_t slot) const {
    return row * values[slot - first_slot];
  }
  template <class R>
  JC_INLINE R apply_output_scale(R sum, int64_t) const {
    return sum;
  }
};

template <class T>
void mask_values(const Pagerank& problem, uint64_t key, int64_t begin, int64_t end, T* output) {
  const T* values = static_cast<const T*>(problem.layout.values) + begin;
  const uint32_t* tags = problem.tags + begin;
  const uint32_t salt = get_salt(key), multiplier = get_multiplier(key),
                 threshold = uint32_t(problem.call.masks.threshold);
  const T scale = T(problem.call.masks.scale * (1 - problem.alpha));
#pragma omp simd
  for (int64_t i = 0; i < end - begin; ++i)
    output[i] = values[i] * ((tags[i] ^ salt) * multiplier >= threshold ? scale : 0);
}

// The adjoint runs g_k = (1 - alpha) A_k g_(k+1) from k = K - 1 down, on the transposed layout, and
// gives g_0 + alpha (g_1 + ... + g_K).
template <class T, int W>
void run_slice(const Pagerank& problem, Slice slice, PagerankBuffers<T> buffers, Worker& worker) {
  using R = SimdRow<T, W>;
  const JcLayout& layout = problem.layout;
  const int64_t channels = problem.call.masks.width;
  const SliceAccessor<T, W> input({problem.call.input, 0, channels, 0, 1}, channels, slice),
      output({problem.call.output, 0, channels, 0, 1}, channels, slice);
  T *term = buffers.term, *next = buffers.next, *total = buffers.total;
  const T alpha = T(problem.alpha);
  worker.run_phase([&](int64_t block) {
    load_gather_source(layout, input, block, term);
    if (block == 0) clear_zero_row<T, W>(layout, next);
    const int64_t end = int64_t(layout.block_ptr[block + 1]) * W;
    for (int64_t i = int64_t(layout.block_ptr[block]) * W; i < end; ++i) total[i] = alpha * term[i];
  });
  for (int64_t step = 0; step < problem.K; ++step, std::swap(term, next)) {
    const uint64_t key = problem.call.masks.keys[problem.is_adjoint ? problem.K - 1 - step : step];
    const T factor = step == problem.K - 1 ? 1 : alpha;
    worker.run_phase([&](int64_t block) {
      const int64_t begin = layout.block_ptr[block], end = layout.block_ptr[block + 1];
      const int64_t first_slot = get_first_slot(layout, begin),
                    end_slot = get_first_slot(layout, end);
      constexpr int64_t kStackSlots = 8192;
      alignas(kCacheLineBytes) T stack_values[kStackSlots];
      T* values = end_slot - first_slot > kStackSlots ? buffers.values + first_slot : stack_values;
      mask_values(problem, key, first_slot, end_slot, values);
      const MaskedWeights<T> weights = {values, first_slot};
      if (!problem.is_adjoint)
        return gather<T, W>(layout, weights, term, begin, end,
                            [=](int64_t position, R sum) JC_INLINE_LAMBDA {
                              (sum + R::load(total + position * W)).store(next + position * W);
                            });
      gather<T, W>(layout, weights, term, begin, end,
                   [=](int64_t position, R sum) JC_INLINE_LAMBDA {
                     sum.store(next + position * W);
                     (sum * factor + R::load(total + position * W)).store(total + position * W);
                   });
    });
  }
  worker.run_phase([&](int64_t block) {
    write_nodes(layout, problem.is_adjoint ? total : term, block, output);
  });
}

template <class T>
void run_pagerank(const Pagerank& problem, int64_t thread_count) {
  JcCall sizes = {};
  sizes.kind = JC_DROPPED_PRODUCT, sizes.batch = 1, sizes.channels = problem.call.masks.width;
  sizes.K = problem.K;
  const int64_t bytes = PagerankBuffers<T>(problem, RegionAllocator()).bytes;
  run_slices<T>(sizes, problem.layout, thread_count, {problem.layout.block_count, bytes, false},
                [&](auto lanes, Slice slice, char* workspace, Worker& worker) {
                  run_slice<T, lanes()>(problem, slice, {problem, RegionAllocator(workspace)},
                                        worker);
                });
}

}  // namespace
}  // namespace jc

// `call` has one group and K > 0 keys. `layout` is square and has values. `tags` has one number for
// each slot.
JC_EXPORT int jc_cpu_dropped_pagerank(const JcDropout* call, const JcLayout* layout,
                                      const uint32_t* tags, int64_t K, const double* alpha,
                                      int64_t is_adjoint, int64_t thread_count) {
  const auto run = call->dtype == JC_FLOAT64 ? jc::run_pagerank<double> : jc::run_pagerank<float>;
  return jc::catch_exceptions(
      [&] { run({*call, *layout, tags, K, *alpha, is_adjoint != 0}, thread_count); });
}

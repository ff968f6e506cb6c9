// A filter or a sum on a matrix M, with the gradient of <saved, result> in the entries of M.
//
// Clenshaw's recurrence b_k = alpha_k y_k + (s_k M + t_k) b_(k+1) - u_(k+1) b_(k+2) gives the
// result b_0. The adjoint of b_k is the term T_k = P_k(M^T) saved, so entry (i, j) has the gradient
// sum_k s_k <T_k[i], b_(k+1)[j]>. The terms are computed first. Each of Clenshaw's steps then adds
// its dot products, while the rows that it gathers are in cache.
#include "coefficients.h"
#include "dot_products.h"
#include "gather.h"
#include "signal_io.h"
#include "slice_runner.h"

namespace jc {
namespace {

struct GradientProblem {
  const JcCall& call;
  const JcLayout &layout, &transpose;
  const int32_t* slot_entries;
  int64_t entry_count;
  JcDtype gradient_dtype;
  void* gradients;

  bool needs_dots() const { return call.kind == JC_FILTER_BACKWARD; }
  int64_t get_term_count() const { return call.K + needs_dots(); }
};

template <class T>
struct GradientBuffers {
  GradientBuffers(const GradientProblem& problem, RegionAllocator&& allocator) {
    const JcCall& call = problem.call;
    const int64_t rows = problem.layout.zero_row() + 1,
                  lanes = get_max_lanes<T>(call.batch * call.channels);
    term_stride = round_up(rows * lanes, 4096 / sizeof(T)) + 3 * kCacheLineWidth<T>;
    terms = allocator.allocate<T>(problem.get_term_count() * term_stride);
    for (T** buffer : {&sum, &next_sum, &input}) *buffer = allocator.allocate<T>(rows * lanes);
    slot_gradients = allocator.allocate<T>(problem.layout.slot_count);
    term_positions = allocator.allocate<int32_t>(rows);
    partials = allocator.allocate<double>(problem.layout.block_count * (call.K + 1) * lanes);
    bytes = allocator.get_bytes();
  }

  T* terms;  // in the positions of the transpose
  T *sum, *next_sum, *input;
  T* slot_gradients;        // summed over the steps and the slices
  int32_t* term_positions;  // for each position of the layout
  double* partials;         // [blocks, K + 1, W] dot products of the terms with the input
  int64_t term_stride, bytes;
};

template <class T, int W>
class GradientKernel {
 public:
  GradientKernel(const GradientProblem& problem, const Coefficients& coefficients, Slice slice,
                 GradientBuffers<T> buffers, Worker& worker)
      : problem_(problem),
        call_(problem.call),
        layout_(problem.layout),
        coefficients_(coefficients),
        slice_(slice),
        buffers_(buffers),
        worker_(worker) {
    // A channel that several lanes hold must count once in a dot product.
    for (int lane = 0; lane < W; ++lane) {
      is_distinct_[lane] = 1;
      for (int other = 0; other < lane; ++other)
        if (slice.get_channel<W>(other) == slice.get_channel<W>(lane)) is_distinct_[lane] = 0;
    }
  }

  // `dots` is [batch * channels, K + 1].
  void run(double* dots) {
    compute_terms();
    run_blocks(layout_, [&](int64_t block) { start_sum(block); });
    for (int64_t k = call_.K - 1; k >= 0; --k) {
      run_blocks(layout_, [&, alpha = load_alpha(k)](int64_t block) { step_sum(k, alpha, block); });
      std::swap(buffers_.sum, buffers_.next_sum);
    }
    const JcSignal output = {call_.output, layout_.rows * call_.channels, call_.channels, 0, 1};
    run_blocks(layout_, [&, accessor = make_accessor(output)](int64_t block) {
      write_nodes(layout_, buffers_.sum, block, accessor);
      for (int64_t k = block; problem_.needs_dots() && k <= call_.K; k += layout_.block_count)
        reduce_partials(k, dots);
      if (slice_.first + slice_.count < call_.batch * call_.channels) return;
      if (problem_.gradient_dtype == JC_FLOAT64) return write_gradients<double>(block);
      write_gradients<float>(block);
    });
  }

 private:
  using R = SimdRow<T, W>;
  static constexpr int64_t kTileRows = 64;

  // The two layouts may differ in their number of blocks.
  template <class Function>
  void run_blocks(const JcLayout& layout, Function function) {
    worker_.run_phase([&](int64_t block) {
      if (block < layout.block_count) function(block);
    });
  }

  void compute_terms() {
    const JcLayout& transpose = problem_.transpose;
    run_blocks(transpose, [&, saved = make_accessor(call_.saved)](int64_t block) {
      load_gather_source(transpose, saved, block, get_term(0));
      for (int64_t k = 1; block == 0 && k < problem_.get_term_count(); ++k)
        clear_zero_row<T, W>(transpose, get_term(k));
    });
    const ExplicitWeights<T> weights = {static_cast<const T*>(transpose.values)};
    for (int64_t k = 0; k + 1 < problem_.get_term_count(); ++k) {
      const T s = T(call_.table[3 * k]), t = T(call_.table[3 * k + 1]),
              minus_u = k ? T(-call_.table[3 * k + 2]) : 0;
      const T *term = get_term(k), *previous = get_term(k ? k - 1 : 0);
      T* next = get_term(k + 1);
      run_blocks(transpose, [&](int64_t block) {
        gather<T, W>(
            transpose, weights, term, transpose.block_ptr[block], transpose.block_ptr[block + 1],
            [=](int64_t position, R sum) JC_INLINE_LAMBDA {
              const int64_t i = position * W;
              (sum * s + R::load(term + i) * t + R::load(previous + i) * minus_u).store(next + i);
            });
      });
    }
  }

  // b_K, and for the first slice what all slices share.
  void start_sum(int64_t block) const {
    const int64_t begin = layout_.block_ptr[block], end = layout_.block_ptr[block + 1];
    if (slice_.first == 0) {
      for (int64_t position = begin; position < end; ++position)
        buffers_.term_positions[position] =
            position < layout_.rows ? problem_.transpose.position[layout_.node[position]]
                                    : int32_t(layout_.zero_row());
      std::fill(buffers_.slot_gradients + get_first_slot(layout_, begin),
                buffers_.slot_gradients + get_first_slot(layout_, end), T(0));
    }
    if (block == 0) {
      clear_zero_row<T, W>(layout_, buffers_.sum);
      clear_zero_row<T, W>(layout_, buffers_.next_sum);
    }
    load_input(call_.K, begin, end);
    const R alpha = load_alpha(call_.K);
    for (int64_t i = begin * W; i < end * W; i += W)
      (R::load(buffers_.input + i) * alpha).store(buffers_.sum + i);
    std::fill(buffers_.next_sum + begin * W, buffers_.next_sum + end * W, T(0));
    if (!problem_.needs_dots()) return;
    std::fill(get_partials(block, 0), get_partials(block + 1, 0), 0.0);
    for (int64_t first = begin; first < end; first += kTileRows)
      add_term_dots(call_.K, block, first, std::min(first + kTileRows, end));
  }

  // b_k, which overwrites b_(k+2).
  void step_sum(int64_t k, R alpha, int64_t block) const {
    const T s = T(call_.table[3 * k]), t = T(call_.table[3 * k + 1]),
            minus_u = k + 1 < call_.K ? T(-call_.table[3 * k + 5]) : 0;
    const T *sum = buffers_.sum, *input = buffers_.input;
    T* next = buffers_.next_sum;
    const ExplicitWeights<T> weights = {static_cast<const T*>(layout_.values)};
    const int64_t last = layout_.block_ptr[block + 1];
    for (int64_t begin = layout_.block_ptr[block]; begin < last; begin += kTileRows) {
      const int64_t end = std::min(begin + kTileRows, last);
      if (call_.kind == JC_SUM) load_input(k, begin, end);
      gather<T, W>(layout_, weights, sum, begin, end,
                   [=](int64_t position, R product) JC_INLINE_LAMBDA {
                     const int64_t i = position * W;
                     (product * s + R::load(sum + i) * t + R::load(next + i) * minus_u +
                      R::load(input + i) * alpha)
                         .store(next + i);
                   });
      if (problem_.needs_dots()) add_term_dots(k, block, begin, end);
      add_slot_gradients(get_term(k), R::load(is_distinct_) * s, begin, end);
    }
  }

  __attribute__((noinline)) void add_slot_gradients(const T* term, R factor, int64_t begin,
                                                    int64_t end) const {
    constexpr int kCount = kDotCount<T>;
    const uint32_t* col_indices = layout_.col_indices;
    const int32_t* term_positions = buffers_.term_positions;
    const int64_t long_row_count = layout_.long_row_count;
    const int64_t* strip = layout_.strip_ptr + layout_.get_strip_index(begin);
    const T* source = buffers_.sum;
    T* gradients = buffers_.slot_gradients;
    for (int64_t position = begin; position < end; ++strip) {
      const bool is_long = position < long_row_count;
      const int64_t first_slot = strip[0], end_slot = strip[1];
      for (int lane = 0; lane < kLanes; lane += kCount) {
        R rows[kCount];
        JC_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const int64_t index = term_positions[is_long ? position : position + lane + i];
          rows[i] = R::load(term + index * W) * factor;
        }
        for (int64_t slot = first_slot + lane; slot < end_slot; slot += kLanes) {
          const Dots<T> dots = sum_each_row<T, W>([&](int i) JC_INLINE_LAMBDA {
            return rows[i] * R::load(get_row_address<T, W>(source, col_indices[slot + i]));
          });
          (dots + Dots<T>::load(gradients + slot)).store(gradients + slot);
        }
      }
      position += is_long ? 1 : kLanes;
    }
  }

  void add_term_dots(int64_t k, int64_t block, int64_t begin, int64_t end) const {
    constexpr int kAccumulators = 4;
    const T *term = get_term(k), *input = buffers_.input;
    R dots[kAccumulators] = {};
    for (int64_t position = begin; position < end; position += kAccumulators) {
      JC_UNROLL
      for (int i = 0; i < kAccumulators; ++i)
        dots[i] = dots[i] + R::load(term + int64_t(buffers_.term_positions[position + i]) * W) *
                                R::load(input + (position + i) * W);
    }
    (dots[0] + dots[1] + dots[2] + dots[3]).add_to(get_partials(block, k));
  }

  // Blocks are added in a fixed order, so the bits do not depend on which thread ran each.
  void reduce_partials(int64_t k, double* dots) const {
    for (int lane = 0; lane < W; ++lane) {
      double total = 0;
      for (int64_t block = 0; block < layout_.block_count; ++block)
        total += get_partials(block, k)[lane];
      dots[slice_.get_channel<W>(lane) * (call_.K + 1) + k] = total;
    }
  }

  template <class Gradient>
  void write_gradients(int64_t block) const {
    Gradient *gradients = static_cast<Gradient*>(problem_.gradients), unused;
    const int32_t* entries = problem_.slot_entries;
    const T* slots = buffers_.slot_gradients;
    const int64_t end = get_first_slot(layout_, layout_.block_ptr[block + 1]),
                  entry_count = problem_.entry_count;
    for (int64_t slot = get_first_slot(layout_, layout_.block_ptr[block]); slot < end; ++slot)
      *(entries[slot] < entry_count ? gradients + entries[slot] : &unused) = Gradient(slots[slot]);
  }

  void load_input(int64_t k, int64_t begin, int64_t end) const {
    load_rows(layout_, make_accessor(call_.input, k), nullptr, begin, end,
              buffers_.input + begin * W);
  }

  R load_alpha(int64_t k) const {
    T lanes[W];
    for (int lane = 0; lane < W; ++lane)
      lanes[lane] = T(coefficients_.alpha(k, slice_.get_channel<W>(lane) % call_.channels));
    return R::load(lanes);
  }

  SliceAccessor<T, W> make_accessor(const JcSignal& signal, int64_t term = 0) const {
    return {signal, call_.channels, slice_, term};
  }
  T* get_term(int64_t k) const { return buffers_.terms + k * buffers_.term_stride; }
  double* get_partials(int64_t block, int64_t k) const {
    return buffers_.partials + (block * (call_.K + 1) + k) * W;
  }

  const GradientProblem& problem_;
  const JcCall& call_;
  const JcLayout& layout_;
  const Coefficients& coefficients_;
  const Slice slice_;
  GradientBuffers<T> buffers_;
  Worker& worker_;
  T is_distinct_[W];
};

template <class T>
void run_with_gradients(const GradientProblem& problem, int64_t thread_count) {
  const JcCall& call = problem.call;
  const Coefficients coefficients(call);
  std::vector<double> dots(problem.needs_dots() ? call.batch * call.channels * (call.K + 1) : 0);
  const SliceJob job = {std::max(problem.layout.block_count, problem.transpose.block_count),
                        GradientBuffers<T>(problem, RegionAllocator()).bytes, true};
  run_slices<T>(call, problem.layout, thread_count, job,
                [&](auto lanes, Slice slice, char* workspace, Worker& worker) {
                  GradientKernel<T, lanes()>(problem, coefficients, slice,
                                             {problem, RegionAllocator(workspace)}, worker)
                      .run(dots.data());
                });
  if (problem.needs_dots()) coefficients.write_gradients(dots.data());
}

}  // namespace
}  // namespace jc

// `call` is a JC_FILTER, a JC_FILTER_BACKWARD or a JC_SUM, with K > 0 and with `saved`. Both
// layouts are square and have values. `slot_entries` has the entry in each slot of `layout`.
JC_EXPORT int jc_cpu_run_with_gradients(const JcCall* call, const JcLayout* layout,
                                        const JcLayout* transpose, const int32_t* slot_entries,
                                        int64_t entry_count, JcDtype gradient_dtype,
                                        void* gradients, int64_t thread_count) {
  const auto run =
      call->dtype == JC_FLOAT64 ? jc::run_with_gradients<double> : jc::run_with_gradients<float>;
  return jc::catch_exceptions([&] {
    run({*call, *layout, *transpose, slot_entries, entry_count, gradient_dtype, gradients},
        thread_count);
  });
}

// Each kind of call, as a recurrence on one slice of channels.
#pragma once

#include "coefficients.h"
#include "term_buffers.h"

namespace jc {

// One thread group's partition of the workspace.
template <class T>
struct Buffers {
  T *term, *previous;
  T* total;          // for JC_FILTER and JC_FILTER_BACKWARD
  T* x;              // for JC_FILTER_BACKWARD, as is `partials`
  double* partials;  // [blocks, K + 1, line width] dot products
};

template <class T, int W>
class Recurrence {
 public:
  Recurrence(const JcCall& call, const JcLayout& layout, const Coefficients& coefficients,
             Slice slice, Buffers<T> buffers, Worker& worker, int64_t first_output_block)
      : call_(call),
        layout_(layout),
        coefficients_(coefficients),
        slice_(slice),
        buffers_(buffers),
        worker_(worker),
        first_output_block_(first_output_block),
        terms_(layout, worker, buffers.term, buffers.previous) {
    for (int lane = 0; lane < kLineLanes; ++lane)
      channel_[lane] = slice.get_channel<W>(lane) % call.channels;
  }

  // `dots` is [batch * channels, K + 1].
  void run(double* dots) {
    switch (call_.kind) {
      case JC_FILTER:
        return run_filter<false>(dots);
      case JC_FILTER_BACKWARD:
        return run_filter<true>(dots);
      case JC_STACK:
        return run_stack();
      case JC_SUM:
        return run_sum();
      case JC_PRODUCT:
        return run_product();
    }
  }

 private:
  using L = CacheLine<T>;
  static constexpr int kLineLanes = kCacheLineWidth<T>;

  // Accumulates the terms. The backward pass does the same to the incoming gradient, and also
  // computes each term's dot product with x. A step holds three terms in registers, so only every
  // third one accesses `total`.
  template <bool kComputeDots>
  void run_filter(double* dots) {
    worker_.run_phase([&, input = make_accessor(call_.input),
                       x = make_accessor(kComputeDots ? call_.saved : call_.input)](int64_t block) {
      terms_.load_first_term(block, input);
      if (!kComputeDots) return;
      const int64_t begin = layout_.block_ptr[block], end = layout_.block_ptr[block + 1];
      load_rows(layout_, x, layout_.inv_col_scale, begin, end, buffers_.x + begin * W);
      std::fill(get_partials(block, 0), get_partials(block + 1, 0), 0.0);
    });
    for (int64_t k = std::min<int64_t>(call_.K, 1), accumulated_count = 0; k <= call_.K; ++k) {
      if (k - accumulated_count < 2 && k < call_.K) {
        terms_.advance(
            [&, step = get_ascending_step(k - 1)](int64_t block) { terms_.update(step, block); });
      } else {
        const int count = int(k + 1 - accumulated_count);
        // No half slice fills a cache line.
        constexpr int kHalfLanes = std::max(W, kLineLanes / 2);
        if (slice_.is_half())
          step_and_accumulate<kComputeDots, kHalfLanes>(k, count);
        else
          step_and_accumulate<kComputeDots, kLineLanes>(k, count);
        accumulated_count = k + 1;
      }
    }
    worker_.run_phase([&, out = make_output_accessor(0)](int64_t block) {
      store_block(buffers_.total, make_ones(), block, out);
      for (int64_t k = block; kComputeDots && k <= call_.K; k += layout_.block_count)
        reduce_partials(k, dots);
    });
  }

  // Computes term k, and accumulates the last `count` terms into the total and the dot products.
  // It streams over V elements at a time. A half slice takes half as many as a whole one, and so
  // the same rows: each channel's dot product is then summed in the same order.
  template <bool kComputeDots, int V>
  void step_and_accumulate(int64_t k, int count) {
    using L = SimdRow<T, V>;
    constexpr int64_t kTileRows = TermBuffers<T, W>::kTileRows * V / kLineLanes;
    const L a0 = load_alpha<V>(k), a1 = count > 1 ? load_alpha<V>(k - 1) : L{},
            a2 = count > 2 ? load_alpha<V>(k - 2) : L{};
    const bool is_first = count == k + 1;
    const T* x = buffers_.x;
    T* total = buffers_.total;
    const auto process_tile = [&, x, total](int64_t block, int64_t begin,
                                            int64_t end) JC_INLINE_LAMBDA {
      terms_.template prefetch_tile<true>(total, begin, end);
      if (kComputeDots) terms_.template prefetch_tile<false>(x, begin, end);
      L dot0 = {}, dot1 = {}, dot2 = {};
      const auto accumulate = [&, a0, a1, a2, is_first, x, total](int64_t i, L next, L term,
                                                                  L previous) JC_INLINE_LAMBDA {
        const L old_total = is_first ? L{} : L::load(total + i);
        multiply_add(next, a0, multiply_add(term, a1, multiply_add(previous, a2, old_total)))
            .store(total + i);
        if (kComputeDots) {
          const L signal = L::load(x + i);
          dot0 = multiply_add(next, signal, dot0);
          dot1 = multiply_add(term, signal, dot1);
          dot2 = multiply_add(previous, signal, dot2);
        }
        return next;
      };
      if (k > 0) {
        terms_.template update<V>(get_ascending_step(k - 1), begin, end, accumulate);
      } else {
        const T* first = terms_.current();
        for (int64_t i = begin * W; i < end * W; i += V)
          accumulate(i, L::load(first + i), L{}, L{});
      }
      if (kComputeDots) dot0.add_to(get_partials(block, k));
      if (kComputeDots && count > 1) dot1.add_to(get_partials(block, k - 1));
      if (kComputeDots && count > 2) dot2.add_to(get_partials(block, k - 2));
    };
    terms_.advance([&](int64_t block) {
      terms_.template for_each_tile<kTileRows>(
          block, [&](int64_t begin, int64_t end) { process_tile(block, begin, end); });
    });
  }

  // Clenshaw's recurrence, from k = K down.
  void run_sum() {
    worker_.run_phase([&, input = make_accessor(call_.input, call_.K),
                       last_alpha = load_alpha(call_.K)](int64_t block) {
      terms_.load_first_term(block, input);
      const int64_t end = int64_t(layout_.block_ptr[block + 1]) * W;
      for (int64_t i = int64_t(layout_.block_ptr[block]) * W; i < end; i += kLineLanes)
        (L::load(terms_.current() + i) * last_alpha).store(terms_.current() + i);
    });
    for (int64_t k = call_.K - 1; k >= 0; --k) {
      const SliceAccessor<T, W> input = make_accessor(call_.input, k);
      terms_.advance([&, step = get_clenshaw_step(k), alpha_k = load_alpha(k)](int64_t block) {
        terms_.for_each_tile(block, [&](int64_t begin, int64_t end) {
          alignas(kCacheLineBytes) T x[TermBuffers<T, W>::kTileRows * W];
          load_rows(layout_, input, layout_.col_scale, begin, end, x);
          terms_.update(step, begin, end, [&](int64_t i, L next, L, L) JC_INLINE_LAMBDA {
            return multiply_add(L::load(x + (i - begin * W)), alpha_k, next);
          });
        });
      });
    }
    write_output(terms_.current());
  }

  // Each step also writes out the term that it reads, which no thread is changing.
  void run_stack() {
    worker_.run_phase([&, input = make_accessor(call_.input)](int64_t block) {
      terms_.load_first_term(block, input);
    });
    for (int64_t k = 0; k < call_.K; ++k) {
      terms_.advance([&, step = get_ascending_step(k), out = make_output_accessor(k),
                      alpha_k = load_alpha(k)](int64_t block) {
        terms_.update(step, block);
        store_block(terms_.current(), alpha_k, block, out);
      });
    }
    worker_.run_phase(
        [&, out = make_output_accessor(call_.K), last_alpha = load_alpha(call_.K)](int64_t block) {
          store_block(terms_.current(), last_alpha, block, out);
        });
  }

  // Blocks are added in a fixed order, so the bits do not depend on which thread ran each.
  void reduce_partials(int64_t k, double* dots) const {
    double totals[kLineLanes] = {};
    for (int64_t block = 0; block < layout_.block_count; ++block) {
      for (int lane = 0; lane < kLineLanes; ++lane) totals[lane] += get_partials(block, k)[lane];
    }
    for (int lane = W; lane < kLineLanes; ++lane) totals[lane % W] += totals[lane];
    for (int lane = 0; lane < W; ++lane)
      dots[slice_.get_channel<W>(lane) * (call_.K + 1) + k] = totals[lane];
  }

  void run_product() {
    worker_.run_phase([&, input = make_accessor(call_.input)](int64_t block) {
      terms_.load_first_term(block, input);
    });
    terms_.advance([&](int64_t block) { terms_.multiply(block); });
    write_output(terms_.current());
  }

  // Step k of the recurrence, and of Clenshaw's.
  Step<T> get_ascending_step(int64_t k) const { return read_step(k, k == 0 ? -1 : k); }
  Step<T> get_clenshaw_step(int64_t k) const { return read_step(k, k == call_.K - 1 ? -1 : k + 1); }
  Step<T> read_step(int64_t k, int64_t u_row) const {
    const double* table = call_.table;
    return {T(table[3 * k]), T(table[3 * k + 1]), u_row < 0 ? T(0) : T(-table[3 * u_row + 2]),
            u_row < 0};
  }

  void write_output(const T* buffer) {
    worker_.run_phase([&, out = make_output_accessor(0)](int64_t block) {
      store_block(buffer, make_ones(), block, out);
    });
  }

  double* get_partials(int64_t block, int64_t k) const {
    return buffers_.partials + (block * (call_.K + 1) + k) * kLineLanes;
  }

  SliceAccessor<T, W> make_accessor(const JcSignal& signal, int64_t term = 0) const {
    return {signal, call_.channels, slice_, term};
  }

  SliceAccessor<T, W> make_output_accessor(int64_t term) const {
    const int64_t row = call_.channels * (call_.kind == JC_STACK ? call_.K + 1 : 1);
    return make_accessor({call_.output, layout_.rows * row, row, call_.channels, 1}, term);
  }

  template <int V = kLineLanes>
  SimdRow<T, V> load_alpha(int64_t k) const {
    T lanes[V];
    for (int lane = 0; lane < V; ++lane)
      lanes[lane] = lane < W ? T(coefficients_.alpha(k, channel_[lane])) : lanes[lane - W];
    return SimdRow<T, V>::load(lanes);
  }

  // Thread groups write to the same cache lines of the output, so each starts at another block. A
  // half slice shares all of its lines, and requests those of a block together. Without both, a
  // pass on Cora took up to 1.35 times as long.
  void store_block(const T* buffer, L lane_scales, int64_t block,
                   const SliceAccessor<T, W>& out) const {
    block = (block + first_output_block_) % layout_.block_count;
    if (slice_.is_half()) {
      out.prefetch_for_write(layout_.get_partition_begin(layout_.rows, block),
                             layout_.get_partition_begin(layout_.rows, block + 1));
    }
    store_nodes(layout_, buffer, lane_scales, block, out);
  }

  static L make_ones() {
    T lanes[kLineLanes];
    std::fill_n(lanes, kLineLanes, T(1));
    return L::load(lanes);
  }

  const JcCall& call_;
  const JcLayout& layout_;
  const Coefficients& coefficients_;
  const Slice slice_;
  const Buffers<T> buffers_;
  Worker& worker_;
  const int64_t first_output_block_;
  TermBuffers<T, W> terms_;
  int64_t channel_[kLineLanes];  // of each lane, within its batch
};

}  // namespace jc

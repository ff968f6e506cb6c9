// The last two terms of a recurrence, and the step from them to the next.
//
// Buffers hold rows of W lanes in position order. The new term overwrites the previous one, which
// only its own row still needs. A step that also accumulates the term gathers a tile of rows into
// L1 and streams over it a cache line at a time, so that work is full width for any W.
#pragma once

#include <utility>

#include "gather.h"
#include "parallel.h"
#include "signal_io.h"

namespace jc {

template <class T>
struct Step {
  T s, t, minus_u;
  bool is_first;  // There is no previous term yet, so its buffer must not be read.

  template <class V>
  JC_INLINE V compute_next(V product, V term, V previous) const {
    return multiply_add(previous, minus_u, multiply_add(term, t, product * s));
  }
};

template <class T, int W>
class TermBuffers {
 public:
  static constexpr int64_t kTileRows = 4096 / sizeof(T) / W;

  TermBuffers(const JcLayout& layout, Worker& worker, T* term, T* previous)
      : layout_(layout),
        worker_(worker),
        term_(term),
        previous_(previous),
        exceeds_l2_(exceeds_l2_cache<T, W>(layout)) {}

  // During a step this is the term that it reads, which no thread is changing.
  T* current() const { return term_; }

  // Loads a block of the first term.
  void load_first_term(int64_t block, const SliceAccessor<T, W>& input) const {
    load_gather_source(layout_, input, block, term_);
    if (block == 0) clear_zero_row<T, W>(layout_, previous_);
  }

  // One step, in which function(block) computes the new term with one of the functions below.
  template <class Function>
  void advance(Function function) {
    for (int64_t level = 0; level < layout_.level_count; ++level)
      worker_.run_phase([&](int64_t block) { sum_pairs(level, block); });
    worker_.run_phase(function);
    std::swap(term_, previous_);
  }

  // The matrix times the current term, with no epilogue.
  void multiply(int64_t block) const {
    const int64_t begin = layout_.block_ptr[block], end = layout_.block_ptr[block + 1];
    gather<T, W>(layout_, term_, begin, end, StoreEpilogue<T, W>{previous_, 0});
  }

  // The same, and stores compute_row(position, row) in place of each row.
  template <class Function>
  void multiply(int64_t block, Function compute_row) const {
    gather<T, W>(layout_, term_, layout_.block_ptr[block], layout_.block_ptr[block + 1],
                 [=, next = previous_](int64_t position, SimdRow<T, W> row)
                     JC_INLINE_LAMBDA { compute_row(position, row).store(next + position * W); });
  }

  // With no epilogue there is little arithmetic, so it is faster to fuse it into the gather.
  void update(const Step<T> step, int64_t block) const {
    using R = SimdRow<T, W>;
    const T *terms = term_, *previous_terms = step.is_first ? term_ : previous_;
    T* next_terms = previous_;
    const auto run = [&](auto epilogue) {
      for_each_tile(block, [&](int64_t begin, int64_t end) {
        prefetch_for_write(begin, end);
        gather<T, W>(layout_, terms, begin, end, epilogue);
      });
    };
    // Every symmetric basis has t = 0. Not loading the row's own term saves 3 to 10% of a pass.
    if (step.t == 0) {
      run([=](int64_t position, R sum) JC_INLINE_LAMBDA {
        multiply_add(R::load(previous_terms + position * W), step.minus_u, sum * step.s)
            .store(next_terms + position * W);
      });
    } else {
      run([=](int64_t position, R sum) JC_INLINE_LAMBDA {
        step.compute_next(sum, R::load(terms + position * W),
                          R::load(previous_terms + position * W))
            .store(next_terms + position * W);
      });
    }
  }

  // One tile, V elements at a time. epilogue(offset, next, term, previous) returns what to store.
  template <int V = kCacheLineWidth<T>, class Epilogue>
  JC_INLINE void update(const Step<T> step, int64_t begin, int64_t end, Epilogue epilogue) const {
    using L = SimdRow<T, V>;
    prefetch_for_write(begin, end);
    alignas(kCacheLineBytes) T gathered[kTileRows * W];
    gather<T, W>(layout_, term_, begin, end, StoreEpilogue<T, W>{gathered, begin});
    const T *terms = term_, *previous_terms = step.is_first ? term_ : previous_, *input = gathered;
    T* next_terms = previous_;
    for (int64_t i = begin * W; i < end * W; i += V, input += V) {
      const L term = L::load(terms + i), previous = L::load(previous_terms + i);
      epilogue(i, step.compute_next(L::load(input), term, previous), term, previous)
          .store(next_terms + i);
    }
  }

  template <int64_t kRows = kTileRows, class Function>
  JC_INLINE void for_each_tile(int64_t block, Function function) const {
    const int64_t end = layout_.block_ptr[block + 1];
    for (int64_t begin = layout_.block_ptr[block]; begin < end; begin += kRows)
      function(begin, std::min(begin + kRows, end));
  }

  // Prefetches the tile of `buffer` that an epilogue will access. The hardware prefetcher loses
  // such streams between gathers.
  template <bool kWrite>
  JC_INLINE void prefetch_tile(const T* buffer, int64_t begin, int64_t end) const {
    if (exceeds_l2_) prefetch<kWrite>(buffer, begin, end);
  }

 private:
  static constexpr int kLineLanes = kCacheLineWidth<T>;

  void sum_pairs(int64_t level, int64_t block) const {
    const int64_t first = layout_.level_ptr[level];
    const int64_t count = layout_.level_ptr[level + 1] - first;
    const int32_t* pair = layout_.pair_cols;
    T *terms = term_, *sums = term_ + (layout_.zero_row() + 1) * W;
    const auto load_pair_row = [&](int64_t i) {
      return SimdRow<T, W>::load(terms + int64_t(pair[i]) * W);
    };
    const int64_t end = first + layout_.get_partition_begin(count, block + 1);
    for (int64_t i = first + layout_.get_partition_begin(count, block); i < end; ++i)
      (load_pair_row(2 * i) + load_pair_row(2 * i + 1)).store(sums + i * W);
  }

  // Other cores read these lines in the last step. Regaining exclusive ownership overlaps with the
  // gather.
  JC_INLINE void prefetch_for_write(int64_t begin, int64_t end) const {
    if (exceeds_l2_ || !worker_.is_single_threaded()) prefetch<true>(previous_, begin, end);
  }

  template <bool kWrite>
  static JC_INLINE void prefetch(const T* buffer, int64_t begin, int64_t end) {
    for (int64_t i = begin * W; i < end * W; i += kLineLanes)
      __builtin_prefetch(buffer + i, kWrite);
  }

  const JcLayout& layout_;
  Worker& worker_;
  T *term_, *previous_;
  const bool exceeds_l2_;
};

}  // namespace jc

// Runs a sequence of phases in one parallel region of PyTorch's own thread pool.
//
// A barrier between threads would hang where PyTorch runs the region's chunks one after another
// (inside another region, or in a forked worker). So a worker waits for a phase's *blocks*, not for
// other workers. It runs its own blocks first, which keeps those rows in its cache, and then steals
// the remaining ones. A single worker runs all blocks, and one that starts late runs none.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "errors.h"
#include "interrupt.h"
#include "simd_row.h"

namespace jc {

using ParallelBody = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain_size, ParallelBody,
                                void*);

inline ParallelFor torch_parallel_for = nullptr;

// Calls function(i) for each i under `count`, on PyTorch's threads: one for each `grain_size` calls
// at most. `function` must not throw.
template <class Function>
void parallel_for_each(int64_t count, int64_t grain_size, Function function) {
  const ParallelBody run_range = [](int64_t begin, int64_t end, void* context) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<Function*>(context))(i);
  };
  if (count <= grain_size) return run_range(0, count, &function);
  if (torch_parallel_for(0, count, grain_size, run_range, &function) != 0) throw ParallelForError{};
}

// Calls function(begin, end) on the chunks of [0, count). `chunk_size` should amortize a thread's
// overhead.
template <class Function>
void parallel_for_chunks(int64_t count, int64_t chunk_size, Function function) {
  parallel_for_each((count + chunk_size - 1) / chunk_size, 1, [&](int64_t i) {
    function(i * chunk_size, std::min((i + 1) * chunk_size, count));
  });
}

// A monotonic counter, padded against false sharing.
struct alignas(2 * kCacheLineBytes) Counter {
  std::atomic<int64_t> value{0};
};

class Worker {
 public:
  // A group of `group_size` workers shares `counters`: the completed blocks, and then the claimed
  // blocks of each worker's partition.
  Worker(int64_t block_count, int64_t rank, int64_t group_size, Counter* counters,
         InterruptPoller& interrupt)
      : block_count_(block_count),
        rank_(rank),
        group_size_(group_size),
        done_(counters),
        claimed_(counters + 1),
        interrupt_(interrupt) {}

  bool is_single_threaded() const { return group_size_ == 1; }

  // Returns when function(block) has run for every block, and its writes are visible here. After an
  // interrupt it returns at once, and the call's results are undefined.
  template <class Function>
  void run_phase(Function function) {
    if (interrupt_.poll()) return;
    if (is_single_threaded()) {
      for (int64_t block = 0; block < block_count_; ++block) function(block);
      return;
    }
    const int64_t target_count = ++phase_count_ * block_count_;
    for (int64_t offset = 0; offset < group_size_; ++offset) {
      int64_t finished_count = 0;
      for (int64_t block; (block = claim_block((rank_ + offset) % group_size_)) >= 0;
           ++finished_count)
        function(block);
      if (finished_count) done_->value.fetch_add(finished_count, std::memory_order_release);
      if (done_->value.load(std::memory_order_acquire) >= target_count) return;
    }
    for (int spins = 0; done_->value.load(std::memory_order_acquire) < target_count; ++spins) {
      if (interrupt_.is_requested()) return;
      if (spins > kSpinsBeforeYield) std::this_thread::yield();
    }
  }

 private:
  static constexpr int kSpinsBeforeYield = 1 << 16;

  int64_t claim_block(int64_t owner) {
    const int64_t first = owner * block_count_ / group_size_,
                  count = (owner + 1) * block_count_ / group_size_ - first;
    std::atomic<int64_t>& claimed = claimed_[owner].value;
    int64_t claimed_count = claimed.load(std::memory_order_relaxed);
    while (claimed_count < phase_count_ * count) {
      if (claimed.compare_exchange_weak(claimed_count, claimed_count + 1,
                                        std::memory_order_relaxed))
        return first + claimed_count - (phase_count_ - 1) * count;
    }
    return -1;
  }

  int64_t block_count_, rank_, group_size_, phase_count_ = 0;
  Counter *done_, *claimed_;
  InterruptPoller& interrupt_;
};

}  // namespace jc

// Autotunes how a call is partitioned among threads. The choice never changes a result's bits.
//
// No fixed rule is adequate. Threads that split the rows exchange a whole buffer at every step,
// which is cheap while their cores share a cache and expensive after the OS migrates them: on Actor
// two threads went from 1.3 times as fast as one to half as fast, within one process. So a call
// that repeats periodically times a few partitions, and keeps the fastest.
#pragma once

#include <algorithm>
#include <array>
#include <chrono>

#include "layout.h"

namespace jc {

// Each thread group processes slices of channels, in its own buffers. Its workers split the rows.
// Two groups can share a slice by taking one half of its channels each.
struct Partition {
  int64_t group_count, worker_count;
};

class Scheduler {
 public:
  // The calling thread's scheduler for calls like this one.
  static Scheduler& get_instance(const JcCall& call, const JcLayout& layout, int64_t slice_count,
                                 int64_t thread_count, int64_t group_bytes) {
    thread_local std::array<Scheduler, 61> cache;
    const Key key = {layout.rows, layout.slot_count,          call.kind,   call.K,
                     group_bytes, call.batch * call.channels, thread_count};
    uint64_t hash = 0;
    for (int64_t field : key) hash = hash * 1000003 + uint64_t(field);
    Scheduler& scheduler = cache[hash % cache.size()];
    if (scheduler.key_ != key)
      scheduler = Scheduler(key, call, layout, slice_count, thread_count, group_bytes);
    return scheduler;
  }

  Scheduler() = default;

  // Calls function(partition).
  template <class Function>
  void run(Function function) {
    if (candidate_count_ == 1) return function(candidates_[0].partition);
    for (int i = 0; i < candidate_count_ && remaining_trial_calls_ == 0; ++i) {
      if (i != best_index_ && is_trial_due(candidates_[i]))
        trial_index_ = i, remaining_trial_calls_ = 2;
    }
    const auto start = std::chrono::steady_clock::now();
    function(candidates_[remaining_trial_calls_ ? trial_index_ : best_index_].partition);
    record_time(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }

 private:
  using Key = std::array<int64_t, 7>;

  struct Candidate {
    Partition partition;
    double seconds = 0;
    int64_t next_trial = kMinCallsBeforeTrial;
  };

  // The cost of a step per thread that amortizes the synchronization at its end.
  static constexpr int64_t kMinCostPerWorker = 8192;
  // Above this cost, more threads are faster on any placement of cores.
  static constexpr int64_t kAlwaysParallelCost = 1 << 21;
  // The next three choose the first partition, which serves any call that does not repeat.
  //
  // On Cora (cost 22,000), two threads that split the rows are 1.2 times as fast as one if their
  // cores share a cache, and 0.45 times if they do not.
  static constexpr int64_t kMinCostForRows = 1 << 15;
  // On cores that share a cache, half slices match split rows on Actor (84,000), and take 1.4 times
  // as long on Photo (270,000).
  static constexpr int64_t kMaxCostForHalves = 1 << 17;
  // Half slices exchange the output. On distant cores they are 0.75 times as fast as one thread at
  // K = 3 on Cora, and 1.3 times at K = 10.
  static constexpr int64_t kMinStepsForHalves = 6;
  static constexpr int64_t kSmallWorkspaceBytes = 8 << 20;
  static constexpr int64_t kMinCallsBeforeTrial = 8;
  static constexpr double kTrialTimeFraction = 0.01;  // the overhead of one slower candidate

  Scheduler(Key key, const JcCall& call, const JcLayout& layout, int64_t slice_count,
            int64_t thread_count, int64_t group_bytes)
      : key_(key) {
    const int64_t cost = layout.get_prefix_cost(layout.padded_rows());
    const int64_t worker_count = std::clamp<int64_t>(cost / kMinCostPerWorker, 1,
                                                     std::min(thread_count, layout.block_count));
    // Buffers for half of the slices take two copies of x at most.
    const int64_t max_group_count =
        std::max({slice_count / 2, kSmallWorkspaceBytes / group_bytes, int64_t(1)});
    int64_t group_count = std::min({thread_count, slice_count, max_group_count});
    // The buffers of two half slices are as large as those of the whole one.
    const bool uses_halves = slice_count == 1 && call.batch * call.channels > 1 && worker_count > 1;
    if (uses_halves) group_count = 2;
    const Partition by_channels = {group_count, std::min(worker_count, thread_count / group_count)};

    // Thread groups exchange no terms, so their speed does not depend on the placement of cores.
    // But each reads all column indices, and has its own buffers.
    const bool prefers_channels =
        uses_halves
            ? cost < kMaxCostForHalves && call.kind != JC_STACK && call.K >= kMinStepsForHalves
            : worker_count < thread_count ||
                  (thread_count % group_count == 0 && group_bytes <= kSmallWorkspaceBytes);
    if (group_count > 1 && prefers_channels) add_candidate(by_channels);
    add_candidate({1, worker_count});
    if (group_count > 1 && !prefers_channels) add_candidate(by_channels);
    if (cost >= kAlwaysParallelCost || worker_count < 2) return;
    if (cost < kMinCostForRows && candidates_[0].partition.group_count == 1)
      best_index_ = candidate_count_;
    add_candidate({1, worker_count / 2});
    if (worker_count >= 4) add_candidate({1, std::max<int64_t>(worker_count / 8, 1)});
  }

  void add_candidate(Partition partition) { candidates_[candidate_count_++].partition = partition; }

  // True at `next_trial`, or when the current partition is 30% slower than this one's last trial.
  bool is_trial_due(const Candidate& candidate) const {
    return call_count_ >= candidate.next_trial ||
           (candidate.seconds > 0 && candidates_[best_index_].seconds > 1.3 * candidate.seconds);
  }

  void record_time(double seconds) {
    ++call_count_;
    Candidate& best = candidates_[best_index_];
    if (remaining_trial_calls_ == 0) {
      // The estimate rises by at most 10% per call, so that one preempted call has no effect.
      best.seconds = best.seconds == 0 ? seconds : std::min(seconds, 1.1 * best.seconds);
    } else if (--remaining_trial_calls_ == 0) {  // The first call of a trial only warms the caches.
      Candidate& trial = candidates_[trial_index_];
      trial.seconds = seconds;
      Candidate& slower = seconds < best.seconds ? best : trial;
      const double overhead =
          2 * (std::max(seconds, best.seconds) / std::min(seconds, best.seconds) - 1);
      slower.next_trial = call_count_ + int64_t(std::clamp(overhead / kTrialTimeFraction,
                                                           4.0 * kMinCallsBeforeTrial, 1e4));
      if (&slower == &best) best_index_ = trial_index_;
    }
  }

  Key key_ = {};
  std::array<Candidate, 4> candidates_ = {};
  int candidate_count_ = 0, best_index_ = 0, trial_index_ = 0, remaining_trial_calls_ = 0;
  int64_t call_count_ = 0;
};

}  // namespace jc

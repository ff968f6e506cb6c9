// Finds pairs of columns that many rows of an all-ones matrix have in common. Each such pair is
// summed once in a step, and becomes a new column that replaces both. Pairs of pairs follow, a
// level at a time.
#include <algorithm>
#include <iterator>
#include <numeric>
#include <utility>

#include "abi.h"
#include "adjacency_lists.h"
#include "errors.h"

namespace jc {
namespace {

// A pair costs two loads, a store and cache space, so it must save several loads.
constexpr size_t kMinSharedRows = 10;
constexpr size_t kSampledRows = 4;
constexpr size_t kMaxCandidates = 2;
constexpr int64_t kWorkPerEntry = 100;  // keeps the search linear in the size of the graph
// Each level adds one synchronization to each step. Graphs that are rich in duplicate nodes lose
// over a third of their entries to the first level, and others under a fifth for no gain.
constexpr double kMinFirstLevelSaving = 0.25, kMinLaterLevelSaving = 0.02;

class PairFinder {
 public:
  PairFinder(const int32_t* rows, const int32_t* cols, int64_t entry_count, int64_t node_count)
      : cols_by_row(group_by_key(rows, cols, entry_count, node_count)),
        rows_by_col_(group_by_key(cols, rows, entry_count, node_count)),
        work_budget_(kWorkPerEntry * entry_count) {
    for (auto& list : rows_by_col_) std::sort(list.begin(), list.end());
  }

  // Pairs the existing columns by descending entry count. Returns the number of entries removed.
  int64_t add_level() {
    const int32_t col_count = int32_t(rows_by_col_.size());
    hit_counts_.assign(col_count, 0);
    std::vector<int32_t> queue(col_count);
    std::iota(queue.begin(), queue.end(), 0);
    std::stable_sort(queue.begin(), queue.end(), [&](int32_t a, int32_t b) {
      return rows_by_col_[a].size() > rows_by_col_[b].size();
    });
    int64_t saved = 0;
    for (int32_t col : queue) {
      while (work_budget_ > 0 && rows_by_col_[col].size() >= kMinSharedRows && try_add_pair(col))
        saved += rows_by_col_.back().size();
    }
    return saved;
  }

  AdjacencyLists cols_by_row;
  std::vector<int32_t> pairs;  // two columns each

 private:
  // Finds columns that occur in each of a few rows of `col`.
  void find_candidates(int32_t col) {
    const std::vector<int32_t>& rows = rows_by_col_[col];
    candidates_.clear();
    for (size_t i = 0; i < kSampledRows; ++i) {
      const std::vector<int32_t>& others =
          cols_by_row[rows[(2 * i + 1) * rows.size() / (2 * kSampledRows)]];
      work_budget_ -= others.size();
      for (int32_t other : others) {
        if (size_t(other) < hit_counts_.size() && other != col && hit_counts_[other]++ == 0)
          candidates_.push_back(other);
      }
    }
    size_t kept_count = 0;
    for (int32_t other : candidates_) {
      if (std::exchange(hit_counts_[other], 0) >= kSampledRows && kept_count < kMaxCandidates)
        candidates_[kept_count++] = other;
    }
    candidates_.resize(kept_count);
  }

  bool try_add_pair(int32_t col) {
    find_candidates(col);
    int32_t best_col = -1;
    std::vector<int32_t> shared_rows;
    for (int32_t other : candidates_) {
      const std::vector<int32_t>&a = rows_by_col_[col], &b = rows_by_col_[other];
      work_budget_ -= a.size() + b.size();
      scratch_.clear();
      std::set_intersection(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(scratch_));
      if (scratch_.size() > shared_rows.size()) shared_rows = scratch_, best_col = other;
    }
    if (shared_rows.size() < kMinSharedRows) return false;

    for (int32_t row : shared_rows) {
      std::vector<int32_t>& list = cols_by_row[row];
      work_budget_ -= list.size() / 4;
      *std::find(list.begin(), list.end(), col) = int32_t(rows_by_col_.size());
      *std::find(list.begin(), list.end(), best_col) = list.back();
      list.pop_back();
    }
    for (int32_t paired_col : {col, best_col}) {
      std::vector<int32_t>& list = rows_by_col_[paired_col];
      scratch_.clear();
      std::set_difference(list.begin(), list.end(), shared_rows.begin(), shared_rows.end(),
                          std::back_inserter(scratch_));
      list = scratch_;
      pairs.push_back(paired_col);
    }
    rows_by_col_.push_back(std::move(shared_rows));
    return true;
  }

  AdjacencyLists rows_by_col_;  // sorted
  int64_t work_budget_;
  std::vector<int32_t> candidates_, scratch_;
  std::vector<uint32_t> hit_counts_;
};

}  // namespace
}  // namespace jc

// Rewrites the edge list in place, and updates `entry_count`. Column `node_count + i` is the sum of
// the columns pairs[2 * i] and pairs[2 * i + 1]. There are fewer than `entry_count` / 2 pairs.
// Those of level l are from level_ptr[l] to level_ptr[l + 1], and use only earlier levels.
// `level_count` is the maximum on input and the number built on output; if that is zero, nothing is
// rewritten.
JC_EXPORT int jc_cpu_merge_column_pairs(int32_t* rows, int32_t* cols, int64_t* entry_count,
                                        int64_t node_count, int32_t* pairs, int64_t* level_count,
                                        int32_t* level_ptr) {
  return jc::catch_exceptions([&] {
    jc::PairFinder finder(rows, cols, *entry_count, node_count);
    const int64_t max_levels = std::exchange(*level_count, 0);
    level_ptr[0] = 0;
    for (int64_t saved = *entry_count;
         *level_count < max_levels && saved > jc::kMinLaterLevelSaving * *entry_count;) {
      saved = finder.add_level();
      if (*level_count == 0 && saved <= jc::kMinFirstLevelSaving * *entry_count) return;
      if (saved > 0) level_ptr[++*level_count] = int32_t(finder.pairs.size() / 2);
    }
    std::copy(finder.pairs.begin(), finder.pairs.end(), pairs);
    *entry_count = 0;
    for (int32_t row = 0; row < node_count; ++row) {
      for (int32_t col : finder.cols_by_row[row])
        rows[*entry_count] = row, cols[(*entry_count)++] = col;
    }
  });
}

// Adjacency lists, for the costlier preparations behind `optimize=True`.
#pragma once

#include "degrees.h"

namespace jc {

using AdjacencyLists = std::vector<std::vector<int32_t>>;

// For each key, its values in the order given.
inline AdjacencyLists group_by_key(const int32_t* keys, const int32_t* values, int64_t entry_count,
                                   int64_t key_count) {
  const Degrees counts = count_degrees(keys, entry_count, key_count);
  AdjacencyLists lists(key_count);
  for (int64_t key = 0; key < key_count; ++key) lists[key].reserve(counts[key]);
  for (int64_t entry = 0; entry < entry_count; ++entry) lists[keys[entry]].push_back(values[entry]);
  return lists;
}

}  // namespace jc

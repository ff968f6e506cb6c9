// Node degrees: a histogram of row or column indices.
#pragma once

#include "huge_pages.h"

namespace jc {

using Degrees = std::vector<int32_t>;

inline Degrees count_degrees(const int32_t* indices, int64_t entry_count, int64_t node_count) {
  Degrees degree = allocate_zeros<int32_t>(node_count);
  for (int64_t entry = 0; entry < entry_count; ++entry) ++degree[indices[entry]];
  return degree;
}

}  // namespace jc

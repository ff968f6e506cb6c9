// Dropout with counter-based random numbers. jacobiconv_fast/backends/masks.py defines the masks.
#pragma once

#include "abi.h"

namespace jc {

template <class Index>  // uint32_t, or a vector of them
JC_SHARED Index compute_tags(Index entry) {
  entry = (entry ^ entry >> 16) * 0x7feb352du;
  entry = (entry ^ entry >> 15) * 0x846ca68bu;
  return entry ^ entry >> 16;
}
JC_SHARED uint32_t compute_tag(uint32_t entry) { return compute_tags(entry); }
JC_SHARED uint32_t get_salt(uint64_t key) { return uint32_t(key); }
JC_SHARED uint32_t get_multiplier(uint64_t key) { return uint32_t(key >> 32) | 1; }

}  // namespace jc

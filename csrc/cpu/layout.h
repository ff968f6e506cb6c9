// The CPU's layout of a sparse matrix: sliced ELL over rows that are sorted by degree.
//
// A row's index in that order is its *position*. A square matrix numbers its columns by position
// too, so the recurrence needs no permutation between steps. Entries are stored in *strips* of
// kLanes lanes, slot by slot across the lanes, so that kLanes independent sums are in flight and a
// loop ends only once for each strip. A strip holds kLanes short rows, or one long row interleaved
// across its lanes. Unused slots point at a row of zeros that follows the padded columns.
#pragma once

#include "abi.h"

namespace jc {

constexpr int kLanes = 8;
constexpr int kRowAlign = 16;  // the rows of one float channel that fill a cache line
// The most terms that one float accumulator takes. On a star with 100,000 leaves and x = 1, a
// straight sum is off by 3.5e-3, and blocks of this size by about 4e-6.
constexpr int kMaxSumLength = 256;
constexpr int kMaxBlocks = 512;
// Column indices are stored multiplied by this, so that an x86 address reaches a row of up to 64
// bytes with no shift. That is a third of the gather's instructions, and about 5% of its time.
constexpr int kColIndexMultiplier = 8;
// How far the gather prefetches, in slots. `col_indices` ends with this much padding.
constexpr int kPrefetchSlots = 256;

constexpr int64_t round_up(int64_t n, int64_t multiple) {
  return (n + multiple - 1) / multiple * multiple;
}

}  // namespace jc

// jacobiconv_fast/_native/abi.py has the schema, and backends/cpu/strips.py owns the arrays.
struct JcLayout {
  int64_t rows, cols;
  int64_t long_row_count;  // the first positions, a multiple of kLanes
  int64_t block_count;     // tasks of about equal cost, independent of the thread count
  int64_t slot_count;
  int64_t level_count;    // of shared pairs, whose sums follow the zero row; see pairs.cpp
  int32_t* node;          // [rows] the node at each position
  int32_t* position;      // [rows] its inverse
  int64_t* strip_ptr;     // [strips + 1] in slots
  int32_t* block_ptr;     // [block_count + 1] in positions, multiples of kRowAlign
  uint32_t* col_indices;  // [slot_count + kPrefetchSlots]
  int32_t* level_ptr;     // [level_count + 1] in pairs
  int32_t* pair_cols;     // [pairs, 2] columns

  // The remaining arrays have the call's dtype. A matrix has `values`, or else it is a binary
  // matrix between a row and a column scale. The buffers then hold col_scale * y, so that a step is
  // an unweighted sum times `output_scale`.
  const void* values;         // [slot_count]
  const void* output_scale;   // [padded rows] row scale times column scale
  const void* col_scale;      // [rows] column scale; null for ones
  const void* inv_col_scale;  // [rows] its reciprocal

  int64_t padded_rows() const { return jc::round_up(rows, jc::kRowAlign); }
  int64_t zero_row() const { return jc::round_up(cols, jc::kRowAlign); }
  int64_t pair_count() const { return level_count ? level_ptr[level_count] : 0; }
  bool is_square() const { return rows == cols; }
  int64_t get_strip_index(int64_t row_position) const {
    return row_position < long_row_count
               ? row_position
               : long_row_count + (row_position - long_row_count) / jc::kLanes;
  }
  // The first index of `block`, when `count` items are partitioned evenly among the blocks.
  int64_t get_partition_begin(int64_t count, int64_t block) const {
    return count * block / block_count;
  }
  // The cost of the rows before `row_position`, in slots. A row's own loads and stores take about
  // as long as four.
  int64_t get_prefix_cost(int64_t row_position) const {
    return strip_ptr[get_strip_index(row_position)] + 4 * row_position;
  }
};

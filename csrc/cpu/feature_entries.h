// The nonzero entries of a feature matrix that survive dropout, for `DropoutLinear`.
//
// features.cpp finds them in one pass over a dense or CSR matrix, and linear.cpp multiplies by them
// in both directions. Rows come in blocks, and an entry's offset is its row-major index within its
// block. So the scan never looks for the end of a row, and runs at the speed of memory.
#pragma once

#include "abi.h"

struct JcFeatures {
  JcDtype dtype;
  int64_t rows, cols, block_rows;
  int64_t capacity;   // of `offsets` and `values`, in entries
  int64_t* ranges;    // [blocks, 2]: where each block's entries begin and end
  uint32_t* offsets;  // nondecreasing in their row
  void* values;       // without dropout's scale

  int64_t count_blocks() const { return (rows + block_rows - 1) / block_rows; }
};

// The kernels that build a JcCsr, between the sorts that prepare.cu enqueues. They give the same
// arrays as the tensor operations in backends/gpu/structure.py, which describes the windows.
#pragma once

#include "dtypes.cuh"
#include "grid_stride.cuh"
#include "plan.h"

// Packed by backends/gpu/native_layout.py.
struct JcLayoutRequest {
  int64_t rows, cols, entry_count, slot_count;
  int64_t may_use_windows, max_distance, max_window_quads, window_size;
  const int32_t *entry_rows, *entry_cols;
  int32_t *col_indices, *row_ptr, *position, *row_bin_offsets;  // as in JcCsr
  int32_t* node;                                                // [rows], the inverse of `position`
  int32_t* slot;     // [entry_count]: each entry's index in `col_indices`
  int32_t* scratch;  // null if those six arrays are already built
  int64_t scratch_words;
  // The outputs are the values if `entry_values` is set, or else the three scales.
  JcDtype dtype;  // of the outputs
  const void* entry_values;
  JcDtype entry_values_dtype;
  int64_t entry_values_stride;
  const double *input_row_scale, *input_col_scale;  // by node; null means all ones
  void *values, *output_scale, *col_scale, *inv_col_scale;
};

namespace jc {

struct StructureArguments : JcLayoutRequest {
  uint32_t* local_count;  // of entries near the diagonal
  // Each pair of arrays is the input of a sort, and after it the sorted output.
  int32_t *sorted_rows, *sorted_entries;  // [entry_count]
  int32_t *row_keys, *sorted_nodes;       // [rows]
  int32_t* entry_ptr;                     // [rows + 1], by node, into `sorted_entries`

  // Rows are sorted by ascending key. Those in a window have keys above this, and the others up to
  // it.
  __host__ __device__ int32_t get_max_quads() const {
    return (entry_count + kQuadSize - 1) / kQuadSize;
  }
  JC_DEVICE int32_t count_quads(int64_t row) const {
    return (entry_ptr[row + 1] - entry_ptr[row] + kQuadSize - 1) / kQuadSize;
  }
};

__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_entry_keys(const __grid_constant__ StructureArguments args) {
  uint32_t local_count = 0;
  for_each_index(args.entry_count, [&](int64_t i) {
    args.sorted_rows[i] = args.entry_rows[i], args.sorted_entries[i] = i;
    if (args.may_use_windows)
      local_count += abs(args.entry_rows[i] - args.entry_cols[i]) <= args.max_distance;
  });
  if (local_count) atomicAdd(args.local_count, local_count);
  for_each_index(args.slot_count,
                 [&](int64_t i) { args.col_indices[i] = max(args.rows, args.cols); });
}

__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_row_keys(const __grid_constant__ StructureArguments args) {
  const auto find_row = [&](int64_t row) {
    return find_partition_point(args.entry_count,
                                [&](int64_t i) { return args.sorted_rows[i] < row; });
  };
  const bool uses_windows =
      args.may_use_windows && 2 * int64_t(*args.local_count) > args.entry_count;
  for_each_index(args.rows, [&](int64_t row) {
    const int64_t begin = find_row(row), end = find_row(row + 1),
                  quads = (end - begin + kQuadSize - 1) / kQuadSize;
    const int64_t window_end = (row / args.window_size + 1) * (args.max_window_quads + 1);
    args.row_keys[row] = args.get_max_quads() - quads +
                         (uses_windows && quads <= args.max_window_quads ? window_end : 0);
    args.sorted_nodes[row] = row;
    args.entry_ptr[row] = begin;
    if (row + 1 == args.rows) args.entry_ptr[args.rows] = end;
  });
}

// Leaves each row's length in `row_ptr`, for a prefix sum.
__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_positions(const __grid_constant__ StructureArguments args) {
  for_each_index(args.rows, [&](int64_t position) {
    const int32_t node = args.node[position] = args.sorted_nodes[position];
    args.position[node] = position;
    args.row_ptr[position] = args.count_quads(node);
    if (position == 0) args.row_ptr[args.rows] = 0;
  });
  for_each_index(kWarpSize, [&](int64_t bits) {
    const int64_t key = args.get_max_quads() - (int64_t(1) << bits);
    args.row_bin_offsets[bits] =
        find_partition_point(args.rows, [&](int64_t i) { return args.row_keys[i] < key; });
  });
}

__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_columns(const __grid_constant__ StructureArguments args) {
  for_each_index(args.entry_count, [&](int64_t i) {
    const int32_t row = args.sorted_rows[i], entry = args.sorted_entries[i],
                  column = args.entry_cols[entry];
    const int32_t slot = args.slot[entry] =
        args.row_ptr[args.position[row]] * kQuadSize + (i - args.entry_ptr[row]);
    args.col_indices[slot] = args.rows == args.cols ? args.position[column] : column;
  });
}

__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_values(const __grid_constant__ JcLayoutRequest request) {
  const JcDtype dtype = request.dtype;
  if (request.entry_values) {
    return for_each_index(request.entry_count, [&](int64_t i) {
      const double value = load_as_double(request.entry_values, request.entry_values_dtype,
                                          i * request.entry_values_stride);
      store_from_double(request.values, dtype, request.slot[i], value);
    });
  }
  for_each_index(request.rows, [&](int64_t i) {
    const int32_t node = request.node[i];
    const auto read_scale = [](const double* scale, int64_t index) {
      return scale ? scale[index] : 1;
    };
    store_from_double(
        request.output_scale, dtype, i,
        read_scale(request.input_row_scale, node) * read_scale(request.input_col_scale, node));
    store_from_double(request.col_scale, dtype, i, read_scale(request.input_col_scale, i));
    store_from_double(request.inv_col_scale, dtype, i, 1 / read_scale(request.input_col_scale, i));
  });
}

}  // namespace jc

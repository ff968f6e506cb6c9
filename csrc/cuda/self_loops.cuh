// Removes the self-loops of an edge list, and keeps the order of the other entries.
#pragma once

#include "grid_stride.cuh"

// Packed by graph/gpu_scan.py. The entries after the first `edge_count` are added loops, and stay.
struct JcLoopRemoval {
  int64_t edge_count, entry_count;
  const int32_t *sources, *targets;
  const double* values;  // or null
  int32_t *kept_sources, *kept_targets, *kept_indices;
  double* kept_values;
  int32_t* scratch;  // the loops before each group of entries, and then CUB's memory
  int64_t scratch_words;

  static constexpr int kGroupSize = 32;

  __host__ __device__ int64_t count_groups() const {
    return (entry_count + kGroupSize - 1) / kGroupSize;
  }
  JC_DEVICE int32_t count_loops(int64_t begin, int64_t end) const {
    int32_t count = 0;
    for (int64_t i = begin; i < end && i < edge_count; ++i) count += sources[i] == targets[i];
    return count;
  }
};

namespace jc {

__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_loop_counts(const __grid_constant__ JcLoopRemoval request) {
  for_each_index(request.count_groups() + 1, [&](int64_t group) {
    request.scratch[group] =
        request.count_loops(group * request.kGroupSize, (group + 1) * request.kGroupSize);
  });
}

__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_kept_entries(const __grid_constant__ JcLoopRemoval request) {
  for_each_index(request.entry_count, [&](int64_t i) {
    if (request.count_loops(i, i + 1)) return;
    const int64_t group = i / request.kGroupSize;
    int64_t index = i - request.scratch[group];
    if (request.scratch[group + 1] != request.scratch[group])
      index -= request.count_loops(group * request.kGroupSize, i);
    request.kept_sources[index] = request.sources[i],
    request.kept_targets[index] = request.targets[i];
    request.kept_indices[index] = i;
    if (request.values) request.kept_values[index] = request.values[i];
  });
}

}  // namespace jc

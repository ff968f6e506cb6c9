// What Python passes to the CUDA library in addition to a JcCall, and how a launch lays out its
// memory.
#pragma once

#include <algorithm>

#include "abi.h"
#include "pcd.h"

// A CSR matrix whose rows are padded to whole quads of four entries, and sorted by descending
// length. In a large matrix with locality, short rows come last and are sorted only within windows.
// A row's index in that order is its position. Padding has column max(rows, cols), where the
// buffers keep a row of zeros. Floating arrays have the type that the recurrence runs in, and null
// means all ones. jacobiconv_fast/backends/gpu/layout.py builds it.
struct JcCsr {
  int64_t rows, cols;
  const int32_t* row_ptr;          // [rows + 1], by position, in quads
  const int32_t* col_indices;      // [quads, 4]: positions if square, or else node indices
  const int32_t* position;         // [rows], by node
  const int32_t* row_bin_offsets;  // [32]: the count of rows with over 2^j quads, outside windows
  const void* values;              // [quads, 4]
  const void* output_scale;        // [rows], by position: the factor on a row's sum
  const void* col_scale;           // [cols], by node: the buffers hold col_scale * y
  const void* inv_col_scale;       // [rows], by node: its reciprocal, if the matrix is square
  const uint32_t* tag;             // [quads, 4], for JC_DROPPED_PRODUCT
};

// The sizes that a plan depends on.
struct JcProblem {
  JcKind kind;
  int64_t itemsize;  // of the type that the recurrence runs in
  int64_t batch, channels, K, rows, cols, entries;
};

// Chosen by jacobiconv_fast/backends/cuda/heuristics.py. All but `blocks` are powers of two.
struct JcPlan {
  int64_t shared;  // 1: one block runs a slice of channels, in shared memory. 0: the grid does
  int64_t vector;  // channels for each lane: 16 bytes, or one float if shared
  int64_t lanes;   // across a row, so a slice has vector * lanes channels
  int64_t chunk;   // the most entries that one group of lanes sums, from 4
  int64_t threads, blocks;
};

namespace jc {

constexpr int kWarpSize = 32;
constexpr int kWarpBits = 5;
constexpr int kQuadSize = 4;
constexpr int kMaxRowBin = 20;  // A row is shared by at most 2^20 groups of lanes.

// The first row and slot of each bin, in each block's shared memory; see spmm.cuh.
struct RowBins {
  uint32_t first_row[kWarpSize], first_slot[kWarpSize], slot_count;
  bool is_last_block;
};

// Step k of one column of gamma, for the chain rule.
struct ChainRuleStep {
  GammaFactor factor;
  double scale, grad_scale;
};

// A plan and the sizes and offsets derived from it. Python reads only the first field.
struct Launch {
  int64_t workspace_bytes;
  // Byte offsets in the workspace, which starts with the buffers unless they are in shared memory.
  int64_t buffer_bytes, hub_partials, hub_counters, partials, dots, chain_steps;
  int64_t width, slices;
  // Byte offsets in shared memory, which starts with the RowBins.
  int32_t alpha, scratch, buffers, shared_bytes;
  int32_t last_channels;  // of the last slice
  int32_t row_bytes, shared, vector, threads, blocks, hub_tiles;
  int32_t lane_bits, slice_bits, chunk_bits /* in quads */, tile_bits;
};

// A bump allocator of aligned offsets.
class Arena {
 public:
  explicit Arena(int64_t alignment) : alignment_(alignment) {}
  int64_t align_up(int64_t bytes) const {
    return (bytes + alignment_ - 1) / alignment_ * alignment_;
  }
  int64_t allocate(int64_t bytes) {
    size += align_up(bytes);
    return size - align_up(bytes);
  }
  int64_t size = 0;

 private:
  int64_t alignment_;
};

inline int log2_exact(int64_t power_of_two) { return __builtin_ctzll(power_of_two); }

inline bool is_valid(const JcPlan& plan) {
  for (const int64_t value : {plan.vector, plan.lanes, plan.chunk, plan.threads}) {
    if (value < 1 || value > 1024 || (value & (value - 1))) return false;
  }
  return plan.lanes <= kWarpSize &&
         plan.threads >= std::max<int64_t>(kWarpSize, plan.vector * plan.lanes) &&
         plan.blocks >= 1 && plan.chunk >= kQuadSize;
}

inline Launch create_launch(const JcProblem& problem, const JcPlan& plan) {
  const int64_t slice = plan.vector * plan.lanes, row_bytes = slice * problem.itemsize;
  const int64_t terms = problem.K + 1, tile = plan.threads / plan.lanes;
  const bool is_backward = problem.kind == JC_FILTER_BACKWARD;
  const int buffers = is_backward || problem.kind == JC_SUM ? 4 : problem.kind == JC_FILTER ? 3 : 2;

  Launch launch = {};
  launch.width = problem.batch * problem.channels;
  launch.slices = (launch.width + slice - 1) / slice;
  launch.last_channels = launch.width - (launch.slices - 1) * slice;
  launch.row_bytes = row_bytes;
  launch.shared = plan.shared != 0;
  launch.vector = plan.vector;
  launch.threads = plan.threads;
  launch.blocks = plan.shared ? std::min(plan.blocks, launch.slices) : plan.blocks;
  launch.lane_bits = log2_exact(plan.lanes);
  launch.slice_bits = log2_exact(slice);
  launch.chunk_bits = log2_exact(plan.chunk / kQuadSize);
  launch.tile_bits = log2_exact(tile);
  // A row gets under 2 * degree / chunk slots, which bounds the tiles of split rows.
  launch.hub_tiles = plan.shared ? 0 : 2 * problem.entries / (plan.chunk * tile);

  Arena shared(16), global(128);
  shared.allocate(sizeof(RowBins));
  launch.alpha = shared.allocate(terms * row_bytes);
  launch.scratch = shared.allocate(plan.threads / kWarpSize * row_bytes);
  launch.buffers = shared.size;
  Arena& buffer_arena = plan.shared ? shared : global;
  launch.buffer_bytes =
      buffer_arena.align_up((std::max(problem.rows, problem.cols) + 1) * row_bytes);
  buffer_arena.allocate(buffers * launch.buffer_bytes);
  launch.hub_partials = global.allocate(launch.hub_tiles * row_bytes);
  launch.hub_counters = global.allocate(launch.hub_tiles * sizeof(uint32_t));
  if (is_backward) {
    const int64_t block_count = plan.shared ? 1 : plan.blocks;
    launch.partials = global.allocate(terms * block_count * launch.width * problem.itemsize);
    launch.dots = global.allocate(terms * problem.channels * sizeof(double));
    launch.chain_steps = global.allocate(terms * problem.channels * sizeof(ChainRuleStep));
  }
  launch.shared_bytes = std::min<int64_t>(shared.size, INT32_MAX);
  launch.workspace_bytes = global.size;
  return launch;
}

// The kernel's one parameter. It stays in constant memory, and so costs no registers.
struct KernelArguments {
  JcCall call;
  JcCsr csr;
  Launch launch;
  char* workspace;
  char* buffers[4];  // pointers into `workspace`
};

}  // namespace jc

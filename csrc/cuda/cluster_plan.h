// The layout and the memory of the cluster kernel. backends/cuda/cluster.py is its Python side.
#pragma once

#include "plan.h"

// A square matrix diag(row_scale) W diag(col_scale), with W all ones, in host memory.
struct JcClusterRequest {
  int64_t block_count, threads;
  int64_t chunk;           // the most entries that one lane sums, unless its row has a whole warp
  int64_t max_warp_quads;  // of one step; a longer hub would stall the other warps
  int64_t node_count, entry_count;
  const int32_t *rows, *cols;
  const float *output_scale, *col_scale, *inv_col_scale;  // by node, as in JcCsr
};

namespace jc {

constexpr int kMaxClusterSize = 16, kClusterThreads = 1024;

// One warp's unit of work: 32 >> split_bits rows, each summed by 1 << split_bits lanes.
struct alignas(8) Tile {
  uint16_t first_row;
  uint8_t row_count, split_bits;
  uint16_t first_quad, quad_count;  // Here a quad is four columns for each of the 32 lanes.
};

struct alignas(8) LaneQuad {
  uint32_t low, high;  // two 16-bit columns each
};

struct alignas(16) ClusterRow {
  int32_t node;
  float output_scale, col_scale, inv_col_scale;
};

// Rows are numbered block by block. The last 32 of `padded_rows` are zeros, one in each bank, which
// the padding of a tile points at.
struct ClusterLayout {
  int32_t padded_rows, block_count, warp_count;
  int32_t max_rows, max_tiles, max_quads;  // of one block
  int32_t first_row[kMaxClusterSize + 1];
  // Byte offsets in the layout's storage.
  int64_t rows;           // ClusterRow [node_count]
  int64_t warp_tile_ptr;  // int32_t [block_count, warp_count + 1]: each warp's first tile
  int64_t tiles;          // Tile [block_count, max_tiles]
  int64_t columns;        // LaneQuad [block_count, max_quads, 32]
};

// The step that gives a term, and that term's weight.
struct alignas(16) ClusterStep {
  float s, t, minus_u, alpha;
};

// Python keeps it as opaque bytes after the first field.
struct ClusterLaunch {
  int64_t workspace_bytes;  // a BlockCounter, and then the partial dot products
  int64_t partials, blocks, shared_bytes;
  // Byte offsets in shared memory, which starts with a flag.
  int32_t columns, tiles, terms, signal, output_scale, total, scales, coefficients, steps,
      warp_dots;
  int32_t dots, chain_steps;  // The last block reuses the memory for these.
  int32_t has_shared_columns;
  ClusterLayout layout;
};

inline ClusterLaunch create_cluster_launch(const JcProblem& problem, const ClusterLayout& layout,
                                           bool has_shared_columns) {
  const bool is_backward = problem.kind == JC_FILTER_BACKWARD;
  const int64_t terms = problem.K + 1, row_bytes = layout.max_rows * sizeof(float);
  ClusterLaunch launch = {};
  launch.layout = layout;
  launch.has_shared_columns = has_shared_columns;
  launch.blocks = problem.batch * problem.channels * layout.block_count;

  Arena shared(16), global(128);
  shared.allocate(sizeof(bool));
  Arena reused = shared;
  launch.columns =
      shared.allocate(has_shared_columns * layout.max_quads * kWarpSize * sizeof(LaneQuad));
  launch.tiles = shared.allocate(layout.max_tiles * sizeof(Tile));
  launch.terms = shared.allocate(2 * layout.padded_rows * sizeof(float));
  launch.signal = shared.allocate(row_bytes);
  launch.output_scale = shared.allocate(row_bytes);
  launch.scales = shared.allocate(terms * sizeof(double));
  launch.coefficients = shared.allocate(terms * sizeof(double));
  launch.steps = shared.allocate(terms * sizeof(ClusterStep));
  if (is_backward) {
    launch.total = shared.allocate(row_bytes);
    launch.warp_dots = shared.allocate(terms * layout.warp_count * sizeof(float));
    launch.dots = reused.allocate(terms * problem.channels * sizeof(double));
    launch.chain_steps = reused.allocate(terms * problem.channels * sizeof(ChainRuleStep));
    global.allocate(sizeof(uint64_t));
    launch.partials = global.allocate(terms * launch.blocks * sizeof(float));
  }
  launch.shared_bytes = std::max(shared.size, reused.size);
  launch.workspace_bytes = global.size;
  return launch;
}

struct ClusterArguments {
  JcCall call;
  ClusterLaunch launch;
  const char* storage;
  char* workspace;
};

}  // namespace jc

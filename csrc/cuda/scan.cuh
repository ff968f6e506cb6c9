// Compares an edge list with earlier ones, and unless one is equal, checks, copies and normalizes
// it. A mini-batch's graph is new in each step, so this is one cooperative launch, after which the
// host reads one record. graph/convention.py defines the conventions.
#pragma once

#include <cmath>

#include "dtypes.cuh"
#include "grid_stride.cuh"
#include "thread_group.cuh"

// Packed by graph/gpu_scan.py.
struct JcScan {
  static constexpr int kMaxCandidates = 8;

  struct Indices {
    const void* data;
    int64_t stride;
  };
  // The outputs of an earlier scan. `weight` is null if it has none, or those of another dtype.
  struct Candidate {
    const int32_t *sources, *targets;
    const void* weight;
  };

  int64_t edge_count, target_count, source_count, index_bytes;
  Indices source, target;
  const void* weight;  // or null
  JcDtype weight_dtype;
  int64_t weight_stride;
  void* weight_copy;
  double* values;  // for the edges and then the added loops; unwritten if all weights are 1
  int64_t adds_loops, drops_loops, keeps_loop_weights;
  JcNormalization normalization;
  int64_t counts_sources;      // An edge adds to the degree of its source, or else of its target.
  int32_t *sources, *targets;  // the edges and then the added loops
  double* scale;               // [nodes], as `DegreeScale` in graph/scan.py
  int64_t* scratch;            // ScanState, and then 1 word for each node, or 4 with weights
  int64_t candidate_count;
  int64_t comparable_mask;  // Bit i: candidate i has weights of this dtype, or neither has any.
  Candidate candidates[kMaxCandidates];
};

// An index is -1 if there is no such candidate.
struct JcScanResult {
  int64_t is_valid, equal_index, same_edges_index, dropped_count, has_values, has_source_only_nodes,
      is_symmetric;
};

namespace jc {

// Properties of the edge list. Flags are only ever set, and start cleared.
enum ScanFlag : uint32_t {
  kInvalid = 1,
  kWeighted = 2,
  kHasSources = 4,
  kUnsortedBySource = 8,
  kUnsortedByTarget = 16,
  kHalvesDiffer = 32,
  kPairsDiffer = 64,
  kMissingReverse = 128,
};

struct ScanState {
  uint32_t flags, different_edges, different_weights, dropped_count;

  __host__ __device__ uint32_t get_same_edges(const JcScan& scan) const {
    return ~different_edges & ((1u << scan.candidate_count) - 1);
  }
  __host__ __device__ uint32_t get_equal(const JcScan& scan) const {
    return get_same_edges(scan) & ~different_weights & uint32_t(scan.comparable_mask);
  }
};

// The second half of the list is the first reversed, or each edge is followed by its reverse.
JC_SHARED bool has_paired_reverse_edges(uint32_t flags) {
  return !(flags & kHalvesDiffer) || !(flags & kPairsDiffer);
}
JC_SHARED bool is_sorted(uint32_t flags) {
  return !(flags & kUnsortedBySource) || !(flags & kUnsortedByTarget);
}

inline JcScanResult summarize_scan(const JcScan& scan, const ScanState& state) {
  const uint32_t flags = state.flags;
  return {!(flags & kInvalid),
          __builtin_ffs(state.get_equal(scan)) - 1,
          __builtin_ffs(state.get_same_edges(scan)) - 1,
          state.dropped_count,
          (flags & kWeighted) != 0,
          (flags & kHasSources) != 0,
          has_paired_reverse_edges(flags) || (is_sorted(flags) && !(flags & kMissingReverse))};
}

class EdgeScanner {
 public:
  JC_DEVICE explicit EdgeScanner(const JcScan& scan)
      : scan_(scan),
        state_(*reinterpret_cast<ScanState*>(scan.scratch)),
        node_count_(scan.target_count),
        entry_count_(scan.edge_count + scan.adds_loops * node_count_) {}

  JC_DEVICE void run() const {
    if (scan_.candidate_count) {
      compare_candidates();
      sync_all_blocks();
      const ScanState comparison = {0, state_.different_edges, state_.different_weights, 0};
      if (comparison.get_equal(scan_)) return;
    }
    for_each_index(node_count_ * (scan_.weight ? 4 : 1), [&](int64_t i) { node_words()[i] = 0; });
    sync_all_blocks();
    copy_edges();
    sync_all_blocks();
    const uint32_t flags = load_relaxed(&state_.flags);
    sync_all_blocks();  // All blocks take the same branch, so none may set a flag before this.
    if (flags & kInvalid) return;
    if (flags & kWeighted) return compute_values();
    if (scan_.normalization != JC_NONE) compute_scale(flags);
  }

 private:
  using Word = unsigned long long;

  struct Edge {
    int64_t source, target;

    JC_DEVICE Edge flip() const { return {target, source}; }
    JC_DEVICE bool operator!=(Edge other) const {
      return source != other.source || target != other.target;
    }
    JC_DEVICE bool operator<(Edge other) const {
      return source < other.source || (source == other.source && target < other.target);
    }
  };

  struct NodeCounts {
    uint32_t degree;
    union {
      uint32_t last_loop;     // If loops are added: the node's last one, counting edges from 1.
      uint32_t other_degree;  // If not, and `degree` is zero: the edges whose other end it is.
    };
  };

  // A weighted degree, in fixed point relative to the node's largest weight. Integer atomics give
  // the same bits in any order, and each weight is rounded to 2^-62 of the largest.
  struct NodeSum {
    Word max_bits, high, low;

    JC_DEVICE int get_shift() const {
      double max_weight;
      memcpy(&max_weight, &max_bits, sizeof(max_weight));
      return max_weight == 0 ? 0 : kLimbBits - 1 - ilogb(max_weight);
    }
  };
  static constexpr int kLimbBits = 31;

  JC_DEVICE int64_t* node_words() const {
    return scan_.scratch + sizeof(ScanState) / sizeof(int64_t);
  }
  JC_DEVICE NodeCounts& get_node_counts(int64_t node) const {
    return reinterpret_cast<NodeCounts*>(node_words())[node];
  }
  JC_DEVICE NodeSum& get_node_sum(int64_t node) const {
    return reinterpret_cast<NodeSum*>(node_words() + node_count_)[node];
  }

  JC_DEVICE int64_t read_index(const JcScan::Indices& indices, int64_t i) const {
    if (scan_.index_bytes == 8)
      return static_cast<const int64_t*>(indices.data)[i * indices.stride];
    return static_cast<const int32_t*>(indices.data)[i * indices.stride];
  }
  JC_DEVICE Edge read_edge(int64_t i) const {
    return {read_index(scan_.source, i), read_index(scan_.target, i)};
  }
  JC_DEVICE double read_weight(int64_t i) const {
    return load_as_double(scan_.weight, scan_.weight_dtype, i * scan_.weight_stride);
  }
  JC_DEVICE Edge read_copy(int64_t i) const { return {scan_.sources[i], scan_.targets[i]}; }
  JC_DEVICE int64_t get_degree_node(Edge edge) const {
    return scan_.counts_sources ? edge.source : edge.target;
  }
  JC_DEVICE bool is_dropped(Edge edge) const {
    return scan_.drops_loops && edge.source == edge.target;
  }

  static JC_DEVICE void set_bits(uint32_t& word, uint32_t bits) {
    if (bits && (bits & ~load_relaxed(&word))) atomicOr(&word, bits);
  }

  JC_DEVICE void compare_candidates() const {
    uint32_t different_edges = 0, different_weights = 0;
    for_each_index(scan_.edge_count, [&](int64_t i) {
      const Edge edge = read_edge(i);
      for (int index = 0; index < scan_.candidate_count; ++index) {
        const JcScan::Candidate& candidate = scan_.candidates[index];
        if (different_edges >> index & 1) continue;
        different_edges |= (edge != Edge{candidate.sources[i], candidate.targets[i]}) << index;
        if (candidate.weight)
          different_weights |=
              (read_weight(i) != load_as_double(candidate.weight, scan_.weight_dtype, i)) << index;
      }
    });
    set_bits(state_.different_edges, different_edges);
    set_bits(state_.different_weights, different_weights);
  }

  JC_DEVICE void copy_edges() const {
    const int64_t edge_count = scan_.edge_count, half = edge_count / 2;
    uint32_t flags = edge_count % 2 ? kHalvesDiffer | kPairsDiffer : 0, dropped_count = 0;
    for_each_index(edge_count, [&](int64_t i) {
      const Edge edge = read_edge(i);
      if (uint64_t(edge.source) >= uint64_t(scan_.source_count) ||
          uint64_t(edge.target) >= uint64_t(scan_.target_count)) {
        flags |= kInvalid;
        return;
      }
      scan_.sources[i] = edge.source, scan_.targets[i] = edge.target;
      if (scan_.weight) {
        const double weight = read_weight(i);
        store_from_double(scan_.weight_copy, scan_.weight_dtype, i, weight);
        if (weight != 1) flags |= fabs(weight) < INFINITY ? kWeighted : kInvalid;
      }
      if (is_dropped(edge)) {
        ++dropped_count;
        if (scan_.keeps_loop_weights)
          atomicMax(&get_node_counts(edge.source).last_loop, uint32_t(i + 1));
      }
      if (scan_.normalization == JC_NONE) return;
      if (!is_dropped(edge)) atomicAdd(&get_node_counts(get_degree_node(edge)).degree, 1u);
      if (i < half && edge.flip() != read_edge(i + half)) flags |= kHalvesDiffer;
      if (i == 0) return;
      const Edge previous = read_edge(i - 1);
      if (i % 2 && edge.flip() != previous) flags |= kPairsDiffer;
      if (!(previous < edge)) flags |= kUnsortedBySource;
      if (!(previous.flip() < edge.flip())) flags |= kUnsortedByTarget;
    });
    for_each_index(entry_count_ - edge_count, [&](int64_t node) {
      scan_.sources[edge_count + node] = scan_.targets[edge_count + node] = node;
    });
    set_bits(state_.flags, flags);
    if (dropped_count) atomicAdd(&state_.dropped_count, dropped_count);
  }

  JC_DEVICE bool uses_sqrt() const { return scan_.normalization >= JC_SYMMETRIC; }
  JC_DEVICE double invert_degree(double degree) const {
    return 1 / (uses_sqrt() ? sqrt(degree) : degree);
  }

  // A strictly sorted list has no duplicates, so it is symmetric if each edge's reverse is in it.
  JC_DEVICE void compute_scale(uint32_t scan_flags) const {
    if (uses_sqrt() && !has_paired_reverse_edges(scan_flags)) {
      const auto read_key = [&](int64_t i) {
        return scan_flags & kUnsortedBySource ? read_copy(i).flip() : read_copy(i);
      };
      uint32_t flags = 0;
      for_each_index(scan_.edge_count, [&](int64_t i) {
        const Edge edge = read_copy(i), reverse = read_key(i).flip();
        NodeCounts& other = get_node_counts(get_degree_node(edge.flip()));
        if (!scan_.adds_loops && !is_dropped(edge) && !other.degree) {
          flags |= kHasSources;
          atomicAdd(&other.other_degree, 1u);
        }
        if (!is_sorted(scan_flags) || (flags & kMissingReverse)) return;
        const int64_t index = find_partition_point(
            scan_.edge_count, [&](int64_t j) { return read_key(j) < reverse; });
        if (index == scan_.edge_count || read_key(index) != reverse) flags |= kMissingReverse;
      });
      set_bits(state_.flags, flags);
      sync_all_blocks();
      scan_flags = load_relaxed(&state_.flags);
    }
    for_each_index(node_count_, [&](int64_t node) {
      const bool keeps_sources = scan_.normalization == JC_SYMMETRIC_WITH_SOURCES;
      double degree = double(get_node_counts(node).degree) + scan_.adds_loops;
      if (!degree && keeps_sources) degree = get_node_counts(node).other_degree;
      scan_.scale[node] = degree                                         ? invert_degree(degree)
                          : (scan_flags & kHasSources) && !keeps_sources ? 0
                                                                         : 1;
    });
  }

  JC_DEVICE double get_entry_weight(int64_t i) const {
    if (i < scan_.edge_count) return is_dropped(read_copy(i)) ? 0 : read_weight(i);
    const uint32_t last_loop = get_node_counts(i - scan_.edge_count).last_loop;
    return last_loop ? read_weight(last_loop - 1) : 1;
  }

  // Sets the scale of each node that has none yet from the weights of the entries for which
  // get_node(edge) is that node.
  template <class GetNode>
  JC_DEVICE void scale_by_weights(GetNode get_node) const {
    for_each_index(entry_count_, [&](int64_t i) {
      const double magnitude = fabs(scan_.values[i]);
      Word bits;
      memcpy(&bits, &magnitude, sizeof(bits));
      atomicMax(&get_node_sum(get_node(read_copy(i))).max_bits, bits);
    });
    sync_all_blocks();
    for_each_index(entry_count_, [&](int64_t i) {
      NodeSum& total = get_node_sum(get_node(read_copy(i)));
      const double scaled = ldexp(scan_.values[i], total.get_shift()), high = trunc(scaled);
      atomicAdd(&total.high, Word(int64_t(high)));
      atomicAdd(&total.low, Word(int64_t(rint(ldexp(scaled - high, kLimbBits)))));
    });
    sync_all_blocks();
    for_each_index(node_count_, [&](int64_t node) {
      const NodeSum total = get_node_sum(node);
      get_node_sum(node) = {};
      if (scan_.scale[node] != 0) return;
      const double scaled =
          double(int64_t(total.high)) + ldexp(double(int64_t(total.low)), -kLimbBits);
      const double degree = ldexp(scaled, -total.get_shift());
      if (uses_sqrt() && degree < 0) set_bits(state_.flags, kInvalid);
      scan_.scale[node] = degree ? invert_degree(degree) : 0;
    });
    sync_all_blocks();
  }

  JC_DEVICE void compute_values() const {
    for_each_index(entry_count_, [&](int64_t i) { scan_.values[i] = get_entry_weight(i); });
    if (scan_.normalization == JC_NONE) return;
    for_each_index(node_count_, [&](int64_t node) { scan_.scale[node] = 0; });
    scale_by_weights([&](Edge edge) { return get_degree_node(edge); });
    if (uses_sqrt()) {
      for_each_index(entry_count_, [&](int64_t i) {
        const Edge edge = read_copy(i);
        if (scan_.scale[get_degree_node(edge.flip())] == 0 &&
            (i >= scan_.edge_count || !is_dropped(edge)))
          set_bits(state_.flags, kHasSources);
      });
    }
    if (scan_.normalization == JC_SYMMETRIC_WITH_SOURCES)
      scale_by_weights([&](Edge edge) { return get_degree_node(edge.flip()); });
    for_each_index(entry_count_, [&](int64_t i) {
      const Edge edge = read_copy(i);
      const double other = uses_sqrt() ? scan_.scale[get_degree_node(edge.flip())] : 1;
      scan_.values[i] = scan_.values[i] * scan_.scale[get_degree_node(edge)] * other;
    });
  }

  const JcScan& scan_;
  ScanState& state_;
  const int64_t node_count_, entry_count_;
};

__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare_edges(const __grid_constant__ JcScan scan) {
  EdgeScanner(scan).run();
}

}  // namespace jc

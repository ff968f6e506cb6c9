// Orders nodes so that a community's rows are contiguous, and so share cache lines and a core. The
// method is Rabbit order (Arai et al., 2016): each node, by ascending degree, merges into the
// adjacent community with the largest modularity gain. The order is a DFS of the dendrogram.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "adjacency_lists.h"
#include "errors.h"
#include "layout.h"

namespace jc {
namespace {

struct WeightedEdge {
  int32_t node;
  float weight;
};

class Dendrogram {
 public:
  explicit Dendrogram(const AdjacencyLists& neighbors)
      : neighbors_(neighbors), nodes_(neighbors.size()), weight_to_(neighbors.size()) {
    for (size_t u = 0; u < nodes_.size(); ++u) {
      nodes_[u].community = int32_t(u);
      total_degree_ += nodes_[u].degree = double(neighbors[u].size());
    }
  }

  void build() {
    std::vector<int32_t> queue(nodes_.size());
    std::iota(queue.begin(), queue.end(), 0);
    std::stable_sort(queue.begin(), queue.end(), [&](int32_t a, int32_t b) {
      return neighbors_[a].size() < neighbors_[b].size();
    });
    for (int32_t u : queue) merge_into_best_neighbor(u);
  }

  void write_dfs_order(int32_t* order) {
    std::vector<int32_t> stack(roots_.rbegin(), roots_.rend());
    while (!stack.empty()) {
      const int32_t u = *order++ = stack.back();
      stack.pop_back();
      for (int32_t child = nodes_[u].last_child; child >= 0; child = nodes_[child].sibling)
        stack.push_back(child);
    }
  }

 private:
  struct Node {
    int32_t community, last_child = -1, sibling = -1;
    bool is_visited = false;
    double degree;
    std::vector<WeightedEdge> child_edges;  // of the children merged before this node is visited
  };

  int32_t find_community(int32_t u) {
    while (nodes_[u].community != u)
      u = nodes_[u].community = nodes_[nodes_[u].community].community;
    return u;
  }

  void merge_into_best_neighbor(int32_t u) {
    Node& node = nodes_[u];
    adjacent_.clear();
    const auto add_edge = [&](int32_t other, float weight) {
      const int32_t v = find_community(other);
      if (v == u) return;
      if (weight_to_[v] == 0) adjacent_.push_back(v);
      weight_to_[v] += weight;
    };
    for (int32_t v : neighbors_[u]) add_edge(v, 1);
    for (WeightedEdge edge : std::exchange(node.child_edges, {})) add_edge(edge.node, edge.weight);

    int32_t best = -1;
    double best_gain = 0;
    for (int32_t v : adjacent_) {
      const double gain = weight_to_[v] - node.degree * nodes_[v].degree / total_degree_;
      if (gain > best_gain) best = v, best_gain = gain;
    }
    node.is_visited = true;
    if (best < 0) {
      roots_.push_back(u);
    } else {
      Node& parent = nodes_[best];
      node.community = best;
      node.sibling = std::exchange(parent.last_child, u);
      parent.degree += node.degree;
      // The limit keeps a long chain of merges from copying a quadratic number of edges.
      if (!parent.is_visited &&
          (copied_edge_count_ += adjacent_.size()) < kMaxCopiesPerEdge * total_degree_) {
        for (int32_t v : adjacent_) parent.child_edges.push_back({v, weight_to_[v]});
      }
    }
    for (int32_t v : adjacent_) weight_to_[v] = 0;
  }

  static constexpr double kMaxCopiesPerEdge = 4;

  const AdjacencyLists& neighbors_;
  std::vector<Node> nodes_;
  std::vector<float> weight_to_;
  std::vector<int32_t> adjacent_, roots_;
  double total_degree_ = 0, copied_edge_count_ = 0;
};

}  // namespace
}  // namespace jc

JC_EXPORT int jc_cpu_order_communities(const int32_t* rows, const int32_t* cols,
                                       int64_t entry_count, int64_t node_count, int32_t* order) {
  return jc::catch_exceptions([&] {
    const jc::AdjacencyLists neighbors = jc::group_by_key(rows, cols, entry_count, node_count);
    jc::Dendrogram dendrogram(neighbors);
    dendrogram.build();
    dendrogram.write_dfs_order(order);
  });
}

// Counts the gather's misses in a simulated L1 cache, which is direct-mapped and has 512 lines of
// two rows. The count depends on neither the machine nor the signal.
JC_EXPORT int jc_cpu_count_cache_misses(const JcLayout* layout, int64_t* misses) {
  std::array<uint32_t, 512> cache_tags;
  cache_tags.fill(~0u);
  int64_t count = 0;
  for (int64_t slot = 0; slot < layout->slot_count; ++slot) {
    const uint32_t line = layout->col_indices[slot] / (2 * jc::kColIndexMultiplier);
    count += std::exchange(cache_tags[line % cache_tags.size()], line) != line;
  }
  *misses = count;
  return jc::kOk;
}

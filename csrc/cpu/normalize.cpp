// Normalises the weights of an edge list, and differentiates that.
#include <algorithm>
#include <cmath>
#include <vector>

#include "abi.h"
#include "huge_pages.h"
#include "parallel.h"

// The stored entries of a square matrix, with their weights.
struct JcWeightedEntries {
  const int32_t* degree_nodes;    // the end of each entry whose degree it adds to
  const int32_t* opposite_nodes;  // its other end
  int64_t entry_count, node_count;
  JcNormalization normalization;  // not JC_NONE
  const void* weights;            // contiguous
  JcDtype dtype;                  // of `weights`: float32 or float64
  int64_t weight_count;           // The entries after these have weight 1.
};

namespace jc {
namespace {

constexpr int64_t kChunkEntries = 1 << 15;

// Each node's factor: 1 / degree or its root, and zero where the degree is.
template <class Weight>
struct NodeScales {
  explicit NodeScales(const JcWeightedEntries& entries)
      : uses_sqrt(entries.normalization >= JC_SYMMETRIC),
        scale(sum_by_node(entries, entries.degree_nodes)) {
    has_sources = uses_sqrt && std::find(scale.begin(), scale.end(), 0.0) != scale.end() &&
                  std::any_of(entries.opposite_nodes, entries.opposite_nodes + entries.entry_count,
                              [&](int32_t node) { return scale[node] == 0; });
    if (has_sources && entries.normalization == JC_SYMMETRIC_WITH_SOURCES) {
      const auto opposite_degree = sum_by_node(entries, entries.opposite_nodes);
      is_fallback.resize(entries.node_count);
      for (int64_t node = 0; node < entries.node_count; ++node)
        if (scale[node] == 0) scale[node] = opposite_degree[node], is_fallback[node] = true;
    }
    is_valid =
        !uses_sqrt || std::none_of(scale.begin(), scale.end(), [](double sum) { return sum < 0; });
    if (!is_valid) return;
    for (double& sum : scale) sum = sum == 0 ? 0 : 1 / (uses_sqrt ? std::sqrt(sum) : sum);
  }

  static std::vector<double> sum_by_node(const JcWeightedEntries& entries, const int32_t* nodes) {
    const Weight* weights = static_cast<const Weight*>(entries.weights);
    auto sums = allocate_zeros<double>(entries.node_count);
    for (int64_t i = 0; i < entries.weight_count; ++i) sums[nodes[i]] += weights[i];
    for (int64_t i = entries.weight_count; i < entries.entry_count; ++i) sums[nodes[i]] += 1;
    return sums;
  }

  bool uses_sqrt, has_sources, is_valid;
  std::vector<double> scale;
  std::vector<char> is_fallback;  // The node takes its degree in the transpose. Empty if none does.
};

template <class Weight>
void normalize(const JcWeightedEntries& entries, double* values, bool* flags) {
  const NodeScales<Weight> nodes(entries);
  flags[0] = nodes.is_valid, flags[1] = nodes.has_sources;
  if (!nodes.is_valid) return;
  parallel_for_chunks(entries.entry_count, kChunkEntries, [&](int64_t begin, int64_t end) {
    const Weight* weights = static_cast<const Weight*>(entries.weights);
    const int32_t *counted = entries.degree_nodes, *opposite = entries.opposite_nodes;
    const double* scale = nodes.scale.data();
    for (int64_t i = begin; i < end; ++i)
      values[i] = (i < entries.weight_count ? weights[i] : 1) * scale[counted[i]] *
                  (nodes.uses_sqrt ? scale[opposite[i]] : 1);
  });
}

// The sum of gradient times value over the entries that each node's scale is a factor of.
std::vector<double> sum_scale_gradients(const JcWeightedEntries& entries, const double* values,
                                        const double* gradients) {
  // In a sorted list each addition would wait for the previous one, so distant parts alternate.
  constexpr int kParts = 4;
  const int64_t part_size = entries.entry_count / kParts;
  const int32_t* ends[] = {entries.degree_nodes, entries.opposite_nodes};
  const int end_count = entries.normalization >= JC_SYMMETRIC ? 2 : 1;
  std::vector<double> sums[] = {allocate_zeros<double>(entries.node_count),
                                allocate_zeros<double>(entries.node_count)};
  parallel_for_each(end_count, entries.entry_count > kChunkEntries ? 1 : 2, [&](int64_t end) {
    const auto add = [=, nodes = ends[end], sum = sums[end].data()](int64_t i) {
      sum[nodes[i]] += values[i] * gradients[i];
    };
    for (int64_t i = 0; i < part_size; ++i) {
      JC_UNROLL
      for (int part = 0; part < kParts; ++part) add(part * part_size + i);
    }
    for (int64_t i = kParts * part_size; i < entries.entry_count; ++i) add(i);
  });
  for (int64_t node = 0; node < entries.node_count; ++node) sums[0][node] += sums[1][node];
  return std::move(sums[0]);
}

template <class Weight>
void backpropagate(const JcWeightedEntries& entries, const double* values, const double* gradients,
                   void* output) {
  const NodeScales<Weight> nodes(entries);
  const double* scale = nodes.scale.data();
  std::vector<double> degree_gradients = sum_scale_gradients(entries, values, gradients);
  for (int64_t node = 0; node < entries.node_count; ++node)
    degree_gradients[node] =
        degree_gradients[node] * scale[node] * (nodes.uses_sqrt ? -0.5 * scale[node] : -1);
  parallel_for_chunks(entries.weight_count, kChunkEntries, [&](int64_t begin, int64_t end) {
    const int32_t *counted = entries.degree_nodes, *opposite = entries.opposite_nodes;
    const double* through_degree = degree_gradients.data();
    const char* is_fallback = nodes.is_fallback.empty() ? nullptr : nodes.is_fallback.data();
    for (int64_t i = begin; i < end; ++i) {
      const int32_t node = counted[i], other = opposite[i];
      const double direct = gradients[i] * scale[node] * (nodes.uses_sqrt ? scale[other] : 1);
      const double indirect = !is_fallback ? through_degree[node]
                                           : (is_fallback[node] ? 0 : through_degree[node]) +
                                                 (is_fallback[other] ? through_degree[other] : 0);
      static_cast<Weight*>(output)[i] = Weight(direct + indirect);
    }
  });
}

}  // namespace
}  // namespace jc

// Sets `values` to each weight divided by the degree of its node in `degree_nodes`, or by the
// square roots of the degrees of both ends. A degree of zero gives zero. flags[0] is cleared, and
// nothing is written, if a square root would be taken of a negative degree. flags[1] is whether
// there are source-only nodes.
JC_EXPORT int jc_cpu_normalize(const JcWeightedEntries* entries, double* values, bool* flags) {
  const auto run = entries->dtype == JC_FLOAT64 ? jc::normalize<double> : jc::normalize<float>;
  return jc::catch_exceptions([&] { run(*entries, values, flags); });
}

// Sets `output`, which is like `entries->weights`, to their gradients, from those of `values`.
JC_EXPORT int jc_cpu_normalize_backward(const JcWeightedEntries* entries, const double* values,
                                        const double* gradients, void* output) {
  const auto run =
      entries->dtype == JC_FLOAT64 ? jc::backpropagate<double> : jc::backpropagate<float>;
  return jc::catch_exceptions([&] { run(*entries, values, gradients, output); });
}

// Prepares an edge list in a few passes. A mini-batch's graph is new on every call, and with tensor
// operations this would cost as much as a whole one-hop layer.
#include <algorithm>
#include <cmath>
#include <vector>

#include "abi.h"
#include "degrees.h"
#include "parallel.h"

namespace jc {
namespace {

template <class Index>
bool convert_to_int32(const void* data, int64_t stride, int64_t count, int64_t size, int32_t* out) {
  const Index* indices = static_cast<const Index*>(data);
  std::atomic<bool> is_valid{true};
  parallel_for_chunks(count, 1 << 19, [&](int64_t begin, int64_t end) {
    int is_out_of_range = 0;
    const auto copy = [&](int64_t step) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t node = indices[i * step];
        is_out_of_range |= uint64_t(node) >= uint64_t(size);
        out[i] = int32_t(node);
      }
    };
    stride == 1 ? copy(1) : copy(stride);
    if (is_out_of_range) is_valid.store(false, std::memory_order_relaxed);
  });
  return is_valid;
}

// Matches each edge with a distinct reverse edge, in one pass over a list sorted by (`a`, `b`).
// False means only that the list is not both sorted and symmetric.
bool is_sorted_and_symmetric(const int32_t* a, const int32_t* b, int64_t count,
                             int64_t node_count) {
  if (!std::is_sorted(a, a + count)) return false;
  auto cursors = allocate_zeros<int32_t>(node_count);  // one more than the node's next edge
  for (int64_t edge = count; edge--;) cursors[a[edge]] = int32_t(edge) + 1;
  for (int64_t edge = 0; edge < count; ++edge) {
    const int64_t reverse = int64_t(cursors[b[edge]]++) - 1;
    if (reverse < 0 || reverse >= count || b[reverse] != a[edge]) return false;
  }
  // No cursor may have passed its node's last edge. Testing `a` here and not for each edge halves
  // the cache misses, and saves a third of the time on a million edges.
  bool is_symmetric = true;
  for (int64_t node = 0; node < node_count && count > 0; ++node) {
    const int32_t cursor = cursors[node];
    is_symmetric &= (cursor == 0) | ((cursor > 1) & (a[std::max(cursor - 2, 0)] == node));
  }
  return is_symmetric;
}

// Whether the second half of the list is the first with each edge reversed, or each edge is
// followed by its reverse. Those are the usual ways to make a list undirected without sorting it.
bool has_paired_reverse_edges(const int32_t* a, const int32_t* b, int64_t count) {
  if (count % 2) return false;
  const int64_t half = count / 2;
  if (std::equal(a, a + half, b + half) && std::equal(b, b + half, a + half)) return true;
  for (int64_t edge = 0; edge < count; ++edge) {
    if (a[edge] != b[edge ^ 1]) return false;
  }
  return true;
}

template <class Degrees>
void replace_zeros(Degrees& degrees, const Degrees& replacements) {
  for (size_t node = 0; node < degrees.size(); ++node)
    degrees[node] = degrees[node] == 0 ? replacements[node] : degrees[node];
}

}  // namespace
}  // namespace jc

// Copies `count` strided indices of 4 or 8 bytes to `out`, then appends 0 to loop_count - 1. Sets
// `is_valid` to whether each is from 0 to size - 1.
JC_EXPORT int jc_cpu_convert_indices(const void* indices, int64_t itemsize, int64_t stride,
                                     int64_t count, int64_t size, int64_t loop_count, int32_t* out,
                                     bool* is_valid) {
  const auto convert_to_int32 =
      itemsize == 8 ? jc::convert_to_int32<int64_t> : jc::convert_to_int32<int32_t>;
  jc::advise_huge_pages(out, (count + loop_count) * sizeof(*out));
  for (int32_t node = 0; node < loop_count; ++node) out[count + node] = node;
  return jc::catch_exceptions(
      [&] { *is_valid = convert_to_int32(indices, stride, count, size, out); });
}

// Counts the entries that remain without the loops among the first `edge_count`. Unless
// `kept_indices` is null, also writes their indices to it, and their rows and then their columns to
// `endpoints`.
JC_EXPORT int jc_cpu_remove_self_loops(const int32_t* rows, const int32_t* cols, int64_t edge_count,
                                       int64_t entry_count, int64_t* kept_count,
                                       int64_t* kept_indices, int32_t* endpoints) {
  if (!kept_indices) {
    int64_t loop_count = 0;
    for (int64_t edge = 0; edge < edge_count; ++edge) loop_count += rows[edge] == cols[edge];
    *kept_count = entry_count - loop_count;
    return jc::kOk;
  }
  jc::advise_huge_pages(kept_indices, *kept_count * sizeof(*kept_indices));
  jc::advise_huge_pages(endpoints, 2 * *kept_count * sizeof(*endpoints));
  int32_t *row = endpoints, *col = endpoints + *kept_count;
  for (int64_t entry = 0; entry < entry_count; ++entry) {
    if (entry < edge_count && rows[entry] == cols[entry]) continue;
    *kept_indices++ = entry, *row++ = rows[entry], *col++ = cols[entry];
  }
  return jc::kOk;
}

// Fills `scale` and the two `flags` as `DegreeScale` in graph/scan.py describes.
JC_EXPORT int jc_cpu_compute_degree_scale(const int32_t* degree_nodes,
                                          const int32_t* opposite_nodes, int64_t edge_count,
                                          int64_t entry_count, int64_t node_count,
                                          JcNormalization normalization, double* scale,
                                          bool* flags) {
  return jc::catch_exceptions([&] {
    const bool use_sqrt = normalization >= JC_SYMMETRIC;
    jc::Degrees degree = jc::count_degrees(degree_nodes, entry_count, node_count);
    const bool is_symmetric =
        jc::has_paired_reverse_edges(degree_nodes, opposite_nodes, edge_count) ||
        jc::is_sorted_and_symmetric(degree_nodes, opposite_nodes, edge_count, node_count) ||
        jc::is_sorted_and_symmetric(opposite_nodes, degree_nodes, edge_count, node_count);
    const auto is_zero = [&](int32_t node) { return degree[node] == 0; };
    const bool has_sources = use_sqrt && !is_symmetric &&
                             std::any_of(opposite_nodes, opposite_nodes + edge_count, is_zero);
    const bool has_zeros = has_sources && normalization == JC_SYMMETRIC;
    flags[0] = has_sources, flags[1] = is_symmetric;
    if (has_sources && !has_zeros)
      jc::replace_zeros(degree, jc::count_degrees(opposite_nodes, entry_count, node_count));

    const auto compute_scale = [&](double count) {
      return 1 / (use_sqrt ? std::sqrt(count) : count);
    };
    constexpr int kTableSize = 64;  // sqrt and division would dominate this function.
    double scale_table[kTableSize] = {has_zeros ? 0.0 : 1.0};
    for (int count = 1; count < kTableSize; ++count) scale_table[count] = compute_scale(count);
    jc::advise_huge_pages(scale, node_count * sizeof(*scale));
    for (int64_t node = 0; node < node_count; ++node)
      scale[node] =
          degree[node] < kTableSize ? scale_table[degree[node]] : compute_scale(degree[node]);
  });
}

// Builds a JcLayout from an edge list with counting sorts. Python allocates the slots between the
// two calls.
#include "layout.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "degrees.h"
#include "errors.h"
#include "simd_row.h"

namespace jc {
namespace {

constexpr int64_t kMinBlockCost = 4096;
constexpr int64_t kPrefetchEntries = 48, kMinEntriesForPrefetch = 1 << 17;

// Calls store(i, get_index(get_key(i))) for each i under `count`, with each function in ascending
// order of i. Where speculative store bypass is disabled, a load waits for the addresses of all
// earlier stores. Computing a batch of addresses first makes that one wait for each batch, which
// saves 10 to 20% of `scatter_to_slots`.
template <class GetKey, class GetIndex, class Store>
JC_INLINE void scatter(int64_t count, GetKey get_key, GetIndex get_index, Store store) {
  constexpr int kBatchSize = 8;
  int64_t first = 0;
  for (; first + kBatchSize <= count; first += kBatchSize) {
    int64_t batch[kBatchSize];
    JC_UNROLL
    for (int i = 0; i < kBatchSize; ++i) batch[i] = get_key(first + i);
    JC_UNROLL
    for (int i = 0; i < kBatchSize; ++i) batch[i] = get_index(batch[i]);
    JC_UNROLL
    for (int i = 0; i < kBatchSize; ++i) store(first + i, batch[i]);
  }
  for (; first < count; ++first) store(first, get_index(get_key(first)));
}

// Calls store(i, indices[i]) for each i under `count`.
template <class Store>
JC_INLINE void scatter(int64_t count, const int32_t* indices, Store store) {
  scatter(count, [=](int64_t i) { return indices[i]; }, [](int64_t index) { return index; }, store);
}

// Sorts `nodes` by descending degree into `sorted`. The sort is stable, which preserves the
// locality of the node order. All long rows have the same key.
void sort_by_degree(const Degrees& degree, const int32_t* nodes, int64_t count, int32_t* sorted) {
  const auto get_key = [nodes, degrees = degree.data()](int64_t i) {
    return std::max(kMaxSumLength + 1 - degrees[nodes[i]], 0);
  };
  // Most nodes share a few keys. Each part of the list has its own cursors, and the parts take
  // turns, so that an increment does not wait for the one before it: that saves 3.5 ns a node on
  // sampled neighbours. The last part also has the remainder.
  constexpr int kPartCount = 4;
  const int64_t part_size = count / kPartCount;
  int32_t cursors[kMaxSumLength + 2][kPartCount] = {};
  const auto for_each_node = [&](auto store) JC_INLINE_LAMBDA {
    for (int64_t i = 0; i < part_size; ++i) {
      int32_t keys[kPartCount], positions[kPartCount];
      JC_UNROLL
      for (int part = 0; part < kPartCount; ++part) keys[part] = get_key(part * part_size + i);
      JC_UNROLL
      for (int part = 0; part < kPartCount; ++part) positions[part] = cursors[keys[part]][part]++;
      JC_UNROLL
      for (int part = 0; part < kPartCount; ++part) store(part * part_size + i, positions[part]);
    }
    for (int64_t i = kPartCount * part_size; i < count; ++i)
      store(i, cursors[get_key(i)][kPartCount - 1]++);
  };
  for_each_node([](int64_t, int32_t) {});
  int32_t total = 0;
  for (auto& key_cursors : cursors) {
    for (int32_t& cursor : key_cursors) total += std::exchange(cursor, total);
  }
  for_each_node([=](int64_t i, int32_t position) { sorted[position] = nodes[i]; });
}

void order_rows(JcLayout& layout, const Degrees& degree, const int32_t* order,
                int64_t window_size) {
  auto nodes = allocate_zeros<int32_t>(layout.rows);
  advise_huge_pages(layout.position, layout.rows * sizeof(*layout.position));
  if (order) {
    std::copy_n(order, layout.rows, nodes.begin());
    std::stable_partition(nodes.begin(), nodes.end(),
                          [&](int32_t node) { return degree[node] > kMaxSumLength; });
  } else {
    std::iota(nodes.begin(), nodes.end(), 0);
    window_size = layout.rows;
  }
  for (int64_t position = 0; position < layout.rows; position += window_size)
    sort_by_degree(degree, nodes.data() + position, std::min(window_size, layout.rows - position),
                   layout.node + position);
  scatter(layout.rows, layout.node, [positions = layout.position](int64_t position, int64_t node) {
    positions[node] = int32_t(position);
  });
}

void partition_strips(JcLayout& layout, const Degrees& degree) {
  const auto get_degree = [degrees = degree.data(), nodes = layout.node,
                           row_count = layout.rows](int64_t position) -> int64_t {
    return position < row_count ? degrees[nodes[position]] : 0;
  };
  int64_t* strip_ptr = layout.strip_ptr;
  *strip_ptr = layout.long_row_count = 0;
  for (int64_t position = 0; position < layout.padded_rows(); position += kLanes) {
    int64_t max_degree = 0, total = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      max_degree = std::max(max_degree, get_degree(position + lane));
      total += get_degree(position + lane);
    }
    // The hub of a small graph is short, but would still leave its strip mostly empty.
    const bool is_sparse = max_degree * kLanes > 2 * total + 256;
    if (position == layout.long_row_count && (max_degree > kMaxSumLength || is_sparse)) {
      layout.long_row_count += kLanes;
      for (int lane = 0; lane < kLanes; ++lane, ++strip_ptr)
        strip_ptr[1] = strip_ptr[0] + round_up(get_degree(position + lane), kLanes);
    } else {
      strip_ptr[1] = strip_ptr[0] + max_degree * kLanes;
      ++strip_ptr;
    }
  }
  layout.slot_count = *strip_ptr;
}

void partition_blocks(JcLayout& layout) {
  const int64_t end = layout.padded_rows(), total = layout.get_prefix_cost(end);
  const int64_t target_block_count =
      std::clamp<int64_t>(round_up(total / kMinBlockCost, 2), 1, kMaxBlocks);
  layout.block_ptr[0] = layout.block_count = 0;
  for (int64_t position = kRowAlign; position <= end; position += kRowAlign) {
    if (position == end ||
        layout.get_prefix_cost(position) * target_block_count >= total * (layout.block_count + 1))
      layout.block_ptr[++layout.block_count] = int32_t(position);
  }
}

// Sets each entry's slot to get_value(entry). prefetch(entry) is called kPrefetchEntries earlier.
// The order of the entries within a row is preserved.
template <class T, class GetValue, class Prefetch>
void scatter_to_slots(const JcLayout layout, const int32_t* rows, int64_t entry_count, T* slots,
                      T padding, GetValue get_value, Prefetch prefetch) {
  // Long rows own the first slots and advance by one; short rows advance by kLanes.
  const int64_t first_short_slot = layout.strip_ptr[layout.long_row_count];
  auto cursor_memory = allocate_zeros<int64_t>(layout.rows);
  int64_t* cursors = cursor_memory.data();
  scatter(layout.rows, layout.node, [&](uint64_t position, int64_t node) {
    const uint64_t long_row_count = layout.long_row_count;
    cursors[node] = position < long_row_count
                        ? layout.strip_ptr[position]
                        : layout.strip_ptr[long_row_count + (position - long_row_count) / kLanes] +
                              position % kLanes;
  });
  advise_huge_pages(slots, layout.slot_count * sizeof(T));
  std::fill_n(slots, layout.slot_count + kPrefetchSlots, padding);
  const auto claim_slot = [=](int64_t row) {
    const int64_t slot = cursors[row];
    cursors[row] = slot + (slot < first_short_slot ? 1 : kLanes);
    return slot;
  };
  // An entry misses the cache at its row's cursor and then at its slot. Fetching both ahead is 2.7
  // times as fast on 60 million entries, where sorting them into buckets first was slower.
  const int64_t prefetch_end =
      entry_count < kMinEntriesForPrefetch ? 0 : entry_count - 2 * kPrefetchEntries;
  const auto get_row_with_prefetch = [=](int64_t entry) {
    __builtin_prefetch(&cursors[rows[entry + 2 * kPrefetchEntries]], 1);
    __builtin_prefetch(&slots[cursors[rows[entry + kPrefetchEntries]]], 1);
    prefetch(entry + kPrefetchEntries);
    return rows[entry];
  };
  scatter(prefetch_end, get_row_with_prefetch, claim_slot,
          [=](int64_t entry, int64_t slot) { slots[slot] = T(get_value(entry)); });
  scatter(
      entry_count - prefetch_end, [=](int64_t i) { return rows[prefetch_end + i]; }, claim_slot,
      [=](int64_t i, int64_t slot) { slots[slot] = T(get_value(prefetch_end + i)); });
}

constexpr auto kNoPrefetch = [](int64_t) {};

template <class T>
void scatter_values(const JcLayout& layout, const int32_t* rows, int64_t entry_count,
                    const void* values, JcDtype values_dtype, void* slots) {
  scatter_to_slots(
      layout, rows, entry_count, static_cast<T*>(slots), T(0),
      [=](int64_t entry) {
        return values_dtype == JC_FLOAT64 ? T(static_cast<const double*>(values)[entry])
                                          : T(static_cast<const float*>(values)[entry]);
      },
      kNoPrefetch);
}

template <class T>
void permute_scales(JcLayout& layout, const double* input_row_scale, const double* input_col_scale,
                    void* memory) {
  T *output_scale = static_cast<T*>(memory), *col_scale = output_scale + layout.padded_rows(),
    *inv_col_scale = col_scale + layout.rows;
  advise_huge_pages(memory, 3 * layout.padded_rows() * sizeof(T));
  for (int64_t position = 0; position < layout.rows; ++position) {
    const double row = input_row_scale ? input_row_scale[layout.node[position]] : 1;
    const double col = input_col_scale ? input_col_scale[layout.node[position]] : 1;
    output_scale[position] = T(row * col), col_scale[position] = T(col),
    inv_col_scale[position] = T(1 / col);
  }
  std::fill(output_scale + layout.rows, col_scale, T(0));
  layout.output_scale = output_scale;
  if (input_col_scale) layout.col_scale = col_scale, layout.inv_col_scale = inv_col_scale;
}

}  // namespace
}  // namespace jc

// Orders the rows and sizes the strips. Given an `order`, sorts only within windows of it.
JC_EXPORT int jc_cpu_sort_rows(JcLayout* layout, const int32_t* rows, int64_t entry_count,
                               const int32_t* order, int64_t window_size) {
  return jc::catch_exceptions([&] {
    const jc::Degrees degree = jc::count_degrees(rows, entry_count, layout->rows);
    jc::order_rows(*layout, degree, order, window_size);
    jc::partition_strips(*layout, degree);
    jc::partition_blocks(*layout);
  });
}

// Fills `slots` with each entry's column, or with its index when `cols` is null. Unused slots get
// the zero row, or the number of entries.
JC_EXPORT int jc_cpu_scatter_indices(const JcLayout* layout, const int32_t* rows,
                                     const int32_t* cols, int64_t entry_count, uint32_t* slots) {
  return jc::catch_exceptions([&] {
    if (!cols)
      return jc::scatter_to_slots(
          *layout, rows, entry_count, slots, uint32_t(entry_count),
          [](int64_t entry) { return entry; }, jc::kNoPrefetch);
    const int32_t* position = layout->is_square() ? layout->position : nullptr;
    jc::scatter_to_slots(
        *layout, rows, entry_count, slots, uint32_t(layout->zero_row() * jc::kColIndexMultiplier),
        [=](int64_t entry) {
          return uint32_t(position ? position[cols[entry]] : cols[entry]) * jc::kColIndexMultiplier;
        },
        [=](int64_t entry) {
          if (position) __builtin_prefetch(position + cols[entry]);
        });
  });
}

// Fills `slots`, of type `dtype`, with each entry's value, of type `values_dtype`.
JC_EXPORT int jc_cpu_scatter_values(const JcLayout* layout, const int32_t* rows,
                                    int64_t entry_count, const void* values, JcDtype values_dtype,
                                    JcDtype dtype, void* slots) {
  const auto function =
      dtype == JC_FLOAT64 ? jc::scatter_values<double> : jc::scatter_values<float>;
  return jc::catch_exceptions(
      [&] { function(*layout, rows, entry_count, values, values_dtype, slots); });
}

// Sets the layout's output_scale, col_scale and inv_col_scale. `memory` has 3 * padded_rows()
// elements for them.
JC_EXPORT int jc_cpu_permute_scales(JcLayout* layout, const double* input_row_scale,
                                    const double* input_col_scale, JcDtype dtype, void* memory) {
  const auto function =
      dtype == JC_FLOAT64 ? jc::permute_scales<double> : jc::permute_scales<float>;
  return jc::catch_exceptions([&] { function(*layout, input_row_scale, input_col_scale, memory); });
}

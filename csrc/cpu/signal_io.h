// Moves rows between a user's tensor, in node order, and a buffer, in the order of positions and
// multiplied by `col_scale`.
#pragma once

#include "layout.h"
#include "slice.h"

namespace jc {

// Far enough to cover a miss to memory. At 16, a wide JC_SUM took 1.8 times as long.
constexpr int64_t kPrefetchRows = 128;

// Calls copy_row(i) from `begin` to `end`, with get_node(i) of `tensor` prefetched if the rows are
// wide or the tensor is large. The prefetch runs past `end`, for the tile that follows.
template <class T, int W, class GetNode, class CopyRow>
JC_INLINE void for_each_row(const JcLayout& layout, const SliceAccessor<T, W>& tensor,
                            int64_t begin, int64_t end, GetNode get_node, CopyRow copy_row,
                            bool is_write = false) {
  int64_t i = begin;
  if (W == kCacheLineWidth<T> || tensor.get_span_bytes(layout.rows) > 4 << 20) {
    for (const int64_t last = std::min(end, layout.rows - kPrefetchRows); i < last; ++i) {
      tensor.prefetch(get_node(i + kPrefetchRows), is_write);
      copy_row(i);
    }
  }
  for (; i < end; ++i) copy_row(i);
}

// Reads positions `begin` to `end`, each times its `scale` if there is one. Padding gets zeros.
template <class T, int W>
void load_rows(const JcLayout& layout, const SliceAccessor<T, W> input, const void* scale,
               int64_t begin, int64_t end, T* output) {
  const auto node = [nodes = layout.node](int64_t index) { return nodes[index]; };
  const int64_t last = std::clamp(layout.rows, begin, end);
  for_each_row(layout, input, begin, last, node, [&](int64_t index) JC_INLINE_LAMBDA {
    input.read(node(index), scale ? static_cast<const T*>(scale)[index] : 1,
               output + (index - begin) * W);
  });
  std::fill_n(output + (last - begin) * W, (end - last) * W, T(0));
}

template <class T, int W>
void clear_zero_row(const JcLayout& layout, T* source) {
  std::fill_n(source + layout.zero_row() * W, W, T(0));
}

// Fills a block's part of the `source` that a gather reads. The matrix may be rectangular.
template <class T, int W>
void load_gather_source(const JcLayout& layout, const SliceAccessor<T, W>& input, int64_t block,
                        T* source) {
  if (block == 0) clear_zero_row<T, W>(layout, source);
  if (layout.is_square()) {
    const int64_t begin = layout.block_ptr[block], end = layout.block_ptr[block + 1];
    return load_rows(layout, input, layout.col_scale, begin, end, source + begin * W);
  }
  const int64_t end = layout.get_partition_begin(layout.cols, block + 1);
  for (int64_t col = layout.get_partition_begin(layout.cols, block); col < end; ++col)
    input.read(col, 1, source + col * W);
}

// Writes a block's partition of the nodes, multiplied by `lane_scales`. Iterating in node order
// avoids false sharing.
template <class T, int W>
void store_nodes(const JcLayout& layout, const T* buffer, CacheLine<T> lane_scales, int64_t block,
                 const SliceAccessor<T, W> out) {
  T lanes[kCacheLineWidth<T>];
  lane_scales.store(lanes);
  const int32_t* position = layout.position;
  const T* scale = static_cast<const T*>(layout.inv_col_scale);
  const int64_t begin = layout.get_partition_begin(layout.rows, block),
                end = layout.get_partition_begin(layout.rows, block + 1);
  const auto identity = [](int64_t node) { return node; };
  for_each_row(
      layout, out, begin, end, identity,
      [&](int64_t node) JC_INLINE_LAMBDA {
        const int64_t index = position[node];
        out.write(node, buffer + index * W, lanes, scale ? scale[index] : 1);
      },
      /*is_write=*/true);
}

}  // namespace jc

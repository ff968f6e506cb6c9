// One sparse-dense product (SpMM), load-balanced by entries.
//
// A slot is a group of lanes that spans the slice and sums at most `chunk` entries. A row in bin t
// takes 2^t consecutive slots, the fewest that are enough. Rows are sorted by descending degree, so
// each row's slots are aligned to their count: they are part of one warp, whole warps of one block,
// or whole blocks. A block takes a tile of slots at a time, and a row's slots are added in a fixed
// tree by shuffles, then through shared memory, then through the workspace. So no sum is long, and
// the bits do not depend on timing.
#pragma once

#include "dtypes.cuh"
#include "thread_group.cuh"

namespace jc {

struct NoDropout {
  JC_DEVICE void operator()(void*, uint32_t) const {}
};

template <class T, int V, bool kShared>
class Spmm {
 public:
  using P = Pack<T, V>;
  using Group = ThreadGroup<kShared>;

  // Clears the zero rows and the hub counters, and fills the block's RowBins. The caller's next
  // barriers publish them.
  static JC_DEVICE void initialize(const KernelArguments& args) {
    const Launch& launch = args.launch;
    if (Group::thread_rank() < 1u << launch.lane_bits) {
      const uint32_t zero_row = max(uint32_t(args.csr.rows), uint32_t(args.csr.cols));
      for (int i = 0; i < 2; ++i) Group::template at<P>(args, i, zero_row, threadIdx.x) = {};
    }
    if constexpr (!kShared) {
      JC_NO_UNROLL
      for (uint32_t i = Group::thread_rank(); i < uint32_t(launch.hub_tiles);
           i += Group::num_threads())
        get_workspace_ptr<uint32_t>(args, launch.hub_counters)[i] = 0;
    }
    if (threadIdx.x >= kWarpSize) return;
    const int bin = threadIdx.x, max_bin = kShared ? launch.tile_bits : kMaxRowBin;
    const uint32_t rows_above =
        bin < max_bin ? load_readonly(args.csr.row_bin_offsets + launch.chunk_bits + bin) : 0;
    const uint32_t rows_above_next = __shfl_down_sync(kFullWarpMask, rows_above, 1);
    uint32_t slot_count = bin < max_bin ? (rows_above - rows_above_next) << (bin + 1) : 0;
    JC_UNROLL
    for (int offset = 1; offset < kWarpSize; offset *= 2) {
      const uint32_t addend = __shfl_down_sync(kFullWarpMask, slot_count, offset);
      if (bin + offset < kWarpSize) slot_count += addend;
    }
    get_row_bins().first_row[bin] = rows_above;
    get_row_bins().first_slot[bin] = slot_count;
    if (bin == 0) get_row_bins().slot_count = slot_count + (uint32_t(args.csr.rows) - rows_above);
  }

  JC_DEVICE Spmm(const KernelArguments& args, uint32_t slice)
      : args_(args), slice_(slice), slot_(find_slot(Group::block_rank())) {}

  JC_DEVICE uint32_t lane() const { return prevent_hoisting(threadIdx.x) & (lanes() - 1); }

  // This lane's part of a row of a buffer.
  JC_DEVICE P& at(int buffer, uint32_t row) const {
    return Group::template at<P>(args_, buffer, row, lane());
  }

  // target[row] = get_diagonal(row, is_first_block) + scale * (A source)[row], for each row.
  // `get_diagonal` runs before the gather so that their loads overlap. Each block of a split row
  // calls it. dropout(neighbors, quad) may modify the four rows gathered for a quad.
  template <class GetDiagonal, class Dropout = NoDropout>
  JC_DEVICE void multiply(int source_buffer, int target_buffer, T scale, GetDiagonal get_diagonal,
                          Dropout dropout = {}) {
    JC_NO_UNROLL
    for (uint32_t tile = Group::block_rank(); has_tile(tile); tile += Group::num_blocks()) {
      const Slot slot = slot_;
      const uint32_t split_count = 1u << slot.bin,
                     split_index = get_slot_index(tile) & (split_count - 1);
      const uint32_t quad = slot.begin + split_index, end = slot.end;
      const Columns columns = load_columns(quad, end);

      const bool is_leader = slot.row != kNoRow && (split_index & (tile_slots() - 1)) == 0;
      P result = {};
      T output_scale = 0;
      if (is_leader) {
        output_scale = load_scale<T>(args_.csr.output_scale, slot.row);
        result = get_diagonal(slot.row, split_index == 0);
      }
      // After its last tile a block looks up its first, which is then in registers after the
      // barrier.
      slot_ = find_slot(has_tile(tile + Group::num_blocks()) ? tile + Group::num_blocks()
                                                             : Group::block_rank());

      P sum = args_.csr.values
                  ? gather<true>(source_buffer, columns, quad, end, split_count, dropout)
                  : gather<false>(source_buffer, columns, quad, end, split_count, dropout);
      if (reduce_row(sum, tile, split_count) && is_leader) {
        result.add_product(sum, output_scale * scale);
        at(target_buffer, slot.row) = result;
      }
    }
  }

 private:
  using Columns = Pack<uint32_t, kQuadSize>;
  using Values = Pack<T, kQuadSize>;

  static constexpr uint32_t kNoRow = ~0u;

  struct Slot {
    uint32_t row, bin, begin, end;
  };

  static JC_DEVICE RowBins& get_row_bins() { return *get_shared_ptr<RowBins>(0); }
  JC_DEVICE uint32_t lanes() const { return 1u << args_.launch.lane_bits; }
  JC_DEVICE uint32_t tile_slots() const { return 1u << args_.launch.tile_bits; }
  JC_DEVICE uint32_t first_slot(uint32_t tile) const { return tile << args_.launch.tile_bits; }
  JC_DEVICE bool has_tile(uint32_t tile) const {
    return first_slot(tile) < get_row_bins().slot_count;
  }
  JC_DEVICE uint32_t get_slot_index(uint32_t tile) const {
    return first_slot(tile) + (threadIdx.x >> args_.launch.lane_bits);
  }

  // Slots past the last row, and lanes past the last channel, only take part in the tree
  // reductions.
  JC_DEVICE Slot find_slot(uint32_t tile) const {
    const uint32_t slot_index = get_slot_index(tile);
    uint32_t bin = 0;
    while (slot_index < get_row_bins().first_slot[bin]) ++bin;
    const uint32_t row =
        get_row_bins().first_row[bin] + ((slot_index - get_row_bins().first_slot[bin]) >> bin);
    const bool is_last_slice = slice_ + 1 == uint32_t(args_.launch.slices);
    if (row >= uint32_t(args_.csr.rows) ||
        (is_last_slice && lane() * V >= uint32_t(args_.launch.last_channels)))
      return {kNoRow, bin, 0, 0};
    const int32_t* row_ptr = args_.csr.row_ptr + row;
    return {row, bin, uint32_t(load_readonly(row_ptr)), uint32_t(load_readonly(row_ptr + 1))};
  }

  JC_DEVICE Columns load_columns(uint32_t quad, uint32_t end) const {
    Columns columns = {};
    if (quad < end)
      columns = load_readonly(reinterpret_cast<const Columns*>(args_.csr.col_indices) + quad);
    return columns;
  }

  // Sums the quads at a stride of `split_count`. A quad's four rows and the next quad's columns are
  // in flight together.
  template <bool kWeighted, class Dropout>
  JC_DEVICE P gather(int source_buffer, Columns columns, uint32_t quad, uint32_t end,
                     uint32_t split_count, Dropout dropout) const {
    char* source = Group::get_buffer(args_, source_buffer) + lane() * uint32_t(sizeof(P));
    if constexpr (!kShared) source = materialize_pointer(source);
    P sum = {};
    JC_NO_UNROLL
    while (quad < end) {
      P neighbors[kQuadSize];
      JC_UNROLL
      for (int i = 0; i < kQuadSize; ++i)
        neighbors[i] =
            *reinterpret_cast<const P*>(source + Group::get_row_offset(args_, columns.data[i]));
      Values values = {{1, 1, 1, 1}};
      if (kWeighted) values = load_readonly(static_cast<const Values*>(args_.csr.values) + quad);
      columns = load_columns(quad + split_count, end);
      dropout(neighbors, quad);
      quad += split_count;
      JC_UNROLL
      for (int i = 0; i < kQuadSize; ++i) sum.add_product(neighbors[i], values.data[i]);
    }
    return sum;
  }

  // Leaves each row's total with its leading slot. False if another block will finish the row.
  // Every condition around a barrier depends on the tile alone, so the whole block agrees on it.
  JC_DEVICE bool reduce_row(P& sum, uint32_t tile, uint32_t split_count) const {
    const Launch& launch = args_.launch;
    if (first_slot(tile) >= get_row_bins().first_slot[0]) return true;
    sum = block_reduce_sum(sum, tile, split_count);
    if (kShared || first_slot(tile) >= get_row_bins().first_slot[launch.tile_bits]) return true;

    // The row spans blocks. The last to finish adds all the partial sums, always in the same order.
    const uint32_t count = split_count >> launch.tile_bits, first = tile & ~(count - 1);
    P* hub_partials = get_workspace_ptr<P>(args_, launch.hub_partials) + lane();
    if (threadIdx.x < lanes()) hub_partials[uint64_t(tile) << launch.lane_bits] = sum;
    __syncthreads();  // The partial sum is written before the counter is incremented.
    if (threadIdx.x == 0) {
      const uint32_t arrival_index =
          atomic_increment(get_workspace_ptr<uint32_t>(args_, launch.hub_counters) + first);
      get_row_bins().is_last_block = ((arrival_index + 1) & (count - 1)) == 0;
    }
    __syncthreads();  // The increment precedes all reads of the flag and the partial sums.
    if (!get_row_bins().is_last_block) return false;
    sum = {};
    JC_NO_UNROLL
    for (uint32_t i = threadIdx.x >> launch.lane_bits; i < count; i += tile_slots())
      sum += P(hub_partials[uint64_t(first + i) << launch.lane_bits]);
    sum = block_reduce_sum(sum, tile, split_count);
    return true;
  }

  JC_DEVICE P block_reduce_sum(P sum, uint32_t tile, uint32_t split_count) const {
    const int lane_bits = args_.launch.lane_bits, warp_bin = kWarpBits - lane_bits;
    const uint32_t span = min(split_count << lane_bits, blockDim.x);  // threads in this row
    sum = warp_reduce_sum(sum, lanes(), span,
                          min(__shfl_sync(kFullWarpMask, span, 0), uint32_t(kWarpSize)));
    if (first_slot(tile) >= get_row_bins().first_slot[warp_bin]) return sum;

    const uint32_t warp_lane = threadIdx.x % kWarpSize;
    P* warp_sums = get_shared_ptr<P>(args_.launch.scratch) + (threadIdx.x / kWarpSize << lane_bits);
    if (warp_lane < lanes()) warp_sums[warp_lane] = sum;
    __syncthreads();  // Each warp's sum is written before its row's first warp reads it.
    if (span > kWarpSize && (threadIdx.x & (span - 1)) < kWarpSize) {
      sum = {};
      JC_NO_UNROLL
      for (uint32_t i = warp_lane; i < (span / kWarpSize << lane_bits); i += kWarpSize)
        sum += P(warp_sums[i]);
      sum = warp_reduce_sum(sum, lanes(), kWarpSize, kWarpSize);
    }
    __syncthreads();  // They are all read before the scratch is written again.
    return sum;
  }

  const KernelArguments& args_;
  const uint32_t slice_;
  Slot slot_;
};

}  // namespace jc

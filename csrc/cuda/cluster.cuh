// The filter and its backward pass on a small graph, with one thread block cluster for each
// channel.
//
// On such a graph the steps of recurrence.cuh are mostly latency. Here every block keeps the whole
// current term of its channel in shared memory, with its partition of the rows as 16-bit columns. A
// step gathers from there, stores each new value to all blocks through distributed shared memory,
// and ends with one cluster barrier. As in recurrence.cuh, the terms are multiplied by `col_scale`.
#pragma once

#include "cluster_plan.h"
#include "coefficients.cuh"

namespace jc {

// Counts the blocks that have finished, in a word of the workspace that is uninitialized: a second
// launch to clear it would cost a tenth of the pass, and a word kept with the layout would be
// shared between streams. The count starts from kInitialValue, and the last block clears it.
// kInitialValue is a signalling NaN in float32 and float64, which no arithmetic produces; random
// bits are mistaken for a count with probability gridDim.x / 2^64.
class BlockCounter {
 public:
  JC_DEVICE explicit BlockCounter(char* workspace)
      : counter_(reinterpret_cast<uint64_t*>(workspace)) {}

  // One thread of each block calls both. If the CAS fails, another block has initialized the
  // counter.
  JC_DEVICE void initialize() const {
    const uint64_t observed = load_relaxed(counter_);
    if (observed - kInitialValue >= gridDim.x)
      atomicCAS(reinterpret_cast<unsigned long long*>(counter_), observed, kInitialValue);
  }
  JC_DEVICE bool arrive_and_check_last() const {
    const bool is_last = atomic_increment(counter_) == kInitialValue + gridDim.x - 1;
    if (is_last) *counter_ = 0;
    return is_last;
  }

 private:
  static constexpr uint64_t kInitialValue = 0x7ff5c3a97f9d4e17;

  uint64_t* const counter_;
};

// With kSharedColumns the block's columns are copied to shared memory. Without kCluster the cluster
// is one block, whose barrier is cheaper.
template <bool kBackward, bool kSharedColumns, bool kCluster>
class ClusterFilter {
 public:
  JC_DEVICE explicit ClusterFilter(const ClusterArguments& args)
      : args_(args),
        call_(args.call),
        launch_(args.launch),
        layout_(args.launch.layout),
        rank_(blockIdx.x % block_count()),
        batch_(blockIdx.x / block_count() / uint32_t(call_.channels)),
        channel_(blockIdx.x / block_count() % uint32_t(call_.channels)),
        first_row_(layout_.first_row[rank_]),
        row_count_(layout_.first_row[rank_ + 1] - first_row_) {}

  JC_DEVICE void run() const {
    const int K = call_.K;
    const int32_t* tile_ptr =
        get_storage_ptr<int32_t>(layout_.warp_tile_ptr) + rank_ * (layout_.warp_count + 1);
    const int tile_begin = load_readonly(tile_ptr + warp()),
              tile_end = load_readonly(tile_ptr + warp() + 1);
    float *current = get_shared_ptr<float>(launch_.terms), *next = current + layout_.padded_rows;
    load_coefficients();
    load_rows();
    if (threadIdx.x < kWarpSize)
      current[layout_.padded_rows - kWarpSize + lane()] =
          next[layout_.padded_rows - kWarpSize + lane()] = 0;
    synchronize();  // All blocks of the cluster have started, and their own loads are complete.
    start_recurrence(current, next);
    for (int step = 1; step <= K; ++step) {
      synchronize();  // The current term is complete in every block.
      run_step(step, current, next, tile_begin, tile_end);
      float* previous = current;
      current = next, next = previous;
    }
    __syncthreads();  // The result and the warps' dot products are complete.
    if constexpr (kBackward) store_partials();
    write_output();
    if constexpr (kBackward) reduce_gradients();
  }

 private:
  static JC_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static JC_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  JC_DEVICE uint32_t block_count() const { return kCluster ? layout_.block_count : 1; }

  template <class Element>
  JC_DEVICE const Element* get_storage_ptr(int64_t offset) const {
    return reinterpret_cast<const Element*>(args_.storage + offset);
  }
  JC_DEVICE ClusterRow load_row(int index) const {
    return load_readonly(get_storage_ptr<ClusterRow>(layout_.rows) + first_row_ + index);
  }
  JC_DEVICE const LaneQuad* global_columns() const {
    return get_storage_ptr<LaneQuad>(layout_.columns) + rank_ * layout_.max_quads * kWarpSize;
  }

  // Indexed by local row: x, the factor on the row's sum, and the sum that becomes the output.
  JC_DEVICE float* signal() const { return get_shared_ptr<float>(launch_.signal); }
  JC_DEVICE float* output_scale() const { return get_shared_ptr<float>(launch_.output_scale); }
  JC_DEVICE float* total() const {
    return kBackward ? get_shared_ptr<float>(launch_.total) : signal();
  }
  JC_DEVICE ClusterStep* steps() const { return get_shared_ptr<ClusterStep>(launch_.steps); }

  JC_DEVICE void synchronize() const {
    if constexpr (kCluster) {
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

  // Stores to every `stride`th block from `first`, counted from this one.
  JC_DEVICE void broadcast(float* address, float value, uint32_t first, uint32_t stride) const {
    if constexpr (kCluster) {
      for (uint32_t target = rank_ + first; target < rank_ + block_count(); target += stride)
        *map_to_rank(address, min(target, target - block_count())) = value;
    } else if (first == 0) {
      *address = value;
    }
  }

  JC_DEVICE static float warp_reduce_sum(float value) {
    JC_UNROLL
    for (int offset = kWarpSize / 2; offset; offset /= 2)
      value += __shfl_xor_sync(kFullWarpMask, value, offset);
    return value;
  }

  // The last warps have the fewest rows. Each runs one chain of dependent loads, so that they
  // overlap.
  JC_DEVICE void load_coefficients() const {
    const auto has_task = [&](int task) { return warp() == max(layout_.warp_count - 1 - task, 0); };
    if (has_task(0)) {
      for_each_pcd_scale(call_, channel_, [&](int k, GammaFactor, double scale) {
        get_shared_ptr<double>(launch_.scales)[k] = scale;
      });
    }
    JC_NO_UNROLL
    for (int k = lane(); has_task(1) && k <= call_.K; k += kWarpSize)
      get_shared_ptr<double>(launch_.coefficients)[k] = read_coefficient(call_, k, channel_);
    JC_NO_UNROLL
    for (int step_index = lane(); has_task(2) && step_index < call_.K; step_index += kWarpSize) {
      const StepFactors<float> factors = read_step_factors<float>(call_, step_index, !kBackward);
      steps()[step_index + 1] = {factors.s, factors.t, factors.minus_u, 0};
    }
    if (kBackward && has_task(3) && lane() == 0) BlockCounter(args_.workspace).initialize();
  }

  // The weight of the term that step `step` gives. The forward pass descends from k = K.
  JC_DEVICE float compute_alpha(int step) const {
    const int k = kBackward ? step : call_.K - step;
    return get_shared_ptr<double>(launch_.scales)[k] *
           get_shared_ptr<double>(launch_.coefficients)[k];
  }

  JC_DEVICE void load_rows() const {
    const Tile* tiles = get_storage_ptr<Tile>(layout_.tiles) + rank_ * layout_.max_tiles;
    for (int i = threadIdx.x; i < layout_.max_tiles; i += blockDim.x)
      get_shared_ptr<Tile>(launch_.tiles)[i] = tiles[i];
    dispatch_dtype<float>(call_.dtype, [&](auto* type) {
      const auto read = [&](const JcSignal& tensor, int64_t node) {
        const int64_t offset = batch_ * tensor.batch_stride + channel_ * tensor.channel_stride +
                               node * tensor.row_stride;
        return float(load_readonly(
            static_cast<const std::remove_pointer_t<decltype(type)>*>(tensor.data) + offset));
      };
      JC_UNROLL_4
      for (int i = threadIdx.x; i < row_count_; i += blockDim.x) {
        const ClusterRow row = load_row(i);
        const float input = read(call_.input, row.node),
                    saved = kBackward ? read(call_.saved, row.node) : 0;
        output_scale()[i] = row.output_scale;
        total()[i] = input * row.col_scale;
        if (kBackward) signal()[i] = saved * row.inv_col_scale;
      }
    });
    if constexpr (kSharedColumns) {
      using Words = Pack<uint32_t, 4>;
      JC_UNROLL_4
      for (int i = threadIdx.x; i < layout_.max_quads * kWarpSize / 2; i += blockDim.x)
        get_shared_ptr<Words>(launch_.columns)[i] =
            load_readonly(reinterpret_cast<const Words*>(global_columns()) + i);
    }
  }

  JC_DEVICE void store_warp_dot(int k, float dot) const {
    dot = warp_reduce_sum(dot);
    if (lane() == 0)
      get_shared_ptr<float>(launch_.warp_dots)[k * layout_.warp_count + warp()] = dot;
  }

  JC_DEVICE void start_recurrence(float* current, float* next) const {
    for (int step = threadIdx.x + 1; step <= call_.K; step += blockDim.x)
      steps()[step].alpha = compute_alpha(step);
    const float alpha = compute_alpha(0);
    float dot = 0;
    for (int i = threadIdx.x; i < row_count_; i += blockDim.x) {
      const float input = total()[i];
      if (kBackward) dot += input * signal()[i], total()[i] = alpha * input;
      next[first_row_ + i] = 0;
      broadcast(current + first_row_ + i, kBackward ? input : alpha * input, 0, 1);
    }
    if constexpr (kBackward) store_warp_dot(0, dot);
  }

  // `next` holds the term before `current`, which only each row's first lane reads and replaces.
  JC_DEVICE void run_step(int step, const float* current, float* next, int tile_begin,
                          int tile_end) const {
    const ClusterStep factors = steps()[step];
    const bool is_last_step = step == call_.K;
    const LaneQuad* all_columns =
        kSharedColumns ? get_shared_ptr<LaneQuad>(launch_.columns) : global_columns();
    float dot = 0;
    for (int tile_index = tile_begin; tile_index < tile_end; ++tile_index) {
      const Tile tile = get_shared_ptr<Tile>(launch_.tiles)[tile_index];
      const int tile_rows = kWarpSize >> tile.split_bits,
                split_index = lane() >> (kWarpBits - tile.split_bits);
      const int offset = lane() & (tile_rows - 1), row = tile.first_row + offset,
                local_row = row - first_row_;
      const bool is_active = offset < tile.row_count, is_owner = is_active && split_index == 0;
      const float factor = is_active ? factors.s * output_scale()[local_row] : 0,
                  x = is_owner ? signal()[local_row] : 0;
      float value = is_owner ? factors.t * current[row] + factors.minus_u * next[row] : 0;
      if (!kBackward) value += is_owner ? factors.alpha * x : 0;

      const LaneQuad* columns = all_columns + tile.first_quad * kWarpSize + lane();
      float sum = 0;
      JC_UNROLL_4
      for (int quad = 0; quad < tile.quad_count; ++quad) {
        const LaneQuad packed =
            kSharedColumns ? columns[quad * kWarpSize] : load_readonly(columns + quad * kWarpSize);
        sum += (current[packed.low & 0xffff] + current[packed.low >> 16]) +
               (current[packed.high & 0xffff] + current[packed.high >> 16]);
      }
      value += factor * sum;
      for (int distance = tile_rows; distance < kWarpSize; distance *= 2)
        value += __shfl_xor_sync(kFullWarpMask, value, distance);

      if (kBackward && is_owner) dot += value * x, total()[local_row] += factors.alpha * value;
      if (!kBackward && is_owner && is_last_step) total()[local_row] = value;
      if (is_active && !is_last_step)
        broadcast(next + row, value, split_index, 1 << tile.split_bits);
    }
    if constexpr (kBackward) store_warp_dot(step, dot);
  }

  JC_DEVICE void write_output() const {
    const int64_t node_count = layout_.first_row[block_count()];
    dispatch_dtype<float>(call_.dtype, [&](auto* type) {
      auto* output = static_cast<decltype(type)>(call_.output) +
                     batch_ * node_count * call_.channels + channel_;
      JC_UNROLL_4
      for (int i = threadIdx.x; i < row_count_; i += blockDim.x) {
        const ClusterRow row = load_row(i);
        output[row.node * call_.channels] = total()[i] * row.inv_col_scale;
      }
    });
  }

  // The partials are [K + 1, batch * block_count, channels].
  JC_DEVICE float* partials() const {
    return reinterpret_cast<float*>(args_.workspace + launch_.partials);
  }

  JC_DEVICE void store_partials() const {
    const int warp_count = layout_.warp_count;
    for (int k = warp(); k <= call_.K; k += warp_count) {
      const float sum = warp_reduce_sum(
          lane() < warp_count ? get_shared_ptr<float>(launch_.warp_dots)[k * warp_count + lane()]
                              : 0);
      const int64_t partial_index = (k * call_.batch + batch_) * block_count() + rank_;
      if (lane() == 0) partials()[partial_index * call_.channels + channel_] = sum;
    }
  }

  // The last block to finish adds all the partials, always in the same order.
  JC_DEVICE void reduce_gradients() const {
    bool& is_last_block = *get_shared_ptr<bool>(0);
    __syncthreads();  // The partials are written before the block is counted.
    if (threadIdx.x == 0) is_last_block = BlockCounter(args_.workspace).arrive_and_check_last();
    __syncthreads();  // The block is counted before any thread reads the flag or the partials.
    if (!is_last_block) return;
    const GradientReduction reduction(call_, get_shared_ptr<double>(launch_.dots),
                                      get_shared_ptr<ChainRuleStep>(launch_.chain_steps));
    reduction.reduce_partials<BlockGroup>(partials(), call_.batch * block_count());
    __syncthreads();  // `dots` and `chain_steps` are complete.
    reduction.write_gradients();
  }

  const ClusterArguments& args_;
  const JcCall& call_;
  const ClusterLaunch& launch_;
  const ClusterLayout& layout_;
  const uint32_t rank_, batch_, channel_;
  const int first_row_, row_count_;
};

template <bool kBackward, bool kSharedColumns, bool kCluster>
__global__ void __launch_bounds__(kClusterThreads, 1)
    cluster_recurrence(const __grid_constant__ ClusterArguments args) {
  if constexpr (kHasClusters) ClusterFilter<kBackward, kSharedColumns, kCluster>(args).run();
}

}  // namespace jc

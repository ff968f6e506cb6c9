// The coefficients alpha_k of a call, and their gradients, in double precision.
#pragma once

#include "dtypes.cuh"
#include "thread_group.cuh"

namespace jc {

JC_DEVICE double read_step(const JcSteps& steps, int64_t k, int64_t channel) {
  return steps.data ? load_as_double(steps.data, steps.dtype, get_step_offset(steps, k, channel))
                    : 1;
}

// Coefficient k of the table's own terms, before PCD scaling.
JC_DEVICE double read_coefficient(const JcCall& call, int64_t k, int64_t channel) {
  if (!call.change) return read_step(call.coefficients, k, channel);
  return change_basis(call, k, [&](int64_t j) { return read_step(call.coefficients, j, 0); });
}

// One step: new term = (s A + t) term + minus_u * the previous term.
template <class T>
struct StepFactors {
  T s, t, minus_u;
};

// The factors of step `step_index`, counted from 0. Clenshaw's recurrence descends from k = K.
template <class T>
JC_DEVICE StepFactors<T> read_step_factors(const JcCall& call, int step_index, bool use_clenshaw) {
  const int K = call.K, row = use_clenshaw ? K - 1 - step_index : step_index,
            u_row = row + use_clenshaw;
  return {T(load_readonly(call.table + 3 * row)), T(load_readonly(call.table + 3 * row + 1)),
          step_index ? T(-load_readonly(call.table + 3 * u_row + 2)) : T(0)};
}

// Calls consume(k, gamma_k, g_k) for k from 0 to K. A whole warp calls it, and has a step in each
// lane, so that the loads and the tanh of 32 steps cost the time of one.
template <class Consumer>
JC_DEVICE void for_each_pcd_scale(const JcCall& call, int64_t channel, Consumer consume) {
  const int lane = threadIdx.x % kWarpSize;
  double running_product = 1;
  JC_NO_UNROLL
  for (int k = lane; k - lane <= call.K; k += kWarpSize) {
    GammaFactor factor = {1, 0};
    if (call.gamma.data && k < call.K)
      factor = compute_gamma_factor(call, read_step(call.gamma, k, channel));
    double product = factor.value;
    JC_UNROLL
    for (int offset = 1; offset < kWarpSize; offset *= 2) {
      const double prefix = __shfl_up_sync(kFullWarpMask, product, offset);
      if (lane >= offset) product *= prefix;
    }
    const double prefix = __shfl_up_sync(kFullWarpMask, product, 1);
    if (k <= call.K) consume(k, factor, lane ? running_product * prefix : running_product);
    running_product *= __shfl_sync(kFullWarpMask, product, kWarpSize - 1);
  }
}

// Fills the block's [K + 1, channels of the slice] table of alpha, with zeros past the last
// channel.
template <class T, bool kMayChangeBasis>
JC_DEVICE void compute_alpha_table(const KernelArguments& args, int64_t slice) {
  const int bits = args.launch.slice_bits;
  JC_NO_UNROLL
  for (uint32_t lane = prevent_hoisting(threadIdx.x) / kWarpSize; lane < 1u << bits;
       lane += blockDim.x / kWarpSize) {
    const int64_t column = (slice << bits) + lane, channel = column % args.call.channels;
    for_each_pcd_scale(args.call, channel, [&](int k, GammaFactor, double scale) {
      const double alpha =
          scale * (kMayChangeBasis ? read_coefficient(args.call, k, channel)
                                   : read_step(args.call.coefficients, k, channel));
      get_shared_ptr<T>(args.launch.alpha)[(k << bits) + lane] =
          column < args.launch.width ? alpha : 0;
    });
  }
}

// Reduces the block's dot products for step k into its row of the [K + 1, blocks, width] partials.
// Threads that are a multiple of the slice's width apart hold the same channels. A barrier must
// follow before the scratch is used again.
template <class Group, class T, int V>
JC_DEVICE void store_partial_dots(const KernelArguments& args, int64_t slice, int k,
                                  Pack<T, V> dots) {
  const Launch& launch = args.launch;
  const uint32_t thread = prevent_hoisting(threadIdx.x), channels = 1u << launch.slice_bits;
  const uint32_t lanes = channels / V, segment_size = max(lanes, uint32_t(kWarpSize));
  dots = warp_reduce_sum(dots, lanes, kWarpSize, kWarpSize);
  const uint32_t segment_bits = __ffs(segment_size) - 1, segment_lane = thread & (segment_size - 1);
  if (segment_lane < lanes)
    get_shared_ptr<Pack<T, V>>(launch.scratch)[(thread >> segment_bits) * lanes + segment_lane] =
        dots;
  __syncthreads();  // Every warp's dots are written before they are added.
  const int64_t column = (slice << launch.slice_bits) + thread;
  if (thread >= channels || column >= launch.width) return;
  T total = 0;
  for (uint32_t i = 0; i < blockDim.x >> segment_bits; ++i)
    total += get_shared_ptr<T>(launch.scratch)[i * channels + thread];
  const int64_t row = int64_t(k) * Group::num_blocks() + Group::block_rank();
  get_workspace_ptr<T>(args, launch.partials)[row * launch.width + column] = total;
}

// Calls store(k, column, the sum over j < count of load(k, column, j)) for each step and column. Up
// to 32 lanes cooperate on each sum.
template <class Group, class Load, class Store>
JC_DEVICE void segmented_reduce(int64_t steps, int64_t columns, int64_t count, Load load,
                                Store store) {
  int bits = 0;
  while (bits < kWarpBits && (1 << bits) < count) ++bits;
  const int lanes = 1 << bits, warp_lane = threadIdx.x % kWarpSize, lane = warp_lane & (lanes - 1);
  JC_NO_UNROLL
  for (int64_t first = (Group::thread_rank() - warp_lane) >> bits; first < steps * columns;
       first += Group::num_threads() >> bits) {
    const int64_t item = first + (warp_lane >> bits), k = item / columns,
                  column = item - k * columns;
    Pack<double, 1> sum = {};
    for (int64_t j = lane; k < steps && j < count; j += lanes) sum.data[0] += load(k, column, j);
    sum = warp_reduce_sum(sum, 1, lanes, lanes);
    if (k < steps && lane == 0) store(k, column, sum.data[0]);
  }
}

// The intermediate results between the partial dot products and the gradients of the parameters.
class GradientReduction {
 public:
  // `dots` is [K + 1, channels], and `chain_steps` is [columns of gamma, K + 1].
  JC_DEVICE GradientReduction(const JcCall& call, double* dots, ChainRuleStep* chain_steps)
      : call_(call), dots_(dots), chain_steps_(chain_steps) {}

  // Fills both arrays from [K + 1, count, channels] partials. A barrier of `Group` must follow.
  template <class Group, class T>
  JC_DEVICE void reduce_partials(const T* partials, int64_t count) const {
    const int64_t channels = call_.channels;
    // The last warps fill `chain_steps_`, since the first ones compute the sums.
    JC_NO_UNROLL
    for (int64_t column = (Group::num_threads() - 1 - Group::thread_rank()) / kWarpSize;
         column < gamma_columns(); column += Group::num_threads() / kWarpSize) {
      for_each_pcd_scale(call_, column, [&](int k, GammaFactor factor, double scale) {
        get_chain_step(k, column) = {factor, scale, 0};
      });
    }
    segmented_reduce<Group>(
        step_count(), channels, count,
        [&](int64_t k, int64_t c, int64_t j) { return partials[(k * count + j) * channels + c]; },
        [&](int64_t k, int64_t c, double sum) { dots_[k * channels + c] = sum; });
  }

  // One block writes the gradients of the coefficients and of gamma.
  JC_DEVICE void write_gradients() const {
    const JcCall& call = call_;
    const int64_t channels = call.channels, beta_columns = call.coefficients.columns;
    // If one column is broadcast over the channels its sum runs over them, and otherwise it has one
    // term. Under a change of basis it runs over the steps too.
    segmented_reduce<BlockGroup>(
        step_count(), beta_columns,
        call.change         ? step_count() * channels
        : beta_columns == 1 ? channels
                            : 1,
        [&](int64_t k, int64_t c, int64_t j) {
          if (call.change) return dots_[j] * call.change[k * step_count() + j / channels];
          return dots_[k * channels + c + j] * get_chain_step(k, c + j).scale;
        },
        [&](int64_t k, int64_t c, double sum) {
          if (call.rectify && is_zeroed_by_relu(call, read_step(call.coefficients, k, 0))) sum = 0;
          store_from_double(call.grad_coefficients, call.coefficients.dtype, k * beta_columns + c,
                            sum);
        });
    if (!call.gamma.data) return;
    segmented_reduce<BlockGroup>(
        step_count(), gamma_columns(), gamma_columns() == 1 ? channels : 1,
        [&](int64_t k, int64_t c, int64_t j) {
          return dots_[k * channels + c + j] * read_step(call.coefficients, k, c + j);
        },
        [&](int64_t k, int64_t c, double sum) { get_chain_step(k, c).grad_scale = sum; });

    __syncthreads();  // All writes to `grad_scale` precede the chain rule.
    JC_NO_UNROLL
    for (int64_t c = threadIdx.x; c < gamma_columns(); c += blockDim.x) {
      backpropagate_gamma(
          call.K, [&](int64_t k) { return get_chain_step(k, c).factor; },
          [&](int64_t k) { return get_chain_step(k, c).scale; },
          [&](int64_t k) { return get_chain_step(k, c).grad_scale; },
          [&](int64_t k, double grad) {
            store_from_double(call.grad_gamma, call.gamma.dtype, k * gamma_columns() + c, grad);
          });
    }
  }

 private:
  JC_DEVICE int64_t step_count() const { return call_.K + 1; }
  JC_DEVICE int64_t gamma_columns() const { return call_.gamma.data ? call_.gamma.columns : 1; }
  JC_DEVICE ChainRuleStep& get_chain_step(int64_t k, int64_t channel) const {
    return chain_steps_[(gamma_columns() == 1 ? 0 : channel) * step_count() + k];
  }

  const JcCall& call_;
  double* const dots_;
  ChainRuleStep* const chain_steps_;
};

// Turns the partial dot products of all blocks into the gradients of the parameters.
template <class T, bool kShared>
JC_DEVICE void write_gradients(const KernelArguments& args) {
  using Group = ThreadGroup<kShared>;
  const GradientReduction reduction(
      args.call, get_workspace_ptr<double>(args, args.launch.dots),
      get_workspace_ptr<ChainRuleStep>(args, args.launch.chain_steps));
  sync_all_blocks();  // Every block has saved its partials.
  if (kShared && blockIdx.x > 0) return;
  reduction.reduce_partials<Group>(get_workspace_ptr<T>(args, args.launch.partials),
                                   Group::num_blocks() * args.call.batch);
  Group::sync();  // `dots` and `chain_steps` are complete.
  if (blockIdx.x == 0) reduction.write_gradients();
}

}  // namespace jc

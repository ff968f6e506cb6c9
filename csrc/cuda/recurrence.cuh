// The kernel: the whole recurrence, one slice of channels after another.
//
// Buffers 0 and 1 alternate as the current term (ping-pong). The new term overwrites the previous
// one, which only its own row still needs, so one barrier a step is enough.
#pragma once

#include "coefficients.cuh"
#include "dropout.cuh"
#include "signal_io.cuh"
#include "spmm.cuh"

namespace jc {

template <JcKind kKind, class T, int V, bool kShared>
class Recurrence {
 public:
  JC_DEVICE Recurrence(const KernelArguments& args, uint32_t slice)
      : args_(args), call_(args.call), slice_(slice), spmm_(args, slice) {}

  // JC_FILTER and JC_SUM run Clenshaw's recurrence from k = K down, which needs no stored terms.
  // JC_STACK ascends from k = 0.
  JC_DEVICE void forward() {
    const int K = call_.K;
    read_input(0);
    JC_NO_UNROLL
    for (int step_index = 0;; ++step_index) {
      const int term = step_index & 1, previous = term ^ 1;
      // JC_SUM has a new addend for each step, and reads it while the last one is still in use.
      const int addend = is_kind(JC_SUM) ? kSignalBuffer + previous : kSignalBuffer;
      if (is_kind(JC_SUM) && step_index < K) read_input(step_index + 1);
      const Step step =
          step_index == K ? Step{1, 0, 0} : read_step_factors<T>(call_, step_index, kUseClenshaw);
      Group::sync();  // All writes to `term`, and all gathers from `previous`, are complete.
      if (is_kind(JC_STACK) || step_index == K)
        write_output(term, is_kind(JC_STACK) ? step_index : 0);
      if (step_index == K) return;
      spmm_.multiply(term, previous, step.s, [&](uint32_t row, bool) {
        const P x = kUseClenshaw ? spmm_.at(addend, row) : P{};
        P diagonal = compute_diagonal_term(step, spmm_.at(term, row),
                                           step_index ? spmm_.at(previous, row) : P{});
        if (kUseClenshaw) diagonal.add_product(x, load_alpha<P>(K - 1 - step_index, spmm_.lane()));
        return diagonal;
      });
    }
  }

  // The terms of the incoming gradient, summed for grad_x and dotted with x for the coefficients. A
  // step accumulates the term that it reads. The last term is accumulated with the output's write.
  JC_DEVICE void backward() {
    const int K = call_.K;
    JC_NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Accessor accessor(args_, slice_);
      accessor.read(
          i ? call_.saved : call_.input, 0, i ? args_.csr.inv_col_scale : args_.csr.col_scale,
          [&](uint32_t row, T value) { accessor.at(i ? kSignalBuffer : 0, row) = value; });
    }
    JC_NO_UNROLL
    for (int k = 0; k < K; ++k) {
      const int term = k & 1, previous = term ^ 1;
      const Step step = read_step_factors<T>(call_, k, false);
      Group::sync();  // As in the forward pass.
      P dots = {};
      spmm_.multiply(term, previous, step.s, [&](uint32_t row, bool is_first_block) {
        const P current = spmm_.at(term, row), previous_term = k ? spmm_.at(previous, row) : P{};
        if (is_first_block) {
          P total = k ? spmm_.at(kTotalBuffer, row) : P{};
          dots.add_product(current, spmm_.at(kSignalBuffer, row));
          total.add_product(current, load_alpha<P>(k, spmm_.lane()));
          spmm_.at(kTotalBuffer, row) = total;
        }
        return compute_diagonal_term(step, current, previous_term);
      });
      store_partial_dots<Group>(args_, slice_, k, dots);
    }
    Group::sync();  // The last term and the total are complete.
    const Accessor accessor(args_, slice_);
    const T last_alpha = load_alpha<T>(K, accessor.lane());
    Pack<T, 1> dot = {};
    accessor.write(0, 1, [&](uint32_t row) {
      const T current = accessor.at(K & 1, row);
      dot.data[0] += current * accessor.at(kSignalBuffer, row);
      return last_alpha * current + (K ? accessor.at(kTotalBuffer, row) : T(0));
    });
    store_partial_dots<Group>(args_, slice_, K, dot);
  }

  JC_DEVICE void product() {
    const auto no_diagonal = [](uint32_t, bool) { return P{}; };
    read_input(0);
    Group::sync();  // All writes to input buffer 0 precede the gather.
    if constexpr (is_kind(JC_DROPPED_PRODUCT)) {
      const DropoutFunctor<T, V> dropout(args_,
                                         (slice_ << args_.launch.slice_bits) + spmm_.lane() * V);
      spmm_.multiply(0, 1, call_.masks.scale, no_diagonal, dropout);
    } else {
      spmm_.multiply(0, 1, 1, no_diagonal);
    }
    Group::sync();  // All writes to buffer 1 precede the output's write.
    write_output(1, 0);
  }

 private:
  using Group = ThreadGroup<kShared>;
  using Accessor = SignalAccessor<T, V, kShared>;
  using P = Pack<T, V>;
  static constexpr bool kUseClenshaw = kKind == JC_FILTER || kKind == JC_SUM;
  static constexpr int kSignalBuffer = 2, kTotalBuffer = 3;

  using Step = StepFactors<T>;

  // The part of a row's new term that needs no gather: t * term - u * previous.
  static JC_DEVICE P compute_diagonal_term(const Step& step, const P term, const P previous) {
    P sum = {};
    sum.add_product(term, step.t);
    sum.add_product(previous, step.minus_u);
    return sum;
  }

  static JC_DEVICE constexpr bool is_kind(JcKind kind) { return kKind == kind; }

  template <class Element>
  JC_DEVICE Element load_alpha(int k, uint32_t lane) const {
    const T* row = get_shared_ptr<T>(args_.launch.alpha) + (k << args_.launch.slice_bits);
    return reinterpret_cast<const Element*>(row)[lane];
  }

  // Input 0 starts the recurrence. Input i > 0 is what JC_SUM adds in its step i - 1.
  JC_DEVICE void read_input(int i) const {
    const Accessor accessor(args_, slice_);
    const T input_scale = kUseClenshaw && i == 0 ? load_alpha<T>(call_.K, accessor.lane()) : T(1);
    accessor.read(call_.input, is_kind(JC_SUM) ? call_.K - i : 0, args_.csr.col_scale,
                  [&](uint32_t row, T value) {
                    accessor.at(i ? kSignalBuffer + (i & 1) : 0, row) = input_scale * value;
                    if (is_kind(JC_FILTER)) accessor.at(kSignalBuffer, row) = value;
                  });
  }

  JC_DEVICE void write_output(int buffer, int k) const {
    const Accessor accessor(args_, slice_);
    const T alpha_k = is_kind(JC_STACK) ? load_alpha<T>(k, accessor.lane()) : T(1);
    accessor.write(k, is_kind(JC_STACK) ? call_.K + 1 : 1,
                   [&](uint32_t row) { return alpha_k * accessor.at(buffer, row); });
  }

  const KernelArguments& args_;
  const JcCall& call_;
  const uint32_t slice_;
  Spmm<T, V, kShared> spmm_;
};

// Double precision needs more than the 64 registers that a thread of a full block has.
template <class T>
constexpr int kMaxThreads = sizeof(T) == sizeof(float) ? 1024 : 512;

template <JcKind kKind, class T, int V, bool kShared>
__global__ void __launch_bounds__(kMaxThreads<T>, 1)
    recurrence(const __grid_constant__ KernelArguments args) {
  constexpr bool kBackward = kKind == JC_FILTER_BACKWARD;
  Spmm<T, V, kShared>::initialize(args);
  const uint32_t first = kShared ? blockIdx.x : 0, group_count = kShared ? gridDim.x : 1;
  JC_NO_UNROLL
  for (uint32_t slice = first; slice < uint32_t(args.launch.slices); slice += group_count) {
    if (slice != first)
      ThreadGroup<kShared>::sync();  // The previous slice has finished with the buffers and alpha.
    compute_alpha_table<T, kKind == JC_FILTER || kBackward>(args, slice);
    __syncthreads();  // The alpha table and the RowBins are complete.
    Recurrence<kKind, T, V, kShared> recurrence(args, slice);
    if constexpr (kBackward) {
      recurrence.backward();
    } else if constexpr (kKind >= JC_PRODUCT) {
      recurrence.product();
    } else {
      recurrence.forward();
    }
  }
  if constexpr (kBackward) write_gradients<T, kShared>(args);
}

}  // namespace jc

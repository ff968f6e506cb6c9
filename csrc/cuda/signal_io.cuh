// Moves a slice of channels between the caller's tensors and the buffers.
//
// Tensors have any strides, alignment and dtype, and are in node order. Buffers are aligned, of the
// working type, and in position order. Here a thread takes one channel, so that access to a
// contiguous tensor coalesces.
#pragma once

#include <type_traits>

#include "dtypes.cuh"
#include "thread_group.cuh"

namespace jc {

template <class T, int V, bool kShared>
class SignalAccessor {
 public:
  using Group = ThreadGroup<kShared>;

  JC_DEVICE SignalAccessor(const KernelArguments& args, uint32_t slice)
      : args_(args),
        thread_(Group::thread_rank()),
        lane_(thread_ & ((1u << args.launch.slice_bits) - 1)),
        column_((int64_t(prevent_hoisting(slice)) << args.launch.slice_bits) + lane_) {}

  JC_DEVICE uint32_t lane() const { return lane_; }

  // This thread's channel in a row of a buffer.
  JC_DEVICE T& at(int buffer, uint32_t row) const {
    return Group::template at<T>(args_, buffer, row, lane_);
  }

  // Calls consume(row, scale[node] * signal[node]) for each column of the matrix. The channels that
  // pad the last Pack are given zeros.
  template <class Consumer>
  JC_DEVICE void read(const JcSignal& signal, int64_t term, const void* scale,
                      Consumer consume) const {
    if (column_ - lane_ % V >= args_.launch.width) return;
    const JcCsr& csr = args_.csr;
    const int64_t batch = column_ / args_.call.channels;
    const int64_t offset = batch * signal.batch_stride + term * signal.term_stride +
                           (column_ - batch * args_.call.channels) * signal.channel_stride;
    dispatch_dtype<T>(args_.call.dtype, [&](auto* type) {
      const auto* data = static_cast<const std::remove_pointer_t<decltype(type)>*>(signal.data);
      for_each_node(
          csr.cols,
          [&](uint32_t node) {
            const bool is_active = column_ < args_.launch.width;
            const T value = is_active ? T(data[offset + node * signal.row_stride]) : T(0);
            const uint32_t row = csr.rows == csr.cols ? load_readonly(csr.position + node) : node;
            return Element{row, value, load_scale<T>(scale, node)};
          },
          [&](uint32_t, Element element) { consume(element.row, element.value * element.scale); });
    });
  }

  // Writes inv_col_scale[node] * produce(row) to term `term` of `terms` in the output.
  template <class Producer>
  JC_DEVICE void write(int64_t term, int64_t terms, Producer produce) const {
    if (column_ >= args_.launch.width) return;
    const JcCsr& csr = args_.csr;
    const int64_t channels = args_.call.channels, batch = column_ / channels;
    const int64_t offset = (batch * (csr.rows * terms - 1) + term) * channels + column_;
    for_each_node(
        csr.rows,
        [&](uint32_t node) {
          return Element{uint32_t(load_readonly(csr.position + node)), 0,
                         load_scale<T>(csr.inv_col_scale, node)};
        },
        [&](Element& element) { element.value = produce(element.row); },
        [&](uint32_t node, Element element) {
          dispatch_dtype<T>(args_.call.dtype, [&](auto* type) {
            auto* data = static_cast<decltype(type)>(args_.call.output);
            data[offset + node * (terms * channels)] = element.value * element.scale;
          });
        });
  }

 private:
  static constexpr int kLoadsInFlight = 4;

  struct Element {
    uint32_t row;
    T value, scale;
  };

  // Runs each stage on several of this thread's nodes before the next, so that their loads overlap.
  // A short batch repeats its last node in the first stage, which keeps that free of branches.
  template <class Load, class Transform, class Store>
  JC_DEVICE void for_each_node(uint32_t node_count, Load load, Transform transform,
                               Store store) const {
    const uint32_t stride = Group::num_threads() >> args_.launch.slice_bits;
    JC_NO_UNROLL
    for (uint32_t first = thread_ >> args_.launch.slice_bits; first < node_count;
         first += kLoadsInFlight * stride) {
      Element elements[kLoadsInFlight];
      JC_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        elements[i] = load(min(first + i * stride, node_count - 1));
      JC_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        if (first + i * stride < node_count) transform(elements[i]);
      JC_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i)
        if (first + i * stride < node_count) store(first + i * stride, elements[i]);
    }
  }

  template <class Load, class Store>
  JC_DEVICE void for_each_node(uint32_t node_count, Load load, Store store) const {
    for_each_node(node_count, load, [](Element&) {}, store);
  }

  const KernelArguments& args_;
  const uint32_t thread_, lane_;
  const int64_t column_;  // among batch * channels
};

}  // namespace jc

// Dropout on the entries of a matrix inside its product, and on a dense signal.
#pragma once

#include "dtypes.cuh"
#include "masks.h"
#include "plan.h"

namespace jc {

// One channel's mask.
struct DropoutMask {
  uint32_t salt, multiplier;

  static JC_DEVICE DropoutMask load(const JcMasks& masks, int64_t group) {
    const uint64_t key = load_readonly(masks.keys + group);
    return {get_salt(key), get_multiplier(key)};
  }
  JC_DEVICE bool keeps(const JcMasks& masks, uint32_t tag) const {
    return (tag ^ salt) * multiplier >= uint32_t(masks.threshold);
  }
};

// Zeroes what one lane has gathered for the entries that its V channels drop.
template <class T, int V>
class DropoutFunctor {
 public:
  JC_DEVICE DropoutFunctor(const KernelArguments& args, uint32_t first_channel) : args_(args) {
    const uint32_t last = args.call.channels - 1, width = args.call.masks.width;
    JC_UNROLL
    for (int c = 0; c < V; ++c)
      masks_[c] = DropoutMask::load(args.call.masks, min(first_channel + c, last) / width);
  }

  JC_DEVICE void operator()(Pack<T, V>* neighbors, uint32_t quad) const {
    const auto tags = load_readonly(reinterpret_cast<const Tags*>(args_.csr.tag) + quad);
    JC_UNROLL
    for (int i = 0; i < kQuadSize; ++i) {
      JC_UNROLL
      for (int c = 0; c < V; ++c)
        if (!masks_[c].keeps(args_.call.masks, tags.data[i])) neighbors[i].data[c] = 0;
    }
  }

 private:
  using Tags = Pack<uint32_t, kQuadSize>;

  const KernelArguments& args_;
  DropoutMask masks_[V];
};

// One thread for each element.
__global__ void dense_dropout(const __grid_constant__ JcDropout call) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, width = call.masks.width;
  if (i >= call.rows * call.groups * width) return;
  const int64_t group_index = i / width, row = group_index / call.groups;
  const DropoutMask mask = DropoutMask::load(call.masks, group_index - row * call.groups);
  const bool is_kept = mask.keeps(call.masks, compute_tag(row * width + (i - group_index * width)));
  const double value = is_kept ? load_as_double(call.input, call.dtype, i) * call.masks.scale : 0;
  store_from_double(call.output, call.dtype, i, value);
}

}  // namespace jc

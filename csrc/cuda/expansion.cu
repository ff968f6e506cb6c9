// Runs ../expansion.h with one thread for each channel.
#include "expansion.h"
#include "grid_stride.cuh"
#include "runtime.cuh"

namespace jc {

constexpr int kExpansionThreads = 32;

__global__ void expand_basis(const __grid_constant__ JcExpansion call) {
  for_each_index(call.channels, [&](int64_t channel) {
    const ChannelExpansion expansion(call, channel);
    if (!call.table) return expansion.run_backward();
    expansion.run_forward();
  });
}

__global__ void expand_basis_grads(const __grid_constant__ JcExpansion call) {
  for_each_index(call.channels, [&](int64_t channel) { write_expansion_grads(call, channel); });
}

}  // namespace jc

JC_EXPORT int jc_cuda_expand_basis(int device, const JcExpansion* call, cudaStream_t stream) {
  JC_TRY(jc::set_device(device));
  const dim3 block(jc::kExpansionThreads), grid((call->channels + block.x - 1) / block.x);
  void* parameters[] = {const_cast<JcExpansion*>(call)};
  JC_TRY(cudaLaunchKernel(jc::expand_basis, grid, block, parameters, 0, stream));
  if (!call->table) {
    JC_TRY(cudaLaunchKernel(jc::expand_basis_grads, grid, block, parameters, 0, stream));
  }
  return cudaSuccess;
}

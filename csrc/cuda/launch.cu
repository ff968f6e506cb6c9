// The C interface of the filter kernels. Each function returns a cudaError_t, and none of them
// allocates device memory. All may be called while a CUDA graph is captured.
#include "recurrence.cuh"
#include "runtime.cuh"

namespace jc {
namespace {

using Kernel = void (*)(KernelArguments);

template <class T, int V, bool kShared>
Kernel select_kernel(JcKind kind) {
  switch (kind) {
    case JC_FILTER:
      return recurrence<JC_FILTER, T, V, kShared>;
    case JC_FILTER_BACKWARD:
      return recurrence<JC_FILTER_BACKWARD, T, V, kShared>;
    case JC_STACK:
      return recurrence<JC_STACK, T, V, kShared>;
    case JC_SUM:
      return recurrence<JC_SUM, T, V, kShared>;
    // A single step does not benefit from shared memory.
    case JC_PRODUCT:
      return kShared ? nullptr : recurrence<JC_PRODUCT, T, 16 / sizeof(T), false>;
    default:
      return kShared ? nullptr : recurrence<JC_DROPPED_PRODUCT, T, 16 / sizeof(T), false>;
  }
}

// Null if there is no such kernel. Scalar lanes are useful only to save shared memory.
Kernel select_kernel(JcKind kind, int64_t itemsize, int64_t vector, bool shared) {
  if (itemsize == 4 && vector == 1 && shared) return select_kernel<float, 1, true>(kind);
  if (itemsize == 4 && vector == 4)
    return shared ? select_kernel<float, 4, true>(kind) : select_kernel<float, 4, false>(kind);
  if (itemsize == 8 && vector == 2)
    return shared ? select_kernel<double, 2, true>(kind) : select_kernel<double, 2, false>(kind);
  return nullptr;
}

}  // namespace
}  // namespace jc

JC_EXPORT const char* jc_cuda_get_error_string(int error) {
  return cudaGetErrorString(cudaError_t(error));
}

JC_EXPORT int jc_cuda_get_launch_size() { return sizeof(jc::Launch); }

// Loads every kernel on `device` and opts it in to the maximum dynamic shared memory. This fails if
// the driver is too old, or if the library has no code for the architecture.
JC_EXPORT int jc_cuda_init_device(int device, int* sm_count) {
  int cooperative, shared_bytes;
  JC_TRY(jc::set_device(device));
  JC_TRY(cudaDeviceGetAttribute(&cooperative, cudaDevAttrCooperativeLaunch, device));
  if (!cooperative) return cudaErrorNotSupported;
  JC_TRY(cudaDeviceGetAttribute(sm_count, cudaDevAttrMultiProcessorCount, device));
  JC_TRY(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  for (int kind = JC_FILTER; kind <= JC_DROPPED_PRODUCT; ++kind) {
    for (const int vector : {1, 2, 4}) {
      for (const bool shared : {false, true}) {
        const jc::Kernel kernel =
            jc::select_kernel(JcKind(kind), vector == 2 ? 8 : 4, vector, shared);
        if (!kernel) continue;
        JC_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    shared_bytes));
      }
    }
  }
  return cudaSuccess;
}

// Fills `launch` and sets `is_supported` if the plan can run. The grid is clamped to the number of
// co-resident blocks, so that a barrier across it cannot deadlock.
JC_EXPORT int jc_cuda_create_launch(int device, const JcProblem* problem,
                                    const JcPlan* requested_plan, jc::Launch* launch,
                                    bool* is_supported) {
  JcPlan plan = *requested_plan;
  const jc::Kernel kernel =
      jc::select_kernel(problem->kind, problem->itemsize, plan.vector, plan.shared);
  *is_supported = false;
  if (!kernel || !jc::is_valid(plan)) return cudaSuccess;
  JC_TRY(jc::set_device(device));
  cudaFuncAttributes attributes;
  JC_TRY(cudaFuncGetAttributes(&attributes, kernel));
  const int shared_bytes = jc::create_launch(*problem, plan).shared_bytes;
  if (plan.threads > attributes.maxThreadsPerBlock ||
      shared_bytes > attributes.maxDynamicSharedSizeBytes)
    return cudaSuccess;
  int sm_count, blocks_per_sm;
  JC_TRY(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device));
  JC_TRY(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, kernel, plan.threads,
                                                       shared_bytes));
  plan.blocks = std::min<int64_t>(plan.blocks, blocks_per_sm * sm_count);
  *launch = jc::create_launch(*problem, plan);
  *is_supported = blocks_per_sm > 0 && launch->slices <= INT32_MAX;
  return cudaSuccess;
}

// Enqueues the kernel. `workspace` has launch->workspace_bytes uninitialized bytes, aligned to 16.
JC_EXPORT int jc_cuda_run(int device, const JcCall* call, const JcCsr* csr,
                          const jc::Launch* launch, char* workspace, cudaStream_t stream) {
  const bool backward = call->kind == JC_FILTER_BACKWARD;
  const jc::Kernel kernel = jc::select_kernel(call->kind, call->dtype == JC_FLOAT64 ? 8 : 4,
                                              launch->vector, launch->shared);
  jc::KernelArguments arguments = {*call, *csr, *launch, workspace, {}};
  for (int i = 0; i < 4 && !launch->shared; ++i)
    arguments.buffers[i] = workspace + i * launch->buffer_bytes;
  void* parameters[] = {&arguments};
  const dim3 grid(launch->blocks), block(launch->threads);
  JC_TRY(jc::set_device(device));
  // Blocks with their own slices synchronize only once, to reduce the gradients of the
  // coefficients.
  if (launch->blocks > 1 && (backward || !launch->shared)) {
    JC_TRY(
        cudaLaunchCooperativeKernel(kernel, grid, block, parameters, launch->shared_bytes, stream));
  } else {
    JC_TRY(cudaLaunchKernel(kernel, grid, block, parameters, launch->shared_bytes, stream));
  }
  return cudaSuccess;
}

JC_EXPORT int jc_cuda_dropout(int device, const JcDropout* call, cudaStream_t stream) {
  constexpr int kThreads = 256;
  JcDropout arguments = *call;
  void* parameters[] = {&arguments};
  const dim3 grid((call->rows * call->groups * call->masks.width + kThreads - 1) / kThreads);
  JC_TRY(jc::set_device(device));
  JC_TRY(cudaLaunchKernel(jc::dense_dropout, grid, dim3(kThreads), parameters, 0, stream));
  return cudaSuccess;
}

// The C interface of the cluster kernel, which is compiled separately because it needs sm_90. Each
// function returns a cudaError_t.
#include "cluster.cuh"
#include "cluster_layout.h"
#include "runtime.cuh"

namespace jc {
namespace {

using ClusterKernel = void (*)(ClusterArguments);

template <bool kBackward>
ClusterKernel select_cluster_kernel(bool has_shared_columns, bool is_cluster) {
  if (has_shared_columns)
    return is_cluster ? cluster_recurrence<kBackward, true, true>
                      : cluster_recurrence<kBackward, true, false>;
  return is_cluster ? cluster_recurrence<kBackward, false, true>
                    : cluster_recurrence<kBackward, false, false>;
}

ClusterKernel select_cluster_kernel(bool is_backward, bool has_shared_columns, bool is_cluster) {
  return is_backward ? select_cluster_kernel<true>(has_shared_columns, is_cluster)
                     : select_cluster_kernel<false>(has_shared_columns, is_cluster);
}

}  // namespace
}  // namespace jc

// The size of a jc::ClusterLaunch, which is also an upper bound on that of a jc::ClusterLayout.
JC_EXPORT int jc_cuda_get_cluster_launch_size() { return sizeof(jc::ClusterLaunch); }

// Sets counts[i] to how many clusters of i + 1 full blocks can be resident at once. They stay zero
// if the device, or the library's code for it, is older than sm_90.
JC_EXPORT int jc_cuda_count_clusters(int device, int* counts) {
  int shared_bytes;
  cudaFuncAttributes attributes;
  JC_TRY(jc::set_device(device));
  JC_TRY(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  for (int variant = 0; variant < 8; ++variant) {
    const auto kernel = jc::select_cluster_kernel(variant & 1, variant & 2, variant & 4);
    if (cudaFuncGetAttributes(&attributes, kernel) || attributes.ptxVersion < 90) {
      cudaGetLastError();
      return cudaSuccess;
    }
    JC_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    JC_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  const auto kernel = jc::select_cluster_kernel(true, true, true);
  for (int size = 1; size <= jc::kMaxClusterSize; ++size)
    counts[size - 1] = jc::count_resident_clusters(kernel, size, jc::kClusterThreads, shared_bytes);
  return cudaSuccess;
}

// Builds the layout on the host, in the memory that allocate(bytes) returns. It does not call
// `allocate` if the kernel cannot run the request.
JC_EXPORT int jc_cuda_build_cluster_layout(int, const JcClusterRequest* request,
                                           char* (*allocate)(int64_t), jc::ClusterLayout* layout) {
  try {
    jc::ClusterLayoutBuilder(*request).build(allocate, *layout);
  } catch (const std::bad_alloc&) {
    return cudaErrorMemoryAllocation;
  }
  return cudaSuccess;
}

// Fills `launch`, and sets `is_supported` if a block has the shared memory for it.
JC_EXPORT int jc_cuda_create_cluster_launch(int device, const JcProblem* problem,
                                            const jc::ClusterLayout* layout,
                                            jc::ClusterLaunch* launch, bool* is_supported) {
  int limit;
  JC_TRY(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  *launch = jc::create_cluster_launch(*problem, *layout, /*has_shared_columns=*/true);
  if (launch->shared_bytes > limit) *launch = jc::create_cluster_launch(*problem, *layout, false);
  *is_supported = launch->shared_bytes <= limit && launch->blocks <= INT32_MAX;
  return cudaSuccess;
}

// Enqueues the cluster kernel. `storage` is the device's copy of the layout's arrays.
JC_EXPORT int jc_cuda_run_cluster(int device, const JcCall* call, const char* storage,
                                  const jc::ClusterLaunch* launch, char* workspace,
                                  cudaStream_t stream) {
  const jc::ClusterLayout& layout = launch->layout;
  const auto kernel = jc::select_cluster_kernel(call->kind == JC_FILTER_BACKWARD,
                                                launch->has_shared_columns, layout.block_count > 1);
  jc::ClusterArguments arguments = {*call, *launch, storage, workspace};
  JC_TRY(jc::set_device(device));
  JC_TRY(jc::launch_clusters(kernel, launch->blocks, layout.block_count,
                             layout.warp_count * jc::kWarpSize, launch->shared_bytes, stream,
                             arguments));
  return cudaSuccess;
}

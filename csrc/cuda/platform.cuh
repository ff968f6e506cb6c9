// The CUDA features that the kernels use. The tests replace this one file with host threads.
#pragma once

#ifdef JC_HOST_THREADS
#include JC_HOST_THREADS
#else

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#define JC_DEVICE __device__ __forceinline__
#define JC_UNROLL _Pragma("unroll")
#define JC_UNROLL_4 _Pragma("unroll 4")
#define JC_NO_UNROLL _Pragma("unroll 1")

namespace jc {

constexpr int kPrepareThreads = 512;  // in a block of the kernels that prepare a graph

JC_DEVICE char* get_shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<char*>(dynamic_shared);
}

// The driver owns this barrier's counter, so launches share none across streams or graph replays.
JC_DEVICE void sync_grid() {
  cooperative_groups::this_grid().sync();
  __syncwarp();
}

// Returns the old value. It releases the block's writes that precede a __syncthreads, and acquires
// those of every block that incremented `counter` earlier.
JC_DEVICE uint32_t atomic_increment(uint32_t* counter) {
  uint32_t old_value;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(old_value) : "l"(counter) : "memory");
  return old_value;
}

// The same in 64 bits.
JC_DEVICE uint64_t atomic_increment(uint64_t* counter) {
  uint64_t old_value;
  asm volatile("atom.acq_rel.gpu.add.u64 %0, [%1], 1;" : "=l"(old_value) : "l"(counter) : "memory");
  return old_value;
}

// Reads a word that other threads change with atomics.
template <class Word>
JC_DEVICE Word load_relaxed(const Word* address) {
  return *const_cast<const volatile Word*>(address);
}

// Thread block clusters need sm_90. The host never launches the kernels that use them on older
// devices.
#if __CUDA_ARCH__ >= 900
constexpr bool kHasClusters = true;
JC_DEVICE void sync_cluster() { cooperative_groups::this_cluster().sync(); }
JC_DEVICE float* map_to_rank(float* address, int rank) {
  return cooperative_groups::this_cluster().map_shared_rank(address, rank);
}
#else
constexpr bool kHasClusters = false;
JC_DEVICE void sync_cluster() {}
JC_DEVICE float* map_to_rank(float* address, int) { return address; }
#endif

// Zero if the device does not support `cluster_size`.
template <class Kernel>
int count_resident_clusters(Kernel kernel, unsigned cluster_size, int threads, int shared_bytes) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {cluster_size, 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(cluster_size), dim3(threads), size_t(shared_bytes), nullptr, &attribute, 1};
  int count = 0;
  if (cudaOccupancyMaxActiveClusters(&count, kernel, &config)) cudaGetLastError();
  return count;
}

template <class KernelArguments>
cudaError_t launch_clusters(void (*kernel)(KernelArguments), unsigned blocks, unsigned cluster_size,
                            int threads, int shared_bytes, cudaStream_t stream,
                            KernelArguments& arguments) {
  cudaLaunchAttribute attribute = {cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {cluster_size, 1, 1};
  const cudaLaunchConfig_t config = {dim3(blocks), dim3(threads), size_t(shared_bytes),
                                     stream,       &attribute,    cluster_size > 1};
  return cudaLaunchKernelEx(&config, kernel, arguments);
}

// An optimization barrier: expressions derived from `value` are computed at their use, rather than
// hoisted and held in registers across the gather.
JC_DEVICE uint32_t prevent_hoisting(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps a global address in registers, so that it is not recomputed at each use.
JC_DEVICE char* materialize_pointer(char* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Reads memory that no launch writes, in as few instructions as its size allows.
template <class Value>
JC_DEVICE Value load_readonly(const Value* address) {
  if constexpr (sizeof(Value) == sizeof(uint2) && std::is_class_v<Value>) {
    const uint2 words = __ldg(reinterpret_cast<const uint2*>(address));
    Value value;
    memcpy(&value, &words, sizeof(Value));
    return value;
  } else if constexpr (sizeof(Value) < sizeof(uint4)) {
    return __ldg(address);
  } else {
    uint4 parts[sizeof(Value) / sizeof(uint4)];
    JC_UNROLL
    for (unsigned i = 0; i < sizeof(Value) / sizeof(uint4); ++i)
      parts[i] = __ldg(reinterpret_cast<const uint4*>(address) + i);
    Value value;
    memcpy(&value, parts, sizeof(Value));
    return value;
  }
}

}  // namespace jc

#endif

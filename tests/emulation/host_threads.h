// Replaces csrc/cuda/platform.cuh: each CUDA thread is a host thread.
//
// It enforces a GPU's constraints. A launch that exceeds the shared-memory opt-in or the resident
// blocks fails, a grid barrier needs a cooperative launch, and a barrier or shuffle that some
// thread misses aborts. Shuffles do not order memory, so ThreadSanitizer sees the races within a
// warp too.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#define JC_DEVICE inline
#define JC_UNROLL
#define JC_UNROLL_4
#define JC_NO_UNROLL
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

using std::max;
using std::min;

struct dim3 {
  dim3(uint32_t x = 0) : x(x) {}
  uint32_t x;
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

using __half = _Float16;

struct __nv_bfloat16 {
  __nv_bfloat16(float value) {
    const auto float_bits = __builtin_bit_cast(uint32_t, value);
    bits = value != value ? 0x7fff : (float_bits + 0x7fff + (float_bits >> 16 & 1)) >> 16;
  }
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
  uint16_t bits;
};

namespace host {

constexpr int kSmCount = 3, kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 64 << 10;

[[noreturn]] inline void abort_with(const char* message) {
  std::fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, message);
  std::abort();
}

// ThreadSanitizer does not model fences, so it sees a happens-before edge only with
// `orders_memory`.
class Barrier {
 public:
  Barrier(uint32_t count, bool orders_memory) : count_(count), orders_memory_(orders_memory) {}

  void wait(int line) {
    const auto relaxed = std::memory_order_relaxed;
    const uint32_t generation = generation_.load(relaxed);
    const int expected = line_.exchange(line, relaxed);
    if (expected && expected != line) abort_with("threads wait at different barriers or shuffles");
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (arrived_.fetch_add(1, orders_memory_ ? std::memory_order_acq_rel : relaxed) + 1 == count_) {
      arrived_.store(0, relaxed), line_.store(0, relaxed);
      std::atomic_thread_fence(std::memory_order_seq_cst);
      generation_.store(generation + 1, orders_memory_ ? std::memory_order_release : relaxed);
      syscall(SYS_futex, &generation_, FUTEX_WAKE_PRIVATE, INT_MAX);
    }
    const timespec timeout = {120, 0};
    while (generation_.load(orders_memory_ ? std::memory_order_acquire : relaxed) == generation) {
      if (syscall(SYS_futex, &generation_, FUTEX_WAIT_PRIVATE, generation, &timeout) &&
          errno == ETIMEDOUT)
        abort_with("timeout: a thread did not reach a barrier or shuffle");
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

 private:
  const uint32_t count_;
  const bool orders_memory_;
  std::atomic<uint32_t> arrived_{0}, generation_{0};
  std::atomic<int> line_{0};
};

struct Warp {
  Barrier barrier{32, false};
  std::atomic<uint64_t> shuffle_slots[2][32];
};

struct Block {
  // Shared memory starts as NaNs, so that uninitialized reads change the result.
  Block(uint32_t threads, size_t bytes)
      : barrier(threads, true), warps(threads / 32), shared(bytes, char(0xff)) {}
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<char> shared;
};

inline thread_local Block* block;
inline thread_local Barrier *grid, *cluster;
inline thread_local std::deque<Block>* blocks;
inline thread_local uint32_t cluster_size;
inline thread_local uint32_t shuffle_count;

// The tests name a barrier, as in REMOVE_BARRIER=rows.cuh:12, to check that its removal is
// detected.
inline void wait_unless_removed(Barrier& barrier, const char* file, int line) {
  static const char* const removed = std::getenv("REMOVE_BARRIER");
  if (removed && std::strrchr(file, '/') + 1 + (':' + std::to_string(line)) == removed) return;
  barrier.wait(line);
}

// A `lane` outside the warp gives a thread its own value.
template <class T>
T shuffle(unsigned mask, T value, uint32_t lane, int line) {
  if (mask != 0xffffffff) abort_with("the shuffle's mask must be 0xffffffff");
  Warp& warp = block->warps[threadIdx.x / 32];
  auto& shuffle_slots = warp.shuffle_slots[shuffle_count++ % 2];
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  shuffle_slots[threadIdx.x % 32].store(bits, std::memory_order_relaxed);
  warp.barrier.wait(line);
  if (lane < 32) bits = shuffle_slots[lane].load(std::memory_order_relaxed);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

inline std::map<void*, int> max_dynamic_shared_bytes;

template <class Kernel>
int get_shared_limit(Kernel kernel) {
  const auto found = max_dynamic_shared_bytes.find(reinterpret_cast<void*>(kernel));
  return found == max_dynamic_shared_bytes.end() ? kDefaultSharedBytes : found->second;
}

}  // namespace host

#define __syncthreads() host::wait_unless_removed(host::block->barrier, __FILE__, __LINE__)
#define sync_grid()                                                        \
  (host::grid ? host::wait_unless_removed(*host::grid, __FILE__, __LINE__) \
              : host::abort_with("a grid barrier in a launch that is not cooperative"))
#define sync_cluster() host::wait_unless_removed(*host::cluster, __FILE__, __LINE__)
#define __shfl_sync(mask, value, lane) host::shuffle(mask, value, lane, __LINE__)
#define __shfl_xor_sync(mask, value, delta) __shfl_sync(mask, value, (threadIdx.x % 32) ^ (delta))
#define __shfl_up_sync(mask, value, delta) __shfl_sync(mask, value, threadIdx.x % 32 - (delta))
#define __shfl_down_sync(mask, value, delta) __shfl_sync(mask, value, threadIdx.x % 32 + (delta))
#define __ffs __builtin_ffs

template <class Word>
Word atomicAdd(Word* address, Word value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}
template <class Word>
Word atomicOr(Word* address, Word value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}
template <class Word>
Word atomicCAS(Word* address, std::common_type_t<Word> expected, std::common_type_t<Word> value) {
  __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}
template <class Word>
void atomicMax(Word* address, Word value) {
  for (Word expected = 0, found;
       expected < value && (found = atomicCAS(address, expected, value)) != expected;)
    expected = found;
}

namespace jc {

constexpr int kPrepareThreads = 32;
constexpr bool kHasClusters = true;

inline float* map_to_rank(float* address, uint32_t rank) {
  if (rank >= host::cluster_size) host::abort_with("rank must be less than cluster_size");
  host::Block& target = (*host::blocks)[blockIdx.x - blockIdx.x % host::cluster_size + rank];
  return reinterpret_cast<float*>(target.shared.data() +
                                  (reinterpret_cast<char*>(address) - host::block->shared.data()));
}
template <class Word>
Word load_relaxed(const Word* address) {
  return __atomic_load_n(address, __ATOMIC_RELAXED);
}
inline char* get_shared_memory() { return host::block->shared.data(); }
template <class Word>
Word atomic_increment(Word* address) {
  return __atomic_fetch_add(address, 1, __ATOMIC_ACQ_REL);
}
inline uint32_t prevent_hoisting(uint32_t value) { return value; }
inline char* materialize_pointer(char* address) { return address; }
template <class Value>
Value load_readonly(const Value* address) {
  return *address;
}

}  // namespace jc

// The runtime, for one device on which one block of any size is resident on each processor.

enum cudaError_t {
  cudaSuccess,
  cudaErrorNotSupported,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation
};
enum cudaMemcpyKind { cudaMemcpyDeviceToHost };
enum cudaDeviceAttr {
  cudaDevAttrCooperativeLaunch = 1,
  cudaDevAttrMultiProcessorCount = host::kSmCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin = host::kMaxSharedBytes,
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed
};
struct cudaFuncAttributes {
  int maxThreadsPerBlock, maxDynamicSharedSizeBytes, ptxVersion;
};
using cudaStream_t = void*;

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) {
  return device ? cudaErrorInvalidValue : cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  host::max_dynamic_shared_bytes[reinterpret_cast<void*>(kernel)] = bytes;
  return bytes > host::kMaxSharedBytes ? cudaErrorInvalidValue : cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel kernel) {
  return *attributes = {1024, host::get_shared_limit(kernel), 90}, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return *blocks = 1, cudaSuccess;
}

template <class KernelArguments>
cudaError_t cudaLaunchKernel(void (*kernel)(KernelArguments), dim3 grid, dim3 block,
                             void** parameters, int shared_bytes, cudaStream_t,
                             bool is_cooperative = false, uint32_t cluster_size = 1) {
  if (shared_bytes > host::get_shared_limit(kernel) || block.x % 32 || block.x > 1024 || !grid.x)
    return cudaErrorInvalidValue;
  host::Barrier grid_barrier(grid.x * block.x, true);
  std::deque<host::Block> blocks;
  std::deque<host::Barrier> clusters;
  for (uint32_t b = 0; b < grid.x; ++b) {
    blocks.emplace_back(block.x, shared_bytes);
    if (b % cluster_size == 0) clusters.emplace_back(cluster_size * block.x, true);
  }
  std::vector<std::thread> threads;
  for (uint32_t b = 0; b < grid.x; ++b) {
    for (uint32_t t = 0; t < block.x; ++t) {
      threads.emplace_back([=, &grid_barrier, &blocks, &clusters] {
        threadIdx = t, blockIdx = b, blockDim = block, gridDim = grid;
        host::blocks = &blocks, host::cluster = &clusters[b / cluster_size],
        host::cluster_size = cluster_size;
        host::block = &blocks[b], host::grid = is_cooperative ? &grid_barrier : nullptr;
        kernel(*static_cast<KernelArguments*>(parameters[0]));
      });
    }
  }
  for (std::thread& thread : threads) thread.join();
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaLaunchCooperativeKernel(Kernel kernel, dim3 grid, dim3 block, void** parameters,
                                        int shared_bytes, cudaStream_t stream) {
  if (grid.x > host::kSmCount) return cudaErrorInvalidValue;
  return cudaLaunchKernel(kernel, grid, block, parameters, shared_bytes, stream, true);
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* dst, int value, size_t bytes, cudaStream_t) {
  return std::memset(dst, value, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  return std::memcpy(dst, src, bytes), cudaSuccess;
}

namespace jc {

template <class Kernel>
int count_resident_clusters(Kernel, int cluster_size, int, int) {
  return host::kSmCount / cluster_size;
}

template <class KernelArguments>
cudaError_t launch_clusters(void (*kernel)(KernelArguments), uint32_t blocks, uint32_t cluster_size,
                            int threads, int shared_bytes, cudaStream_t stream,
                            KernelArguments& arguments) {
  if (cluster_size > host::kSmCount || blocks % cluster_size) return cudaErrorInvalidValue;
  void* parameters[] = {&arguments};
  return cudaLaunchKernel(kernel, blocks, threads, parameters, shared_bytes, stream, false,
                          cluster_size);
}

// As in primitives.cuh. The output goes to the second array of each pair.
inline cudaError_t sort_pairs(int32_t*& keys, int32_t*& values, int count, int key_bits, void*,
                              size_t, cudaStream_t) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  const int64_t mask = (int64_t(1) << key_bits) - 1;
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return (keys[a] & mask) < (keys[b] & mask); });
  for (int i = 0; i < count; ++i)
    keys[count + i] = keys[order[i]], values[count + i] = values[order[i]];
  keys += count, values += count;
  return cudaSuccess;
}

inline cudaError_t exclusive_sum(int32_t* values, int count, void*, size_t, cudaStream_t) {
  return std::exclusive_scan(values, values + count, values, 0), cudaSuccess;
}

}  // namespace jc

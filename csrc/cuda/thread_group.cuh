// The blocks that run one slice of channels together, and their buffers.
#pragma once

#include <type_traits>

#include "plan.h"
#include "platform.cuh"

namespace jc {

// A launch of one block need not be cooperative.
JC_DEVICE void sync_all_blocks() {
  if (gridDim.x == 1) {
    __syncthreads();
  } else {
    sync_grid();
  }
}

// One block with its buffers in shared memory, or the whole grid with them in the workspace.
// Buffers change during the launch, so they are never read by load_readonly or __restrict__.
template <bool kShared>
struct ThreadGroup {
  static JC_DEVICE uint32_t block_rank() { return kShared ? 0 : blockIdx.x; }
  static JC_DEVICE uint32_t num_blocks() { return kShared ? 1 : gridDim.x; }
  static JC_DEVICE uint32_t thread_rank() {
    return block_rank() * blockDim.x + prevent_hoisting(threadIdx.x);
  }
  static JC_DEVICE uint32_t num_threads() { return num_blocks() * blockDim.x; }

  static JC_DEVICE void sync() {
    if constexpr (kShared) {
      __syncthreads();
    } else {
      sync_all_blocks();
    }
  }

  // The start of a buffer, and the bytes from there to a row.
  static JC_DEVICE char* get_buffer(const KernelArguments& args, int i) {
    if constexpr (kShared) {
      return get_shared_memory() + (args.launch.buffers + i * int32_t(args.launch.buffer_bytes));
    } else {
      return args.buffers[i];
    }
  }
  static JC_DEVICE auto get_row_offset(const KernelArguments& args, uint32_t row) {
    return std::conditional_t<kShared, uint32_t, uint64_t>(row) * uint32_t(args.launch.row_bytes);
  }

  template <class Element>
  static JC_DEVICE Element& at(const KernelArguments& args, int i, uint32_t row, uint32_t lane) {
    return *reinterpret_cast<Element*>(
        get_buffer(args, i) + (get_row_offset(args, row) + lane * uint32_t(sizeof(Element))));
  }
};

using BlockGroup = ThreadGroup<true>;

template <class Element>
JC_DEVICE Element* get_shared_ptr(int32_t offset) {
  return reinterpret_cast<Element*>(get_shared_memory() + offset);
}

template <class Element>
JC_DEVICE Element* get_workspace_ptr(const KernelArguments& args, int64_t offset) {
  return reinterpret_cast<Element*>(args.workspace + offset);
}

}  // namespace jc

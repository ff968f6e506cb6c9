// Error handling and device selection for the functions of the C interface.
#pragma once

#include "platform.cuh"

#define JC_TRY(expression)                                     \
  if (const cudaError_t error = (expression); error) {         \
    cudaGetLastError(); /* so that it is not reported twice */ \
    return error;                                              \
  }

namespace jc {

// The caller has made `device` PyTorch's current one, and will restore the previous one. This
// runtime is a separate copy, which sees that choice only if the thread already has a context.
inline cudaError_t set_device(int device) {
  int current;
  JC_TRY(cudaGetDevice(&current));
  return current == device ? cudaSuccess : cudaSetDevice(device);
}

}  // namespace jc

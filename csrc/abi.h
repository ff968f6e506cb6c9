// The records that Python passes to every native library. jacobiconv_fast/_native/abi.py has their
// schema. The caller validates all shapes and indices. All fields are eight bytes, and all strides
// count elements.
#pragma once

#include <cstdint>

#define JC_EXPORT extern "C" __attribute__((visibility("default")))

#ifdef __CUDACC__
#define JC_SHARED __host__ __device__ inline
#else
#define JC_SHARED inline
#endif

// Of the schema in jacobiconv_fast/_native/abi.py, which refuses a library with another value.
constexpr int kAbiHash = 0x7f5b5fd4;
JC_EXPORT __attribute__((weak)) int jc_get_abi_hash() { return kAbiHash; }

enum JcKind : int64_t { JC_FILTER, JC_FILTER_BACKWARD, JC_STACK, JC_SUM, JC_PRODUCT };
constexpr JcKind JC_DROPPED_PRODUCT = JcKind(JC_PRODUCT + 1);  // only for a GPU
enum JcDtype : int64_t { JC_FLOAT32, JC_FLOAT64, JC_FLOAT16, JC_BFLOAT16 };
// With JC_SYMMETRIC_WITH_SOURCES, a node of degree zero uses its degree in the transposed matrix.
enum JcNormalization : int64_t { JC_NONE, JC_RANDOM_WALK, JC_SYMMETRIC, JC_SYMMETRIC_WITH_SOURCES };

// [batch, N, terms, channels]. Only the input of JC_SUM has more than one term.
struct JcSignal {
  const void* data;
  int64_t batch_stride, row_stride, term_stride, channel_stride;
};

// [steps, columns], where a single column is broadcast over the channels. `data` is null when it is
// absent.
struct JcSteps {
  const void* data;
  JcDtype dtype;
  int64_t columns, step_stride, column_stride;
};

// Dropout, for groups of `width` channels that each have a key; see masks.h.
struct JcMasks {
  const uint64_t* keys;
  int64_t width, threshold;
  double scale;
};

struct JcDropout {
  JcDtype dtype;
  int64_t rows, groups;  // `input` and `output` are contiguous [rows, groups, masks.width]
  const void* input;
  void* output;
  JcMasks masks;
};

struct JcCall {
  JcKind kind;
  JcDtype dtype;  // of `input`, `saved` and `output`
  int64_t batch, channels, K;
  JcSignal input;           // x, or for JC_FILTER_BACKWARD the gradient of the result
  JcSignal saved;           // x, for JC_FILTER_BACKWARD
  void* output;             // contiguous [batch, N, channels], or [batch, N, K + 1, channels]
  const double* table;      // row k is (s, t, u) in P_(k+1) = (s A + t) P_k - u P_(k-1)
  JcSteps coefficients;     // K + 1 steps
  JcSteps gamma;            // K steps
  void* grad_coefficients;  // both contiguous, with the shape and dtype of their parameter
  void* grad_gamma;
  int64_t gamma_is_theta;  // if set, gamma = gamma_max * tanh(the stored value)
  double gamma_max;
  JcMasks masks;  // for JC_DROPPED_PRODUCT
  // Null, or a contiguous [K + 1, K + 1] change of basis: coefficient k is the sum over j of
  // change[j, k] * coefficients[j]. It requires one column of coefficients, and no gamma.
  const double* change;
  int64_t rectify;  // if set, ReLU precedes the change of basis
};

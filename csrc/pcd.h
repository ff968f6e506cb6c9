// PCD scaling and its chain rule, for one column of gamma: alpha_k = coefficient_k * g_k, with
// g_k = gamma_0 ... gamma_(k-1). It is inside the call because on a small graph every further
// tensor operation costs as much as a step.
#pragma once

#include <cmath>

#include "abi.h"

namespace jc {

// The offset of step k for `channel`.
JC_SHARED int64_t get_step_offset(const JcSteps& steps, int64_t k, int64_t channel) {
  return k * steps.step_stride + (steps.columns == 1 ? 0 : channel * steps.column_stride);
}

// Whether ReLU zeroes a stored coefficient and its gradient. NaN passes, as in PyTorch.
JC_SHARED bool is_zeroed_by_relu(const JcCall& call, double stored) {
  return call.rectify && stored <= 0;
}

// Coefficient k after ReLU and the change of basis, given stored(j).
template <class GetStored>
JC_SHARED double change_basis(const JcCall& call, int64_t k, GetStored stored) {
  double sum = 0;
  for (int64_t j = 0; j <= call.K; ++j) {
    const double value = stored(j);
    sum += call.change[j * (call.K + 1) + k] * (is_zeroed_by_relu(call, value) ? 0 : value);
  }
  return sum;
}

// A factor gamma_k, and its derivative with respect to the stored parameter.
struct GammaFactor {
  double value, derivative;
};

template <class Call>
JC_SHARED GammaFactor compute_gamma_factor(const Call& call, double stored) {
  if (!call.gamma_is_theta) return {stored, 1};
  const double tanh_theta = tanh(stored);
  return {call.gamma_max * tanh_theta, call.gamma_max * (1 - tanh_theta * tanh_theta)};
}

// Calls store(k, the gradient of stored value k), given factor(k), scale(k) = g_k and
// grad_scale(k). There is no division, so a zero in gamma is safe.
template <class GetFactor, class GetScale, class GetGradScale, class Store>
JC_SHARED void backpropagate_gamma(int64_t K, GetFactor factor, GetScale scale,
                                   GetGradScale grad_scale, Store store) {
  double suffix_sum = 0;
  for (int64_t k = K - 1; k >= 0; --k) {
    const GammaFactor gamma = factor(k);
    suffix_sum += grad_scale(k + 1);
    store(k, scale(k) * suffix_sum * gamma.derivative);
    suffix_sum *= gamma.value;
  }
}

}  // namespace jc

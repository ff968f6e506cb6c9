// The coefficients alpha_k of a call, and their gradients, in double precision.
#pragma once

#include <numeric>
#include <vector>

#include "pcd.h"

namespace jc {

class Coefficients {
 public:
  explicit Coefficients(const JcCall& call)
      : call_(call),
        step_count_(call.K + 1),
        column_count_(call.gamma.data ? call.gamma.columns : 1),
        factors_(step_count_ * column_count_, GammaFactor{1, 0}),
        scales_(step_count_ * column_count_, 1.0) {
    if (call.change) {
      transformed_.resize(step_count_);
      for (int64_t k = 0; k < step_count_; ++k)
        transformed_[k] =
            change_basis(call, k, [&](int64_t j) { return read_step(call.coefficients, j, 0); });
    }
    if (!call.gamma.data) return;
    for (int64_t column = 0; column < column_count_; ++column) {
      for (int64_t k = 0, i = column * step_count_; k < call.K; ++k, ++i) {
        factors_[i] = compute_gamma_factor(call, read_step(call.gamma, k, column));
        scales_[i + 1] = scales_[i] * factors_[i].value;
      }
    }
  }

  double alpha(int64_t k, int64_t channel) const { return beta(k, channel) * scale(k, channel); }

  // `dots` is [batch * channels, K + 1]: the gradient of alpha before batches are summed.
  void write_gradients(const double* dots) const {
    const int64_t beta_columns = call_.coefficients.columns;
    std::vector<double> grad_beta(step_count_ * beta_columns),
        grad_scales(step_count_ * column_count_);
    for (int64_t batch = 0; batch < call_.batch; ++batch) {
      for (int64_t channel = 0; channel < call_.channels; ++channel) {
        for (int64_t k = 0; k < step_count_; ++k, ++dots) {
          grad_beta[k * beta_columns + (beta_columns == 1 ? 0 : channel)] +=
              *dots * scale(k, channel);
          grad_scales[get_index(k, channel)] += *dots * beta(k, channel);
        }
      }
    }
    for (int64_t i = 0; i < step_count_ * beta_columns; ++i) {
      const double grad = call_.change ? backpropagate_basis_change(grad_beta, i) : grad_beta[i];
      write_value(call_.grad_coefficients, call_.coefficients.dtype, i, grad);
    }
    if (!call_.gamma.data) return;
    for (int64_t column = 0; column < column_count_; ++column) {
      backpropagate_gamma(
          call_.K, [&](int64_t k) { return factors_[get_index(k, column)]; },
          [&](int64_t k) { return scale(k, column); },
          [&](int64_t k) { return grad_scales[get_index(k, column)]; },
          [&](int64_t k, double grad) {
            write_value(call_.grad_gamma, call_.gamma.dtype, k * column_count_ + column, grad);
          });
    }
  }

 private:
  static double read_step(const JcSteps& steps, int64_t k, int64_t channel) {
    const int64_t i = get_step_offset(steps, k, channel);
    if (steps.dtype == JC_FLOAT64) return static_cast<const double*>(steps.data)[i];
    return static_cast<const float*>(steps.data)[i];
  }
  static void write_value(void* data, JcDtype dtype, int64_t i, double value) {
    if (dtype == JC_FLOAT64)
      static_cast<double*>(data)[i] = value;
    else
      static_cast<float*>(data)[i] = float(value);
  }
  // The gradient of stored coefficient j, given the gradients after the change of basis.
  double backpropagate_basis_change(const std::vector<double>& grads, int64_t j) const {
    if (is_zeroed_by_relu(call_, read_step(call_.coefficients, j, 0))) return 0;
    return std::inner_product(grads.begin(), grads.end(), call_.change + j * step_count_, 0.0);
  }
  int64_t get_index(int64_t k, int64_t channel) const {
    return (column_count_ == 1 ? 0 : channel) * step_count_ + k;
  }
  double scale(int64_t k, int64_t channel) const { return scales_[get_index(k, channel)]; }
  double beta(int64_t k, int64_t channel) const {
    if (call_.change) return transformed_[k];
    return call_.coefficients.data ? read_step(call_.coefficients, k, channel) : 1;
  }

  const JcCall& call_;
  int64_t step_count_, column_count_;
  std::vector<GammaFactor> factors_;
  std::vector<double> scales_, transformed_;
};

}  // namespace jc

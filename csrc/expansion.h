// Rewrites a filter in a learnt basis as coefficients of one table that the filter kernels run, and
// computes the gradients of the basis's parameters. It replaces hundreds of small tensor
// operations.
//
// A basis that all channels share keeps its own table. Otherwise the target is Chebyshev's. The
// filter is summed by Clenshaw's recurrence on coefficient vectors in the target basis Q.
#pragma once

#include "pcd.h"

// The fields of each: (a, b); (s, t, u); and (shift, scale) as in `FavardProp`.
enum JcFamily : int64_t { JC_JACOBI, JC_RECURRENCE, JC_FAVARD };

struct JcExpansion {
  static constexpr int kInputs = 5, kCoefficients = 3, kGamma = 4;

  JcFamily family;
  int64_t K, channels, is_shared;
  JcSteps inputs[kInputs];  // float32 or float64: three fields, the coefficients, and gamma
  int64_t gamma_is_theta;
  double gamma_max;
  double* table;    // [K, 3], the target; null in the backward pass
  double* mixed;    // [K + 1, channels]: the target's coefficients, or in that pass their gradient
  double* scratch;  // [channels, K + 16, K + 1]
  void* grads[kInputs];  // contiguous, in the shape and dtype of the input; or null

  JC_SHARED int64_t get_scratch_stride() const { return (K + 16) * (K + 1); }
};

namespace jc {

constexpr double kMinFavardScale = 0.01;

// A value and its derivatives in three variables.
struct Dual {
  double value, partials[3] = {};
};
JC_SHARED Dual combine(double value, double p, const Dual& x, double q, const Dual& y) {
  Dual result = {value};
  for (int i = 0; i < 3; ++i) result.partials[i] = p * x.partials[i] + q * y.partials[i];
  return result;
}
JC_SHARED Dual operator+(Dual x, Dual y) { return combine(x.value + y.value, 1, x, 1, y); }
JC_SHARED Dual operator-(Dual x, Dual y) { return combine(x.value - y.value, 1, x, -1, y); }
JC_SHARED Dual operator*(Dual x, Dual y) {
  return combine(x.value * y.value, y.value, x, x.value, y);
}
JC_SHARED Dual operator/(Dual x, Dual y) {
  const double inverse = 1 / y.value, quotient = x.value * inverse;
  return combine(quotient, inverse, x, -quotient * inverse, y);
}

// One channel's part of the call.
class ChannelExpansion {
 public:
  JC_SHARED ChannelExpansion(const JcExpansion& call, int64_t channel)
      : call_(call), K_(call.K), channel_(channel) {}

  // Returns an estimate of the factor by which the target amplifies rounding errors.
  JC_SHARED double run_forward() const {
    run_clenshaw();
    double mixed_norm = 0, own_norm = 0;
    for (int64_t j = 0; j <= K_; ++j)
      mixed_norm += fabs(call_.mixed[j * call_.channels + channel_] = row(kClenshaw)[j]);
    for (int64_t k = 0; k < K_ && channel_ == 0; ++k) {
      const Triple<double> target = get_target(k);
      call_.table[3 * k] = target.s, call_.table[3 * k + 1] = target.t;
      call_.table[3 * k + 2] = target.u;
    }
    if (call_.is_shared || mixed_norm == 0) return mixed_norm * 0;  // NaN if it is not finite
    for (int z = 0; z < 2; ++z) {  // A normalised graph has eigenvalues at 1 and around 0.
      double previous = 0, term = 1, norm = fabs(row(kAlpha)[0]);
      for (int64_t k = 0; k < K_; ++k) {
        const double next = (row(kS)[k] * z + row(kT)[k]) * term - row(kU)[k] * previous;
        previous = term, term = next, norm += fabs(row(kAlpha)[k + 1] * term);
      }
      own_norm = fmax(own_norm, norm);
    }
    return mixed_norm / own_norm;
  }

  // Leaves this channel's gradient of each input in the first rows of its scratch memory.
  JC_SHARED void run_backward() const {
    run_clenshaw();
    double *adjoint = row(kAdjoint), *previous = row(kAdjoint + 1);
    double* grad_alpha = row(JcExpansion::kCoefficients);
    for (int64_t j = 0; j <= K_; ++j) {
      adjoint[j] = call_.mixed[j * call_.channels + channel_], previous[j] = 0;
      row(0)[j] = row(1)[j] = row(2)[j] = 0;
    }
    for (int64_t k = 0; k < K_; ++k) {
      grad_alpha[k] = adjoint[0];
      Triple<double> grad = {};
      for (int64_t j = 0; j < K_ - k; ++j) {
        const double sum = row(kClenshaw + k + 1)[j];
        const double shifted = row(kUp)[j] * adjoint[j + 1] + row(kMiddle)[j] * adjoint[j] +
                               (j ? row(kDown)[j] * adjoint[j - 1] : 0);
        grad.s += shifted * sum, grad.t += adjoint[j] * sum, grad.u -= previous[j] * sum;
        previous[j] = row(kS)[k] * shifted + row(kT)[k] * adjoint[j] - row(kU)[k] * previous[j];
      }
      double* next = previous;
      previous = adjoint, adjoint = next;
      const Triple<Dual> step = compute_step(k);
      for (int i = 0; i < 3; ++i) {
        const Variable variable = locate_variable(i, k);
        row(variable.input)[variable.step] +=
            grad.s * step.s.partials[i] + grad.t * step.t.partials[i] + grad.u * step.u.partials[i];
      }
    }
    grad_alpha[K_] = adjoint[0];
    if (call_.inputs[JcExpansion::kGamma].data) {
      backpropagate_gamma(
          K_, [&](int64_t k) { return get_gamma(k); }, [&](int64_t k) { return row(kScale)[k]; },
          [&](int64_t k) { return grad_alpha[k] * read(JcExpansion::kCoefficients, k); },
          [&](int64_t k, double value) { row(JcExpansion::kGamma)[k] = value; });
    }
    const Dual first = compute_first_term();
    for (int64_t k = 0; k <= K_; ++k) {
      row(1)[0] += grad_alpha[k] * row(kAlpha)[k] / first.value * first.partials[2];
      grad_alpha[k] *= row(kScale)[k];
    }
  }

 private:
  // The rows of the scratch memory, after the gradients. z Q_j has the coefficients up, middle and
  // down on Q_(j+1), Q_j and Q_(j-1).
  enum { kS = 5, kT, kU, kUp, kMiddle, kDown, kAlpha, kScale, kAdjoint, kClenshaw = kAdjoint + 2 };

  template <class T>
  struct Triple {
    T s, t, u;
  };
  struct Variable {
    int input;
    int64_t step;
  };

  JC_SHARED double* row(int64_t index) const {
    return call_.scratch + channel_ * call_.get_scratch_stride() + index * (K_ + 1);
  }

  JC_SHARED double read(int input, int64_t k) const {
    const JcSteps& steps = call_.inputs[input];
    const int64_t i = get_step_offset(steps, k, channel_);
    if (steps.dtype == JC_FLOAT64) return static_cast<const double*>(steps.data)[i];
    return static_cast<const float*>(steps.data)[i];
  }

  JC_SHARED GammaFactor get_gamma(int64_t k) const {
    if (!call_.inputs[JcExpansion::kGamma].data) return {1, 0};
    return compute_gamma_factor(call_, read(JcExpansion::kGamma, k));
  }

  // Where variable i of step k is stored.
  JC_SHARED Variable locate_variable(int i, int64_t k) const {
    if (call_.family == JC_FAVARD) return {i > 0, k + (i == 1)};
    return call_.family == JC_JACOBI ? Variable{i > 0, 0} : Variable{i, k};
  }

  JC_SHARED Dual read_variable(int i, int64_t k) const {
    const Variable variable = locate_variable(i, k);
    Dual result = {read(variable.input, variable.step)};
    if (call_.family == JC_FAVARD && i > 0 && result.value < kMinFavardScale)
      return {kMinFavardScale};
    result.partials[i] = 1;
    return result;
  }

  JC_SHARED Dual compute_first_term() const {
    return call_.family == JC_FAVARD ? Dual{1} / read_variable(2, 0) : Dual{1};
  }

  // Row k of the channel's own table, as bases/__init__.py and nn/learnt_bases.py define it.
  JC_SHARED Triple<Dual> compute_step(int64_t k) const {
    const Dual a = read_variable(0, k), b = read_variable(1, k), one = {1}, two = {2};
    if (call_.family == JC_RECURRENCE) return {a, b, read_variable(2, k)};
    if (call_.family == JC_FAVARD) return {one / b, Dual{0} - a / b, read_variable(2, k) / b};
    if (k == 0) return {(a + b + two) / two, (a - b) / two, {0}};
    const Dual order = {k + 1.0}, m = order + (a + b), n = order + m, divisor = two * order * m;
    const Dual inverse = one / (divisor * (n - two));
    return {n * (n - one) / divisor, (n - one) * (a * a - b * b) * inverse,
            two * (order + a - one) * (order + b - one) * n * inverse};
  }

  // The target must rise in degree at each step, or it spans too little to express a gradient.
  JC_SHARED Triple<double> get_target(int64_t k) const {
    if (!call_.is_shared) return {k ? 2.0 : 1.0, 0, k ? 1.0 : 0.0};
    return {row(kS)[k] == 0 ? 1 : row(kS)[k], row(kT)[k], row(kU)[k]};
  }

  JC_SHARED void run_clenshaw() const {
    double scale = compute_first_term().value;
    for (int64_t k = 0; k <= K_; ++k) {
      row(kScale)[k] = scale, row(kAlpha)[k] = scale * read(JcExpansion::kCoefficients, k);
      if (k == K_) break;
      scale *= get_gamma(k).value;
      const Triple<Dual> step = compute_step(k);
      row(kS)[k] = step.s.value, row(kT)[k] = step.t.value, row(kU)[k] = step.u.value;
      const Triple<double> target = get_target(k);
      const double up = row(kUp)[k] = 1 / target.s;
      row(kMiddle)[k] = -target.t * up, row(kDown)[k] = target.u * up;
    }
    for (int64_t k = K_; k >= 0; --k) {
      double* sum = row(kClenshaw + k);  // of degree K - k
      for (int64_t j = 0; j <= K_ - k; ++j)
        sum[j] = j < K_ - k - 1 ? -row(kU)[k + 1] * row(kClenshaw + k + 2)[j] : 0;
      sum[0] += row(kAlpha)[k];
      for (int64_t j = 0; j < K_ - k; ++j) {
        const double next = row(kClenshaw + k + 1)[j], scaled = row(kS)[k] * next;
        sum[j + 1] += scaled * row(kUp)[j];
        sum[j] += scaled * row(kMiddle)[j] + row(kT)[k] * next;
        if (j) sum[j - 1] += scaled * row(kDown)[j];
      }
    }
  }

  const JcExpansion& call_;
  int64_t K_, channel_;
};

// After `run_backward` of every channel, writes the gradients of `channel`: all steps of each input
// that has a column for it. Column 0 of an input with one column gets the sum over the channels.
JC_SHARED void write_expansion_grads(const JcExpansion& call, int64_t channel) {
  for (int input = 0; input < JcExpansion::kInputs; ++input) {
    const JcSteps& steps = call.inputs[input];
    if (!call.grads[input] || channel >= steps.columns) continue;
    const bool is_term =
        input == JcExpansion::kCoefficients || (call.family == JC_FAVARD && input == 1);
    const int64_t count = call.family == JC_JACOBI && input < 2 ? 1 : call.K + is_term;
    const int64_t end = steps.columns == 1 ? call.channels : channel + 1;
    for (int64_t k = 0; k < count; ++k) {
      double sum = 0;
      for (int64_t c = channel; c < end; ++c)
        sum += call.scratch[c * call.get_scratch_stride() + input * (call.K + 1) + k];
      const int64_t i = k * steps.columns + channel;
      if (steps.dtype == JC_FLOAT64) {
        static_cast<double*>(call.grads[input])[i] = sum;
      } else {
        static_cast<float*>(call.grads[input])[i] = float(sum);
      }
    }
  }
}

}  // namespace jc

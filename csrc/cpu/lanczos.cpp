// `OptBasisProp`: the Lanczos recurrence in each channel, and its gradients.
//
// With h1 and h2 the two terms before h, step k is v = A h1, a = <v, h1>, b = <v, h2>,
// r = v - a h1 - b h2 and h = r / |r|. Each product is a JC_PRODUCT launch.
#include <cmath>
#include <limits>

#include "layout.h"
#include "parallel.h"

JC_EXPORT int jc_cpu_run(const JcCall* call, const JcLayout* layout, int thread_count);

struct JcLanczos {
  JcDtype dtype;
  int64_t channels, K;
  const void* alpha;  // [K + 1, channels]
  const void* input;  // [N, channels]: x, or in the backward pass the gradient of the result
  void* output;       // the result, or the gradient of x
  void* terms;        // [K + 1, N, channels], kept for the backward pass
  double* factors;    // [K + 1, 3, channels], likewise: a, b, and 1 / |r| or 0
  void* grad_alpha;   // null in the forward pass
  void* scratch;      // [2, N, channels], for the backward pass
};

namespace jc {
namespace {

// Elementwise passes over `[N, channels]` signals, a tile of whole rows at a time. So a narrow
// signal fills the vectors, and a value for each channel is repeated along the tile.
template <class T>
class Passes {
 public:
  Passes(int64_t rows, int64_t channels)
      : channels_(channels),
        size_(rows * channels),
        tile_(channels * (channels >= 128 ? 1 : round_up(128 / channels, 8))),
        chunk_count_((size_ + kChunkTiles * tile_ - 1) / (kChunkTiles * tile_)) {}

  // A tile of value(channel).
  template <class GetValue>
  std::vector<T> repeat(GetValue value) const {
    std::vector<T> values(tile_);
    for (int64_t c = 0; c < channels_; ++c) values[c] = T(value(c));
    for (int64_t j = channels_; j < tile_; ++j) values[j] = values[j - channels_];
    return values;
  }

  // Calls function(element, index in its tile, sums) on each element. It adds its terms to
  // `sums[d]` for d under D. Returns their totals for each channel, as `[D, channels]`.
  template <int D, class Sum = T, class Function>
  std::vector<double> run(Function function) const {
    std::vector<Sum> partials(chunk_count_ * D * tile_);
    const int64_t grain_size = 1 + (1 << 15) / (kChunkTiles * tile_), tile = tile_;
    parallel_for_each(chunk_count_, grain_size, [&](int64_t chunk) {
      const Function body = function;
      Sum* sums = partials.data() + chunk * D * tile;
      const int64_t end = std::min((chunk + 1) * kChunkTiles * tile, size_);
      for (int64_t first = chunk * kChunkTiles * tile; first < end; first += tile) {
        const int64_t count = std::min(tile, end - first);
#pragma GCC ivdep
        for (int64_t j = 0; j < count; ++j)
          body(first + j, j, [=](int d, Sum term) JC_INLINE_LAMBDA { sums[d * tile + j] += term; });
      }
    });
    std::vector<double> lanes(D * tile), totals(D * channels_);
    for (int64_t chunk = 0; chunk < chunk_count_; ++chunk)
      for (int64_t j = 0; j < D * tile; ++j) lanes[j] += partials[chunk * D * tile + j];
    for (int d = 0; d < D; ++d) {
      for (int64_t first = d * tile; first < (d + 1) * tile; first += channels_)
        for (int64_t c = 0; c < channels_; ++c) totals[d * channels_ + c] += lanes[first + c];
    }
    return totals;
  }

 private:
  static constexpr int64_t kChunkTiles = 64;
  int64_t channels_, size_, tile_, chunk_count_;
};

template <class T>
class Lanczos {
 public:
  Lanczos(const JcLanczos& call, const JcLayout& layout, int thread_count)
      : call_(call),
        layout_(layout),
        thread_count_(thread_count),
        C_(call.channels),
        size_(layout.rows * C_),
        passes_(layout.rows, C_) {}

  int run_forward() const {
    const T* x = static_cast<const T*>(call_.input);
    T* out = static_cast<T*>(call_.output);
    std::fill_n(out, size_, T(0));
    // The squares of x may be outside the range of T. Those of a later residual are not.
    auto squares = passes_.template run<1, double>(
        [=](int64_t i, int64_t, auto add) { add(0, double(x[i]) * x[i]); });
    for (int64_t k = 0; k <= call_.K; ++k) {
      T *h = get_term(k), *h1 = get_term(k - 1), *h2 = get_term(k - 2);
      double* factors = call_.factors + 3 * k * C_;
      std::fill_n(factors, 2 * C_, 0.0);
      if (k > 0) {
        if (const int status = multiply(h1, h)) return status;
        const auto dots = passes_.template run<2>(
            [=](int64_t i, int64_t, auto add) { add(0, h[i] * h1[i]), add(1, h[i] * h2[i]); });
        std::copy_n(dots.data(), (k > 1 ? 2 : 1) * C_, factors);
        const auto as = repeat_row(factors), bs = repeat_row(factors + C_);
        const T *a = as.data(), *b = bs.data();
        squares = passes_.template run<1>([=](int64_t i, int64_t j, auto add) {
          const T residual = h[i] - a[j] * h1[i] - b[j] * h2[i];
          h[i] = residual, add(0, residual * residual);
        });
      }
      using Limits = std::numeric_limits<T>;
      const double min_norm = k ? std::sqrt(double(Limits::epsilon())) : Limits::min();
      for (int64_t c = 0; c < C_; ++c) {
        const double norm = std::sqrt(squares[c]);
        factors[2 * C_ + c] = norm < min_norm ? 0 : 1 / norm;
      }
      const auto inverses = repeat_row(factors + 2 * C_), alphas = repeat_row(get_alpha(k));
      const T *inverse = inverses.data(), *alpha = alphas.data(), *residual = k ? h : x;
      passes_.template run<0>([=](int64_t i, int64_t j, auto) {
        const T term = residual[i] * inverse[j];
        h[i] = term, out[i] += alpha[j] * term;
      });
    }
    return kOk;
  }

  // On entry to step k, `total` + `pending` + alpha_k grad is the gradient of h, and `earlier` is
  // what step k + 1 adds to that of h1.
  int run_backward() const {
    const T* grad = static_cast<const T*>(call_.input);
    T *total = static_cast<T*>(call_.scratch), *earlier = total + size_;
    T* pending = static_cast<T*>(call_.output);
    std::fill_n(total, 2 * size_, T(0)), std::fill_n(pending, size_, T(0));
    std::vector<T> product_input(call_.K ? size_ : 0);
    for (int64_t k = call_.K; k >= 0; --k) {
      const T *h = get_term(k), *h1 = get_term(k - 1), *h2 = get_term(k - 2);
      const double *a = call_.factors + 3 * k * C_, *b = a + C_, *inverse = b + C_;
      const auto alphas = repeat_row(get_alpha(k));
      const T* alpha = alphas.data();
      const auto dots = passes_.template run<4>([=](int64_t i, int64_t j, auto add) {
        const T sum = total[i] + pending[i] + alpha[j] * grad[i];
        total[i] = sum, add(0, sum * h[i]), add(1, sum * h1[i]), add(2, sum * h2[i]);
        add(3, grad[i] * h[i]);
      });
      std::copy_n(&dots[3 * C_], C_, static_cast<T*>(call_.grad_alpha) + k * C_);
      const auto repeat_grad = [&](int d) {  // of a, or of b
        return passes_.repeat(
            [&](int64_t c) { return k < d ? 0 : -inverse[c] * dots[d * C_ + c]; });
      };
      const std::vector<T> tiles[] = {
          repeat_row(a),
          repeat_row(b),
          repeat_row(inverse),
          repeat_row(dots.data()),
          repeat_grad(1),
          repeat_grad(2),
          passes_.repeat([&](int64_t c) { return k && inverse[c] ? 1 / inverse[c] : 0; })};
      const T *as = tiles[0].data(), *bs = tiles[1].data(), *inverses = tiles[2].data();
      const T *along = tiles[3].data(), *grad_a = tiles[4].data(), *grad_b = tiles[5].data();
      const T* norms = tiles[6].data();
      T* grad_v = k ? product_input.data() : pending;
      passes_.template run<0>([=](int64_t i, int64_t j, auto) {
        const T grad_r = inverses[j] * (total[i] - along[j] * h[i]);
        const T v = norms[j] * h[i] + as[j] * h1[i] + bs[j] * h2[i];
        grad_v[i] = grad_r + grad_a[j] * h1[i] + grad_b[j] * h2[i];
        total[i] = earlier[i] - as[j] * grad_r + grad_a[j] * v;
        earlier[i] = grad_b[j] * v - bs[j] * grad_r;
      });
      if (const int status = k ? multiply(grad_v, pending) : kOk) return status;
    }
    return kOk;
  }

 private:
  // A term before the first is only ever multiplied by zero, so term 0 stands in for it.
  T* get_term(int64_t k) const {
    return static_cast<T*>(call_.terms) + std::max<int64_t>(k, 0) * size_;
  }
  const T* get_alpha(int64_t k) const { return static_cast<const T*>(call_.alpha) + k * C_; }

  template <class Value>
  std::vector<T> repeat_row(const Value* row) const {
    return passes_.repeat([=](int64_t c) { return row[c]; });
  }

  int multiply(const T* input, T* output) const {
    JcCall product = {};
    product.kind = JC_PRODUCT, product.dtype = call_.dtype, product.batch = 1;
    product.channels = C_, product.input = {input, 0, C_, 0, 1}, product.output = output;
    return jc_cpu_run(&product, &layout_, thread_count_);
  }

  const JcLanczos& call_;
  const JcLayout& layout_;
  int thread_count_;
  int64_t C_, size_;
  Passes<T> passes_;
};

}  // namespace
}  // namespace jc

// In the backward pass, `layout` is that of the transpose.
JC_EXPORT int jc_cpu_run_lanczos(const JcLanczos* call, const JcLayout* layout, int thread_count) {
  int status = jc::kOk;
  const auto run = [&](auto lanczos) {
    status = call->grad_alpha ? lanczos.run_backward() : lanczos.run_forward();
  };
  const int error = jc::catch_exceptions([&] {
    if (call->dtype == JC_FLOAT64) return run(jc::Lanczos<double>(*call, *layout, thread_count));
    run(jc::Lanczos<float>(*call, *layout, thread_count));
  });
  return error ? error : status;
}

// Dropout on a dense signal, and on a matrix's entries inside its product. masks.h has the masks.
//
// Channels come in groups of equal width, each with a key of its own. A mask is a pure function of
// an entry's tag and that key, so the backward pass recomputes it in the transpose's order.
#include "gather.h"
#include "masks.h"
#include "parallel.h"
#include "signal_io.h"
#include "workspace.h"

namespace jc {
namespace {

// The minimum iterations per thread, if each iteration accesses `cache_lines` cache lines.
int64_t get_grain_size(int64_t cache_lines) { return (1 << 15) / (cache_lines + 1) + 1; }

// Dropout on top of a matrix's own `Weights`. Hashes are as wide as T, so that a comparison masks a
// row directly.
template <class T, int W, class Weights>
class DropoutWeights {
 public:
  DropoutWeights(const JcMasks& masks, Weights weights, const uint32_t* tag, Slice slice)
      : weights_(weights), tag_(tag), threshold_(Bits(masks.threshold) << kShift) {
    Bits salts[W], multipliers[W];
    for (int lane = 0; lane < W; ++lane) {
      const uint64_t key = masks.keys[slice.get_channel<W>(lane) / masks.width];
      salts[lane] = get_salt(key), multipliers[lane] = Bits(get_multiplier(key)) << kShift;
    }
    salt_ = SimdRow<Bits, W>::load(salts), multiplier_ = SimdRow<Bits, W>::load(multipliers);
  }

  JC_INLINE SimdRow<T, W> apply_entry(SimdRow<T, W> row, int64_t slot) const {
    row = weights_.apply_entry(row, slot);
    JC_UNROLL
    for (int i = 0; i < row.kRegisterCount; ++i) {
      const auto hash = (salt_.registers[i] ^ Bits(tag_[slot])) * multiplier_.registers[i];
      row.registers[i] = hash >= threshold_ ? row.registers[i] : 0;
    }
    return row;
  }
  JC_INLINE SimdRow<T, W> apply_output_scale(SimdRow<T, W> sum, int64_t position) const {
    return weights_.apply_output_scale(sum, position);
  }

 private:
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  static constexpr int kShift = 8 * sizeof(T) - 32;

  Weights weights_;
  const uint32_t* tag_;
  Bits threshold_;
  SimdRow<Bits, W> salt_, multiplier_;
};

template <class T, int W, class Weights>
void multiply_block(const JcLayout& layout, const DropoutWeights<T, W, Weights>& weights,
                    const T* source, int64_t block, const SliceAccessor<T, W>& output, T scale) {
  constexpr int64_t kTileRows = 64;
  alignas(kCacheLineBytes) T tile[kTileRows * W], ones[W];
  std::fill_n(ones, W, T(1));
  const int64_t last = layout.block_ptr[block + 1];
  for (int64_t begin = layout.block_ptr[block]; begin < last; begin += kTileRows) {
    const int64_t end = std::min(begin + kTileRows, last);
    gather<T, W>(layout, weights, source, begin, end, StoreEpilogue<T, W>{tile, begin});
    for (int64_t position = begin; position < std::min(end, layout.rows); ++position)
      output.write(layout.node[position], tile + (position - begin) * W, ones, scale);
  }
}

template <class T>
void dropped_product(const JcDropout& call, const JcLayout& layout, const uint32_t* tag) {
  const JcMasks& masks = call.masks;
  constexpr int kMaxWidth = 2 * kCacheLineWidth<T>;  // Two lines share the loads of each slot.
  const int64_t channels = call.groups * masks.width,
                slice_count = (channels + kMaxWidth - 1) / kMaxWidth;
  const int64_t stride = (layout.zero_row() + 1) * kMaxWidth;
  const Workspace workspace(slice_count * stride * sizeof(T));
  const JcSignal input = {call.input, 0, channels, 0, 1}, output = {call.output, 0, channels, 0, 1};
  const auto dispatch_slice = [&](int64_t i, auto function) {
    const Slice slice = {i * kMaxWidth, std::min<int64_t>(kMaxWidth, channels - i * kMaxWidth)};
    T* source = reinterpret_cast<T*>(workspace.data()) + i * stride;
    dispatch_width<kMaxWidth>(slice.count, [&](auto lanes) { function(lanes, slice, source); });
  };
  parallel_for_each(slice_count, get_grain_size(layout.cols), [&](int64_t i) {
    dispatch_slice(i, [&](auto lanes, Slice slice, T* source) {
      const SliceAccessor<T, lanes()> columns(input, channels, slice);
      for (int64_t block = 0; block < layout.block_count; ++block)
        load_gather_source(layout, columns, block, source);
    });
  });
  // The slices of a block run consecutively, while its slots are in cache. With the line width
  // above, this is 1.4 times as fast on Computers as one narrow slice after another.
  parallel_for_each(slice_count * layout.block_count,
                    get_grain_size(layout.slot_count / layout.block_count), [&](int64_t task) {
                      dispatch_slice(task % slice_count, [&](auto lanes, Slice slice, T* source) {
                        constexpr int W = lanes();
                        dispatch_weights<T>(layout, [&](auto weights) {
                          multiply_block<T, W, decltype(weights)>(
                              layout, {masks, weights, tag, slice}, source, task / slice_count,
                              {output, channels, slice}, T(masks.scale));
                        });
                      });
                    });
}

template <class T>
void dropout(const JcDropout& call) {
  const JcMasks& masks = call.masks;
  // A chunk has whole rows, and is long enough to fill SIMD registers at any row width.
  const int64_t channels = call.groups * masks.width, chunk_rows = 1024 / channels + 1;
  const int64_t chunk_size = chunk_rows * channels, total = call.rows * channels;
  std::vector<uint32_t> entry_indices(chunk_size), salts(chunk_size), multipliers(chunk_size);
  for (int64_t row = 0, i = 0; row < chunk_rows; ++row) {
    for (const uint64_t* key = masks.keys; key < masks.keys + call.groups; ++key) {
      for (int64_t c = 0; c < masks.width; ++c, ++i)
        entry_indices[i] = uint32_t(row * masks.width + c), salts[i] = get_salt(*key),
        multipliers[i] = get_multiplier(*key);
    }
  }
  parallel_for_each(
      (total + chunk_size - 1) / chunk_size, get_grain_size(chunk_size / 4), [&](int64_t chunk) {
        const T* input = static_cast<const T*>(call.input) + chunk * chunk_size;
        T* output = static_cast<T*>(call.output) + chunk * chunk_size;
        const uint32_t *entry = entry_indices.data(), *salt = salts.data(),
                       *multiplier = multipliers.data();
        const uint32_t first = uint32_t(chunk * chunk_rows * masks.width),
                       threshold = uint32_t(masks.threshold);
        const int64_t count = std::min(chunk_size, total - chunk * chunk_size);
        const T scale = T(masks.scale);
#pragma omp simd
        for (int64_t i = 0; i < count; ++i)
          output[i] =
              input[i] *
              ((compute_tag(first + entry[i]) ^ salt[i]) * multiplier[i] >= threshold ? scale : 0);
      });
}

}  // namespace
}  // namespace jc

JC_EXPORT int jc_cpu_dropout(const JcDropout* call) {
  return jc::catch_exceptions(
      [&] { (call->dtype == JC_FLOAT64 ? jc::dropout<double> : jc::dropout<float>)(*call); });
}

// The layout must have no `col_scale` and no shared pairs. `tag` has one number for each slot.
JC_EXPORT int jc_cpu_dropped_product(const JcDropout* call, const JcLayout* layout,
                                     const uint32_t* tag) {
  return jc::catch_exceptions([&] {
    if (call->dtype == JC_FLOAT64) return jc::dropped_product<double>(*call, *layout, tag);
    jc::dropped_product<float>(*call, *layout, tag);
  });
}

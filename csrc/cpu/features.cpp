// Fills a JcFeatures from a dense or CSR matrix. An entry's mask depends on its row-major index.
#include <array>
#include <utility>

#include "feature_entries.h"
#include "masks.h"
#include "parallel.h"
#include "workspace.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jc {
namespace {

constexpr int kGroup = 8;  // the elements that are tested and compacted together

template <class T>
using Group = typename Register<T, kGroup>::type;
constexpr Group<uint32_t> kLaneIndices = {0, 1, 2, 3, 4, 5, 6, 7};

template <class T>
JC_INLINE Group<T> load_group(const T* input) {
  return *reinterpret_cast<const typename Register<T, kGroup>::unaligned_type*>(input);
}

// One bit for each lane of a comparison's result.
template <class Flags>
JC_INLINE uint8_t pack_flags(Flags flags) {
#ifdef __AVX2__
  if constexpr (sizeof(flags) == sizeof(__m256)) return _mm256_movemask_ps(__m256(flags));
#endif
  int bits = 0;
  for (int lane = 0; lane < kGroup; ++lane) bits |= flags[lane] & 1 << lane;
  return bits;
}

struct Mask {
  uint32_t salt, multiplier, threshold;

  explicit Mask(const JcMasks& masks)
      : salt(masks.keys ? get_salt(*masks.keys) : 0),
        multiplier(masks.keys ? get_multiplier(*masks.keys) : 0),
        threshold(uint32_t(masks.threshold)) {}

  // Whether the mask keeps an entry or a group, and whether it is infinite or NaN. Those are kept
  // too, as their product with zero is not zero.
  template <class Indices, class Values>
  JC_INLINE auto test(Indices indices, Values values) const {
    return std::pair((compute_tags(indices) ^ salt) * multiplier >= threshold,
                     values - values != 0);
  }
};

// Appends to a list of entries with no branch, by writing each candidate and counting those that
// are selected. It writes up to kGroup entries past the end.
//
// The flags are always computed in an earlier loop. Where a processor does not speculate past a
// store, as in most virtual machines, each comparison would otherwise delay the next load.
template <class T>
struct Compactor {
  uint32_t* offsets;
  T* values;
  int64_t count = 0;

  JC_INLINE void append(uint32_t offset, T value, bool is_selected) {
    offsets[count] = offset, values[count] = value, count += is_selected;
  }

  JC_INLINE void append_group(Group<uint32_t> new_offsets, const T* new_values, uint32_t bits) {
#ifdef __AVX2__
    if constexpr (sizeof(T) == 4) {
      static constexpr auto kPermutations = [] {
        std::array<uint64_t, 256> table{};
        for (int row = 0; row < 256; ++row) {
          for (int lane = kGroup - 1; lane >= 0; --lane)
            if (row >> lane & 1) table[row] = table[row] << 8 | lane;
        }
        return table;
      }();
      const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kPermutations[bits]));
      const __m256 selected = _mm256_permutevar8x32_ps(load_group(new_values), lanes);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(offsets + count),
                          _mm256_permutevar8x32_epi32(__m256i(new_offsets), lanes));
      _mm256_storeu_ps(values + count, selected);
      count += __builtin_popcount(bits);
      return;
    }
#endif
    for (int i = 0; i < kGroup; ++i) append(new_offsets[i], new_values[i], bits >> i & 1);
  }
};

// One bit for each nonzero byte of `word`.
JC_INLINE uint64_t pack_nonzero_bytes(uint64_t word) {
  constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
  return ((((word & kLow) + kLow) | word) & ~kLow) * 0x0002040810204081 >> 56;
}

// Appends the nonzero elements of `input`, visiting only the groups that have one.
template <class T>
Compactor<T> find_nonzeros(const T* input, uint32_t size, Compactor<T> list) {
  constexpr uint32_t kTileGroups = 64;
  const uint32_t whole = size / kGroup * kGroup;
  for (uint32_t begin = 0; begin < whole; begin += kTileGroups * kGroup) {
    const size_t group_count = std::min(kTileGroups, (whole - begin) / kGroup);
    const T* tile = input + begin;
    uint8_t flags[kTileGroups] = {};
#pragma GCC unroll 8
    for (size_t i = 0; i < group_count; ++i) {
      __builtin_prefetch(tile + (i + 2 * kTileGroups) * kGroup);
      flags[i] = pack_flags(load_group(tile + i * kGroup) != 0);
    }
    uint64_t groups = 0, word;
    for (uint32_t i = 0; i < kTileGroups; i += sizeof(word))
      std::memcpy(&word, flags + i, sizeof(word)), groups |= pack_nonzero_bytes(word) << i;
    for (; groups; groups &= groups - 1) {
      const uint32_t i = __builtin_ctzll(groups);
      list.append_group(kLaneIndices + (begin + i * kGroup), tile + i * kGroup, flags[i]);
    }
  }
  for (uint32_t i = whole; i < size; ++i) list.append(i, input[i], input[i] != 0);
  return list;
}

// Removes the dropped entries in place, and returns how many remain. `first` is the block's index.
template <class T>
int64_t apply_mask(Compactor<T> list, Mask mask, uint32_t first) {
  if (!mask.threshold) return list.count;
  constexpr int64_t kTileGroups = 64;
  Compactor<T> kept{list.offsets, list.values};
  const int64_t whole = list.count / kGroup * kGroup;
  for (int64_t begin = 0; begin < whole; begin += kTileGroups * kGroup) {
    const uint32_t* offsets = list.offsets + begin;
    const T* values = list.values + begin;
    const int64_t size = std::min(kTileGroups * kGroup, whole - begin);
    uint8_t flags[kTileGroups];
    for (int64_t i = 0; i < size; i += kGroup) {
      const auto [is_kept, is_nonfinite] =
          mask.test(load_group(offsets + i) + first, load_group(values + i));
      flags[i / kGroup] = pack_flags(is_kept) | pack_flags(is_nonfinite);
    }
    for (int64_t i = 0; i < size; i += kGroup)
      kept.append_group(load_group(offsets + i), values + i, flags[i / kGroup]);
  }
  for (int64_t i = whole; i < list.count; ++i) {
    const auto [is_kept, is_nonfinite] = mask.test(list.offsets[i] + first, list.values[i]);
    kept.append(list.offsets[i], list.values[i], is_kept || is_nonfinite);
  }
  return kept.count;
}

template <class T>
int64_t compress_dense(const JcFeatures& out, const T* input, Mask mask, int64_t thread_count) {
  const int64_t block_count = out.count_blocks(), block_size = out.block_rows * out.cols;
  const int64_t task_count = std::min(thread_count, (block_count + 3) / 4);
  const int64_t stride = round_up(block_size + kGroup, 2 * kCacheLineBytes);
  const int64_t task_bytes = stride * (sizeof(T) + sizeof(uint32_t));
  const Workspace workspace(task_count * task_bytes);
  Counter total;
  parallel_for_each(task_count, 1, [&](int64_t task) {
    T* values = reinterpret_cast<T*>(workspace.data() + task * task_bytes);
    uint32_t* offsets = reinterpret_cast<uint32_t*>(values + stride);
    const int64_t end = (task + 1) * block_count / task_count;
    for (int64_t block = task * block_count / task_count; block < end; ++block) {
      const int64_t first = block * block_size;
      const uint32_t size = uint32_t(std::min(block_size, out.rows * out.cols - first));
      const auto list = find_nonzeros<T>(input + first, size, {offsets, values});
      const int64_t count = apply_mask(list, mask, uint32_t(first));
      const int64_t begin = total.value.fetch_add(count, std::memory_order_relaxed);
      if (begin + count > out.capacity) continue;
      out.ranges[2 * block] = begin, out.ranges[2 * block + 1] = begin + count;
      std::copy_n(offsets, count, out.offsets + begin);
      std::copy_n(values, count, static_cast<T*>(out.values) + begin);
    }
  });
  return total.value;
}

// Returns the entries that are kept, or -1 if the indices are invalid.
template <class T>
int64_t compress_csr(const JcFeatures& out, const T* input, const int64_t* row_ptr,
                     const int64_t* col_indices, Mask mask) {
  if (row_ptr[0] != 0 || row_ptr[out.rows] != out.capacity) return -1;
  if (!std::is_sorted(row_ptr, row_ptr + out.rows + 1)) return -1;
  Counter total, invalid;
  const int64_t grain_size = 1 + (1 << 14) * out.count_blocks() / (out.capacity + 1);
  parallel_for_each(out.count_blocks(), grain_size, [&](int64_t block) {
    const int64_t first = block * out.block_rows, last = std::min(first + out.block_rows, out.rows);
    const int64_t begin = row_ptr[first], cols = out.cols;
    uint32_t* offsets = out.offsets;
    int is_invalid = 0;
    for (int64_t row = first; row < last; ++row) {
      for (int64_t i = row_ptr[row], end = row_ptr[row + 1]; i < end; ++i) {
        is_invalid |= uint64_t(col_indices[i]) >= uint64_t(cols);
        offsets[i] = uint32_t((row - first) * cols) + uint32_t(col_indices[i]);
      }
    }
    const Compactor<T> list{offsets + begin, static_cast<T*>(out.values) + begin,
                            row_ptr[last] - begin};
    std::copy_n(input + begin, list.count, list.values);
    const int64_t count = apply_mask(list, mask, uint32_t(first * cols));
    out.ranges[2 * block] = begin, out.ranges[2 * block + 1] = begin + count;
    total.value += count, invalid.value |= is_invalid;
  });
  return invalid.value ? -1 : total.value.load();
}

// The share of nonzero elements in 128 groups that follow a low-discrepancy sequence.
template <class T>
double sample_density(const T* input, int64_t size) {
  constexpr int kSamples = 128;
  const int64_t length = std::min<int64_t>(size, 2 * kGroup);
  int count = 0;
  for (uint32_t i = 0; i < kSamples; ++i) {
    const T* sample = input + int64_t(i * 0x9e3779b9u * 0x1p-32 * double(size - length + 1));
    for (int64_t j = 0; j < length; ++j) count += sample[j] != 0;
  }
  return double(count) / double(kSamples * length);
}

}  // namespace
}  // namespace jc

// `input` is a contiguous matrix, or the values of a CSR matrix if `row_ptr` is not null. `count`
// gets the entries that are kept. If that exceeds `out->capacity`, `out` is incomplete.
JC_EXPORT int jc_cpu_compress_features(const JcFeatures* out, const JcMasks* masks,
                                       const void* input, const int64_t* row_ptr,
                                       const int64_t* col_indices, int64_t thread_count,
                                       int64_t* count) {
  const auto run = [&](const auto* values) {
    const jc::Mask mask(*masks);
    *count = row_ptr ? jc::compress_csr(*out, values, row_ptr, col_indices, mask)
                     : jc::compress_dense(*out, values, mask, thread_count);
  };
  return jc::catch_exceptions([&] {
    if (out->dtype == JC_FLOAT64) return run(static_cast<const double*>(input));
    run(static_cast<const float*>(input));
  });
}

JC_EXPORT int jc_cpu_sample_density(const void* input, JcDtype dtype, int64_t size,
                                    double* density) {
  *density = dtype == JC_FLOAT64 ? jc::sample_density(static_cast<const double*>(input), size)
                                 : jc::sample_density(static_cast<const float*>(input), size);
  return jc::kOk;
}

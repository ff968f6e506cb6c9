// Huge pages for large arrays. They avoid most TLB misses of scattered accesses, and most page
// faults of a new array, which took 15% of a call on a 36 MB result.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <vector>

namespace jc {

constexpr size_t kHugePageBytes = 2 << 20;

// Requests huge pages for the aligned part of the range. Call this before the memory is first
// written.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = (uintptr_t(data) + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  const uintptr_t end = (uintptr_t(data) + bytes) / kHugePageBytes * kHugePageBytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class T>
std::vector<T> allocate_zeros(size_t count) {
  std::vector<T> zeros;
  zeros.reserve(count);
  advise_huge_pages(zeros.data(), count * sizeof(T));
  zeros.resize(count);
  return zeros;
}

}  // namespace jc

// Scratch memory for one call.
#pragma once

#include <cstdlib>
#include <new>

#include "huge_pages.h"
#include "layout.h"

namespace jc {

// Each calling thread caches its last workspace if that is small, because faulting fresh pages in
// takes as long as several steps.
class Workspace {
 public:
  explicit Workspace(size_t bytes) : allocation_(get_cached_allocation()) {
    if (allocation_.bytes >= bytes) return;
    allocation_.release();
    const size_t alignment = bytes >= kHugePageBytes / 4 ? kHugePageBytes : 4096;
    bytes = round_up(bytes, alignment);
    allocation_.data = std::aligned_alloc(alignment, bytes);
    if (!allocation_.data) throw std::bad_alloc();
    allocation_.bytes = bytes;
    advise_huge_pages(allocation_.data, bytes);
  }
  ~Workspace() {
    if (allocation_.bytes > kMaxCachedBytes) allocation_.release();
  }
  Workspace(const Workspace&) = delete;

  char* data() const { return static_cast<char*>(allocation_.data); }

 private:
  static constexpr size_t kMaxCachedBytes = 32 << 20;

  struct Allocation {
    void* data = nullptr;
    size_t bytes = 0;
    void release() {
      std::free(data);
      data = nullptr, bytes = 0;
    }
    ~Allocation() { release(); }
  };
  static Allocation& get_cached_allocation() {
    thread_local Allocation allocation;
    return allocation;
  }

  Allocation& allocation_;
};

}  // namespace jc

// Runs a kernel of several phases on each slice of channels, in one parallel region.
#pragma once

#include "parallel.h"
#include "scheduler.h"
#include "slice.h"
#include "workspace.h"

namespace jc {

// Hands out consecutive regions of a workspace. With a null base it only measures them.
class RegionAllocator {
 public:
  explicit RegionAllocator(char* base = nullptr) : base_(base) {}

  // Regions are staggered against 4K aliasing.
  template <class T>
  T* allocate(int64_t count) {
    T* region = base_ ? reinterpret_cast<T*>(base_ + bytes_) : nullptr;
    bytes_ += round_up(count * int64_t(sizeof(T)), 4096) + 5 * kCacheLineBytes;
    return region;
  }
  int64_t get_bytes() const { return bytes_; }

 private:
  char* base_;
  int64_t bytes_ = 0;
};

// The lanes of the widest slice of `width` channels.
template <class T>
int64_t get_max_lanes(int64_t width) {
  int64_t lanes = 1;
  while (lanes < std::min<int64_t>(width, kCacheLineWidth<T>)) lanes *= 2;
  return lanes;
}

struct SliceJob {
  int64_t block_count;  // of each phase
  int64_t group_bytes;  // the workspace of one thread group
  bool is_sequential;   // One thread group runs all slices in order, on the same workspace.
};

// Calls function(lanes, slice, workspace, worker) on every worker of each slice. Only `call`'s kind
// and sizes are read.
template <class T, class Function>
void run_slices(const JcCall& call, const JcLayout& layout, int64_t thread_count, SliceJob job,
                Function function) {
  constexpr int kMaxWidth = kCacheLineWidth<T>;
  constexpr double kMinInterruptibleGathers = 1e7;
  const int64_t width = call.batch * call.channels, count = (width + kMaxWidth - 1) / kMaxWidth;
  InterruptPoller interrupt(double(layout.slot_count + layout.rows) * count * call.K >
                            kMinInterruptibleGathers);
  const int64_t parallel_slices = job.is_sequential ? 1 : count;
  const auto run_partition = [&](Partition partition) {
    const int64_t groups = std::min(partition.group_count, parallel_slices),
                  workers = partition.group_count * partition.worker_count / groups;
    const Workspace workspace(groups * job.group_bytes);
    std::vector<Counter> counters(groups * (workers + 1));
    parallel_for_each(groups * workers, 1, [&](int64_t thread) {
      const int64_t group = thread / workers;
      Worker worker(job.block_count, thread % workers, workers, &counters[group * (workers + 1)],
                    interrupt);
      for (int64_t i = group * count / groups; i < (group + 1) * count / groups; ++i) {
        const Slice slice = {i * kMaxWidth, std::min<int64_t>(kMaxWidth, width - i * kMaxWidth)};
        dispatch_width<kMaxWidth>(slice.count, [&](auto lanes) {
          function(lanes, slice, workspace.data() + group * job.group_bytes, worker);
        });
      }
    });
    if (interrupt.is_requested()) throw Interrupted{};
  };
  Scheduler::get_instance(call, layout, parallel_slices, thread_count, job.group_bytes)
      .run(run_partition);
}

// Writes a block's partition of the nodes. `buffer` is not multiplied by `col_scale`.
template <class T, int W>
void write_nodes(const JcLayout& layout, const T* buffer, int64_t block,
                 const SliceAccessor<T, W> output) {
  T ones[W];
  std::fill_n(ones, W, T(1));
  const int64_t end = layout.get_partition_begin(layout.rows, block + 1);
  for (int64_t node = layout.get_partition_begin(layout.rows, block); node < end; ++node)
    output.write(node, buffer + int64_t(layout.position[node]) * W, ones, 1);
}

// The first slot of the row at `position`, which is a multiple of kLanes.
inline int64_t get_first_slot(const JcLayout& layout, int64_t position) {
  return layout.strip_ptr[layout.get_strip_index(position)];
}

}  // namespace jc

// Runs a JcCall: splits its channels into slices, lays out the workspace, and starts the threads.
#include "recurrence.h"
#include "scheduler.h"
#include "workspace.h"

namespace jc {
namespace {

constexpr double kMinInterruptibleWork = 1e7;  // gathers; fewer take tens of milliseconds

// The offset of each buffer in one thread group's partition of the workspace.
template <class T>
class WorkspaceLayout {
 public:
  // No slice has more than `channel_count` channels.
  WorkspaceLayout(const JcCall& call, const JcLayout& layout, int64_t channel_count) {
    int64_t width = 1;
    while (width < std::min<int64_t>(channel_count, kCacheLineWidth<T>)) width *= 2;
    const int64_t rows =
        std::max(layout.padded_rows(), layout.zero_row()) + 1 + layout.pair_count();
    // Staggered, so that a load does not falsely depend on an earlier store to another buffer (4K
    // aliasing).
    buffer_bytes_ = round_up(rows * width * sizeof(T), 4096) + 1024;
    const bool is_backward = call.kind == JC_FILTER_BACKWARD;
    buffer_count_ = is_backward ? 4 : call.kind == JC_FILTER ? 3 : 2;
    const int64_t partials =
        is_backward ? layout.block_count * (call.K + 1) * kCacheLineWidth<T> : 0;
    group_bytes = round_up(buffer_count_ * buffer_bytes_ + partials * sizeof(double), 4096);
  }

  Buffers<T> get_buffers(char* base) const {
    const auto get_buffer = [&](int i) {
      return i < buffer_count_ ? reinterpret_cast<T*>(base + i * buffer_bytes_) : nullptr;
    };
    auto* partials = reinterpret_cast<double*>(base + buffer_count_ * buffer_bytes_);
    return {get_buffer(0), get_buffer(1), get_buffer(2), get_buffer(3), partials};
  }

  int64_t group_bytes;

 private:
  int64_t buffer_bytes_, buffer_count_;
};

// Calls function(slice, W) for each slice of `group`. The groups take equal numbers of half slices,
// and two halves in the same group stay whole.
template <int kMaxWidth, class Function>
void for_each_slice(int64_t width, int64_t group, int64_t group_count, Function function) {
  const int64_t half_count = 2 * ((width + kMaxWidth - 1) / kMaxWidth);
  const int64_t begin = group * half_count / group_count,
                end = (group + 1) * half_count / group_count;
  for (int64_t i = begin / 2; 2 * i < end; ++i) {
    Slice slice = {i * kMaxWidth, std::min<int64_t>(kMaxWidth, width - i * kMaxWidth)};
    int64_t min_lanes = slice.count;
    if (slice.count == 1) {
      if (2 * i < begin) continue;
    } else if (2 * i < begin || 2 * i + 1 == end) {
      slice = slice.get_half(2 * i < begin ? Slice::kSecondHalf : Slice::kFirstHalf);
      min_lanes = (min_lanes + 1) / 2;
    }
    dispatch_width<kMaxWidth>(min_lanes, [&](auto lanes) { function(slice, lanes); });
  }
}

template <class T>
void run(const JcCall& call, const JcLayout& layout, int64_t thread_count) {
  constexpr int kMaxWidth = kCacheLineWidth<T>;
  const int64_t width = call.batch * call.channels,
                slice_count = (width + kMaxWidth - 1) / kMaxWidth;
  const Coefficients coefficients(call);
  const bool is_backward = call.kind == JC_FILTER_BACKWARD;
  std::vector<double> dots(is_backward ? width * (call.K + 1) : 0);
  const int64_t terms = call.kind == JC_STACK ? call.K + 1 : 1;
  advise_huge_pages(call.output, layout.rows * terms * width * sizeof(T));
  InterruptPoller interrupt(double(layout.slot_count + layout.rows) * slice_count * call.K >
                            kMinInterruptibleWork);

  const int64_t group_bytes = WorkspaceLayout<T>(call, layout, width).group_bytes;
  Scheduler::get_instance(call, layout, slice_count, thread_count, group_bytes)
      .run([&](Partition partition) {
        const WorkspaceLayout<T> workspace_layout(
            call, layout, partition.group_count > slice_count ? (width + 1) / 2 : width);
        const Workspace workspace(partition.group_count * workspace_layout.group_bytes);
        std::vector<Counter> counters(partition.group_count * (partition.worker_count + 1));
        parallel_for_each(partition.group_count * partition.worker_count, 1, [&](int64_t thread) {
          const int64_t group = thread / partition.worker_count;
          Worker worker(layout.block_count, thread % partition.worker_count, partition.worker_count,
                        &counters[group * (partition.worker_count + 1)], interrupt);
          const Buffers<T> buffers =
              workspace_layout.get_buffers(workspace.data() + group * workspace_layout.group_bytes);
          for_each_slice<kMaxWidth>(
              width, group, partition.group_count, [&](Slice slice, auto lanes) {
                Recurrence<T, lanes()>(call, layout, coefficients, slice, buffers, worker,
                                       layout.block_count * group / partition.group_count)
                    .run(dots.data());
              });
        });
        if (interrupt.is_requested()) throw Interrupted{};
      });
  if (is_backward) coefficients.write_gradients(dots.data());
}

}  // namespace
}  // namespace jc

JC_EXPORT void jc_cpu_init(jc::ParallelFor parallel_for, const JcPython* python) {
  jc::torch_parallel_for = parallel_for;
  jc::python = *python;
}

// Every tensor of the call is float32 or float64.
JC_EXPORT int jc_cpu_run(const JcCall* call, const JcLayout* layout, int thread_count) {
  return jc::catch_exceptions([&] {
    (call->dtype == JC_FLOAT64 ? jc::run<double> : jc::run<float>)(*call, *layout, thread_count);
  });
}

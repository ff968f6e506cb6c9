// The C interface of the kernels that prepare a graph. Each function returns a cudaError_t. Only
// jc_cuda_scan_edges waits for the device, so the others may be called in a capture.
#include "layout.cuh"
#include "primitives.cuh"
#include "runtime.cuh"
#include "scan.cuh"
#include "self_loops.cuh"

namespace jc {
namespace {

// Launches one thread for each item, up to a limit per multiprocessor. A cooperative grid has at
// most one block for each multiprocessor, so that all are resident.
template <class KernelArguments>
cudaError_t launch_grid_stride(void (*kernel)(KernelArguments), int64_t item_count,
                               KernelArguments arguments, int device, cudaStream_t stream,
                               bool is_cooperative = false) {
  int sm_count;
  JC_TRY(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device));
  const dim3 grid(std::clamp<int64_t>((item_count + kPrepareThreads - 1) / kPrepareThreads, 1,
                                      (is_cooperative ? 1 : 8) * sm_count));
  void* parameters[] = {&arguments};
  if (is_cooperative && grid.x > 1)
    return cudaLaunchCooperativeKernel(kernel, grid, dim3(kPrepareThreads), parameters, 0, stream);
  return cudaLaunchKernel(kernel, grid, dim3(kPrepareThreads), parameters, 0, stream);
}

int count_bits(uint64_t max_value) { return 64 - __builtin_clzll(max_value | 1); }

cudaError_t build_structure(int device, const JcLayoutRequest* request, cudaStream_t stream) {
  const int64_t rows = request->rows, entry_count = request->entry_count;
  Arena arena(64);  // in words
  const auto allocate_words = [&](int64_t words) {
    return request->scratch + arena.allocate(words);
  };
  StructureArguments args = {*request,
                             reinterpret_cast<uint32_t*>(allocate_words(1)),
                             allocate_words(2 * entry_count),
                             allocate_words(2 * entry_count),
                             allocate_words(2 * rows),
                             allocate_words(2 * rows),
                             allocate_words(rows + 1)};
  void* temporary = allocate_words(0);
  const size_t temporary_bytes = (request->scratch_words - arena.size) * sizeof(int32_t);
  int64_t max_key = args.get_max_quads();

  if (args.may_use_windows) {
    JC_TRY(cudaMemsetAsync(args.local_count, 0, sizeof(uint32_t), stream));
    max_key += (rows / args.window_size + 1) * (args.max_window_quads + 1);
  }
  JC_TRY(launch_grid_stride(prepare_entry_keys, args.slot_count, args, device, stream));
  JC_TRY(sort_pairs(args.sorted_rows, args.sorted_entries, entry_count, count_bits(rows - 1),
                    temporary, temporary_bytes, stream));
  JC_TRY(launch_grid_stride(prepare_row_keys, rows, args, device, stream));
  JC_TRY(sort_pairs(args.row_keys, args.sorted_nodes, rows, count_bits(max_key), temporary,
                    temporary_bytes, stream));
  JC_TRY(launch_grid_stride(prepare_positions, rows, args, device, stream));
  JC_TRY(exclusive_sum(args.row_ptr, rows + 1, temporary, temporary_bytes, stream));
  JC_TRY(launch_grid_stride(prepare_columns, entry_count, args, device, stream));
  return cudaSuccess;
}

}  // namespace
}  // namespace jc

JC_EXPORT int jc_cuda_scan_edges(int device, const JcScan* scan, JcScanResult* result,
                                 cudaStream_t stream) {
  jc::ScanState state;
  const int64_t item_count = std::max(scan->edge_count, scan->target_count);
  JC_TRY(jc::set_device(device));
  JC_TRY(cudaMemsetAsync(scan->scratch, 0, sizeof(state), stream));
  JC_TRY(jc::launch_grid_stride(jc::prepare_edges, item_count, *scan, device, stream, true));
  JC_TRY(cudaMemcpyAsync(&state, scan->scratch, sizeof(state), cudaMemcpyDeviceToHost, stream));
  JC_TRY(cudaStreamSynchronize(stream));
  *result = jc::summarize_scan(*scan, state);
  return cudaSuccess;
}

JC_EXPORT int jc_cuda_remove_loops(int device, const JcLoopRemoval* request, cudaStream_t stream) {
  const int64_t count = request->count_groups() + 1, offset = jc::Arena(64).align_up(count);
  JC_TRY(jc::set_device(device));
  JC_TRY(jc::launch_grid_stride(jc::prepare_loop_counts, count, *request, device, stream));
  JC_TRY(jc::exclusive_sum(request->scratch, count, request->scratch + offset,
                           (request->scratch_words - offset) * sizeof(int32_t), stream));
  JC_TRY(jc::launch_grid_stride(jc::prepare_kept_entries, request->entry_count, *request, device,
                                stream));
  return cudaSuccess;
}

JC_EXPORT int jc_cuda_build_layout(int device, const JcLayoutRequest* request,
                                   cudaStream_t stream) {
  JC_TRY(jc::set_device(device));
  if (request->scratch) {
    JC_TRY(jc::build_structure(device, request, stream));
  }
  if (request->entry_values) {
    const size_t bytes = request->slot_count * (request->dtype == JC_FLOAT64 ? 8 : 4);
    JC_TRY(cudaMemsetAsync(request->values, 0, bytes, stream));
  }
  const int64_t item_count = request->entry_values ? request->entry_count : request->rows;
  JC_TRY(jc::launch_grid_stride(jc::prepare_values, item_count, *request, device, stream));
  return cudaSuccess;
}

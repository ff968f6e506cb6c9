// Runs one recorded call, so that a sanitizer can check it in a separate process.
//
// Input: a Recording, a filter's launch, and then the address, size and bytes of each array that
// the recording points into. Output: the bytes of those arrays afterwards, and a JcScanResult.
#include "library.cpp"

namespace {

enum Function : int64_t { kRun, kRunCluster, kScanEdges, kRemoveLoops, kBuildLayout };

struct Filter {
  JcCall call;
  union {
    JcCsr csr;
    const char* cluster_storage;
  };
};

struct Recording {
  Function function;
  union {
    Filter filter;
    JcScan scan;
    JcLoopRemoval loop_removal;
    JcLayoutRequest layout;
    char padded[512];
  };
};

template <class T>
bool read(T* data, size_t count = 1) {
  return std::fread(data, sizeof(T), count, stdin) == count;
}

// Points every field that lay within the recorded array at its copy.
void relocate(const Recording& recorded, Recording& relocated, uint64_t address,
              std::vector<char>& copy) {
  for (size_t offset = 0; offset < sizeof(Recording); offset += sizeof(uint64_t)) {
    uint64_t word;
    std::memcpy(&word, reinterpret_cast<const char*>(&recorded) + offset, sizeof(word));
    if (word - address >= copy.size()) continue;
    const char* pointer = copy.data() + (word - address);
    std::memcpy(reinterpret_cast<char*>(&relocated) + offset, &pointer, sizeof(pointer));
  }
}

}  // namespace

int main() {
  Recording recorded;
  jc::Launch launch = {};
  jc::ClusterLaunch cluster_launch = {};
  if (!read(&recorded) || (recorded.function == kRun && !read(&launch)) ||
      (recorded.function == kRunCluster && !read(&cluster_launch)))
    host::abort_with("the recording is truncated");
  Recording relocated = recorded;
  std::deque<std::vector<char>> arrays;
  for (uint64_t header[2]; read(header, 2);) {
    std::vector<char>& copy = arrays.emplace_back(header[1]);
    if (!read(copy.data(), copy.size())) host::abort_with("the recording is truncated");
    relocate(recorded, relocated, header[0], copy);
  }

  std::vector<char> workspace(launch.workspace_bytes + cluster_launch.workspace_bytes, char(0xff));
  JcScanResult result = {};
  const auto call_function = [&] {
    const Filter& filter = relocated.filter;
    switch (relocated.function) {
      case kRun:
        return jc_cuda_run(0, &filter.call, &filter.csr, &launch, workspace.data(), nullptr);
      case kRunCluster:
        return jc_cuda_run_cluster(0, &filter.call, filter.cluster_storage, &cluster_launch,
                                   workspace.data(), nullptr);
      case kScanEdges:
        return jc_cuda_scan_edges(0, &relocated.scan, &result, nullptr);
      case kRemoveLoops:
        return jc_cuda_remove_loops(0, &relocated.loop_removal, nullptr);
      default:
        return jc_cuda_build_layout(0, &relocated.layout, nullptr);
    }
  };
  int sm_count, cluster_counts[jc::kMaxClusterSize];
  if (jc_cuda_init_device(0, &sm_count) || jc_cuda_count_clusters(0, cluster_counts) ||
      call_function())
    host::abort_with("the call failed");
  for (const std::vector<char>& array : arrays) std::fwrite(array.data(), 1, array.size(), stdout);
  std::fwrite(&result, sizeof(result), 1, stdout);
}

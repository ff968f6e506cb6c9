// A lower bound on gather time: sums random rows, with no row boundaries and no output.
#include <cstdint>

typedef SCALAR Row __attribute__((vector_size(LANES * sizeof(SCALAR))));

extern "C" void gather(const Row* rows, const uint32_t* index, int64_t count, int64_t repeats,
                       Row* out) {
  Row sum[8] = {};
  for (int64_t repeat = 0; repeat < repeats; ++repeat) {
    for (int64_t i = 0; i + 8 <= count; i += 8) {
#pragma GCC unroll 8
      for (int lane = 0; lane < 8; ++lane) sum[lane] += rows[index[i + lane]];
    }
  }
  for (int lane = 0; lane < 8; ++lane) *out += sum[lane];
}

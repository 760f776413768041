// Adds up the keys that a sparse step has read. torch's own sums take seven launches, longer than the reading does.
#include "cuda/threads.h"

namespace kvstore::cuda {
namespace {

constexpr int kTallyThreads = 256;

/// One thread block, with a list for each thread at a time.
__global__ void __launch_bounds__(kTallyThreads) tally_kernel(const __grid_constant__ CountParams params) {
  int64_t keys = 0;
  for (int64_t list = thread_index(); list < params.lists(); list += kTallyThreads) keys += params.keys_in(list);
  keys = join_threads(keys, [](int64_t a, int64_t b) { return a + b; });
  if (thread_index() == 0) params.add(keys);
}

}  // namespace

void count(const CountParams& params) { launch(tally_kernel, 1, kTallyThreads, kExchangeBytes, params); }

}  // namespace kvstore::cuda

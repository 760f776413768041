// Reads a buffer as fast as this machine can: the limit for decode. Built for the host when a benchmark first needs it.

#include <cstdint>

namespace {

// As wide as a register: the compiler keeps a wider vector on the stack, which is slower than memory.
using Vector = uint64_t __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));

struct Line {
  Vector parts[64 / sizeof(Vector)];

  void fold_into(Vector& folded) const {
    for (const Vector part : parts) folded ^= part;
  }
};

// Far enough ahead to cover the latency of memory, near enough to stay in the L2.
constexpr int64_t kPrefetchLines = 32;

template <int kStreams>
uint64_t fold(const Line* lines, int64_t count, bool prefetch) {
  const int64_t per_stream = count / kStreams;
  Vector folded = {};
  for (int64_t i = 0; i < per_stream; ++i) {
    for (int stream = 0; stream < kStreams; ++stream) {
      const Line* line = lines + stream * per_stream + i;
      if (prefetch) __builtin_prefetch(line + kPrefetchLines, 0, 2);
      line->fold_into(folded);
    }
  }
  for (int64_t i = per_stream * kStreams; i < count; ++i) lines[i].fold_into(folded);
  uint64_t result = 0;
  for (unsigned lane = 0; lane < sizeof(Vector) / 8; ++lane) result ^= folded[lane];
  return result;
}

}  // namespace

/// Each thread walks its share as `streams` (1, 4 or 8) interleaved runs, since one run seldom fills a core's queues.
extern "C" uint64_t read_bytes(const void* data, int64_t bytes, int threads, int streams, bool prefetch) {
  const auto walk = streams == 1 ? fold<1> : streams == 4 ? fold<4> : fold<8>;
  const int64_t lines = bytes / int64_t{sizeof(Line)};
  uint64_t result = 0;
#pragma omp parallel for num_threads(threads) reduction(^ : result)
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t first = lines * thread / threads;
    result ^= walk(static_cast<const Line*>(data) + first, lines * (thread + 1) / threads - first, prefetch);
  }
  return result;
}

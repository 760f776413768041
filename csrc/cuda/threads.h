// How threads work together: launches, shared memory, and sums over a warp or a thread block.
#pragma once

#include <cmath>

#include "core/softmax_state.h"
#include "cuda/device.h"

namespace kvstore::cuda {

constexpr int kLanes = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;
/// Keys in a tile: one for each lane, and the keys of one centre or one sketch.
constexpr int kTile = 32;
static_assert(kTile == kLanes && kTile == kHeaderTokens && kGroup == kLanes);

template <class Arguments>
void launch(void (*kernel)(Arguments), int64_t grid, int threads, int shared_bytes, const Arguments& arguments,
            Start start = Start::kInTurn) {
  static_assert(sizeof(Arguments) <= 4096, "the limit on a kernel's parameters");
  if (grid == 0) return;
  ops::require(grid <= INT32_MAX, "the call needs ", grid, " thread blocks, but CUDA allows ", INT32_MAX);
  ops::require(shared_bytes <= Context::current().shared_bytes, "this head size and format need ", shared_bytes,
               " bytes of shared memory, but the GPU has ", Context::current().shared_bytes);
  start_kernel(kernel, static_cast<uint32_t>(grid), threads, shared_bytes, arguments, start);
}

/// Hands out offsets into a kernel's shared memory.
struct SharedBytes {
  int total = 0;

  int take(int64_t bytes) {
    const int offset = total;
    total += round_up(static_cast<int>(bytes), 16);
    return offset;
  }
};

template <class T = uint8_t>
KVSTORE_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(shared_memory() + offset);
}

/// Unlike `read_as`, these need an aligned address, and are one instruction.
template <class T>
KVSTORE_DEVICE T load(const void* at) {
  return *static_cast<const T*>(at);
}
template <class T>
KVSTORE_DEVICE void store(void* at, T value) {
  *static_cast<T*>(at) = value;
}

struct alignas(16) FourFloats {
  float x[4];
};

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t x[kCount];
};

/// Half-open, like KeyRange, in half the registers.
struct KeySpan {
  int begin = 0;
  int end = 0;

  KVSTORE_DEVICE static KeySpan of(KeyRange keys) {
    return keys.size() == 0 ? KeySpan{} : KeySpan{static_cast<int>(keys.begin), static_cast<int>(keys.end)};
  }
  KVSTORE_DEVICE bool holds(int key) const { return key >= begin && key < end; }
  KVSTORE_DEVICE int tiles() const { return end == 0 ? 0 : (end - 1) / kTile - begin / kTile + 1; }
  /// Which keys of the tile that starts at `first` it holds.
  KVSTORE_DEVICE uint32_t bits(int first) const {
    const auto below = [&](int key) { return key - first >= kTile ? kAllLanes : (1u << greater(key - first, 0)) - 1; };
    return below(end) & ~below(begin);
  }
};

KVSTORE_DEVICE int lane_index() { return thread_index() & (kLanes - 1); }
KVSTORE_DEVICE int warp_index() { return thread_index() >> 5; }
KVSTORE_DEVICE int warp_count() { return thread_count() >> 5; }

/// `g` and `t` of the fragment layouts.
KVSTORE_DEVICE int fragment_row() { return lane_index() >> 2; }
KVSTORE_DEVICE int fragment_pair() { return lane_index() & 3; }

/// What `lane` holds in `value`.
template <class T>
KVSTORE_DEVICE T shuffle(T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint32_t words[sizeof(T) / 4];
  memcpy(words, static_cast<const void*>(&value), sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = shuffle_word(word, lane);
  memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

/// Joins the values of each `kWidth` neighbouring lanes. They all get the same bits if `join` is commutative.
template <int kWidth = kLanes, class T, class Join>
KVSTORE_DEVICE T join_lanes(T value, Join join) {
#pragma unroll
  for (int distance = 1; distance < kWidth; distance *= 2) value = join(value, shuffle(value, lane_index() ^ distance));
  return value;
}

/// Joins the values of the eight lanes that have the same `fragment_pair`.
template <class T, class Join>
KVSTORE_DEVICE T join_rows(T value, Join join) {
#pragma unroll
  for (int distance = 4; distance < kLanes; distance *= 2) value = join(value, shuffle(value, lane_index() ^ distance));
  return value;
}

template <int kWidth = kLanes, class T>
KVSTORE_DEVICE T sum_of_lanes(T value) {
  return join_lanes<kWidth>(value, [](T a, T b) { return a + b; });
}

/// Passes over NaN.
template <int kWidth = kLanes>
KVSTORE_DEVICE float largest_of_lanes(float value) {
  return join_lanes<kWidth>(value, [](float a, float b) { return fmaxf(a, b); });
}

KVSTORE_DEVICE SoftmaxState merged(SoftmaxState a, SoftmaxState b) {
  a.merge(b);
  return a;
}

/// The first bytes of shared memory, in a kernel that calls the two functions below.
constexpr int kExchangeBytes = 8 * kLanes;

/// Joins a value from every thread. All threads call it, and it is a barrier.
template <class T, class Join>
KVSTORE_DEVICE T join_threads(T value, Join join) {
  T* of_warps = shared_at<T>(0);
  value = join_lanes(value, join);
  if (lane_index() == 0) of_warps[warp_index()] = value;
  sync_threads();
  value = of_warps[0];
  for (int warp = 1; warp < warp_count(); ++warp) value = join(value, of_warps[warp]);
  sync_threads();
  return value;
}

template <class T>
struct RunningSum {
  T before;  // of the earlier threads
  T total;
};

/// All threads call it, and it is a barrier.
template <class T>
KVSTORE_DEVICE RunningSum<T> running_sum(T value) {
  T* of_warps = shared_at<T>(0);
  T through = value;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T earlier = shuffle(through, (lane_index() - distance) & (kLanes - 1));
    if (lane_index() >= distance) through += earlier;
  }
  if (lane_index() == kLanes - 1) of_warps[warp_index()] = through;
  sync_threads();
  RunningSum<T> sum{through - value, 0};
  for (int warp = 0; warp < warp_count(); ++warp) {
    if (warp < warp_index()) sum.before += of_warps[warp];
    sum.total += of_warps[warp];
  }
  sync_threads();
  return sum;
}

/// The last index below `count` whose `start` is at most `target`. Starts ascend from one that is.
template <class Start>
KVSTORE_DEVICE int64_t last_not_after(int64_t count, int64_t target, Start start) {
  int64_t low = 0;
  for (int64_t high = count; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    if (start(middle) <= target) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace kvstore::cuda

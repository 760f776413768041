// What `compensate` makes of histograms of scores, in the plain kernels and in the general ones.
//
// A key's *merit* is its score less the logarithm of its head's estimated mass. Turns then follow merits, not ranks.
#pragma once

#include "cuda/passes.h"

namespace kvstore::cuda {

/// The scores of a bin, less its head's origin.
struct BinEdges {
  float low;
  float high;

  /// From the middle of a narrow bin. A wide one errs low.
  KVSTORE_DEVICE SoftmaxState mass(uint32_t count) const {
    return count == 0 ? SoftmaxState{}
                      : SoftmaxState{fminf(0.5f * (low + high), low + 0.25f), static_cast<float>(count)};
  }
};

/// What a head adds to its bins' edges to get merits. The mass of `open` keys is counted from the `origin`.
KVSTORE_DEVICE float merit_offset(SoftmaxState taken, SoftmaxState open, float origin) {
  const float total = merged({taken.max - origin, taken.sum}, open).lse();
  return is_finite(total) ? -total : origin;
}

/// The merits between which a list's budget ends: above `high` no head has more than its even part of the room, and at
/// `low` one has all of it.
struct MeritRange {
  float high = -kInfinity;
  float low = -kInfinity;

  /// Takes note of a bin of one of the list's `heads`, which has `better` keys in higher bins.
  KVSTORE_DEVICE void note(BinEdges edges, float offset, int64_t better, int64_t count, int64_t room, int heads) {
    const KeyRange ranks{better, better + count};
    if (ranks.holds(room / heads)) high = edges.high + offset;
    if (ranks.holds(room - 1)) low = edges.low + offset;
  }

  KVSTORE_DEVICE static MeritRange join(MeritRange a, MeritRange b) {
    return {fmaxf(a.high, b.high), fmaxf(a.low, b.low)};
  }

  /// Steps evenly through the range, from 1 to one short of the `last` turn. Merits outside it go on beyond those.
  KVSTORE_DEVICE float turn_of(float merit, int last) const {
    return fmaf(high - merit, static_cast<float>(last - 2) * fast_reciprocal(fminf(fmaxf(high - low, 1e-3f), 64.0f)),
                1.0f);
  }
};

/// Sets one head's floor from the histogram of its open keys, less those of its finished `list`. `bin_of(key)` is
/// negative for a key that was not open, and `shares(key)` says whether a key gets a part. All threads call it.
template <int kBinCount, int kThreads, class EdgesOf, class BinOf, class Shares>
KVSTORE_DEVICE void spread_skipped(const SelectParams& params, int64_t token, int head, const int32_t* list,
                                   const uint32_t* bin_counts, float origin, EdgesOf edges_of, BinOf bin_of,
                                   Shares shares) {
  auto* left = shared_at<uint32_t>(kExchangeBytes);
#pragma unroll
  for (int i = 0; i < kBinCount; i += kThreads) left[i + thread_index()] = bin_counts[i + thread_index()];
  sync_threads();
  constexpr int kOwnKeys = 8;  // whose loads wait together
  int count = 0;
  for (int64_t first = thread_index(); first < params.chosen.size[2]; first += kOwnKeys * kThreads) {
    int keys[kOwnKeys];
    int bins[kOwnKeys];
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i)
      keys[i] = first + i * kThreads < params.chosen.size[2] ? list[first + i * kThreads] : -1;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) bins[i] = keys[i] >= 0 ? bin_of(keys[i]) : -1;
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      if (bins[i] >= 0) atomic_add(left + bins[i], UINT32_MAX);
      count += keys[i] >= 0 && shares(keys[i]) ? 1 : 0;
    }
  }
  count = join_threads(count, [](int a, int b) { return a + b; });
  SoftmaxState skipped;
#pragma unroll
  for (int i = 0; i < kBinCount; i += kThreads)
    skipped.merge(edges_of(i + thread_index()).mass(left[i + thread_index()]));
  skipped = join_threads(skipped, [](SoftmaxState a, SoftmaxState b) { return merged(a, b); });
  if (thread_index() == 0) params.floors.spread(token, head, {skipped.max + origin, skipped.sum}, count);
}

}  // namespace kvstore::cuda

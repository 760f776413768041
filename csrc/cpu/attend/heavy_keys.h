// Finds the keys that hold much of a query's attention. The errors of rounded scores cancel among many light keys, but
// not among a few heavy ones, whose scores are therefore made exact.
#pragma once

#include "cpu/attend/softmax.h"

namespace kvstore::cpu {
namespace {

class HeavyKeys {
 public:
  explicit HeavyKeys(int rows) : bars_(rows) { std::fill_n(bars_.data(), rows, -kInfinity); }

  /// Adds `missed(t)` to each heavy one of a row's kTile `scores`, which `softmax` has yet to fold. Returns their
  /// `top_of_tile`.
  template <class Missed>
  KVSTORE_INLINE Vec correct(int64_t row, float* scores, const OnlineSoftmax& softmax, const Missed& missed) {
    const Vec top = top_of_tile(scores);
    if (lanes_above(top, splat(bars_[row])) == 0) [[likely]]
      return top;
    bars_[row] = bar_for(scores, largest_of(top), softmax.state(static_cast<int>(row)));
    for (uint64_t heavy = scores_above(scores, bars_[row]); heavy != 0; heavy &= heavy - 1) {
      const int t = std::countr_zero(heavy);
      scores[t] += missed(t);
    }
    return top_of_tile(scores);
  }

 private:
  /// Of the mass up to a key's own tile. That mass only grows, so later tiles seldom have a heavy key.
  static constexpr float kHeavyShare = 1.0f / 16;

  __attribute__((noinline)) static float bar_for(const float* scores, float top, SoftmaxState earlier) {
    const float base = greater(top, earlier.max);
    Vec sums{};
    for (int t = 0; t < kTile; t += kLanes) sums += rough_exponential(load(scores + t) - base);
    const float before = earlier.sum * rough_exponential(splat(earlier.max - base))[0];
    return base + logf(kHeavyShare * (before + sum_of(sums)));
  }

  Buffer<float> bars_;  // for each row, a score that no heavy key lies below
};

}  // namespace
}  // namespace kvstore::cpu

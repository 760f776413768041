// The online softmax: turns tiles of scores into weights, keeping each row's maximum and sum.
#pragma once

#include "cpu/simd/vectors.h"

namespace kvstore::cpu {
namespace {

/// Rough ones are about to be rounded. Pairs are of bf16, in the first half of a row.
enum class Weights : uint8_t { kExact, kRough, kPairs };

class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(int rows) : maxima_(rows), sums_(int64_t{rows} * kLanes) {
    std::fill_n(maxima_.data(), rows, -kInfinity);
    std::fill_n(sums_.data(), int64_t{rows} * kLanes, 0.0f);
  }

  /// Replaces a row's kTile scores by weights. `top` is their `top_of_tile`. Where the maximum moves, rescales the
  /// row's `count` earlier `totals`.
  template <Weights kWeights = Weights::kExact>
  KVSTORE_INLINE void fold(int64_t row, float* scores, Vec top, float* totals, int count) {
    float max = maxima_[row];
    Vec sum = load(&sums_[row * kLanes]);
    if (lanes_above(top, splat(kWeights == Weights::kRough ? max + kSlack : max)) != 0) [[unlikely]] {
      const float moved = largest_of(top);
      if (max != -kInfinity) {
        const Vec factor = exponential(splat(max - moved));
        sum *= factor;
        for (int c = 0; c < count; c += kLanes) store(totals + c, load(totals + c) * factor);
      }
      maxima_[row] = max = moved;
    }
    const float base = max == -kInfinity ? 0.0f : max;
    constexpr bool kPairs = kWeights == Weights::kPairs;
    KVSTORE_UNROLL
    for (int t = 0; t < kTile && !kPairs; t += kLanes) {
      const Vec power = load(scores + t) - base;
      const Vec weights = kWeights == Weights::kRough ? rough_exponential(power) : exponential(power);
      store(scores + t, weights);
      sum += weights;
    }
#ifdef KVSTORE_BF16_DOT
    KVSTORE_UNROLL
    for (int t = 0; t < kTile && kPairs; t += 2 * kLanes) {
      const Vec first = rough_exponential(load(scores + t) - base);
      const Vec second = rough_exponential(load(scores + t + kLanes) - base);
      store(scores + t / 2, as_floats(pack_bf16(first, second)));
      sum += first + second;
    }
#endif
    store(&sums_[row * kLanes], sum);
  }

  SoftmaxState state(int row) const { return {maxima_[row], sum_of(load(&sums_[row * kLanes]))}; }

 private:
  /// Weights that are scaled for each tile need no exact maximum. Scores may pass it by this much, so it seldom moves.
  static constexpr float kSlack = 4.0f;

  Buffer<float> maxima_;
  Buffer<float> sums_;  // a vector for each row, summed only at the end
};

}  // namespace
}  // namespace kvstore::cpu

// Finds the keys that hold much of a query's attention. The errors of rounding cancel among many light keys, but not
// among a few heavy ones. So their scores are made exact, or they are set aside to be read from their originals.
#pragma once

#include "cpu/attend/softmax.h"
#include "cpu/attend/tiles.h"

namespace kvstore::cpu {
namespace {

/// Keys for each token of a task.
using KeyLists = std::vector<std::vector<int32_t>>;

/// A key is heavy if it holds over a share of the mass up to its own tile. That mass only grows, so later tiles seldom
/// have one.
class HeavyKeys {
 public:
  /// For `correct`.
  static constexpr float kCorrectedShare = 1.0f / 16;

  /// `others` has each row's mass from keys that the softmax never sees, if there are any.
  HeavyKeys(int rows, float share, const SoftmaxState* others = nullptr) : share_(share), bars_(rows), others_(rows) {
    for (int row = 0; row < rows; ++row) {
      others_[row] = others != nullptr ? others[row] : SoftmaxState{};
      bars_[row] = others != nullptr ? others[row].lse() + logf(share) : -kInfinity;
    }
  }

  /// Adds `missed(t)` to each heavy one of a row's kTile `scores`, which `softmax` has yet to fold. Returns their
  /// `top_of_tile`.
  template <class Missed>
  KVSTORE_INLINE Vec correct(int64_t row, float* scores, const OnlineSoftmax& softmax, const Missed& missed) {
    const Vec top = top_of_tile(scores);
    if (!may_have(row, top)) [[likely]]
      return top;
    for (uint64_t heavy = find(row, scores, softmax); heavy != 0; heavy &= heavy - 1) {
      const int t = std::countr_zero(heavy);
      scores[t] += missed(t);
    }
    return top_of_tile(scores);
  }

  /// Hides from all of a token's `rows` the keys that are heavy in any of them, and adds those to `list`. `tops` gets
  /// each row's `top_of_tile`.
  KVSTORE_INLINE void set_aside(KeyRange rows, float* scores, const OnlineSoftmax& softmax, const KeyTile& tile,
                                std::vector<int32_t>& list, Vec* tops) {
    uint64_t heavy = 0;
    for (int64_t i = 0; i < rows.size(); ++i) {
      tops[i] = top_of_tile(scores + i * kTile);
      if (may_have(rows.begin + i, tops[i])) [[unlikely]]
        heavy |= find(rows.begin + i, scores + i * kTile, softmax);
    }
    if (heavy != 0) [[unlikely]]
      hide(heavy, rows, scores, tile, list, tops);
  }

 private:
  KVSTORE_INLINE bool may_have(int64_t row, Vec top) const { return lanes_above(top, splat(bars_[row])) != 0; }

  /// The mass of `earlier` and a tile's `scores` together.
  KVSTORE_INLINE static SoftmaxState with_tile(SoftmaxState earlier, const float* scores) {
    const float base = greater(largest_of(top_of_tile(scores)), earlier.max);
    if (base == -kInfinity) return {};
    Vec sums{};
    for (int t = 0; t < kTile; t += kLanes) sums += exponential(load(scores + t) - base);
    return {base, earlier.sum * exponential(splat(earlier.max - base))[0] + sum_of(sums)};
  }

  /// A bit for each heavy key.
  __attribute__((noinline)) uint64_t find(int64_t row, const float* scores, const OnlineSoftmax& softmax) {
    SoftmaxState earlier = softmax.state(static_cast<int>(row));
    if (others_[row].sum != 0.0f) earlier.merge(others_[row]);
    const SoftmaxState all = with_tile(earlier, scores);
    bars_[row] = all.max + logf(share_ * all.sum);
    return scores_above(scores, bars_[row]);
  }

  __attribute__((noinline)) void hide(uint64_t heavy, KeyRange rows, float* scores, const KeyTile& tile,
                                      std::vector<int32_t>& list, Vec* tops) {
    alignas(kLineBytes) int32_t is_heavy[kTile] = {};
    for (; heavy != 0; heavy &= heavy - 1) {
      const int t = std::countr_zero(heavy);
      is_heavy[t] = 1;
      list.push_back(tile.keys[t]);
    }
    alignas(kLineBytes) float hidden[kTile];
    for (int64_t i = 0; i < rows.size(); ++i, scores += kTile) {
      for (int t = 0; t < kTile; t += kLanes) {
        const Words takes = load(is_heavy + t);
        store(hidden + t, takes != 0 ? load(scores + t) : splat(-kInfinity));
        store(scores + t, takes != 0 ? splat(-kInfinity) : load(scores + t));
      }
      others_[rows.begin + i] = with_tile(others_[rows.begin + i], hidden);
      tops[i] = top_of_tile(scores);
    }
  }

  float share_;
  Buffer<float> bars_;           // for each row, a score that no heavy key lies below
  Buffer<SoftmaxState> others_;  // for each row, the mass that is not in the softmax
};

}  // namespace
}  // namespace kvstore::cpu

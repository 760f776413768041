// Gives retrieved keys the mass of those that were skipped. See `Floors`.
#pragma once

#include "cpu/attend/queries.h"
#include "cpu/attend/tiles.h"

namespace kvstore::cpu {
namespace {

/// Makes each of a row's scores log(exp(score) + exp(floor)), if its key is in the range and not hidden.
__attribute__((noinline)) inline void add_floor(const Floors& floors, int64_t token, int head, const KeyTile& tile,
                                                float* scores) {
  const Vec floor = splat(floors.logits(token, head));
  for (int t = 0; t < kTile && floor[0] != -kInfinity; t += kLanes) {
    const Vec score = load(scores + t);
    const Vec ratio = exponential(-absolute(score - floor));
    // log(1 + ratio) is 2 atanh(x), for an x of at most 1/3.
    const Vec x = ratio / (ratio + 2.0f);
    Vec series = splat(2.0f / 11);
    for (const float term : {2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = fma(series, x * x, splat(term));
    const Vec lifted = score < floor - Floors::kReach ? score : fma(series, x, larger(floor, score));
    const Words keys = load(tile.keys + t);
    store(scores + t, keys >= floors.keys(token, 0) ? (keys < floors.keys(token, 1) ? lifted : score) : score);
  }
}

}  // namespace
}  // namespace kvstore::cpu

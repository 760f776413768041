// The normalizer of attention over some of the keys, in a form that can be joined with the rest.
#pragma once

#include <cmath>

#include "core/scalars.h"

namespace kvstore {

struct SoftmaxState {
  float max = -kInfinity;  // running maximum, so that exp() never overflows
  float sum = 0.0f;        // of exp(score - max); 0 until a key is seen

  /// What sums kept relative to `part` are multiplied by to be relative to this state's maximum.
  KVSTORE_INLINE float weight_of(SoftmaxState part) const {
    return part.max == -kInfinity ? 0.0f : expf(part.max - max);
  }

  KVSTORE_INLINE void merge(SoftmaxState other) {
    const SoftmaxState own = *this;
    max = greater(max, other.max);
    sum = own.sum * weight_of(own) + other.sum * weight_of(other);
  }

  KVSTORE_INLINE float lse() const { return sum == 0.0f ? -kInfinity : max + logf(sum); }
  KVSTORE_INLINE float normalizer() const { return sum == 0.0f ? 0.0f : 1.0f / sum; }

  /// A single logit, or a finished part. Either infinity marks an empty one.
  KVSTORE_INLINE static SoftmaxState of_lse(float lse) {
    if (magnitude(lse) == kInfinity) return {};
    return {lse, 1.0f};
  }
};

}  // namespace kvstore

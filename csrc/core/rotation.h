// The fixed orthogonal rotation of the rotated formats and of sketches: pseudo-random signs, then Hadamard
// transforms over power-of-two spans of channels, largest first (96 = 64 + 32). It is part of the file format.
#pragma once

#include <cmath>

#include "core/formats/format.h"

namespace kvstore {

/// The sign bit of a float, set for the channels that the rotation negates.
KVSTORE_INLINE constexpr uint32_t rotation_sign(int channel) {
  uint32_t hash = (static_cast<uint32_t>(channel) + 1u) * 0x9e3779b1u;
  hash = (hash ^ (hash >> 15)) * 0x85ebca6bu;
  return ((hash ^ (hash >> 13)) * 0xc2b2ae35u) & 0x80000000u;
}

/// The width of the next span when `channels` (whole groups) are left.
KVSTORE_INLINE constexpr int rotation_span(int channels) {
  int span = kGroup;
  while (2 * span <= channels) span *= 2;
  return span;
}

/// How many leading rotated channels it takes to recover the first `wanted` of `channels`.
KVSTORE_INLINE constexpr int rotated_prefix(int channels, int wanted) {
  int covered = 0;
  while (covered < wanted) covered += rotation_span(channels - covered);
  return covered;
}

KVSTORE_INLINE void flip_signs(float* x, int channels) {
  for (int c = 0; c < channels; ++c) x[c] = float_of(bits_of(x[c]) ^ rotation_sign(c));
}

/// The orthonormal Hadamard transform of each span; its own inverse. Butterflies go from stride 1 upwards.
KVSTORE_INLINE void hadamard(float* x, int channels) {
  // Within a group every pass pairs neighbours and separates sums from differences. That vectorizes, and five
  // passes put the channels back in order.
  for (float* group = x; group < x + channels; group += kGroup) {
    for (int pass = 0; pass < 5; ++pass) {
      float next[kGroup];
      KVSTORE_VECTORIZE
      for (int c = 0; c < kGroup / 2; ++c) {
        next[c] = group[2 * c] + group[2 * c + 1];
        next[c + kGroup / 2] = group[2 * c] - group[2 * c + 1];
      }
      for (int c = 0; c < kGroup; ++c) group[c] = next[c];
    }
  }
  while (channels > 0) {
    const int span = rotation_span(channels);
    for (int stride = kGroup; stride < span; stride *= 2) {
      for (float* low = x; low < x + span; low += 2 * stride) {
        for (int c = 0; c < stride; ++c) {
          const float sum = low[c] + low[c + stride];
          low[c + stride] = low[c] - low[c + stride];
          low[c] = sum;
        }
      }
    }
    const float norm = 1.0f / sqrtf(static_cast<float>(span));
    for (int c = 0; c < span; ++c) x[c] *= norm;
    x += span;
    channels -= span;
  }
}

/// `channels` is a whole number of groups; the caller pads with zeros.
KVSTORE_INLINE void rotate(float* x, int channels) {
  flip_signs(x, channels);
  hadamard(x, channels);
}

KVSTORE_INLINE void unrotate(float* x, int channels) {
  hadamard(x, channels);
  flip_signs(x, channels);
}

}  // namespace kvstore

// The rotated formats. A group, already rotated and centred, has a bf16 scale and codes into a grid that is shaped for
// a normal distribution.
#pragma once

#include <cmath>

#include "core/formats/codes.h"

namespace kvstore {

/// Larger inputs saturate, so that sums of squares stay finite.
constexpr float kLargestRotatedInput = 1e15f;

/// `kSteps` has the positive grid points, one a byte from the lowest up: the Lloyd-Max quantizer of a normal variable
/// whose deviation is `kHalfStepsPerSigma / 2`.
template <int kBits, uint64_t kSteps, int kHalfStepsPerSigma>
struct Rotated {
  static constexpr int kPoints = 1 << (kBits - 1);
  static constexpr int kZeroLevel = kSteps >> (8 * (kPoints - 1));
  static constexpr Facts kFacts{kBits, Dtype::kBf16, true, kZeroLevel, false, true};

  KVSTORE_INLINE static constexpr int step(int index) {
    return static_cast<int>((static_cast<uint32_t>(index < 4 ? kSteps : kSteps >> 32) >> (8 * (index & 3))) & 0xff);
  }

  /// Of any nibble, whatever its spare bits hold. Code 0 has level 0, which table look-ups rely on.
  KVSTORE_INLINE static constexpr int level(int nibble) {
    const int code = nibble & (2 * kPoints - 1);
    const int size = step(code < kPoints ? kPoints - 1 - code : code - kPoints);
    return kZeroLevel + (code < kPoints ? -size : size);
  }

  KVSTORE_INLINE static bool holds(const float* x) { return largest_magnitude(x, kGroup) <= kLargestRotatedInput; }

  KVSTORE_INLINE static void encode(const float* x, const RowLayout& layout, int group, uint8_t* row) {
    float energy = 0.0f;
    for (int c = 0; c < kGroup; ++c) energy += x[c] * x[c];
    const float sigma = sqrtf(energy / kGroup);
    const float unit = sigma > 0.0f ? 1.0f / sigma : 0.0f;

    // The candidates run side by side, so no sum's order depends on the vector width.
    float stretch[kCandidates];
    float overlap[kCandidates] = {};
    float grid_energy[kCandidates] = {};
    for (int i = 0; i < kCandidates; ++i)
      stretch[i] = 0.5f * kHalfStepsPerSigma * (0.74f + 0.04f * static_cast<float>(i));
    for (int c = 0; c < kGroup; ++c) {
      const float size = magnitude(x[c]) * unit;
      KVSTORE_VECTORIZE
      for (int i = 0; i < kCandidates; ++i) {
        const float nearest = nearest_step(size * stretch[i]);
        overlap[i] += size * nearest;
        grid_energy[i] += nearest * nearest;
      }
    }
    float fit[kCandidates];
    for (int i = 0; i < kCandidates; ++i) fit[i] = overlap[i] * overlap[i] / grid_energy[i];
    int best = 0;
    for (int i = 1; i < kCandidates; ++i) best = fit[i] > fit[best] ? i : best;

    int32_t codes[kGroup];
    for (int c = 0; c < kGroup; ++c) {
      const float size = magnitude(x[c]) * unit * stretch[best];
      int32_t index = 0;
      for (int i = 1; i < kPoints; ++i) index += static_cast<int32_t>(size > boundary(i));
      codes[c] = x[c] < 0.0f ? kPoints - 1 - index : kPoints + index;
    }
    pack_codes<kBits>(codes, layout, group, row);
    // This scale keeps the group's product with itself; least squares would shrink every score and value.
    write_as(row + 2 * group, to_bf16(sigma > 0.0f ? sigma * kGroup / overlap[best] : 0.0f));
  }

 private:
  /// Scales tried for each group. More lower the error a little and cost encoding time.
  static constexpr int kCandidates = 16;

  /// Between grid points `index - 1` and `index`.
  KVSTORE_INLINE static constexpr float boundary(int index) {
    return 0.5f * static_cast<float>(step(index - 1) + step(index));
  }

  KVSTORE_INLINE static float nearest_step(float size) {
    int32_t nearest = step(0);
    for (int i = 1; i < kPoints; ++i) nearest += -static_cast<int32_t>(size > boundary(i)) & (step(i) - step(i - 1));
    return static_cast<float>(nearest);
  }
};

template <>
struct Traits<Format::kRot4> : Rotated<4, 0x7f604b3a2c1f1206, 93> {
  static constexpr const char* kName = "rot4";
};

// These two have small steps, so that many products with them add up within 16 bits.
template <>
struct Traits<Format::kRot3> : Rotated<3, 0x110b0602, 16> {
  static constexpr const char* kName = "rot3";
};

template <>
struct Traits<Format::kRot2> : Rotated<2, 0x0a03, 13> {
  static constexpr const char* kName = "rot2";
};

/// Makes a row read back as its centre (`scale` 0) or as NaN.
KVSTORE_INLINE void fill_rotated_row(float scale, const RowLayout& layout, uint8_t* row) {
  for (int group = 0; group < layout.groups; ++group) write_as(row + 2 * group, to_bf16(scale));
  for (int at = layout.codes; at < layout.bytes; ++at) row[at] = 0;
}

KVSTORE_INLINE bool is_finite_rotated_row(const uint8_t* row) { return is_finite(from_bf16(read_as<uint16_t>(row))); }

}  // namespace kvstore

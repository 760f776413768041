// One group of `rot4`, already rotated and centred: a bf16 scale and 4-bit codes into a grid shaped for a
// normal distribution. Like ggml's formats it must be built without fused multiply-add.
#pragma once

#include <cmath>

#include "core/ggml_codec.h"

namespace kvstore {

/// Larger inputs saturate, so that sums of squares stay finite.
constexpr float kLargestRot4Input = 1e15f;
/// Scales tried for each group. More lower the error a little and cost encoding time.
constexpr int kRot4Candidates = 16;

/// The eight positive grid points, one a byte: the Lloyd-Max quantizer of a normal variable, stretched to 127.
KVSTORE_INLINE constexpr int rot4_step(int index) {
  return static_cast<int>(((index < 4 ? 0x2c1f1206u : 0x7f604b3au) >> (8 * (index & 3))) & 0xff);
}
constexpr float kRot4StepsPerSigma = 46.5f;

/// The unsigned level of a code. Code 0 has level 0, which table look-ups rely on.
KVSTORE_INLINE constexpr int rot4_level(int code) {
  const int step = rot4_step(code < 8 ? 7 - code : code - 8);
  return zero_level(Format::kRot4Keys) + (code < 8 ? -step : step);
}

/// The boundary between grid points `index - 1` and `index`.
KVSTORE_INLINE constexpr float rot4_boundary(int index) {
  return 0.5f * static_cast<float>(rot4_step(index - 1) + rot4_step(index));
}

KVSTORE_INLINE float nearest_rot4_step(float size) {
  int32_t step = rot4_step(0);
  for (int i = 1; i < 8; ++i)
    step += -static_cast<int32_t>(size > rot4_boundary(i)) & (rot4_step(i) - rot4_step(i - 1));
  return static_cast<float>(step);
}

KVSTORE_INLINE void encode_rot4_group(const float* x, const RowLayout& layout, int group, uint8_t* row) {
  float energy = 0.0f;
  for (int c = 0; c < kGroup; ++c) energy += x[c] * x[c];
  const float sigma = sqrtf(energy / kGroup);
  const float unit = sigma > 0.0f ? 1.0f / sigma : 0.0f;

  // The candidates run side by side, so no sum's order depends on the vector width.
  float stretch[kRot4Candidates];
  float overlap[kRot4Candidates] = {};
  float grid_energy[kRot4Candidates] = {};
  for (int i = 0; i < kRot4Candidates; ++i) stretch[i] = kRot4StepsPerSigma * (0.74f + 0.04f * static_cast<float>(i));
  for (int c = 0; c < kGroup; ++c) {
    const float size = magnitude(x[c]) * unit;
    KVSTORE_VECTORIZE
    for (int i = 0; i < kRot4Candidates; ++i) {
      const float step = nearest_rot4_step(size * stretch[i]);
      overlap[i] += size * step;
      grid_energy[i] += step * step;
    }
  }
  float fit[kRot4Candidates];
  for (int i = 0; i < kRot4Candidates; ++i) fit[i] = overlap[i] * overlap[i] / grid_energy[i];
  int best = 0;
  for (int i = 1; i < kRot4Candidates; ++i) best = fit[i] > fit[best] ? i : best;

  int32_t codes[kGroup];
  for (int c = 0; c < kGroup; ++c) {
    const float size = magnitude(x[c]) * unit * stretch[best];
    int32_t index = 0;
    for (int i = 1; i < 8; ++i) index += static_cast<int32_t>(size > rot4_boundary(i));
    codes[c] = x[c] < 0.0f ? 7 - index : 8 + index;
  }
  pack_codes<4>(codes, layout, group, row);
  // This scale keeps the group's product with itself; least squares would shrink every score and value.
  write_as(row + 2 * group, to_bf16(sigma > 0.0f ? sigma * kGroup / overlap[best] : 0.0f));
}

KVSTORE_INLINE void decode_rot4_group(const uint8_t* row, const RowLayout& layout, int group, float* x) {
  int32_t codes[kGroup];
  unpack_codes<4>(row, layout, group, codes);
  const float scale = from_bf16(read_as<uint16_t>(row + 2 * group));
  for (int c = 0; c < kGroup; ++c)
    x[c] = scale * static_cast<float>(rot4_level(codes[c]) - zero_level(Format::kRot4Keys));
}

/// Makes a row read back as its centre (`scale` 0) or as NaN.
KVSTORE_INLINE void fill_rot4_row(float scale, const RowLayout& layout, uint8_t* row) {
  for (int group = 0; group < layout.groups; ++group) write_as(row + 2 * group, to_bf16(scale));
  for (int at = layout.codes; at < layout.bytes; ++at) row[at] = 0;
}

KVSTORE_INLINE bool is_finite_rot4_row(const uint8_t* row) { return is_finite(from_bf16(read_as<uint16_t>(row))); }

}  // namespace kvstore

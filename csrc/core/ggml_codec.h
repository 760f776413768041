// One group in ggml's five formats. Matching ggml bit for bit needs float32 with no fused multiply-add:
// build with -ffp-contract=off (host) or -fmad=false (device).
#pragma once

#include "core/formats.h"

namespace kvstore {

/// Stores a group's codes, one for each channel.
template <int kBits>
KVSTORE_INLINE void pack_codes(const int32_t* codes, const RowLayout& layout, int group, uint8_t* row) {
  if constexpr (kBits == 8) {
    uint8_t* out = row + layout.codes + 32 * group;
    for (int c = 0; c < kGroup; ++c) out[c] = static_cast<uint8_t>(codes[c]);
  } else {
    uint8_t* out = row + layout.codes + 16 * group;
    for (int c = 0; c < 16; ++c) out[c] = static_cast<uint8_t>((codes[c] & 15) | ((codes[c + 16] & 15) << 4));
  }
  if constexpr (kBits == 5) {
    uint32_t word = 0;
    for (int c = 0; c < kGroup; ++c) word |= static_cast<uint32_t>(codes[c] >> 4) << fifth_bit(c);
    write_as(row + layout.fifth_bits + 4 * group, word);
  }
}

template <int kBits>
KVSTORE_INLINE void unpack_codes(const uint8_t* row, const RowLayout& layout, int group, int32_t* codes) {
  if constexpr (kBits == 8) {
    const uint8_t* in = row + layout.codes + 32 * group;
    for (int c = 0; c < kGroup; ++c) codes[c] = in[c];
  } else {
    const uint8_t* in = row + layout.codes + 16 * group;
    for (int c = 0; c < 16; ++c) {
      codes[c] = in[c] & 15;
      codes[c + 16] = in[c] >> 4;
    }
  }
  if constexpr (kBits == 5) {
    const auto word = read_as<uint32_t>(row + layout.fifth_bits + 4 * group);
    for (int c = 0; c < kGroup; ++c) codes[c] |= static_cast<int32_t>((word >> fifth_bit(c)) & 1u) << 4;
  }
}

/// The largest magnitude among `count` values; not finite if any of them is not.
KVSTORE_INLINE float largest_magnitude(const float* x, int count) {
  uint32_t largest = 0;
  for (int c = 0; c < count; ++c) largest = greater(largest, bits_of(x[c]) & 0x7fffffffu);
  return float_of(largest);
}

/// `x`, unless f16 would round it to infinity.
KVSTORE_INLINE float within_f16(float x) { return magnitude(x) < 65520.0f ? x : clamped(x, -kLargestF16, kLargestF16); }

/// Encodes 32 channels. A group with a non-finite channel reads back as NaN.
template <Format kFormat>
KVSTORE_INLINE void encode_ggml_group(const float* x, const RowLayout& layout, int group, uint8_t* row) {
  constexpr auto kTop = static_cast<float>((1 << code_bits(kFormat)) - 1);
  constexpr auto kZero = static_cast<float>(zero_level(kFormat));
  const float largest = largest_magnitude(x, kGroup);
  float minimum = 0.0f;
  float scale = largest / 127.0f;
  if constexpr (has_minimum(kFormat)) {
    float maximum = minimum = x[0];
    for (int c = 1; c < kGroup; ++c) {
      minimum = lesser(minimum, x[c]);
      maximum = greater(maximum, x[c]);
    }
    minimum = within_f16(minimum);
    scale = greater(0.0f, maximum - minimum) / kTop;
    write_as(row + 2 * (layout.groups + group), to_f16(minimum));
  } else if constexpr (kFormat != Format::kQ8_0) {
    int first = kGroup - 1;  // the first channel of largest magnitude sets the sign
    for (int c = 0; c < kGroup; ++c) first = lesser(first, magnitude(x[c]) == largest ? c : kGroup - 1);
    scale = x[first] / -kZero;
  }
  scale = within_f16(scale);
  write_as(row + 2 * group, to_f16(is_finite(largest) ? scale : kNan));

  const float inverse = scale == 0.0f ? 0.0f : 1.0f / scale;
  int32_t codes[kGroup];
  for (int c = 0; c < kGroup; ++c) {
    if constexpr (kFormat == Format::kQ8_0) {
      // Adding 0.5 before truncating would round up the float just below a half.
      const float size = clamped(magnitude(x[c] * inverse), 0.0f, 127.0f);
      const auto whole = static_cast<int32_t>(size);
      const int32_t rounded = whole + (size - static_cast<float>(whole) >= 0.5f ? 1 : 0);
      codes[c] = zero_level(kFormat) + (x[c] < 0.0f ? -rounded : rounded);
    } else {
      codes[c] = static_cast<int32_t>(clamped((x[c] - minimum) * inverse + (kZero + 0.5f), 0.0f, kTop));
    }
  }
  pack_codes<code_bits(kFormat)>(codes, layout, group, row);
}

template <Format kFormat>
KVSTORE_INLINE void decode_ggml_group(const uint8_t* row, const RowLayout& layout, int group, float* x) {
  int32_t codes[kGroup];
  unpack_codes<code_bits(kFormat)>(row, layout, group, codes);
  const float scale = from_f16(read_as<uint16_t>(row + 2 * group));
  for (int c = 0; c < kGroup; ++c) x[c] = scale * static_cast<float>(codes[c] - zero_level(kFormat));
  if constexpr (has_minimum(kFormat)) {
    const float minimum = from_f16(read_as<uint16_t>(row + 2 * (layout.groups + group)));
    for (int c = 0; c < kGroup; ++c) x[c] += minimum;
  }
}

}  // namespace kvstore

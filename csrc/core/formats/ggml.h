// ggml's five formats, with its values bit for bit wherever those are finite.
#pragma once

#include "core/formats/codes.h"

namespace kvstore {

/// `x`, unless f16 would round it to infinity.
KVSTORE_INLINE float within_f16(float x) {
  return magnitude(x) < kBeyondF16 ? x : clamped(x, -kLargestF16, kLargestF16);
}

template <int kBits, bool kMinimum>
struct Ggml {
  static constexpr int kZeroLevel = kMinimum ? 0 : 1 << (kBits - 1);
  static constexpr Facts kFacts{kBits, Dtype::kF16, true, kZeroLevel, kMinimum};

  KVSTORE_INLINE static constexpr int level(int code) { return code; }

  KVSTORE_INLINE static bool holds(const float* x) { return !range_of(x, largest_magnitude(x, kGroup)).is_cut; }

  /// A group with a non-finite channel reads back as NaN.
  KVSTORE_INLINE static void encode(const float* x, const RowLayout& layout, int group, uint8_t* row) {
    const float largest = largest_magnitude(x, kGroup);
    const auto [scale, minimum, is_cut] = range_of(x, largest);
    if constexpr (kMinimum) write_as(row + 2 * (layout.groups + group), to_f16(minimum));
    write_as(row + 2 * group, to_f16(is_finite(largest) ? scale : kNan));

    const float inverse = scale == 0.0f ? 0.0f : 1.0f / scale;
    int32_t codes[kGroup];
    for (int c = 0; c < kGroup; ++c) {
      if constexpr (kBits == 8) {
        // Adding 0.5 before truncating would round up the float just below a half.
        const float size = clamped(magnitude(x[c] * inverse), 0.0f, 127.0f);
        const auto whole = static_cast<int32_t>(size);
        const int32_t rounded = whole + (size - static_cast<float>(whole) >= 0.5f ? 1 : 0);
        codes[c] = kZeroLevel + (x[c] < 0.0f ? -rounded : rounded);
      } else {
        codes[c] = static_cast<int32_t>(clamped((x[c] - minimum) * inverse + (kZero + 0.5f), 0.0f, kTop));
      }
    }
    pack_codes<kBits>(codes, layout, group, row);
  }

 private:
  static constexpr auto kTop = static_cast<float>((1 << kBits) - 1);
  static constexpr auto kZero = static_cast<float>(kZeroLevel);

  struct Range {
    float scale;
    float minimum;
    bool is_cut;  // by the range of f16
  };

  KVSTORE_INLINE static Range range_of(const float* x, float largest) {
    float minimum = 0.0f;
    float scale = largest / 127.0f;
    bool is_cut = false;
    if constexpr (kMinimum) {
      float low = x[0];
      float high = x[0];
      for (int c = 1; c < kGroup; ++c) {
        low = lesser(low, x[c]);
        high = greater(high, x[c]);
      }
      // Where ggml's minimum would be infinite, the codes count down from the other end.
      const bool falls = low <= -kBeyondF16 && high < -low;
      minimum = within_f16(falls ? high : low);
      scale = (falls ? low - minimum : greater(0.0f, high - minimum)) / kTop;
      is_cut = low <= -kBeyondF16 && high >= kBeyondF16;
    } else if constexpr (kBits < 8) {
      int first = kGroup - 1;  // the first channel of largest magnitude sets the sign
      for (int c = 0; c < kGroup; ++c) first = lesser(first, magnitude(x[c]) == largest ? c : kGroup - 1);
      scale = x[first] / -kZero;
    }
    return {within_f16(scale), minimum, is_cut || magnitude(scale) >= kBeyondF16};
  }
};

template <>
struct Traits<Format::kQ8_0> : Ggml<8, false> {
  static constexpr const char* kName = "q8_0";
};

template <>
struct Traits<Format::kQ5_1> : Ggml<5, true> {
  static constexpr const char* kName = "q5_1";
};

template <>
struct Traits<Format::kQ5_0> : Ggml<5, false> {
  static constexpr const char* kName = "q5_0";
};

template <>
struct Traits<Format::kQ4_1> : Ggml<4, true> {
  static constexpr const char* kName = "q4_1";
};

template <>
struct Traits<Format::kQ4_0> : Ggml<4, false> {
  static constexpr const char* kName = "q4_0";
};

}  // namespace kvstore

// From staged codes to unsigned bytes, which the integer product takes as they are.
#pragma once

#include "cuda/codes.h"

namespace kvstore::cuda::lean {

/// The byte that stands for zero. It is a power of two, so its product with a scale is exact.
KVSTORE_INLINE constexpr int zero_byte(Format format) {
  return !is_rotated(format) ? zero_level(format) : code_bits(format) == 4 ? 128 : 32;
}

/// The eight channels of a group that one word of nibbles holds.
struct Levels {
  uint32_t halves[2];
};

/// The channel of byte `i` of a word's `half`. A look-up in a grid leaves the nibbles in their stored order.
KVSTORE_INLINE constexpr int channel_of_level(bool rotated, int word, int half, int i) {
  return 4 * word + (rotated ? 2 * half + i / 2 + 16 * (i % 2) : i + 16 * half);
}

/// Reads `kWords` neighbouring words of a group, from a multiple of that on.
template <Format kFormat, int kChannels, int kWords>
KVSTORE_DEVICE void load_levels(const uint8_t* row, int group, int word, Levels (&levels)[kWords]) {
  constexpr RowLayout kLayout = row_layout(kFormat, kChannels, Side::kValues);
  constexpr int kBits = code_bits(kFormat);
  const uint8_t* codes = row + kLayout.codes + code_bytes(kBits) * group;
  Words<kWords> words{};
  if constexpr (kBits >= 4) words = load<Words<kWords>>(codes + 4 * word);
  Words<kWords> upper{};
  if constexpr (kBits == 8) upper = load<Words<kWords>>(codes + 16 + 4 * word);
#pragma unroll
  for (int w = 0; w < kWords; ++w) {
    uint32_t x = words.x[w];
    if constexpr (kBits < 4) x = load_nibbles<kBits, uint32_t>(codes, word + w);
    if constexpr (kBits == 8) {
      levels[w] = {{x, upper.x[w]}};
    } else if constexpr (is_rotated(kFormat)) {
      constexpr int kZero = zero_byte(kFormat);
      const uint32_t flipped = x ^ 0x88888888u;
      levels[w] = {{grid_bytes<kFormat, kZero>(x, flipped), grid_bytes<kFormat, kZero>(x >> 16, flipped >> 16)}};
    } else {
      levels[w] = {{x & 0x0f0f0f0fu, (x >> 4) & 0x0f0f0f0fu}};
    }
    if constexpr (kBits == 5) {
      static_assert(fifth_bit(1) == 8 && fifth_bit(4) == 1 && fifth_bit(16) == 4);
      const uint32_t fifths = load<uint32_t>(row + kLayout.fifth_bits + 4 * group) >> (word + w);
      levels[w].halves[0] |= (fifths << 4) & 0x10101010u;
      levels[w].halves[1] |= fifths & 0x10101010u;
    }
  }
}

/// One of two 16-bit floats.
template <Dtype kType>
KVSTORE_DEVICE float widen_half(uint32_t pair, int half) {
  if constexpr (kType == Dtype::kBf16) return float_of(half == 0 ? pair << 16 : pair & 0xffff0000u);
  return widen_f16(static_cast<uint16_t>(pair >> (16 * half)));
}

}  // namespace kvstore::cuda::lean

// Reads packed codes without unpacking a whole group. core/formats/codes.h says how they lie.
#pragma once

#include "cuda/threads.h"

namespace kvstore::cuda {

/// The `index`th `Piece` of a group's sixteen bytes of nibbles. Spare bits may hold anything.
template <int kBits, class Piece>
KVSTORE_DEVICE uint32_t load_nibbles(const uint8_t* codes, int index) {
  constexpr int kInWord = 4 / sizeof(Piece);
  const auto piece = [&](int at) -> uint32_t { return load<Piece>(codes + sizeof(Piece) * at); };
  if constexpr (kBits == 2) {
    return piece(index % (2 * kInWord)) >> (2 * (index / (2 * kInWord)));
  } else if constexpr (kBits == 3) {
    uint32_t words[4] = {piece(index % kInWord), piece(index % kInWord + kInWord),
                         piece(index % kInWord + 2 * kInWord)};
    expand_nibbles<kBits>(words);
    const int word = index / kInWord;
    return word < 2 ? (word == 0 ? words[0] : words[1]) : (word == 2 ? words[2] : words[3]);
  } else {
    return piece(index);
  }
}

/// Four of a rotated format's grid points, a byte each: `zero + direction * point` for the codes from `first` on.
template <Format kFormat>
KVSTORE_INLINE constexpr uint32_t grid_word(int first, int zero, int direction) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) {
    const int point = Traits<kFormat>::level(first + i) - zero_level(kFormat);
    bytes |= static_cast<uint32_t>(zero + direction * point) << (8 * i);
  }
  return bytes;
}

/// The grid points of the four lowest `nibbles`, a byte each, plus `kZero`. The codes are the selectors of a look-up.
/// `flipped` has each nibble's top bit turned over.
template <Format kFormat, int kZero>
KVSTORE_DEVICE uint32_t grid_bytes(uint32_t nibbles, uint32_t flipped) {
  if constexpr (code_bits(kFormat) == 4) {
    // A selector with its top bit set yields 0, as no point's size has that bit.
    static_assert(zero_level(kFormat) < 128);
    constexpr uint32_t kRising[2] = {grid_word<kFormat>(8, 0, 1), grid_word<kFormat>(12, 0, 1)};
    constexpr uint32_t kFalling[2] = {grid_word<kFormat>(0, 0, -1), grid_word<kFormat>(4, 0, -1)};
    return kZero * 0x01010101u + permute(kRising[0] + opaque_zero(), kRising[1], flipped) -
           permute(kFalling[0] + opaque_zero(), kFalling[1], nibbles);
  } else {
    constexpr uint32_t kPoints[2] = {grid_word<kFormat>(0, kZero, 1), grid_word<kFormat>(4, kZero, 1)};
    return permute(kPoints[0] + opaque_zero(), kPoints[1], nibbles & 0x7777u);
  }
}

/// One channel's level.
template <Format kFormat>
KVSTORE_DEVICE int level_at(const uint8_t* row, const RowLayout& layout, int channel) {
  constexpr int kBits = code_bits(kFormat);
  if constexpr (kBits == 8) {
    return row[layout.codes + channel];
  } else {
    const int group = channel / kGroup;
    const int c = channel % kGroup;
    const uint32_t pair = load_nibbles<kBits, uint8_t>(row + layout.codes + code_bytes(kBits) * group, c % 16);
    auto code = static_cast<int>((pair >> (c / 16 * 4)) & 15);
    if (kBits == 5) code |= ((row[layout.fifth_bits + 4 * group + fifth_bit(c) / 8] >> (fifth_bit(c) % 8)) & 1) << 4;
    return Traits<kFormat>::level(code);
  }
}

/// Calls `run` with a quantized format as a constant.
template <class Run>
KVSTORE_DEVICE void with_quantized(Format format, Run run) {
  with_format(format, [&](auto tag) {
    if constexpr (is_quantized(decltype(tag)::value)) run(tag);
  });
}

}  // namespace kvstore::cuda

// How a group's codes are packed. Below 8 bits they are four words of nibbles, whose byte `j` holds channel `j` below
// channel `j + 16`. Fifth bits have a word of their own. Of 3-bit and 2-bit codes only three and two words are stored,
// and the others lie in the nibbles' spare top bits.
#pragma once

#include "core/formats/format.h"

namespace kvstore {

/// Of one group's codes, without their fifth bits.
KVSTORE_INLINE constexpr int code_bytes(int bits) { return kGroup / 8 * (bits == 5 ? 4 : bits); }

/// Which bit of a group's word of fifth bits belongs to a channel: one shift serves four neighbouring channels.
KVSTORE_INLINE constexpr int fifth_bit(int channel) { return 8 * (channel % 4) + channel / 4; }

/// Fills in the words that are not stored. Spare bits may hold anything afterwards. A word may be a vector of them.
template <int kBits, class Word>
KVSTORE_INLINE void expand_nibbles(Word (&words)[4]) {
  if constexpr (kBits == 3) {
    words[3] = ((words[0] >> 3) & 0x11111111) | ((words[1] >> 2) & 0x22222222) | ((words[2] >> 1) & 0x44444444);
  } else if constexpr (kBits == 2) {
    words[2] = words[0] >> 2;
    words[3] = words[1] >> 2;
  }
}

/// A group's four words of nibbles.
template <int kBits>
KVSTORE_INLINE void read_nibbles(const uint8_t* row, const RowLayout& layout, int group, uint32_t (&words)[4]) {
  memcpy(words, row + layout.codes + code_bytes(kBits) * group, code_bytes(kBits));
  expand_nibbles<kBits>(words);
}

/// Stores a group's codes, one for each channel.
template <int kBits>
KVSTORE_INLINE void pack_codes(const int32_t* codes, const RowLayout& layout, int group, uint8_t* row) {
  uint8_t* out = row + layout.codes + code_bytes(kBits) * group;
  if constexpr (kBits == 8) {
    for (int c = 0; c < kGroup; ++c) out[c] = static_cast<uint8_t>(codes[c]);
  } else {
    uint8_t bytes[16];
    for (int c = 0; c < 16; ++c) bytes[c] = static_cast<uint8_t>((codes[c] & 15) | ((codes[c + 16] & 15) << 4));
    for (int c = 0; c < code_bytes(kBits); ++c) {
      if constexpr (kBits == 3) bytes[c] |= (bytes[12 + c % 4] << (3 - c / 4)) & 0x88;
      if constexpr (kBits == 2) bytes[c] |= bytes[8 + c] << 2;
      out[c] = bytes[c];
    }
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
    const uint8_t* in = row + layout.codes + kGroup * group;
    for (int c = 0; c < kGroup; ++c) codes[c] = in[c];
  } else {
    constexpr int kMask = (1 << lesser(kBits, 4)) - 1;
    uint32_t words[4];
    read_nibbles<kBits>(row, layout, group, words);
    const auto* bytes = reinterpret_cast<const uint8_t*>(words);
    for (int c = 0; c < 16; ++c) {
      codes[c] = bytes[c] & kMask;
      codes[c + 16] = (bytes[c] >> 4) & kMask;
    }
  }
  if constexpr (kBits == 5) {
    const auto word = read_as<uint32_t>(row + layout.fifth_bits + 4 * group);
    for (int c = 0; c < kGroup; ++c) codes[c] |= static_cast<int32_t>((word >> fifth_bit(c)) & 1u) << 4;
  }
}

}  // namespace kvstore

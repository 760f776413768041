// From staged codes to tensor-core operands, in registers. An operand is a value's whole number of steps, which 16
// bits hold exactly; scales and minimums are applied in float32.
//
// Quad `j` of a group is its channels 2j, 2j + 16, 2j + 1 and 2j + 17, in that order: two bytes of 4-bit codes.
// Reading two bytes at a time suits every row layout, as all their parts start at even offsets.
#pragma once

#include "cuda/codes.h"

namespace kvstore::cuda {

KVSTORE_DEVICE int channel_of_quad(int quad, int member) { return 2 * quad + (member >> 1) + 16 * (member & 1); }

KVSTORE_DEVICE uint32_t load_half(const uint8_t* at) { return load<uint16_t>(at); }
KVSTORE_DEVICE uint32_t lower_halves(uint32_t a, uint32_t b) { return permute(a, b, 0x5410); }
KVSTORE_DEVICE uint32_t upper_halves(uint32_t a, uint32_t b) { return permute(a, b, 0x7632); }
KVSTORE_INLINE constexpr uint32_t in_both_halves(uint32_t half) { return half * 0x10001u; }

/// 1024 in f16 and 128 in bf16. Their last place is worth 1, so a small number in their low bits adds to them.
template <Dtype kType>
constexpr uint32_t kUnitPlaces = in_both_halves(kType == Dtype::kF16 ? 0x6400 : 0x4300);
template <Dtype kType>
constexpr uint32_t kOnes = in_both_halves(kType == Dtype::kF16 ? 0x3c00 : 0x3f80);

/// A quad as four bytes, each 128 above its number of steps.
template <Format kFormat>
KVSTORE_DEVICE uint32_t quad_bytes(const uint8_t* codes, int group, int quad) {
  if constexpr (kFormat == Format::kQ8_0) {
    return permute(load_half(codes + 32 * group + 2 * quad), load_half(codes + 32 * group + 16 + 2 * quad), 0x5140);
  } else {
    constexpr int kBits = code_bits(kFormat);
    const uint32_t nibbles = load_nibbles<kBits, uint16_t>(codes + code_bytes(kBits) * group, quad);
    return grid_bytes<kFormat, 128>(nibbles, nibbles ^ 0x8888u);
  }
}

struct Quad {
  const uint8_t* row;
  int index;
};

/// `pairs[i]` is member `i` of quad `a` below member `i` of quad `b`.
template <Format kFormat, Dtype kType>
KVSTORE_DEVICE void unpack_quads(const RowLayout& layout, int group, Quad a, Quad b, uint32_t (&pairs)[4]) {
  constexpr uint32_t kPlaces = kUnitPlaces<kType>;
  if constexpr (kFormat == Format::kQ8_0 || is_rotated(kFormat)) {
    const uint32_t of_a = quad_bytes<kFormat>(a.row + layout.codes, group, a.index);
    const uint32_t of_b = quad_bytes<kFormat>(b.row + layout.codes, group, b.index);
    const uint32_t both[2] = {lower_halves(of_a, of_b), upper_halves(of_a, of_b)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = permute(both[i / 2], kPlaces, i % 2 == 0 ? 0x5250 : 0x5351);
      if constexpr (kType == Dtype::kF16) {
        pairs[i] = subtract_pairs<kType>(pair, kPlaces + in_both_halves(128));
      } else {
        // bf16 has room for seven bits. The eighth decides whether 128 or 256 is taken off.
        pairs[i] = subtract_pairs<kType>(pair & 0xff7fff7fu, (pair & 0x00800080u) ^ 0x43804380u);
      }
    }
  } else {
    const auto nibbles = [&](Quad quad) { return load_half(quad.row + layout.codes + 16 * group + 2 * quad.index); };
    const uint32_t codes = lower_halves(nibbles(a), nibbles(b));
    uint32_t fifths = 0;  // each in the lowest bit of its member's nibble
    if constexpr (code_bits(kFormat) == 5) {
      static_assert(fifth_bit(16) == 4 && fifth_bit(1) == 8 && fifth_bit(2) == 16 && fifth_bit(4) == 1);
      const auto bits = [&](Quad quad) {
        return load_half(quad.row + layout.fifth_bits + 4 * group + 2 * (quad.index & 1)) >> (quad.index >> 1);
      };
      fifths = lower_halves(bits(a), bits(b));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t levels = ((codes >> (4 * i)) & 0x000f000fu) | (((fifths >> (4 * i)) & 0x00010001u) << 4);
      pairs[i] = subtract_pairs<kType>(levels | kPlaces, kPlaces + in_both_halves(zero_level(kFormat)));
    }
  }
}

template <Format kFormat>
KVSTORE_DEVICE float scale_of(const uint8_t* row, int group) {
  const auto bits = load<uint16_t>(row + 2 * group);
  return is_rotated(kFormat) ? from_bf16(bits) : widen_f16(bits);
}

KVSTORE_DEVICE float minimum_of(const uint8_t* row, const RowLayout& layout, int group) {
  return widen_f16(load<uint16_t>(row + 2 * (layout.groups + group)));
}

}  // namespace kvstore::cuda

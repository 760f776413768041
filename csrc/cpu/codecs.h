// Each format's stored bytes, unpacked in registers.
#pragma once

#include "cpu/attend/tiles.h"
#include "cpu/simd/vectors.h"

namespace kvstore::cpu {
namespace {

/// Whether a pool's rows can be read where they lie, in steps of `channels`.
KVSTORE_INLINE bool has_whole_steps(const Pool& pool, int channels) {
  return is_quantized(pool.format) ||
         (pool.channels % channels == 0 && pool.channel_bytes == element_bytes(dtype_of(pool.format)));
}

/// The same for decode on float rows. A short last group is read as the row's last kGroup channels, and so overlaps the
/// one before it.
KVSTORE_INLINE bool is_read_in_place(const Pool& pool) {
  return !is_quantized(pool.format) && has_whole_steps(pool, 1) && pool.channels >= kGroup;
}

template <Format kFormat>
KVSTORE_INLINE Vec load_floats(const uint8_t* row, int64_t channel) {
  if constexpr (kFormat == Format::kF32) return load_as<Vec>(row + 4 * channel);
  return kFormat == Format::kF16 ? load_f16(row + 2 * channel) : load_bf16(row + 2 * channel);
}

/// One of the vectors from `channel` on. In bf16 two vectors share a load: the first has its even channels and the
/// second its odd ones, which takes half the instructions.
template <Format kFormat>
KVSTORE_INLINE Vec load_in_pairs(const uint8_t* row, int64_t channel, int vector) {
  if constexpr (kFormat != Format::kBf16) return load_floats<kFormat>(row, channel + vector * kLanes);
  const Words pairs = load_as<Words>(row + 2 * (channel + vector / 2 * 2 * kLanes));
  return as_floats(vector % 2 == 0 ? shift_up(pairs, 16) : pairs & ~0xffff);
}

/// The level of each nibble, twice, less `kZero`.
template <Format kFormat, int kZero>
constexpr std::array<uint8_t, 32> kLevels = [] {
  std::array<uint8_t, 32> levels{};
  for (int i = 0; i < 32; ++i) levels[i] = static_cast<uint8_t>(Traits<kFormat>::level(i % 16) - kZero);
  return levels;
}();

/// For each channel in the low half of a group: how far up its fifth bit lies. Half a group further it is four more.
constexpr std::array<int32_t, kGroup / 2> kFifthBits = [] {
  std::array<int32_t, kGroup / 2> bits{};
  for (int c = 0; c < kGroup / 2; ++c) bits[c] = fifth_bit(c);
  return bits;
}();

/// A group's scale or, from `layout.groups` on, its minimum.
template <Format kFormat>
KVSTORE_INLINE float read_scale(const uint8_t* row, int64_t index) {
  const auto bits = read_as<uint16_t>(row + 2 * index);
  return dtype_of(kFormat) == Dtype::kBf16 ? from_bf16(bits) : low_f16(splat(int32_t{bits}))[0];
}

/// out = scale * level + offset, for one group of a row, whose codes are bytes or all four words of nibbles at `codes`.
template <Format kFormat>
KVSTORE_INLINE void decode_levels(const uint8_t* row, const RowLayout& layout, int64_t group, const uint8_t* codes,
                                  float scale, float offset, float* out) {
  constexpr int kBits = code_bits(kFormat);
  KVSTORE_UNROLL
  for (int c = 0; c < kGroup; c += kLanes) {
    Words levels = load_bytes(codes + (kBits == 8 ? c : c % (kGroup / 2)));
    if (kBits < 8 && c >= kGroup / 2) levels = shift_down(levels, 4);
    if constexpr (is_rotated(kFormat)) {
      levels = look_up(load_table(kLevels<kFormat, 0>.data()), levels & 15);
    } else if constexpr (kBits < 8) {
      levels &= 15;
    }
    if constexpr (kBits == 5) {
      const int32_t word = read_as<int32_t>(row + layout.fifth_bits + 4 * group) >> (c < kGroup / 2 ? 0 : 4);
      levels |= shift_up((splat(word) >> load(kFifthBits.data() + c % (kGroup / 2))) & 1, 4);
    }
    store(out + c, fma(to_floats(levels), splat(scale), splat(offset)));
  }
}

}  // namespace
}  // namespace kvstore::cpu

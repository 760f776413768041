// Each format's stored bytes, unpacked in registers.
#pragma once

#include "cpu/attend/tiles.h"
#include "cpu/simd/vectors.h"

namespace kvstore::cpu {
namespace {

/// Rows unpack in pairs of vectors that lie half a group apart, as the two halves of a byte do.
constexpr int kPairsPerGroup = kGroup / 2 / kLanes;
KVSTORE_INLINE constexpr int channel_of_pair(int pair) {
  return pair / kPairsPerGroup * kGroup + pair % kPairsPerGroup * kLanes;
}

/// Whether a pool's rows can be read where they lie, in whole vectors.
KVSTORE_INLINE bool is_read_in_place(const Pool& pool) {
  return is_quantized(pool.format) ||
         (pool.channels % kGroup == 0 && pool.channel_bytes == element_bytes(dtype_of(pool.format)));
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

/// A word of 16-bit integers holds this channel of a group and the one two further, as masking its bytes leaves them.
KVSTORE_INLINE constexpr int channel_of_word(int word) { return word / 2 * 4 + word % 2; }

/// Byte `index` of every 16 bits.
KVSTORE_INLINE Words byte_of_halves(Words x, int index) {
  return index == 0 ? x & 0x00ff00ff : reinterpret_cast<Words>(reinterpret_cast<Halves>(x) >> 8);
}

/// A group's levels are this many words of four bytes.
constexpr int kQuadWords = kGroup / 4;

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

/// Each of four neighbouring lanes gets byte `kByte` of all four.
template <int kByte>
KVSTORE_INLINE Words spread_quads(Words x) {
  static constexpr uint8_t kPlaces[16] = {kByte,     kByte + 4,  kByte + 8, kByte + 12, kByte,     kByte + 4,
                                          kByte + 8, kByte + 12, kByte,     kByte + 4,  kByte + 8, kByte + 12,
                                          kByte,     kByte + 4,  kByte + 8, kByte + 12};
  return look_up(x, load_table(kPlaces));
}

/// A tile's rows in one format, with their scales and minimums as floats.
template <Format kFormat>
struct TileCodec {
  static constexpr int kBits = code_bits(kFormat);
  /// As pairs of int16, four bits in the high half of a byte are masked and not shifted, and so this much too large.
  static constexpr int kHighFactor = kBits < 8 ? 16 : 1;

  const uint8_t* const* rows;
  RowLayout layout;
  float* scales;  // [scale_count(layout), kTile]: each group's scale, then each group's minimum

  void unpack_scales() const {
    if constexpr (is_quantized(kFormat)) {
      constexpr bool kInBf16 = dtype_of(kFormat) == Dtype::kBf16;
      const int count = layout.fifth_bits / 2;
      for (int t = 0; t < kTile; t += kLanes) {
        for (int first = 0; first < count; first += 8) {
          Words columns[4];
          load_columns(reloaded(rows + t), 2 * first, columns);
          KVSTORE_UNROLL
          for (int i = 0; i < 4; ++i) {
            if (first + 2 * i >= count) break;
            float* out = scales + (first + 2 * i) * kTile + t;
            store(out, kInBf16 ? as_floats(shift_up(columns[i], 16)) : low_f16(columns[i]));
            store(out + kTile, kInBf16 ? as_floats(columns[i] & ~0xffff) : low_f16(shift_down(columns[i], 16)));
          }
        }
      }
    }
  }

  KVSTORE_INLINE int64_t codes_at(int64_t group) const { return layout.codes + group * code_bytes(kBits); }

  /// The values of one group of row `t`, whose codes are bytes or all four words of nibbles at `codes`.
  KVSTORE_INLINE void decode(int64_t t, int64_t group, const uint8_t* codes, float* out) const {
    const float scale = scales[group * kTile + t];
    const float minimum = has_minimum(kFormat) ? scales[(layout.groups + group) * kTile + t]
                                               : scale * static_cast<float>(-zero_level(kFormat));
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
        const int32_t word = read_as<int32_t>(rows[t] + layout.fifth_bits + 4 * group) >> (c < kGroup / 2 ? 0 : 4);
        levels |= shift_up((splat(word) >> load(kFifthBits.data() + c % (kGroup / 2))) & 1, 4);
      }
      store(out + c, fma(to_floats(levels), splat(scale), splat(minimum)));
    }
  }

  /// One group of the kLanes rows from some key on, still packed, a row a lane.
  struct Columns {
    Words codes[4];
    Words more[4];  // the rest of 8-bit codes, or fifth bits

    /// Of ggml's formats, the levels as pairs of int16: `low` from `channel_of_word(word)` on, for one of 8 words, and
    /// `high` half a group further.
    KVSTORE_INLINE void levels(int word, Words& low, Words& high) const {
      if constexpr (kBits == 8) {
        low = byte_of_halves(codes[word / 2], word % 2);
        high = byte_of_halves(more[word / 2], word % 2);
      } else {
        const Words bytes = shift_down(codes[word / 2], 8 * (word % 2));
        low = bytes & 0x000f000f;
        high = bytes & 0x00f000f0;
      }
      if constexpr (kBits == 5) {
        const Words bits = moved_to_bit_4(fifth_bit(channel_of_word(word)));
        low |= bits & 0x00100010;
        high |= bits & 0x01000100;
      }
    }

    /// Below 8 bits, the levels as bytes, four channels to a word. Those of a rotated format are less `kZero`.
    template <int kZero>
    KVSTORE_INLINE void to_bytes(Words (&out)[kQuadWords]) const {
      KVSTORE_UNROLL
      for (int word = 0; word < kQuadWords; ++word) {
        out[word] = shift_down(codes[word % 4], word / 4 * 4) & 0x0f0f0f0f;
        if constexpr (is_rotated(kFormat)) out[word] = look_up(load_table(kLevels<kFormat, kZero>.data()), out[word]);
        if constexpr (kBits == 5) out[word] |= moved_to_bit_4(word) & 0x10101010;
      }
    }

    /// Transposes the bytes of every four lanes, so that a lane has one byte of four rows.
    KVSTORE_INLINE void turn_quads() {
      static constexpr uint8_t kPlaces[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
      for (Words& word : codes) word = look_up(word, load_table(kPlaces));
      if constexpr (kBits == 5) more[0] = look_up(more[0], load_table(kPlaces));
    }

    KVSTORE_INLINE void flip(Words bits) {
      for (Words& word : codes) word ^= bits;
      if constexpr (kBits == 5) more[0] ^= bits;
    }

    KVSTORE_INLINE Words moved_to_bit_4(int fifth) const {
      return fifth < 4 ? shift_up(more[0], 4 - fifth) : shift_down(more[0], fifth - 4);
    }
  };

  KVSTORE_INLINE void load_group(int64_t t, int64_t group, Columns& out) const {
    // A read of fewer than 16 bytes must stay within the row. It ends with the group where it cannot start with it.
    constexpr int kWords = lesser(code_bytes(kBits) / 4, 4);
    if (kWords == 4 || (kWords == 2 && group + 1 < layout.groups)) {
      load_columns(reloaded(rows + t), codes_at(group), out.codes);
    } else {
      load_columns(reloaded(rows + t), codes_at(group + 1) - 16, out.codes);
      for (int word = 0; word < kWords; ++word) out.codes[word] = out.codes[word + 4 - kWords];
    }
    expand_nibbles<kBits>(out.codes);
    if constexpr (kBits == 8) load_columns(reloaded(rows + t), codes_at(group) + 16, out.more);
    if constexpr (kBits == 5) load_columns(reloaded(rows + t), layout.fifth_bits + 4 * group, out.more);
  }
};

/// How many rows of scales a TileCodec writes.
KVSTORE_INLINE int scale_count(const RowLayout& layout) { return round_up(layout.fifth_bits / 2, 2); }

}  // namespace
}  // namespace kvstore::cpu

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

/// Calls `run(std::integral_constant<Format, format>)`. Rows of `rot4` keys unpack as its values do.
template <class Run>
KVSTORE_INLINE void with_format(Format format, const Run& run) {
  switch (format) {
    case Format::kF32:
      return run(std::integral_constant<Format, Format::kF32>{});
    case Format::kF16:
      return run(std::integral_constant<Format, Format::kF16>{});
    case Format::kBf16:
      return run(std::integral_constant<Format, Format::kBf16>{});
    case Format::kQ8_0:
      return run(std::integral_constant<Format, Format::kQ8_0>{});
    case Format::kQ5_1:
      return run(std::integral_constant<Format, Format::kQ5_1>{});
    case Format::kQ5_0:
      return run(std::integral_constant<Format, Format::kQ5_0>{});
    case Format::kQ4_1:
      return run(std::integral_constant<Format, Format::kQ4_1>{});
    case Format::kQ4_0:
      return run(std::integral_constant<Format, Format::kQ4_0>{});
    default:
      return run(std::integral_constant<Format, Format::kRot4Values>{});
  }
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

struct CodeTables {
  uint8_t rot4_levels[32];
  // For each channel in the low half of a group: the bytes with its fifth bit in two rows' words that lie together,
  // and how far that bit is below its place in a level. The channel half a group further has the bit four above.
  int32_t fifth_bit_bytes[kGroup / 2];
  int32_t fifth_bit_shifts[kGroup / 2];
};

constexpr CodeTables kCodeTables = [] {
  CodeTables tables{};
  for (int i = 0; i < 32; ++i) tables.rot4_levels[i] = static_cast<uint8_t>(rot4_level(i % 16));
  for (int c = 0; c < kGroup / 2; ++c) {
    tables.fifth_bit_bytes[c] = fifth_bit(c) / 8 * 0x00010001 + 0x00040000;
    tables.fifth_bit_shifts[c] = 4 - fifth_bit(c) % 8;
  }
  return tables;
}();

/// A tile's rows in one format, with their scales and minimums as floats.
template <Format kFormat>
struct TileCodec {
  /// Four bits in the high half of a byte are masked and not shifted, which leaves them this much too large.
  static constexpr int kHighFactor = code_bits(kFormat) < 8 && !is_rotated(kFormat) ? 16 : 1;

  const uint8_t* const* rows;
  RowLayout layout;
  float* scales;  // [scale_count(layout), kTile]: each group's scale, then each group's minimum

  void unpack_scales() const {
    if constexpr (is_quantized(kFormat)) {
      const int count = layout.fifth_bits / 2;
      for (int t = 0; t < kTile; t += kLanes) {
        for (int first = 0; first < count; first += 8) {
          Words columns[4];
          load_columns(reloaded(rows + t), 2 * first, columns);
          KVSTORE_UNROLL
          for (int i = 0; i < 4; ++i) {
            if (first + 2 * i >= count) break;
            float* out = scales + (first + 2 * i) * kTile + t;
            store(out, is_rotated(kFormat) ? as_floats(shift_up(columns[i], 16)) : low_f16(columns[i]));
            store(out + kTile,
                  is_rotated(kFormat) ? as_floats(columns[i] & ~0xffff) : low_f16(shift_down(columns[i], 16)));
          }
        }
      }
    }
  }

  KVSTORE_INLINE int64_t codes_at(int64_t group) const {
    return layout.codes + group * (kFormat == Format::kQ8_0 ? 32 : 16);
  }

  /// What is added to `scale` times a level. NaN where the scale is.
  KVSTORE_INLINE Vec minimums(int64_t group, int64_t t, Vec scale) const {
    return has_minimum(kFormat) ? fma(scale, Vec{}, load(scales + (layout.groups + group) * kTile + t))
                                : scale * static_cast<float>(-zero_level(kFormat));
  }

  /// The levels in the two halves of the low byte of every 16 bits, without fifth bits. See kHighFactor.
  KVSTORE_INLINE static void split_codes(Words bytes, Words& low, Words& high) {
    if constexpr (is_rotated(kFormat)) {
      low = look_up_halves(kCodeTables.rot4_levels, bytes);
      high = look_up_halves(kCodeTables.rot4_levels, shift_down(bytes, 4));
    } else {
      low = bytes & 0x000f000f;
      high = bytes & 0x00f000f0;
    }
  }

  /// `bits` has them in their places, among others.
  KVSTORE_INLINE static void add_fifth_bits(Words bits, Words& low, Words& high) {
    low |= bits & 0x00100010;
    high |= bits & 0x01000100;
  }

  /// The levels of rows `t` and `other` as pairs of int16, from a group's channel `lane` on and half a group further.
  KVSTORE_INLINE void load_channels(int64_t t, int64_t other, int64_t group, int64_t lane, Words (&levels)[2]) const {
    const int64_t at = codes_at(group) + lane;
    levels[0] = load_byte_pairs(rows[t] + at, rows[other] + at);
    if constexpr (kFormat == Format::kQ8_0) {
      levels[1] = load_byte_pairs(rows[t] + at + 16, rows[other] + at + 16);
    } else {
      split_codes(levels[0], levels[0], levels[1]);
    }
    if constexpr (code_bits(kFormat) == 5) {
      const int64_t word = layout.fifth_bits + 4 * group;
      const Words both =
          alternate(splat(read_as<int32_t>(rows[t] + word)), splat(read_as<int32_t>(rows[other] + word)));
      const Words bytes = look_up(both, load(kCodeTables.fifth_bit_bytes + lane));
      add_fifth_bits(bytes << load(kCodeTables.fifth_bit_shifts + lane), levels[0], levels[1]);
    }
  }

  /// The values of row `t`, from a group's channel `lane` on and half a group further.
  KVSTORE_INLINE void load_values(int64_t t, int64_t group, int64_t lane, Vec (&values)[2]) const {
    if constexpr (is_quantized(kFormat)) {
      const float scale = scales[group * kTile + t];
      const float minimum = has_minimum(kFormat) ? scales[(layout.groups + group) * kTile + t]
                                                 : scale * static_cast<float>(-zero_level(kFormat));
      Words levels[2];
      load_channels(t, t, group, lane, levels);
      values[0] = fma(to_floats(levels[0] & 0xffff), splat(scale), splat(minimum));
      values[1] = fma(to_floats(levels[1] & 0xffff), splat(scale / kHighFactor), splat(minimum));
    } else {
      for (int half = 0; half < 2; ++half)
        values[half] = load_floats<kFormat>(rows[t], group * kGroup + half * kGroup / 2 + lane);
    }
  }

  /// One group of the kLanes rows from some key on, still packed, a row a lane.
  struct Columns {
    Words codes[4];
    Words more[4];  // the rest of 8-bit codes, or fifth bits

    /// Levels as pairs of int16: `low` from `channel_of_word(word)` on, for one of 8 words, and `high` half a group
    /// further.
    KVSTORE_INLINE void levels(int word, Words& low, Words& high) const {
      if constexpr (kFormat == Format::kQ8_0) {
        low = byte_of_halves(codes[word / 2], word % 2);
        high = byte_of_halves(more[word / 2], word % 2);
      } else {
        split_codes(shift_down(codes[word / 2], 8 * (word % 2)), low, high);
      }
      if constexpr (code_bits(kFormat) == 5) {
        const int bit = fifth_bit(channel_of_word(word));
        add_fifth_bits(bit < 4 ? shift_up(more[0], 4 - bit) : shift_down(more[0], bit - 4), low, high);
      }
    }
  };

  KVSTORE_INLINE void load_group(int64_t t, int64_t group, Columns& out) const {
    load_columns(reloaded(rows + t), codes_at(group), out.codes);
    if constexpr (kFormat == Format::kQ8_0) load_columns(reloaded(rows + t), codes_at(group) + 16, out.more);
    if constexpr (code_bits(kFormat) == 5) load_columns(reloaded(rows + t), layout.fifth_bits + 4 * group, out.more);
  }
};

/// How many rows of scales a TileCodec writes.
KVSTORE_INLINE int scale_count(const RowLayout& layout) { return round_up(layout.fifth_bits / 2, 2); }

}  // namespace
}  // namespace kvstore::cpu

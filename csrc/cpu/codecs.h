// Each format's stored bytes, unpacked in registers.
#pragma once

#include "cpu/tiles.h"
#include "cpu/vectors.h"

namespace kvstore::cpu {
namespace {

/// Rows unpack in pairs of vectors that lie half a group apart, as the two halves of a byte do.
constexpr int kPairsPerGroup = kGroup / 2 / kLanes;
KVSTORE_INLINE constexpr int pair_channel(int pair) {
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

struct CodeTables {
  uint8_t rot4_levels[16];
  float rot4_values[16];
  float q4_0_values[16];
  float q4_1_values[16];
  int32_t fifth_bit_masks[kGroup];
};

constexpr CodeTables kCodeTables = [] {
  CodeTables tables{};
  for (int code = 0; code < 16; ++code) {
    tables.rot4_levels[code] = static_cast<uint8_t>(rot4_level(code));
    tables.rot4_values[code] = static_cast<float>(rot4_level(code) - zero_level(Format::kRot4Values));
    tables.q4_0_values[code] = static_cast<float>(code - zero_level(Format::kQ4_0));
    tables.q4_1_values[code] = static_cast<float>(code);
  }
  for (int c = 0; c < kGroup; ++c) tables.fifth_bit_masks[c] = static_cast<int32_t>(1u << fifth_bit(c));
  return tables;
}();

/// A tile's rows in one format, with their scales and minimums as floats.
template <Format kFormat>
struct TileCodec {
  /// Bytes that one pair of vectors comes from, rounded up to cache lines.
  static constexpr int kPairBytes = 2 * kLanes * (is_quantized(kFormat) ? 1 : element_bytes(dtype_of(kFormat)));

  const uint8_t* const* rows;
  RowLayout layout;
  float* scales;  // [scale_count(layout), kTile]: each group's scale, then each group's minimum

  void unpack_scales() const {
    if constexpr (is_quantized(kFormat)) {
      const int count = layout.fifth_bits / 2;
      for (int t = 0; t < kTile; t += kLanes) {
        for (int first = 0; first < count; first += 8) {
          Words columns[4];
          load_columns(rows + t, 2 * first, columns);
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

  /// The values of row `t` at `channel` and half a group further.
  KVSTORE_INLINE void load_pair(int64_t t, int64_t group, int64_t lane, Vec& low, Vec& high) const {
    const uint8_t* row = rows[t];
    if constexpr (!is_quantized(kFormat)) {
      low = load_floats<kFormat>(row, group * kGroup + lane);
      high = load_floats<kFormat>(row, group * kGroup + lane + kGroup / 2);
    } else {
      const Vec scale = splat(scales[group * kTile + t]);
      Vec minimum = scale * static_cast<float>(-zero_level(kFormat));
      if constexpr (has_minimum(kFormat)) minimum = splat(scales[(layout.groups + group) * kTile + t]);
      const uint8_t* codes = row + layout.codes + group * (kFormat == Format::kQ8_0 ? 32 : 16) + lane;
      const Words bytes = load_bytes(codes);
#ifdef KVSTORE_FLOAT_TABLES
      if constexpr (code_bits(kFormat) == 4) {
        const Vec table = has_minimum(kFormat)
                              ? fma(load(kCodeTables.q4_1_values), scale, minimum)
                              : scale * load(is_rotated(kFormat) ? kCodeTables.rot4_values : kCodeTables.q4_0_values);
        low = look_up_floats(table, bytes);
        high = look_up_floats(table, shift_down(bytes, 4));
        return;
      }
#endif
      Words levels[2] = {bytes & 15, shift_down(bytes, 4)};
      for (int half = 0; half < 2; ++half) {
        if constexpr (kFormat == Format::kQ8_0) levels[half] = load_bytes(codes + 16 * half);
        if constexpr (is_rotated(kFormat)) levels[half] = look_up(load_table(kCodeTables.rot4_levels), levels[half]);
        if constexpr (code_bits(kFormat) == 5) {
          const Words fifth = read_as<int32_t>(row + layout.fifth_bits + 4 * group) &
                              load(kCodeTables.fifth_bit_masks + 16 * half + lane);
          levels[half] = fifth == 0 ? levels[half] : levels[half] | 16;
        }
      }
      low = fma(to_floats(levels[0]), scale, minimum);
      high = fma(to_floats(levels[1]), scale, minimum);
    }
  }

  /// One group's levels for the kLanes rows from `t` on, a row a lane. `levels[i]` has channels 4i to 4i + 3.
  KVSTORE_INLINE void load_levels(int t, int group, Words (&levels)[8]) const {
    Words columns[4];
    load_columns(rows + t, layout.codes + group * (kFormat == Format::kQ8_0 ? 32 : 16), columns);
    if constexpr (kFormat == Format::kQ8_0) {
      for (int i = 0; i < 4; ++i) levels[i] = columns[i];
      load_columns(rows + t, layout.codes + group * 32 + 16, columns);
      for (int i = 0; i < 4; ++i) levels[i + 4] = columns[i];
    } else {
      for (int i = 0; i < 4; ++i) {
        levels[i] = columns[i] & 0x0f0f0f0f;
        levels[i + 4] = shift_down(columns[i], 4) & 0x0f0f0f0f;
      }
    }
    if constexpr (is_rotated(kFormat)) {
      for (Words& level : levels) level = look_up(load_table(kCodeTables.rot4_levels), level);
    }
    if constexpr (code_bits(kFormat) == 5) {
      load_columns(rows + t, layout.fifth_bits + 4 * group, columns);
      KVSTORE_UNROLL
      for (int i = 0; i < 8; ++i)
        levels[i] |= (i < 4 ? shift_up(columns[0], 4 - i) : shift_down(columns[0], i - 4)) & 0x10101010;
    }
  }
};

/// How many rows of scales a TileCodec writes.
KVSTORE_INLINE int scale_count(const RowLayout& layout) { return round_up(layout.fifth_bits / 2, 2); }

/// A tile decoded to float32, for paths that use each row many times or must change it. `rot4` stays rotated.
class DecodedTile {
 public:
  DecodedTile(const Pool& pool, int channels)
      : pool_(pool),
        channels_(channels),
        stride_(pool.layout.padded_channels() + kLineBytes / 4),
        values_(kTile * stride_),
        scales_(scale_count(pool.layout) * kTile) {}

  float* row(int t) const { return &values_[t * stride_]; }
  int stride() const { return stride_; }
  /// As an f32 pool's rows.
  const uint8_t* const* rows() const { return rows_; }

  void decode(const TileRows& source, int count) {
    for (int t = 0; t < kTile; ++t) rows_[t] = reinterpret_cast<const uint8_t*>(row(lesser(t, count - 1)));
    if (!is_read_in_place(pool_)) return decode_unevenly(source, count);
    with_format(pool_.format, [&](auto format) {
      const TileCodec<format.value> codec{source.rows, pool_.layout, scales_.data()};
      codec.unpack_scales();
      const int groups = channels_ / kGroup;
      for (int t = 0; t < count; ++t) {
        float* out = row(t);
        for (int group = 0; group < groups; ++group) {
          for (int lane = 0; lane < kGroup / 2; lane += kLanes) {
            Vec low;
            Vec high;
            codec.load_pair(t, group, lane, low, high);
            store(out + group * kGroup + lane, low);
            store(out + group * kGroup + lane + kGroup / 2, high);
          }
        }
      }
    });
    for (int t = 0; t < count && pool_.format == Format::kRot4Keys; ++t) {
      for (int c = 0; c < channels_; c += kLanes)
        store(row(t) + c, load(row(t) + c) + load_f16(source.centres[t] + 2 * c));
    }
  }

 private:
  /// Float rows that are not whole groups, or not contiguous.
  void decode_unevenly(const TileRows& source, int count) const {
    with_format(pool_.format, [&](auto format) {
      if constexpr (!is_quantized(format.value)) {
        constexpr Dtype kDtype = dtype_of(format.value);
        const int whole = pool_.channel_bytes == element_bytes(kDtype) ? pool_.channels / kLanes * kLanes : 0;
        for (int t = 0; t < count; ++t) {
          float* out = row(t);
          for (int c = 0; c < whole; c += kLanes) store(out + c, load_floats<format.value>(source.rows[t], c));
          for (int c = whole; c < pool_.layout.padded_channels(); c += kLanes) store(out + c, Vec{});
          for (int c = whole; c < pool_.channels; ++c)
            out[c] = read_float(source.rows[t] + c * pool_.channel_bytes, kDtype);
        }
      }
    });
  }

  const Pool& pool_;
  int channels_;  // the leading ones that are wanted, in whole groups
  int stride_;    // padded, as a power of two would put a column of rows in a few cache sets
  Buffer<float> values_;
  Buffer<float> scales_;
  const uint8_t* rows_[kTile];
};

}  // namespace
}  // namespace kvstore::cpu

// A tile decoded to float32, for paths that use each row many times or must change it.
#pragma once

#include "cpu/codecs.h"

namespace kvstore::cpu {
namespace {

/// With fewer rows, decoding a quantized tile costs more than products of bf16 save.
[[maybe_unused]] constexpr int kFewestDecodedRows = 32;

/// A rotated format stays rotated.
class DecodedTile {
 public:
  DecodedTile(const Pool& pool, int channels)
      : pool_(pool),
        channels_(channels),
        stride_(pool.layout.padded_channels() + kLineBytes / 4),
        values_(kTile * stride_),
        nibbles_(code_bits(pool.format) < 4 ? kTile * channels / 2 : 0) {}

  float* row(int t) const { return &values_[t * stride_]; }
  int stride() const { return stride_; }
  /// As an f32 pool's rows.
  const uint8_t* const* rows() const { return rows_; }

  __attribute__((noinline)) void decode(const TileRows& source, int count) {
    for (int t = 0; t < kTile; ++t) rows_[t] = reinterpret_cast<const uint8_t*>(row(lesser(t, count - 1)));
    if (!has_whole_steps(pool_, kGroup)) return decode_unevenly(source, count);
    with_format(pool_.format, [&](auto format) {
      if constexpr (is_quantized(format.value)) {
        decode_codes<format.value>(source, count);
      } else {
        for (int t = 0; t < count; ++t) {
          float* out = row(t);
          for (int c = 0; c < channels_; c += kLanes) store(out + c, load_floats<format.value>(source.rows[t], c));
        }
      }
    });
  }

 private:
  template <Format kFormat>
  void decode_codes(const TileRows& source, int count) const {
    constexpr int kBits = code_bits(kFormat);
    const RowLayout layout = pool_.layout;
    const int groups = channels_ / kGroup;
    const auto for_each_row = [&](const auto& run) KVSTORE_INLINED {
      for (int first = 0; first < count; first += source.runs[first]) {
        for (int i = 0; i < source.runs[first]; ++i) run(first + i, source.rows[first] + i * layout.bytes, first);
      }
    };
    if constexpr (kBits < 4) {  // all rows first, as a load cannot take its bytes from several recent stores
      for_each_row([&](int t, const uint8_t* stored, int /*first*/) KVSTORE_INLINED {
        for (int group = 0; group < groups; ++group) {
          uint32_t words[4];
          read_nibbles<kBits>(stored, layout, group, words);
          for (int word = 0; word < 4; ++word) write_as(&nibbles_[16 * (t * groups + group) + 4 * word], words[word]);
        }
      });
    }
    for_each_row([&](int t, const uint8_t* stored, int first) KVSTORE_INLINED {
      float* out = row(t);
      for (int group = 0; group < groups; ++group) {
        const uint8_t* codes =
            kBits < 4 ? &nibbles_[16 * (t * groups + group)] : stored + layout.codes + group * code_bytes(kBits);
        const float scale = read_scale<kFormat>(stored, group);
        const float offset = has_minimum(kFormat) ? read_scale<kFormat>(stored, layout.groups + group)
                                                  : scale * -float{zero_level(kFormat)};
        decode_levels<kFormat>(stored, layout, group, codes, scale, offset, out + group * kGroup);
      }
      for (int c = 0; c < channels_ && layout.header_bytes > 0; c += kLanes)
        store(out + c, load(out + c) + load_f16(source.centres[first] + 2 * c));
    });
  }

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
  Buffer<uint8_t> nibbles_;  // [kTile, groups, 16], for the formats that store fewer
  const uint8_t* rows_[kTile];
};

}  // namespace
}  // namespace kvstore::cpu

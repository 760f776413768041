// A tile decoded to float32, for paths that use each row many times or must change it.
#pragma once

#include "cpu/codecs.h"

namespace kvstore::cpu {
namespace {

/// A rotated format stays rotated.
class DecodedTile {
 public:
  DecodedTile(const Pool& pool, int channels)
      : pool_(pool),
        channels_(channels),
        stride_(pool.layout.padded_channels() + kLineBytes / 4),
        values_(kTile * stride_),
        scales_(scale_count(pool.layout) * kTile),
        nibbles_(code_bits(pool.format) < 4 ? kTile * channels / 2 : 0) {}

  float* row(int t) const { return &values_[t * stride_]; }
  int stride() const { return stride_; }
  /// As an f32 pool's rows.
  const uint8_t* const* rows() const { return rows_; }

  void decode(const TileRows& source, int count) {
    for (int t = 0; t < kTile; ++t) rows_[t] = reinterpret_cast<const uint8_t*>(row(lesser(t, count - 1)));
    if (!is_read_in_place(pool_)) return decode_unevenly(source, count);
    with_format(pool_.format, [&](auto format) {
      if constexpr (is_quantized(format.value)) {
        decode_codes(TileCodec<format.value>{source.rows, pool_.layout, scales_.data()}, count);
      } else {
        for (int t = 0; t < count; ++t) {
          float* out = row(t);
          for (int c = 0; c < channels_; c += kLanes) store(out + c, load_floats<format.value>(source.rows[t], c));
        }
      }
    });
    for (int t = 0; t < count && pool_.centred(); ++t) {
      for (int c = 0; c < channels_; c += kLanes)
        store(row(t) + c, load(row(t) + c) + load_f16(source.centres[t] + 2 * c));
    }
  }

 private:
  template <Format kFormat>
  void decode_codes(const TileCodec<kFormat> codec, int count) const {
    const int groups = channels_ / kGroup;
    codec.unpack_scales();
    if constexpr (code_bits(kFormat) <
                  4) {  // all rows first, as a load cannot take its bytes from several recent stores
      for (int i = 0; i < count * groups; ++i) {
        uint32_t words[4];
        read_nibbles<code_bits(kFormat)>(codec.rows[i / groups], codec.layout, i % groups, words);
        for (int word = 0; word < 4; ++word) write_as(&nibbles_[16 * i + 4 * word], words[word]);
      }
    }
    for (int t = 0; t < count; ++t) {
      for (int group = 0; group < groups; ++group) {
        const uint8_t* codes =
            code_bits(kFormat) < 4 ? &nibbles_[16 * (t * groups + group)] : codec.rows[t] + codec.codes_at(group);
        codec.decode(t, group, codes, row(t) + group * kGroup);
      }
    }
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
  Buffer<float> scales_;
  Buffer<uint8_t> nibbles_;  // [kTile, groups, 16], for the formats that store fewer
  const uint8_t* rows_[kTile];
};

}  // namespace
}  // namespace kvstore::cpu

// A tile decoded to float32, for paths that use each row many times or must change it.
#pragma once

#include "cpu/codecs.h"

namespace kvstore::cpu {
namespace {

/// `rot4` stays rotated.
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
            Vec values[2];
            codec.load_values(t, group, lane, values);
            for (int half = 0; half < 2; ++half) store(out + group * kGroup + half * kGroup / 2 + lane, values[half]);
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

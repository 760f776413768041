// Whole rows in every format. These functions define the stored values for all back ends.
#pragma once

#include "core/paging.h"
#include "core/rotation.h"

namespace kvstore {

template <Dtype kDtype>
KVSTORE_INLINE void read_floats_of(const uint8_t* in, int64_t stride_bytes, int count, float* __restrict__ x) {
  if (stride_bytes == element_bytes(kDtype)) {
    for (int c = 0; c < count; ++c) x[c] = read_float(in + c * element_bytes(kDtype), kDtype);
  } else {
    for (int c = 0; c < count; ++c) x[c] = read_float(in + c * stride_bytes, kDtype);
  }
}

/// Reads `count` channels and pads them with zeros to whole groups.
KVSTORE_INLINE void read_floats(const uint8_t* in, Dtype dtype, int64_t stride_bytes, int count, float* x) {
  if (dtype == Dtype::kF32) read_floats_of<Dtype::kF32>(in, stride_bytes, count, x);
  if (dtype == Dtype::kF16) read_floats_of<Dtype::kF16>(in, stride_bytes, count, x);
  if (dtype == Dtype::kBf16) read_floats_of<Dtype::kBf16>(in, stride_bytes, count, x);
  for (int c = count; c < round_up(count, kGroup); ++c) x[c] = 0.0f;
}

template <Dtype kDtype>
KVSTORE_INLINE void write_floats_of(const float* x, int count, int64_t stride_bytes, uint8_t* __restrict__ out) {
  if (stride_bytes == element_bytes(kDtype)) {
    for (int c = 0; c < count; ++c) write_float(out + c * element_bytes(kDtype), kDtype, x[c]);
  } else {
    for (int c = 0; c < count; ++c) write_float(out + c * stride_bytes, kDtype, x[c]);
  }
}

KVSTORE_INLINE void write_floats(const float* x, int count, Dtype dtype, int64_t stride_bytes, uint8_t* out) {
  if (dtype == Dtype::kF32) write_floats_of<Dtype::kF32>(x, count, stride_bytes, out);
  if (dtype == Dtype::kF16) write_floats_of<Dtype::kF16>(x, count, stride_bytes, out);
  if (dtype == Dtype::kBf16) write_floats_of<Dtype::kBf16>(x, count, stride_bytes, out);
}

/// A key or value as stored: padded to whole groups, and in a rotated format still rotated.
KVSTORE_INLINE void decode_stored(const StoredHead& stored, int64_t key, float* x) {
  const Pool& pool = stored.pool;
  const uint8_t* row = stored.row(key);
  if (!is_quantized(pool.format)) return read_floats(row, dtype_of(pool.format), pool.channel_bytes, pool.channels, x);
  for (int group = 0; group < pool.layout.groups; ++group)
    decode_group(pool.format, row, pool.layout, group, x + group * kGroup);
  if (pool.centred()) {
    const uint8_t* centre = stored.centre(key);
    for (int c = 0; c < pool.layout.padded_channels(); ++c) x[c] += from_f16(read_as<uint16_t>(centre + 2 * c));
  }
}

/// A key or value as the user sees it, padded with zeros to whole groups.
KVSTORE_INLINE void decode_row(const StoredHead& stored, int64_t key, float* x) {
  const Pool& pool = stored.pool;
  decode_stored(stored, key, x);
  if (is_rotated(pool.format)) unrotate(x, pool.layout.padded_channels());
  for (int c = pool.channels; c < pool.layout.padded_channels(); ++c) x[c] = 0.0f;
}

struct CentreRule {
  bool keep = false;            // overwriting: the tokens that follow depend on the centres
  bool holds_first_key = true;  // false for a shard whose key 0 is not the sequence's
};

/// The first key, from `from` on, that may take part in a centre.
KVSTORE_INLINE int64_t first_centred_key(int64_t from, CentreRule rule) {
  return from == 0 && rule.holds_first_key ? 1 : from;
}

/// The mean of the finite stored keys that precede the header at `start` in its run. False if there are none.
KVSTORE_INLINE bool previous_mean(const StoredHead& stored, int64_t start, CentreRule rule, float* mean) {
  if (start % kRunTokens == 0) return false;
  const int channels = stored.pool.layout.padded_channels();
  float key_values[kMaxHeadDim];
  int count = 0;
  for (int c = 0; c < channels; ++c) mean[c] = 0.0f;
  for (int64_t key = first_centred_key(start - kHeaderTokens, rule); key < start; ++key) {
    if (!is_finite_rotated_row(stored.row(key))) continue;
    decode_stored(stored, key, key_values);
    for (int c = 0; c < channels; ++c) mean[c] += key_values[c];
    ++count;
  }
  for (int c = 0; c < channels; ++c) mean[c] /= static_cast<float>(greater(count, 1));
  return count > 0;
}

/// The first finite key under a header settles its centre: the previous header's mean or, without one, that key
/// itself. Returns whether `x`, which is rotated and finite, is now stored whole in a header.
KVSTORE_INLINE bool settle_centre(const StoredHead& stored, int64_t key, CentreRule rule, const float* x) {
  const int channels = stored.pool.layout.padded_channels();
  if (key == 0 && (rule.holds_first_key || !rule.keep)) {
    write_floats_of<Dtype::kF16>(x, channels, 2, stored.centre(0));
    if (rule.holds_first_key) return true;
  }
  if (rule.keep) return false;
  const int64_t start = key - key % kHeaderTokens;
  for (int64_t earlier = first_centred_key(start, rule); earlier < key; ++earlier) {
    if (is_finite_rotated_row(stored.row(earlier))) return false;
  }
  float mean[kMaxHeadDim];
  const bool chained = previous_mean(stored, start, rule, mean);
  uint8_t* centre = stored.pool.centre(stored.paging.slot_of(stored.seq, key), stored.head, false);
  write_floats_of<Dtype::kF16>(chained ? mean : x, channels, 2, centre);
  return !chained;
}

/// Rotates and centres `x`. False if that has settled the row, and no group is left to encode.
KVSTORE_INLINE bool prepare_rotated_row(const StoredHead& stored, int64_t key, CentreRule rule, float* x) {
  const RowLayout& layout = stored.pool.layout;
  const int channels = layout.padded_channels();
  if (!is_finite(largest_magnitude(x, channels))) {
    fill_rotated_row(kNan, layout, stored.row(key));
    return false;
  }
  for (int c = 0; c < channels; ++c) x[c] = clamped(x[c], -kLargestRotatedInput, kLargestRotatedInput);
  rotate(x, channels);
  if (!stored.pool.centred()) return true;
  if (settle_centre(stored, key, rule, x) && largest_magnitude(x, channels) <= kLargestF16) {
    fill_rotated_row(0.0f, layout, stored.row(key));
    return false;
  }
  const uint8_t* centre = stored.centre(key);
  for (int c = 0; c < channels; ++c) x[c] -= from_f16(read_as<uint16_t>(centre + 2 * c));
  return true;
}

/// Stores `x`, which is padded with zeros to whole groups, and uses it as scratch. Within a run, centred keys must
/// be stored in order.
KVSTORE_INLINE void encode_row(const StoredHead& stored, int64_t key, CentreRule rule, float* x) {
  const Pool& pool = stored.pool;
  uint8_t* row = stored.row(key);
  if (!is_quantized(pool.format)) return write_floats(x, pool.channels, dtype_of(pool.format), pool.channel_bytes, row);
  if (!is_rotated(pool.format)) {
    for (int c = pool.channels; c < pool.layout.padded_channels(); ++c) x[c] = x[pool.channels - 1];
  } else if (!prepare_rotated_row(stored, key, rule, x)) {
    return;
  }
  for (int group = 0; group < pool.layout.groups; ++group)
    encode_group(pool.format, x + group * kGroup, pool.layout, group, row);
}

}  // namespace kvstore

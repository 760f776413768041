// Rows as float32 in shared memory. A warp works on a row, and a lane on the same channel of each of its groups.
// Results equal those of core/row_codec.h and core/rotation.h to the last bit.
#pragma once

#include "cuda/codes.h"

namespace kvstore::cuda {

/// Floats from one row of a tile to the next. Lanes that each read 16 bytes of their own row meet in no bank.
KVSTORE_INLINE constexpr int float_stride(int padded_channels) { return padded_channels + 4; }

KVSTORE_DEVICE float load_float(const void* at, Dtype dtype) {
  if (dtype == Dtype::kF32) return load<float>(at);
  return dtype == Dtype::kF16 ? widen_f16(load<uint16_t>(at)) : from_bf16(load<uint16_t>(at));
}

KVSTORE_DEVICE void store_float(void* at, Dtype dtype, float x) {
  if (dtype == Dtype::kF32) {
    store(at, x);
  } else {
    store(at, dtype == Dtype::kF16 ? to_f16(x) : to_bf16(x));
  }
}

/// Zero in the padding.
KVSTORE_DEVICE float channel_of(const Rows& rows, const uint8_t* row, int channel) {
  return channel < rows.channels() ? load_float(row + channel * rows.channel_bytes(), rows.dtype) : 0.0f;
}

/// Not finite if any channel is not.
KVSTORE_DEVICE float largest_of_row(const float* x, int channels) {
  uint32_t largest = 0;
  for (int c = lane_index(); c < channels; c += kLanes) largest = greater(largest, bits_of(x[c]) & 0x7fffffffu);
  return float_of(join_lanes(largest, [](uint32_t a, uint32_t b) { return greater(a, b); }));
}

KVSTORE_DEVICE void flip_row_signs(float* x, int channels) {
  for (int c = lane_index(); c < channels; c += kLanes) x[c] = float_of(bits_of(x[c]) ^ rotation_sign(c));
}

KVSTORE_DEVICE void hadamard_row(float* x, int channels) {
  const int lane = lane_index();
  for (int c = lane; c < channels; c += kLanes) {
    float own = x[c];
#pragma unroll
    for (int stride = 1; stride < kLanes; stride *= 2) {
      const float other = shuffle(own, lane ^ stride);
      own = (lane & stride) == 0 ? own + other : other - own;
    }
    x[c] = own;
  }
  while (channels > 0) {
    const int span = rotation_span(channels);
    for (int stride = kGroup; stride < span; stride *= 2) {
      for (int c = lane; c < span; c += kLanes) {
        if ((c & stride) != 0) continue;
        const float sum = x[c] + x[c + stride];
        x[c + stride] = x[c] - x[c + stride];
        x[c] = sum;
      }
    }
    const float norm = 1.0f / sqrtf(static_cast<float>(span));
    for (int c = lane; c < span; c += kLanes) x[c] *= norm;
    x += span;
    channels -= span;
  }
}

KVSTORE_DEVICE void rotate_row(float* x, int channels) {
  flip_row_signs(x, channels);
  hadamard_row(x, channels);
}

KVSTORE_DEVICE void unrotate_row(float* x, int channels) {
  hadamard_row(x, channels);
  flip_row_signs(x, channels);
}

/// Where a key's or value's bytes are. Both are null for an absent key.
struct StoredRow {
  const uint8_t* bytes = nullptr;
  const uint8_t* centre = nullptr;  // of rotated keys
};

/// A negative `key` is absent.
KVSTORE_DEVICE StoredRow locate(const StoredHead& stored, int64_t key) {
  if (key < 0) return {};
  const Pool& pool = stored.pool;
  const Slot slot = stored.paging.slot_of(stored.seq, key);
  return {pool.row(slot, stored.head), pool.centred() ? pool.centre(slot, stored.head, key == 0) : nullptr};
}

/// One channel, as `decode_stored` gives it.
KVSTORE_DEVICE float stored_channel(const Pool& pool, StoredRow row, int channel) {
  const Format format = pool.format;
  if (!is_quantized(format))
    return channel < pool.channels ? load_float(row.bytes + channel * pool.channel_bytes, dtype_of(format)) : 0.0f;
  const RowLayout& layout = pool.layout;
  const int group = channel / kGroup;
  float x = 0.0f;
  with_quantized(format, [&](auto tag) {
    constexpr Format kFormat = decltype(tag)::value;
    x = load_float(row.bytes + 2 * group, dtype_of(kFormat)) *
        static_cast<float>(level_at<kFormat>(row.bytes, layout, channel) - zero_level(kFormat));
    if (has_minimum(kFormat)) x += widen_f16(load<uint16_t>(row.bytes + 2 * (layout.groups + group)));
  });
  return row.centre != nullptr ? x + widen_f16(load<uint16_t>(row.centre + 2 * channel)) : x;
}

/// As the user sees a row, or after the rotation of the rotated formats and of sketches.
enum class Basis : uint8_t { kPlain, kRotated };

/// Fills `x` to whole groups.
KVSTORE_DEVICE void decode_into(const Pool& pool, StoredRow row, Basis basis, float* x) {
  const int channels = pool.layout.padded_channels();
  for (int c = lane_index(); c < channels; c += kLanes)
    x[c] = row.bytes != nullptr ? stored_channel(pool, row, c) : 0.0f;
  if (row.bytes == nullptr || (is_rotated(pool.format) && basis == Basis::kRotated)) return;
  if (is_rotated(pool.format)) unrotate_row(x, channels);
  const int last = channels - kGroup + lane_index();
  if (last >= pool.channels) x[last] = 0.0f;
  if (basis == Basis::kRotated) rotate_row(x, channels);
}

/// Fills row `i` of `tile` with lane `i`'s key, for `i` below `rows`. Warps pass the same keys and take rows in turn.
KVSTORE_DEVICE void decode_tile(const StoredHead& stored, int64_t key, int rows, Basis basis, float* tile) {
  const StoredRow own = locate(stored, key);
  const int stride = float_stride(stored.pool.layout.padded_channels());
  for (int row = warp_index(); row < rows; row += warp_count()) {
    const StoredRow found{shuffle(own.bytes, row), stored.pool.centred() ? shuffle(own.centre, row) : nullptr};
    decode_into(stored.pool, found, basis, tile + row * stride);
  }
}

}  // namespace kvstore::cuda

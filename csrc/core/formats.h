// The storage formats and where the parts of a stored row lie.
#pragma once

#include "core/scalars.h"

namespace kvstore {

/// `rot4` is two formats: keys are centred, values are not.
enum class Format : uint8_t { kF32, kF16, kBf16, kQ8_0, kQ5_1, kQ5_0, kQ4_1, kQ4_0, kRot4Keys, kRot4Values };

constexpr int kGroup = 32;         // channels that share a scale
constexpr int kMaxHeadDim = 576;   // a whole number of groups
constexpr int kHeaderTokens = 32;  // tokens that share a rot4 centre or a sketch
constexpr int kRunTokens = 256;    // rot4 centres chain within a run, so runs encode independently

KVSTORE_INLINE constexpr bool is_quantized(Format format) { return format > Format::kBf16; }
KVSTORE_INLINE constexpr bool is_rotated(Format format) { return format >= Format::kRot4Keys; }
KVSTORE_INLINE constexpr bool has_minimum(Format format) { return format == Format::kQ5_1 || format == Format::kQ4_1; }

/// The element type of a float format.
KVSTORE_INLINE constexpr Dtype dtype_of(Format format) {
  return format == Format::kF32 ? Dtype::kF32 : format == Format::kF16 ? Dtype::kF16 : Dtype::kBf16;
}

KVSTORE_INLINE constexpr int code_bits(Format format) {
  if (format == Format::kQ8_0) return 8;
  return format == Format::kQ5_1 || format == Format::kQ5_0 ? 5 : 4;
}

/// Every quantized value is `scale * (level - zero_level) + minimum`, for an unsigned 8-bit level.
KVSTORE_INLINE constexpr int zero_level(Format format) {
  if (has_minimum(format)) return 0;
  return is_rotated(format) ? 127 : 1 << (code_bits(format) - 1);
}

/// Which bit of a group's word of fifth bits belongs to a channel: one shift serves four neighbouring channels.
KVSTORE_INLINE constexpr int fifth_bit(int channel) { return 8 * (channel % 4) + channel / 4; }

/// One head's token. A quantized row is: 16-bit scales, 16-bit minimums, words of fifth bits, codes, each for
/// all groups. Byte `j` of a group's 4-bit codes holds channel `j` below channel `j + 16`. Codes come last so
/// that a 16-byte read of any other part stays inside the row.
struct RowLayout {
  int groups = 0;
  int fifth_bits = 0;  // offsets in bytes
  int codes = 0;
  int bytes = 0;
  int header_bytes = 0;  // for each kHeaderTokens rows

  KVSTORE_INLINE constexpr int padded_channels() const { return groups * kGroup; }
};

KVSTORE_INLINE constexpr RowLayout row_layout(Format format, int channels) {
  RowLayout row;
  row.groups = ceil_div(channels, kGroup);
  if (!is_quantized(format)) {
    row.bytes = channels * element_bytes(dtype_of(format));
    return row;
  }
  row.fifth_bits = row.groups * (has_minimum(format) ? 4 : 2);
  row.codes = row.fifth_bits + (code_bits(format) == 5 ? 4 * row.groups : 0);
  row.bytes = row.codes + row.groups * (format == Format::kQ8_0 ? 32 : 16);
  // Two f16 vectors: the centre, and the sequence's first key.
  row.header_bytes = format == Format::kRot4Keys ? 4 * row.padded_channels() : 0;
  return row;
}

}  // namespace kvstore

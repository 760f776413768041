// What a storage format must say of itself. Each one is a `Traits` type in this folder.
#pragma once

#include "core/scalars.h"

namespace kvstore {

/// The order means nothing.
enum class Format : uint8_t { kF32, kF16, kBf16, kQ8_0, kQ5_1, kQ5_0, kQ4_1, kQ4_0, kRot4, kRot3, kRot2, kCount };

constexpr int kGroup = 32;         // channels that share a scale
constexpr int kMaxHeadDim = 576;   // a whole number of groups
constexpr int kHeaderTokens = 32;  // tokens that share a centre or a sketch
constexpr int kRunTokens = 256;    // centres chain within a run, so runs encode independently

/// A quantized value is `scale * (level - zero_level) + minimum`, where a code stands for an unsigned 8-bit level.
struct Facts {
  int bits;     // of a code, or of a float
  Dtype dtype;  // of a float, or of a scale
  bool quantized = false;
  int zero_level = 0;
  bool has_minimum = false;
  bool rotated = false;  // and keys are centred
};

/// Has `kName`, `kFacts`, and `holds(x)`: whether a finite group lies within its range, which covers that of f16.
/// A quantized format also has `level(code)`, and `encode(x, layout, group, row)` for one group.
/// Encoders need float32 without fused multiply-add: -ffp-contract=off (host) or -fmad=false (device).
template <Format kFormat>
struct Traits;

/// One head's token. A quantized row is: 16-bit scales, 16-bit minimums, words of fifth bits, codes, each for all
/// groups. Codes come last, and a row has at least 16 bytes, so that a 16-byte read of another part stays inside it.
struct RowLayout {
  int groups = 0;
  int fifth_bits = 0;  // offsets in bytes
  int codes = 0;
  int bytes = 0;
  int header_bytes = 0;  // for each kHeaderTokens rows

  KVSTORE_INLINE constexpr int padded_channels() const { return groups * kGroup; }
};

}  // namespace kvstore

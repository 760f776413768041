// Adds a tile's values. Channels fill the large side of each product, and the rows of two sets the small one.
//
// In lane `4g + t`, `totals[set / 2][i][2 * half + set % 2]` is of row `t` of the set, and of `channel_of_total`.
#pragma once

#include "cuda/lean/scores.h"

namespace kvstore::cuda::lean {

template <int kChannels, int kSets>
using Totals = float[(kSets + 1) / 2][kChannels / 16][4];

// The bits 0x00 to 0xff, read as bf16, are exactly that number times 2^-133. So one multiply-add turns two bytes into
// two values, given a raised scale. The largest scale, about 2^52, has room for that, and float32 for totals so small.
constexpr float kScaleRaise = 0x1p72f;
constexpr float kTotalRaise = 0x1p61f;

/// Of each 128 quantized channels a lane has two neighbouring words of one group; of 64, one word.
template <int kChannels>
struct LaneWords {
  static constexpr int kCount = kChannels == 64 ? 1 : 2;

  KVSTORE_DEVICE static int group(int slice) { return 4 * slice + fragment_row() * kCount / 4; }
  KVSTORE_DEVICE static int first() { return fragment_row() * kCount % 4; }
};

template <int kChannels>
KVSTORE_DEVICE int channel_of_total(const Facts& facts, int i, int half) {
  using Own = LaneWords<kChannels>;
  if (facts.quantized)
    return kGroup * Own::group(i / 8) + channel_of_level(facts.rotated, Own::first() + i / 4 % 2, half, i % 4);
  if (facts.dtype == Dtype::kF32) return kGroup * (i / 2) + 4 * fragment_row() + 2 * (i % 2) + half;
  return 16 * i + 8 * half + fragment_row();
}

/// Byte `i` of `a` below byte `i` of `b`, each in 16 bits.
template <Format kFormat>
KVSTORE_DEVICE uint32_t pair_of_bytes(uint32_t a, uint32_t b, int i) {
  // Below 128, a byte's repeated top bit is a zero.
  if constexpr (zero_byte(kFormat) < 128) return permute(a, b, 0x8480 + 0x0101 * i);
  const uint32_t both = permute(a, b, i < 2 ? 0x5410 : 0x7632);
  return i % 2 == 0 ? both & 0x00ff00ffu : permute(both, 0, 0x4341);
}

/// Adds 16 values. A lane decodes those of keys `4t` to `4t + 3`, in pairs that lie two apart.
template <Format kFormat, int kChannels, int kPairs>
KVSTORE_DEVICE void add_codes(const uint8_t* values, const uint32_t (&weights)[kPairs][2],
                              float (&totals)[kPairs][kChannels / 16][4]) {
  using Own = LaneWords<kChannels>;
  constexpr RowLayout kLayout = row_layout(kFormat, kChannels, Side::kValues);
  constexpr uint32_t kMinusZeroByte = (0x8000u | zero_byte(kFormat)) * 0x10001u;
  values += 4 * fragment_pair() * kLayout.bytes;
#pragma unroll
  for (int slice = 0; slice < ceil_div(kChannels, 128); ++slice) {
    const int group = Own::group(slice);
    const auto of_pair = [&](int j, int index, float raise) {
      const auto of_key = [&](int key) {
        return widen_half<dtype_of(kFormat)>(load<uint16_t>(values + key * kLayout.bytes + 2 * index), 0) * raise;
      };
      return pack_pair<Dtype::kBf16>(of_key(j), of_key(j + 2));
    };
    Levels levels[4][Own::kCount];
#pragma unroll
    for (int key = 0; key < 4; ++key)
      load_levels<kFormat, kChannels>(values + key * kLayout.bytes, group, Own::first(), levels[key]);
    uint32_t scales[2];
    uint32_t offsets[2];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      scales[j] = of_pair(j, group, kScaleRaise);
      offsets[j] = has_minimum(kFormat) ? of_pair(j, kLayout.groups + group, 1.0f / kTotalRaise)
                                        : multiply_add_pairs(kMinusZeroByte, scales[j], 0);
    }
#pragma unroll
    for (int i = 0; i < 4 * Own::kCount; ++i) {
      uint32_t a[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int j = e / 2;
        const uint32_t bytes =
            pair_of_bytes<kFormat>(levels[j][i / 4].halves[e % 2], levels[j + 2][i / 4].halves[e % 2], i % 4);
        a[e] = multiply_add_pairs(bytes, scales[j], offsets[j]);
      }
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair)
        multiply_add<Dtype::kBf16>(totals[pair][8 * slice + i], a, weights[pair][0], weights[pair][1]);
    }
  }
}

template <Dtype kType, int kChannels, int kPairs>
KVSTORE_DEVICE void add_halves(const uint8_t* values, const uint32_t (&weights)[kPairs][2],
                               float (&totals)[kPairs][kChannels / 16][4]) {
  const int lane = lane_index();
  values += ((lane & 7) + 8 * (lane >> 4)) * padded(2 * kChannels) + 16 * ((lane >> 3) & 1);
#pragma unroll
  for (int i = 0; i < kChannels / 16; ++i) {
    uint32_t a[4];
    load_matrices<true>(a, values + 32 * i);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair)
      multiply_add<kType>(totals[pair][i], a, weights[pair][0], weights[pair][1]);
  }
}

template <int kChannels, int kSets>
KVSTORE_DEVICE void add_f32(const uint8_t* values, const Scores<kSets>& weights, Totals<kChannels, kSets>& totals) {
  values += 16 * fragment_row();
#pragma unroll 1
  for (int row = 0; row < kTile; ++row, values += padded(4 * kChannels)) {
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const float* own = weights[set];
      const float weight = shuffle(row < 16 ? (row < 8 ? own[0] : own[1]) : (row < 24 ? own[2] : own[3]),
                                   4 * (row % 8) + fragment_pair());
#pragma unroll
      for (int group = 0; group < kChannels / kGroup; ++group) {
        const auto four = load<FourFloats>(values + 4 * kGroup * group);
#pragma unroll
        for (int c = 0; c < 4; ++c) {
          float& total = totals[set / 2][2 * group + c / 2][2 * (c % 2) + set % 2];
          total = fmaf(weight, four.x[c], total);
        }
      }
    }
  }
}

template <Format kFormat, int kChannels, int kSets>
KVSTORE_DEVICE void add_values(const uint8_t* values, const Scores<kSets>& weights, Totals<kChannels, kSets>& totals) {
  constexpr RowLayout kLayout = row_layout(kFormat, kChannels, Side::kValues);
  constexpr Dtype kType = kFormat == Format::kF16 ? Dtype::kF16 : Dtype::kBf16;
  constexpr int kPairs = (kSets + 1) / 2;
  if constexpr (kFormat == Format::kF32) {
    add_f32<kChannels>(values, weights, totals);
  } else {
#pragma unroll(kSets == 1 ? 2 : 1)
    for (int m = 0; m < 2; ++m) {
      uint32_t b[kPairs][2];
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        const auto of_set = [&](int set) {
          return set >= kSets ? 0.0f : m == 0 ? weights[set][i % 2] : weights[set][2 + i % 2];
        };
        b[i / 2][i % 2] = transpose_pairs(pack_pair<kType>(of_set(i / 2 * 2), of_set(i / 2 * 2 + 1)));
      }
      if constexpr (is_quantized(kFormat)) {
        add_codes<kFormat, kChannels>(values + 16 * m * kLayout.bytes, b, totals);
      } else {
        add_halves<kType, kChannels>(values + 16 * m * padded(kLayout.bytes), b, totals);
      }
    }
  }
}

}  // namespace kvstore::cuda::lean

// A tile's scores. Keys fill the large side of each product, and query rows the small one.
//
// Lane `4g + t` serves row `t` of each set. Its `scores[set][2m + j]` is of key `16m + 2g + j`.
#pragma once

#include "cuda/lean/queries.h"

namespace kvstore::cuda::lean {

template <int kSets>
using Scores = float[kSets][4];

/// From a bit for each key of a tile to those of this lane's keys: bit `16m + j` is for key `16m + 2g + j`.
KVSTORE_DEVICE uint32_t own_keys(uint32_t bits) { return (bits >> (2 * fragment_row())) & 0x30003u; }

/// Sets the scores of `kHalves` times 16 rows of 16-bit floats. `own` is this lane's row for `load_matrices`. With one
/// half, the first key has its own score and the others share one.
template <Dtype kType, int kChannels, int kHalves, int kSets>
KVSTORE_DEVICE void score_halves(const Part& part, const uint8_t* own, Scores<kSets>& scores) {
  constexpr int kStride = padded(2 * kChannels);
  const uint8_t* operands = shared_at(part.operands + (lane_index() & 7) * kStride + 16 * (lane_index() >> 3));
  own += 16 * (lane_index() >> 4);
  float sums[kSets][kHalves][4] = {};
#pragma unroll 4
  for (int at = 0; at < 2 * kChannels; at += 2 * kGroup) {
    uint32_t b[kSets][4];
#pragma unroll
    for (int set = 0; set < kSets; ++set) load_matrices<false>(b[set], operands + 8 * set * kStride + at);
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      const int m = i % kHalves;
      const int step = i / kHalves;
      uint32_t a[4];
      load_matrices<false>(a, own + 16 * m * kStride + at + 32 * step);
#pragma unroll
      for (int set = 0; set < kSets; ++set)
        multiply_add<kType>(sums[set][m], a, b[set][2 * step], b[set][2 * step + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kSets; ++i) {
    const int key = kHalves == 2 ? i % 4 : lesser(i % 4, 1);
    const float* terms = sums[i / 4][key / 2] + 2 * (key % 2);
    scores[i / 4][i % 4] = (terms[0] + terms[1]) * board().factors[kSetRows * (i / 4) + fragment_pair()];
  }
}

/// Float32 keys are four times the bytes of 8-bit ones, which leaves time to do without the tensor cores.
template <int kChannels, int kSets>
KVSTORE_DEVICE void score_f32(const Part& part, const uint8_t* keys, Scores<kSets>& scores) {
  constexpr int kQueryStride = 2 * padded(2 * kChannels);
  const uint8_t* queries = shared_at(part.operands + fragment_pair() * kQueryStride);
  keys += fragment_row() * padded(4 * kChannels);
#pragma unroll 1
  for (int at = 0; at < 4 * kChannels; at += 16) {
#pragma unroll
    for (int i = 0; i < 4 * kSets; ++i) {
      const auto query = load<FourFloats>(queries + i / 4 * kSetRows * kQueryStride + at);
      const auto key = load<FourFloats>(keys + 8 * (i % 4) * padded(4 * kChannels) + at);
      scores[i / 4][i % 4] +=
          fmaf(query.x[0], key.x[0], fmaf(query.x[1], key.x[1], fmaf(query.x[2], key.x[2], query.x[3] * key.x[3])));
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kSets; ++i) scores[i / 4][i % 4] *= board().factors[kSetRows * (i / 4) + fragment_pair()];
}

/// Adds the products of quantized keys with one `term` of whole numbers, a group of channels an instruction.
template <Format kFormat, int kChannels, int kSets>
KVSTORE_DEVICE void score_codes(const Part& part, const uint8_t* keys, int term, Scores<kSets>& scores) {
  constexpr RowLayout kLayout = row_layout(kFormat, kChannels, Side::kKeys);
  constexpr int kRows = kSets * kSetRows;
  const int t = fragment_pair();
  const uint8_t* wholes =
      shared_at(part.wholes + (2 * kRows * term + (lane_index() & 7)) * padded(kChannels) + 16 * (lane_index() >> 3));
  const uint32_t* group_sums = shared_at<uint32_t>(part.sums) + (kRows * term + t) * kLayout.groups;
  // Hoisted out of the loop over the terms, the unpacked keys would not fit the registers.
  keys += 2 * fragment_row() * kLayout.bytes + term * opaque_zero();
  Scores<kSets> totals = {};
#pragma unroll(kSets == 1 ? 2 : 1)
  for (int first = 0; first < kLayout.groups; first += 2) {
    uint32_t b[kSets][4];
    Words<2> sums[kSets];
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      load_matrices<false>(b[set], wholes + 8 * set * padded(kChannels) + kGroup * first);
      sums[set] = load<Words<2>>(group_sums + kSetRows * set * kLayout.groups + first);
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int m = index / 2;
      const int half = index % 2;
      uint32_t a[4];
      float scales[2];
      float minimums[2] = {};
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint8_t* row = keys + (16 * m + j) * kLayout.bytes;
        Levels levels[1];
        load_levels<kFormat, kChannels>(row, first + half, t, levels);
        a[j] = levels[0].halves[0];
        a[j + 2] = levels[0].halves[1];
        scales[j] = widen_half<dtype_of(kFormat)>(load<uint32_t>(row + 2 * first), half);
        if (has_minimum(kFormat))
          minimums[j] = widen_half<Dtype::kF16>(load<uint32_t>(row + 2 * (kLayout.groups + first)), half);
      }
#pragma unroll
      for (int set = 0; set < kSets; ++set) {
        const int offset = has_minimum(kFormat) ? 0 : static_cast<int>(sums[set].x[half]);
        int c[4] = {};
        multiply_add_bytes(c, a, b[set][2 * half], b[set][2 * half + 1]);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          float& total = totals[set][2 * m + j];
          total = fmaf(static_cast<float>(256 * c[2 * j] + c[2 * j + 1] + offset), scales[j], total);
          if (has_minimum(kFormat)) total = fmaf(float_of(sums[set].x[half]), minimums[j], total);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kSets; ++i)
    scores[i / 4][i % 4] =
        fmaf(totals[i / 4][i % 4], board().steps[term][kSetRows * (i / 4) + t], scores[i / 4][i % 4]);
}

/// `scores` start as zeros.
template <Format kFormat, int kChannels, int kSets>
KVSTORE_DEVICE void score(const Part& part, const uint8_t* keys, bool listed, bool holds_key_zero, int terms,
                          Scores<kSets>& scores) {
  constexpr RowLayout kLayout = row_layout(kFormat, kChannels, Side::kKeys);
  const int own_row = lane_index() & 15;
  if constexpr (is_quantized(kFormat)) {
    if constexpr (is_rotated(kFormat)) {
      const uint8_t* centres = keys + kTile * kLayout.bytes;
      if (listed) {
        score_halves<Dtype::kF16, kChannels, 2>(part, centres + own_row * padded(2 * kChannels), scores);
      } else {
        score_halves<Dtype::kF16, kChannels, 1>(part, centres + (holds_key_zero && own_row == 0 ? 2 * kChannels : 0),
                                                scores);
      }
    }
    int term = 0;
#pragma unroll 1
    do {
      score_codes<kFormat, kChannels>(part, keys, term, scores);
    } while (++term < terms);
  } else if constexpr (kFormat == Format::kF32) {
    score_f32<kChannels>(part, keys, scores);
  } else {
    score_halves<dtype_of(kFormat), kChannels, 2>(part, keys + own_row * padded(kLayout.bytes), scores);
  }
}

}  // namespace kvstore::cuda::lean

// A warp's two products for a staged tile, on tensor cores. Query rows come in `kRowTiles` sets of 16.
//
// Scores and totals are C fragments of 8 keys or channels each (see `multiply_add`), so that scores, once they are
// weights, are already laid out as the next product's A.
#pragma once

#include "cuda/staging.h"
#include "cuda/unpack.h"

namespace kvstore::cuda {

template <int kRowTiles>
using Scores = float[kRowTiles][kTile / 8][4];

struct StagedQueries {
  const uint8_t* high;
  const uint8_t* low;  // null where one term is exact
  int stride;
};

/// The A fragments of one group of 16 staged rows.
struct GroupOfQueries {
  uint32_t halves[2][4];

  KVSTORE_DEVICE void read(const uint8_t* rows, int stride, int group) {
    const uint8_t* own = rows + (lane_index() & 15) * stride + 2 * kGroup * group + 16 * (lane_index() >> 4);
    load_matrices<false>(halves[0], own);
    load_matrices<false>(halves[1], own + kGroup);
  }

  template <Dtype kType>
  KVSTORE_DEVICE void add_product(float (&sums)[4], const uint32_t (&keys)[4]) const {
    multiply_add<kType>(sums, halves[0], keys[0], keys[1]);
    multiply_add<kType>(sums, halves[1], keys[2], keys[3]);
  }
};

/// The f16 vectors that a tile of rotated keys are added to. Consecutive keys share row 0, but key 0 has row 1.
struct StagedCentres {
  const uint8_t* rows = nullptr;  // null in other formats
  int stride = 0;
  bool one_each = false;
  bool has_key_zero = false;

  KVSTORE_DEVICE bool shared() const { return !one_each && !has_key_zero; }
  KVSTORE_DEVICE const uint8_t* of(int index) const {
    return rows + stride * (one_each ? index : has_key_zero && index == 0 ? 1 : 0);
  }

  /// One group of a key's centre as B fragments, in the order of quads.
  KVSTORE_DEVICE void read(int index, int group, uint32_t (&pairs)[4]) const {
    const uint8_t* own = of(index) + 2 * kGroup * group + 4 * fragment_pair();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto first = load<uint32_t>(own + 32 * i);
      const auto second = load<uint32_t>(own + 32 * i + 16);
      pairs[i] = lower_halves(first, second);
      pairs[i + 2] = upper_halves(first, second);
    }
  }
};

template <Dtype kType, int kRowTiles>
KVSTORE_DEVICE void score_floats(const uint8_t* queries, const uint8_t* keys, int stride, int groups,
                                 Scores<kRowTiles>& scores) {
  const uint8_t* own = keys + (lane_index() & 7) * stride + 16 * (lane_index() >> 3);
#pragma unroll 2
  for (int group = 0; group < groups; ++group) {
    GroupOfQueries a[kRowTiles];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) a[m].read(queries + 16 * m * stride, stride, group);
#pragma unroll
    for (int n = 0; n < kTile / 8; ++n) {
      uint32_t b[4];
      load_matrices<false>(b, own + 8 * n * stride + 2 * kGroup * group);
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) a[m].template add_product<kType>(scores[m][n], b);
    }
  }
}

template <Format kFormat, int kRowTiles>
KVSTORE_DEVICE void score_codes(const StagedQueries& queries, const uint8_t* keys, const RowLayout& layout,
                                const StagedCentres& centres, Scores<kRowTiles>& scores) {
  constexpr Dtype kType = Dtype::kF16;
  const int t = fragment_pair();
  const bool two_terms = is_rotated(kFormat) || queries.low != nullptr;
  float of_centre[kRowTiles][4] = {};
#pragma unroll 1
  for (int group = 0; group < layout.groups; ++group) {
    GroupOfQueries high[kRowTiles];
    GroupOfQueries low[kRowTiles];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      high[m].read(queries.high + 16 * m * queries.stride, queries.stride, group);
      if (two_terms) low[m].read(queries.low + 16 * m * queries.stride, queries.stride, group);
    }
    const auto add_product = [&](int m, float (&sums)[4], const uint32_t (&b)[4]) {
      high[m].template add_product<kType>(sums, b);
      if (two_terms) low[m].template add_product<kType>(sums, b);
    };
    // With every column of B the same, each lane gets its rows' products in all its places.
    float query_sums[kRowTiles][4] = {};
    uint32_t b[4] = {kOnes<kType>, kOnes<kType>, kOnes<kType>, kOnes<kType>};
    if (is_rotated(kFormat) && centres.shared()) centres.read(0, group, b);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if (has_minimum(kFormat)) add_product(m, query_sums[m], b);
      if (is_rotated(kFormat) && centres.shared()) add_product(m, of_centre[m], b);
    }
#pragma unroll
    for (int n = 0; n < kTile / 8; ++n) {
      const uint8_t* row = keys + (8 * n + fragment_row()) * layout.bytes;
      unpack_quads<kFormat, kType>(layout, group, {row, t}, {row, t + 4}, b);
      const uint8_t* columns = keys + (8 * n + 2 * t) * layout.bytes;
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        float steps[4] = {};
        add_product(m, steps, b);
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const uint8_t* column = columns + e % 2 * layout.bytes;
          float& score = scores[m][n][e];
          score = fmaf(steps[e], scale_of<kFormat>(column, group), score);
          if (has_minimum(kFormat)) score = fmaf(query_sums[m][e], minimum_of(column, layout, group), score);
        }
      }
    }
    if (is_rotated(kFormat) && !centres.shared()) {
#pragma unroll
      for (int n = 0; n < kTile / 8; ++n) {
        centres.read(8 * n + fragment_row(), group, b);
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) add_product(m, scores[m][n], b);
      }
    }
  }
  if constexpr (is_rotated(kFormat)) {
#pragma unroll
    for (int i = 0; i < kRowTiles * 16; ++i) scores[i / 16][i / 4 % 4][i % 4] += of_centre[i / 16][i % 4 / 2 * 2];
  }
}

template <int kRowTiles, int kGroups>
using Totals = float[kRowTiles][kGroups][4][4];

/// The A fragment of the tile's keys `16 * half` on. `factors` go with the lane's four of them.
template <Dtype kType>
KVSTORE_DEVICE void pack_weights(const float (&weights)[kTile / 8][4], int half, const float (&factors)[4],
                                 uint32_t (&a)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = &weights[2 * half + i / 2][i % 2 * 2];
    a[i] = pack_pair<kType>(pair[0] * factors[i / 2 * 2], pair[1] * factors[i / 2 * 2 + 1]);
  }
}

/// Column `c` of a group's fragment `i` is its channel `8i + c`.
template <Dtype kType, int kRowTiles, int kGroups>
KVSTORE_DEVICE void add_floats(const Scores<kRowTiles>& weights, const uint8_t* values, int stride, int groups,
                               Totals<kRowTiles, kGroups>& totals) {
  const uint8_t* own = values + (lane_index() & 15) * stride + 16 * (lane_index() >> 4);
  uint32_t a[2][kRowTiles][4];
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) pack_weights<kType>(weights[i / 2], i % 2, {1, 1, 1, 1}, a[i % 2][i / 2]);
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (group >= groups) break;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2;
      const int fragment = i % 2 * 2;
      uint32_t b[4];
      load_matrices<true>(b, own + 16 * half * stride + 2 * kGroup * group + 16 * fragment);
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        multiply_add<kType>(totals[m][group][fragment], a[half][m], b[0], b[1]);
        multiply_add<kType>(totals[m][group][fragment + 1], a[half][m], b[2], b[3]);
      }
    }
  }
}

/// The lane's `i`th key among the 16 from `16 * half` on.
KVSTORE_DEVICE int key_of_lane(int half, int i) { return 16 * half + 2 * fragment_pair() + i % 2 + i / 2 * 8; }

/// Column `c` of a group's fragment `i` is member `i` of its quad `c`. Scales go into the weights, which are bf16
/// for its range.
template <Format kFormat, int kRowTiles, int kGroups>
KVSTORE_DEVICE void add_codes(const Scores<kRowTiles>& weights, const uint8_t* values, const RowLayout& layout,
                              int first_group, int groups, Totals<kRowTiles, kGroups>& totals) {
  constexpr Dtype kType = Dtype::kBf16;
  const int quad = fragment_row();
#pragma unroll
  for (int index = 0; index < kGroups; ++index) {
    if (index >= groups) break;
    const int group = first_group + index;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint8_t* rows[4];
      float scales[4];
      float minimums[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        rows[i] = values + key_of_lane(half, i) * layout.bytes;
        scales[i] = scale_of<kFormat>(rows[i], group);
        minimums[i] = has_minimum(kFormat) ? minimum_of(rows[i], layout, group) : 0.0f;
      }
      uint32_t b0[4];
      uint32_t b1[4];
      unpack_quads<kFormat, kType>(layout, group, {rows[0], quad}, {rows[1], quad}, b0);
      unpack_quads<kFormat, kType>(layout, group, {rows[2], quad}, {rows[3], quad}, b1);
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        uint32_t a[4];
        pack_weights<kType>(weights[m], half, scales, a);
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply_add<kType>(totals[m][index][i], a, b0[i], b1[i]);
        if (!has_minimum(kFormat)) continue;
        pack_weights<kType>(weights[m], half, minimums, a);
#pragma unroll
        for (int i = 0; i < 4; ++i) multiply_add<kType>(totals[m][index][i], a, kOnes<kType>, kOnes<kType>);
      }
    }
  }
}

/// The values of a latent rotated cache are keys, and have centres. A centre that no `present` key has may be NaN.
template <int kRowTiles, int kGroups>
KVSTORE_DEVICE void add_centres(const Scores<kRowTiles>& weights, const StagedCentres& centres, uint32_t present,
                                int first_group, int groups, Totals<kRowTiles, kGroups>& totals) {
  constexpr Dtype kType = Dtype::kF16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t a[kRowTiles][4];
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) pack_weights<kType>(weights[m], half, {1, 1, 1, 1}, a[m]);
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index) {
      if (index >= 2 * groups) break;
      // Members `index % 2` and two on are neighbouring channels.
      const int offset = 2 * (first_group * kGroup + 16 * index + 2 * fragment_row());
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = key_of_lane(half, i);
        words[i] = ((present >> key) & 1) != 0 ? load<uint32_t>(centres.of(key) + offset) : 0;
      }
#pragma unroll
      for (int m = 0; m < kRowTiles; ++m) {
        auto& group = totals[m][index / 2];
        multiply_add<kType>(group[index % 2], a[m], lower_halves(words[0], words[1]), lower_halves(words[2], words[3]));
        multiply_add<kType>(group[index % 2 + 2], a[m], upper_halves(words[0], words[1]),
                            upper_halves(words[2], words[3]));
      }
    }
  }
}

}  // namespace kvstore::cuda

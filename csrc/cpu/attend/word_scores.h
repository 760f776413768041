// Scores of keys in ggml's formats, by integer products with queries of 16 bits. Eight bits are too few where queries
// and keys have large offsets.
#pragma once

#include "cpu/codecs.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

class WordScorer {
 public:
  /// `queries` [rows, padded channels] are scaled.
  WordScorer(const Pool& pool, const float* queries, int rows)
      : pool_(pool),
        groups_(pool.layout.groups),
        rows_(rows),
        copies_(rows > kFusedRows ? 1 : kFusedCopies),
        words_(int64_t{rows} * groups_ * kGroupWords * copies_),
        terms_(int64_t{rows} * groups_),
        levels_(rows > kFusedRows ? groups_ * kGroupWords * kTile : 0),
        scales_(scale_count(pool.layout) * kTile) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t group = 0; group < groups_; ++group)
        quantize(queries + (row * groups_ + group) * kGroup, group * rows + row);
    }
  }

  /// Fills `scores` [rows, kTile] from `first_row` on, and fetches the next tile up to `share`.
  void score(const TileRows& tile, int count, int first_row, float* scores, Lookahead& ahead, float share) {
    std::fill(scores + first_row * kTile, scores + rows_ * kTile, 0.0f);
    with_format(pool_.format, [&](auto format) {
      if constexpr (is_quantized(format.value) && !is_rotated(format.value)) {
        const TileCodec<format.value> codec{tile.rows, pool_.layout, scales_.data()};
        codec.unpack_scales();
        if (rows_ > kFusedRows) return unpack(codec, ahead, rows_ > kDecodeRows ? 0.0f : share / 3);
        with_constant<kFusedRows>(rows_,
                                  [&](auto rows) { add_unpacked<rows.value>(codec, count, scores, ahead, share); });
      }
    });
    if (rows_ <= kFusedRows) return;
    auto pacer =
        ahead.pace<kSharedLines>(share, ceil_div(rows_ - first_row, kBlockRows) * (kTileVectors / kVectors) * groups_);
    for (int t = 0; t < kTile; t += kVectors * kLanes) {
      for_row_blocks<kBlockRows>(first_row, rows_, [&](auto rows, int row) {
        if (has_minimum(pool_.format)) return add_products<rows.value, true>(row, t, scores, pacer);
        add_products<rows.value, false>(row, t, scores, pacer);
      });
    }
  }

 private:
  /// Up to this many rows, keys are multiplied as they are unpacked. More share one unpacked copy.
  static constexpr int kFusedRows = 4;
  /// Those rows keep each word as a whole vector, unless a product can broadcast its own operand, as in AVX-512.
  static constexpr int kFusedCopies = kLanes == 16 ? 1 : kLanes;
  static constexpr int kGroupWords = kGroup / 2;
  static constexpr int kVectors = kBlockVectors<PairSum>;
  /// For each step of the pacer, which is the products of one group.
  static constexpr int kSharedLines = kVectors * kLanes <= 16 ? 4 : kMostPacedLines;

  /// One group of one query.
  struct Terms {
    float unit;  // the value of one integer step
    float sum;   // of the quantized channels: what a key's minimum is multiplied by
    float zero;  // what the products of the format's zero level add up to, negated
  };

  void quantize(const float* x, int64_t index) {
    const float largest = largest_magnitude(x, kGroup);
    const float unit = largest / 32767.0f;
    const float inverse = is_finite(largest) && unit >= FLT_MIN ? 1.0f / unit : 0.0f;
    int32_t steps[kGroup];
    int32_t sum = 0;
    for (int c = 0; c < kGroup; ++c) {
      constexpr float kRounder = 0x1.8p23f;
      steps[c] = static_cast<int32_t>((clamped(x[c] * inverse, -32767.0f, 32767.0f) + kRounder) - kRounder);
      sum += steps[c];
    }
    for (int word = 0; word < kGroupWords; ++word) {
      const int c = channel_of_word(word);
      const int32_t pair = (steps[c] & 0xffff) | (steps[c + 2] << 16);
      if (copies_ == 1) {
        words_[index * kGroupWords + word] = pair;
      } else {
        store(&words_[(index * kGroupWords + word) * kLanes], splat(pair));
      }
    }
    const float total = unit * static_cast<float>(sum);
    terms_[index] = {is_finite(largest) ? unit : kNan, total, total * static_cast<float>(-zero_level(pool_.format))};
  }

  /// Adds to `score` one group's share, given its integer `products`.
  template <bool kMinimum>
  KVSTORE_INLINE static Vec add_group(Vec score, Words products, const Terms& term, const float* scales,
                                      const float* minimums) {
    score = fma(fma(to_floats(products), splat(term.unit), splat(term.zero)), load(scales), score);
    return kMinimum ? fma(splat(term.sum), load(minimums), score) : score;
  }

  template <int kRows, Format kFormat>
  __attribute__((noinline)) void add_unpacked(const TileCodec<kFormat> codec, int count, float* scores,
                                              Lookahead& ahead, float share) const {
    const int64_t groups = groups_;
    constexpr int kWidth = kVectors / 2;
    constexpr bool kTwoSums =
        kRegisters == 32 || TileCodec<kFormat>::kHighFactor == 16;  // one for each half of a group
    constexpr int kSteps = ceil_div(kWidth * kLanes, 8);            // of the pacer, for each group
    auto pacer = ahead.pace<lines_for(kFormat, kWidth * kLanes * kGroup / kSteps)>(
        share, kSteps * ceil_div(count, kWidth * kLanes) * groups_);
    for (int64_t t = 0; t < count; t += kWidth * kLanes) {
      for (int64_t group = 0; group < groups; ++group) {
        const int32_t* words = &words_[group * kRows * kGroupWords * kFusedCopies];
        typename TileCodec<kFormat>::Columns columns[kWidth];
        KVSTORE_UNROLL
        for (int v = 0; v < kWidth; ++v) codec.load_group(t + v * kLanes, group, columns[v]);
        PairSum sums[kRows][kWidth][2];
        KVSTORE_UNROLL
        for (int word = 0; word < kGroupWords / 2; ++word) {
          if (word % (kGroupWords / 2 / kSteps) == 0) pacer.step();
          Words levels[kWidth][2];
          for (int v = 0; v < kWidth; ++v) columns[v].levels(word, levels[v][0], levels[v][1]);
          KVSTORE_UNROLL
          for (int i = 0; i < 2 * kRows; ++i) {
            const int32_t* at = words + (i * kGroupWords / 2 + word) * kFusedCopies;
            const Words query = kFusedCopies == 1 ? splat(*at) : load(at);
            for (int v = 0; v < kWidth; ++v) sums[i / 2][v][kTwoSums ? i % 2 : 0].add(levels[v][i % 2], query);
          }
        }
        KVSTORE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Terms& term = terms_[group * kRows + r];
          for (int v = 0; v < kWidth; ++v) {
            const Words products = sums[r][v][0].total() + (sums[r][v][1].total() >> (codec.kHighFactor == 16 ? 4 : 0));
            const float* scales = codec.scales + group * kTile + t + v * kLanes;
            float* out = scores + r * kTile + t + v * kLanes;
            store(out, add_group<has_minimum(kFormat)>(load(out), products, term, scales, scales + groups * kTile));
          }
        }
      }
    }
  }

  template <Format kFormat>
  void unpack(const TileCodec<kFormat> codec, Lookahead& ahead, float share) {
    auto pacer = ahead.pace<lines_for(kFormat, kLanes * kGroup / 2)>(share, kTileVectors * groups_);
    for (int t = 0; t < kTile; t += kLanes) {
      for (int group = 0; group < codec.layout.groups; ++group) {
        pacer.step();
        int32_t* out = &levels_[group * kGroupWords * kTile + t];
        typename TileCodec<kFormat>::Columns columns;
        codec.load_group(t, group, columns);
        KVSTORE_UNROLL
        for (int word = 0; word < kGroupWords / 2; ++word) {
          Words low;
          Words high;
          columns.levels(word, low, high);
          store(out + word * kTile, low);
          store(out + (word + kGroupWords / 2) * kTile, codec.kHighFactor == 16 ? shift_down(high, 4) : high);
        }
      }
    }
  }

  template <int kRows, bool kMinimum>
  __attribute__((noinline)) void add_products(int row, int t, float* scores, Pacer<kSharedLines>& shared_pacer) const {
    const int64_t groups = groups_;
    auto pacer = shared_pacer;
    for (int64_t group = 0; group < groups; ++group) {
      const WordMatrix queries{&words_[(group * rows_ + row) * kGroupWords], kGroupWords};
      const WordMatrix keys{&levels_[group * kGroupWords * kTile + t], kTile};
      PairSum sums[kRows][kVectors];
      pacer.step();
      multiply(queries, keys, kGroupWords, sums);
      KVSTORE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Terms& term = terms_[group * rows_ + row + r];
        KVSTORE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* out = scores + (row + r) * kTile + t + v * kLanes;
          const float* scales = &scales_[group * kTile + t + v * kLanes];
          store(out, add_group<kMinimum>(load(out), sums[r][v].total(), term, scales, scales + groups * kTile));
        }
      }
    }
    shared_pacer = pacer;
  }

  const Pool& pool_;
  int groups_;
  int rows_;
  int copies_;
  Buffer<int32_t> words_;   // [groups, rows, kGroupWords, copies]
  Buffer<Terms> terms_;     // [groups, rows]
  Buffer<int32_t> levels_;  // [groups, kGroupWords, kTile]
  Buffer<float> scales_;
};

}  // namespace
}  // namespace kvstore::cpu

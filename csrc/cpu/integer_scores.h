// Scores of quantized keys, by integer products with queries of 16 bits. Eight bits are too few where queries and
// keys have large offsets.
#pragma once

#include "cpu/codecs.h"
#include "cpu/products.h"

namespace kvstore::cpu {
namespace {

class IntegerScorer {
 public:
  /// `queries` [rows, padded channels] are scaled, and rotated if the keys are. They must outlive the scorer.
  IntegerScorer(const Pool& pool, const float* queries, int rows)
      : pool_(pool),
        groups_(pool.layout.groups),
        queries_(queries),
        rows_(rows),
        words_(int64_t{rows} * groups_ * kGroupWords),
        terms_(int64_t{rows} * groups_),
        levels_(groups_ * kGroupWords * kTile),
        scales_(scale_count(pool.layout) * kTile) {
    for (int64_t group = 0; group < int64_t{rows} * groups_; ++group) quantize(queries + group * kGroup, group);
  }

  /// Fills `scores` [rows, kTile] from `first_row` on, and fetches the next tile up to `share`.
  void score(const TileRows& tile, int count, int first_row, float* scores, Lookahead& ahead, float share) {
    with_format(pool_.format, [&](auto format) {
      if constexpr (is_quantized(format.value))
        unpack(TileCodec<format.value>{tile.rows, pool_.layout, scales_.data()}, ahead, share / 2);
    });
    if (pool_.format == Format::kRot4Keys) {
      score_centres(tile, count, first_row, scores);
    } else {
      std::fill(scores + first_row * kTile, scores + rows_ * kTile, 0.0f);
    }
    Pacer pacer = ahead.pace<kFetchLines>(
        share, ceil_div(rows_ - first_row, kBlockRows) * (kTileVectors / kVectors) * groups_ * kFetchSteps);
    for (int t = 0; t < kTile; t += kVectors * kLanes) {
      for_row_blocks<kBlockRows>(first_row, rows_, [&](auto rows, int row) {
        if (has_minimum(pool_.format)) return add_products<rows.value, true>(row, t, scores, pacer);
        add_products<rows.value, false>(row, t, scores, pacer);
      });
    }
  }

 private:
  static constexpr int kGroupWords = kGroup / 2;
  static constexpr int kVectors = kBlockVectors<PairSum>;
  static constexpr int kFetchSteps = 4;  // for each group's products
  static constexpr int kFetchLines = kLanes / 4;

  /// One group of one query.
  struct Terms {
    float unit;  // the value of one integer step
    float sum;   // of the quantized channels: what a key's minimum is multiplied by
    float zero;  // what the products of the format's zero level add up to, negated
  };

  void quantize(const float* x, int64_t group) {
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
    // Words pair channels two apart, as a mask or a shift leaves the bytes of a key's word.
    for (int word = 0; word < kGroupWords; ++word) {
      const int c = word / 2 * 4 + word % 2;
      words_[group * kGroupWords + word] = (steps[c] & 0xffff) | (steps[c + 2] << 16);
    }
    const float total = unit * static_cast<float>(sum);
    terms_[group] = {is_finite(largest) ? unit : kNan, total, total * static_cast<float>(-zero_level(pool_.format))};
  }

  template <Format kFormat>
  void unpack(const TileCodec<kFormat> codec, Lookahead& ahead, float share) {
    codec.unpack_scales();
    int32_t* out = levels_.data();
    Pacer pacer = ahead.pace<kLanes / 2>(share, kTileVectors * groups_);
    for (int t = 0; t < kTile; t += kLanes) {
      for (int group = 0; group < codec.layout.groups; ++group) {
        pacer.step<kLanes / 2>();
        Words levels[8];
        codec.load_levels(t, group, levels);
        KVSTORE_UNROLL
        for (int i = 0; i < 8; ++i) {
          using Shorts = uint16_t __attribute__((vector_size(sizeof(Words))));
          store(out + (group * kGroupWords + 2 * i) * kTile + t, levels[i] & 0x00ff00ff);
          store(out + (group * kGroupWords + 2 * i + 1) * kTile + t,
                reinterpret_cast<Words>(reinterpret_cast<Shorts>(levels[i]) >> 8));
        }
      }
    }
  }

  /// Starts each score at the query times its key's centre, in float32, as centres can be far larger than the rest.
  void score_centres(const TileRows& tile, int count, int first_row, float* scores) const {
    const int channels = groups_ * kGroup;
    for (int t = 0, end = 0; t < count; t = end) {
      const uint8_t* centre = tile.centres[t];
      end = t + kHeaderTokens <= count && tile.centres[t + kHeaderTokens - 1] == centre &&
                    std::equal(tile.centres + t, tile.centres + t + kHeaderTokens - 1, tile.centres + t + 1)
                ? t + kHeaderTokens
                : t + 1;
      while (end < count && tile.centres[end] == centre) ++end;
      for (int row = first_row; row < rows_; row += 4) {
        Vec sums[4] = {};
        for (int c = 0; c < channels; c += kLanes) {
          const Vec values = load_f16(centre + 2 * c);
          for (int r = 0; r < 4; ++r)
            sums[r] = fma(load(queries_ + lesser(row + r, rows_ - 1) * channels + c), values, sums[r]);
        }
        const Four products = sum_each(sums[0], sums[1], sums[2], sums[3]);
        for (int r = 0; r < lesser(4, rows_ - row); ++r)
          std::fill(scores + (row + r) * kTile + t, scores + (row + r) * kTile + end, products[r]);
      }
    }
  }

  template <int kRows, bool kMinimum>
  __attribute__((noinline)) void add_products(int row, int t, float* scores, Pacer& shared_pacer) const {
    const int groups = groups_;
    const WordMatrix queries = WordMatrix{words_.data(), groups * kGroupWords}.from(row, 0);
    const WordMatrix keys = WordMatrix{levels_.data(), kTile}.from(0, t);
    const Terms* terms = &terms_[int64_t{row} * groups];
    const float* scales = &scales_[t];
    Pacer pacer = shared_pacer;
    for (int group = 0; group < groups; ++group) {
      PairSum sums[kRows][kVectors];
      for (int part = 0; part < kFetchSteps; ++part) {
        const int word = group * kGroupWords + part * (kGroupWords / kFetchSteps);
        pacer.step<kFetchLines>();
        multiply(queries.from(0, word), keys.from(word, 0), kGroupWords / kFetchSteps, sums);
      }
      KVSTORE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Terms term = terms[r * groups + group];
        KVSTORE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* out = scores + (row + r) * kTile + t + v * kLanes;
          const Vec product = fma(to_floats(sums[r][v].total()), splat(term.unit), splat(term.zero));
          Vec score = fma(product, load(scales + group * kTile + v * kLanes), load(out));
          if constexpr (kMinimum)
            score = fma(splat(term.sum), load(scales + (groups + group) * kTile + v * kLanes), score);
          store(out, score);
        }
      }
    }
    shared_pacer = pacer;
  }

  const Pool& pool_;
  int groups_;
  const float* queries_;
  int rows_;
  Buffer<int32_t> words_;   // [rows, groups, kGroupWords]
  Buffer<Terms> terms_;     // [rows, groups]
  Buffer<int32_t> levels_;  // [groups, kGroupWords, kTile]
  Buffer<float> scales_;
};

}  // namespace
}  // namespace kvstore::cpu

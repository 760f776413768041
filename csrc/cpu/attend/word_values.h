// Decode on 8-bit values: weights times each group's scales become 16-bit integers, scaled anew for every tile,
// and meet the levels of two keys at a time.
#pragma once

#include "cpu/codecs.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

class WordAdder {
 public:
  /// `channels`: the leading ones to add, in whole groups.
  WordAdder(const Pool& pool, int channels)
      : pool_(pool),
        groups_(channels / kGroup),
        scales_(scale_count(pool.layout) * kTile),
        words_(groups_ * kRows * kHalf),
        offsets_(groups_ * kRows) {}

  /// totals [rows, stride] += weights [rows, kTile] times the values. Fetches the rest of the next tile.
  void add(const TileRows& stored, int count, int rows, const float* weights, float* totals, int64_t stride,
           Lookahead& ahead) {
    with_format(pool_.format, [&](auto format) {
      if constexpr (code_bits(format.value) == 8) {
        const TileCodec<format.value> codec{stored.rows, pool_.layout, scales_.data()};
        codec.unpack_scales();
        const int pairs = groups_ * kPairsPerGroup;
        const int steps = ceil_div(lesser(count, kHalf), kStepWords);
        auto pacer = ahead.pace<lines_for(format.value, kStepValues)>(
            1.0f, ceil_div(rows, kRows) * ceil_div(pairs, kPairs) * steps);
        for_row_blocks<kRows>(0, rows, [&](auto block, int row) {
          quantize<block.value>(codec, weights + row * kTile);
          int pair = 0;
          for (; pair + kPairs <= pairs; pair += kPairs)
            add_products<block.value, kPairs>(codec, steps, pair, totals + row * stride, stride, pacer);
          if constexpr (kPairs > kPairsPerGroup) {
            if (pair < pairs) add_products<block.value, 1>(codec, steps, pair, totals + row * stride, stride, pacer);
          }
        });
      }
    });
  }

 private:
  static constexpr int kRows = 4;
  static constexpr int kPairs = kBlockVectors<PairSum> / 2;
  static constexpr int kHalf = kTile / 2;  // a word pairs keys this far apart
  static constexpr int kStepValues = 256;  // read between two steps of the pacer
  static constexpr int kStepWords = kStepValues / (4 * kPairs * kLanes);

  template <int kCount, Format kFormat>
  void quantize(const TileCodec<kFormat> codec, const float* weights) {
    const int groups = groups_;
    Vec widest[kTileVectors] = {};
    for (int group = 0; group < groups; ++group) {
      for (int v = 0; v < kTileVectors; ++v)
        widest[v] = larger(absolute(load(codec.scales + group * kTile + v * kLanes)), widest[v]);
    }
    Vec inverses[kCount];
    for (int r = 0; r < kCount; ++r) {
      Vec top{};
      for (int v = 0; v < kTileVectors; ++v) top = larger(load(weights + r * kTile + v * kLanes) * widest[v], top);
      units_[r] = largest_of(top) * (1.0f / 32767.0f);
      inverses[r] = splat(units_[r] >= FLT_MIN ? 1.0f / units_[r] : 0.0f);
    }
    alignas(kLineBytes) float scaled[kCount * kTile];
    for (int r = 0; r < kCount; ++r) {
      for (int t = 0; t < kTile; t += kLanes)
        store(scaled + r * kTile + t, load(weights + r * kTile + t) * inverses[r]);
    }
    int32_t* words = words_.data();
    for (int group = 0; group < groups; ++group, words += kRows * kHalf) {
      Vec offsets[4] = {};  // also carry any NaN, which integers cannot
      KVSTORE_UNROLL
      for (int t = 0; t < kHalf; t += kLanes) {
        const Vec scales[2] = {load(codec.scales + group * kTile + t), load(codec.scales + group * kTile + t + kHalf)};
        const Vec minimums[2] = {scales[0] * -128.0f, scales[1] * -128.0f};
        KVSTORE_UNROLL
        for (int r = 0; r < kCount; ++r) {
          Words steps[2];  // adding 1.5 * 2^23 rounds, and leaves the integer in the low bits
          for (int half = 0; half < 2; ++half) {
            steps[half] = as_words(fma(load(scaled + r * kTile + t + half * kHalf), scales[half], splat(0x1.8p23f)));
            offsets[r] = fma(load(weights + r * kTile + t + half * kHalf), minimums[half], offsets[r]);
          }
          store(words + r * kHalf + t, (steps[0] & 0xffff) | shift_up(steps[1], 16));
        }
      }
      write_as(&offsets_[group * kRows], sum_each(offsets[0], offsets[1], offsets[2], offsets[3]));
    }
  }

  template <int kCount, int kWidth, Format kFormat, int kLines>
  __attribute__((noinline)) void add_products(const TileCodec<kFormat> codec, int steps, int first_pair, float* totals,
                                              int64_t stride, Pacer<kLines>& shared_pacer) const {
    const int64_t first_group = first_pair / kPairsPerGroup;
    const int64_t first_lane = kWidth >= kPairsPerGroup ? 0 : first_pair % kPairsPerGroup * kLanes;
    const int32_t* words = &words_[first_group * kRows * kHalf];
    auto pacer = shared_pacer;
    PairSum sums[kCount][kWidth][2];
    for (int64_t step = 0; step < steps; ++step) {
      pacer.step();
      KVSTORE_UNROLL
      for (int i = 0; i < kStepWords * kWidth; ++i) {
        const int64_t t = step * kStepWords + i / kWidth;
        const int p = i % kWidth;
        const int64_t at = codec.codes_at(first_group + p / kPairsPerGroup) + first_lane + p % kPairsPerGroup * kLanes;
        const uint8_t* both[2] = {codec.rows[t] + at, codec.rows[t + kHalf] + at};
        const Words levels[2] = {load_byte_pairs(both[0], both[1]), load_byte_pairs(both[0] + 16, both[1] + 16)};
        KVSTORE_UNROLL
        for (int r = 0; r < kCount; ++r) {
          const Words weight = splat(words[(p / kPairsPerGroup * kRows + r) * kHalf + t]);
          for (int half = 0; half < 2; ++half) sums[r][p][half].add(levels[half], weight);
        }
      }
    }
    shared_pacer = pacer;
    KVSTORE_UNROLL
    for (int r = 0; r < kCount; ++r) {
      KVSTORE_UNROLL
      for (int p = 0; p < kWidth; ++p) {
        const Vec offset = splat(offsets_[(first_group + p / kPairsPerGroup) * kRows + r]);
        for (int half = 0; half < 2; ++half) {
          float* out = totals + r * stride + channel_of_pair(first_pair + p) + half * kGroup / 2;
          store(out, load(out) + fma(to_floats(sums[r][p][half].total()), splat(units_[r]), offset));
        }
      }
    }
  }

  const Pool& pool_;
  int groups_;
  Buffer<float> scales_;
  Buffer<int32_t> words_;    // [groups, kRows, kHalf]
  Buffer<float> offsets_;    // [groups, kRows]: the weighted sum of the minimums
  float units_[kRows] = {};  // the value of one integer step
};

}  // namespace
}  // namespace kvstore::cpu

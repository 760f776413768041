// Adds values of up to 5 bits by products of bytes. For each tile, row and group, the weights times the scales become
// unsigned bytes, which meet the signed levels of four keys at a time.
#pragma once

#include "cpu/codecs.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

/// Weights are rounded up by these fractions of a step, not all by a half: many small ones beside a large one would
/// otherwise vanish together. Adding 2^15 leaves the whole part in a float's second byte.
constexpr std::array<float, kTile> kDither = [] {
  std::array<float, kTile> dither{};
  for (int t = 0; t < kTile; ++t) dither[t] = 0x1p15f + (static_cast<float>((t * 39 + 32) % kTile) + 0.5f) / kTile;
  return dither;
}();

/// The largest magnitude of a signed level. Formats with a minimum are counted from their middle level.
constexpr int largest_level(Format format) {
  return is_rotated(format) ? zero_level(format) : 1 << (code_bits(format) - 1);
}

class ByteAdder {
 public:
  /// With 8-bit codes, weights of 8 bits would err more than the codes do.
  static constexpr bool suits(Format format) { return is_quantized(format) && code_bits(format) < 8; }

  /// `channels`: the leading ones to add, in whole groups.
  ByteAdder(const Pool& pool, int channels)
      : pool_(pool),
        groups_(channels / kGroup),
        scales_(scale_count(pool.layout) * kTile),
        levels_(groups_ * kQuadWords * kTile) {}

  /// totals [rows, stride] += weights [rows, kTile] times the values. Fetches the rest of the next tile.
  /// How a weight is rounded depends on its lane, so the keys first move up by the tile's `lead`, to the lanes that
  /// they have for queries that see more of it.
  void add(const TileRows& stored, int lead, int rows, float* weights, float* totals, int64_t stride,
           Lookahead& ahead) {
    const uint8_t* moved[kTile];
    for (int t = 0; t < kTile && lead > 0; ++t) moved[t] = stored.rows[greater(t - lead, 0)];
    for (float* row = weights; row < weights + rows * kTile && lead > 0; row += kTile) {
      std::copy_backward(row, row + kTile - lead, row + kTile);
      std::fill_n(row, lead, 0.0f);
    }
    with_format(pool_.format, [&](auto format) {
      if constexpr (suits(format.value)) {
        const TileCodec<format.value> codec{lead > 0 ? moved : stored.rows, pool_.layout, scales_.data()};
        codec.unpack_scales();
        unpack(codec, ahead, (2.0f * ahead.share_taken() + 1.0f) / 3);
        auto pacer = ahead.pace<4>(1.0f, rows * groups_);
        for (int row = 0; row < rows; row += kRows) {
          add_products<largest_level(format.value), has_minimum(format.value)>(
              lesser(rows - row, kRows), weights + row * kTile, totals + row * stride, stride, pacer);
        }
      }
    });
  }

 private:
  static constexpr int kRows = 4;
  static constexpr int kQuads = kLanes / 4;  // in a vector
  static constexpr int kWords = 4;           // whose sums are made side by side, which hides their latency

  /// Leaves the levels as [groups, kQuadWords, kTile / 4 quads of keys, 4 channels, 4 keys], the scales without their
  /// signs, and in place of the minimums the values of the middle level.
  template <Format kFormat>
  __attribute__((noinline)) void unpack(const TileCodec<kFormat> codec, Lookahead& ahead, float share) {
    constexpr int kMiddle = largest_level(kFormat);
    auto pacer = ahead.pace<lines_for(kFormat, kLanes * kGroup / 2)>(share, kTileVectors * groups_);
    const int64_t groups = groups_;
    for (int64_t group = 0; group < groups; ++group) {
      Vec unknown{};
      for (int64_t t = 0; t < kTile; t += kLanes) {
        pacer.step();
        float* scale_at = codec.scales + group * kTile + t;
        const Vec scale = load(scale_at);
        unknown = fma(scale, Vec{}, unknown);
        typename TileCodec<kFormat>::Columns columns;
        codec.load_group(t, group, columns);
        columns.turn_quads();
        Words levels[kQuadWords];
        if constexpr (is_rotated(kFormat)) {
          columns.template to_bytes<kMiddle>(levels);
        } else {
          // A negative scale gives its sign to the levels: flipping all bits of a code and of the middle does that.
          const Words flips = spread_quads<0>(as_words(scale) >> 31);
          columns.flip(flips);
          columns.template to_bytes<0>(levels);
          const Bytes middle = reinterpret_cast<Bytes>(flips) + uint8_t{kMiddle};
          for (Words& level : levels) level = reinterpret_cast<Words>(reinterpret_cast<Bytes>(level) - middle);
          store(scale_at, absolute(scale));
        }
        if constexpr (has_minimum(kFormat)) {
          float* minimum_at = scale_at + codec.layout.groups * kTile;
          store(minimum_at, fma(scale, splat(float{kMiddle}), load(minimum_at)));
        }
        int32_t* out = &levels_[group * kQuadWords * kTile + t];
        KVSTORE_UNROLL
        for (int word = 0; word < kQuadWords; ++word) store(out + word * kTile, levels[word]);
      }
      unknowns_[group] = sum_of(unknown);
    }
  }

  /// How products with levels up to `kLevel` stay within narrow sums.
  template <int kLevel>
  struct Limits {
    /// What the weights that meet in one sum may add up to.
    static constexpr int kRoom = INT16_MAX / kLevel;
    /// The vectors that are added up before they are widened: as many as leave the largest weight nearly 8 bits.
    static constexpr int kChain =
        kNarrowQuads ? clamped<int>(std::bit_floor<unsigned>(kRoom / 400), 2, kTileVectors) : kTileVectors;
    /// Where even two leave it too few, the limit is on the sum of their weights, which are seldom all large.
    static constexpr bool kBySums = kNarrowQuads && kRoom < 800;
    static constexpr int kLargest = kBySums ? kRoom - 5 : kNarrowQuads ? lesser(kRoom / (2 * kChain), 255) : 255;
  };

  template <int kLevel, bool kMinimum>
  __attribute__((noinline)) void add_products(int rows, const float* weights, float* totals, int64_t stride,
                                              Pacer<4>& shared_pacer) const {
    using Limit = Limits<kLevel>;
    auto pacer = shared_pacer;
    const int64_t groups = groups_;
    // Every group's units come first, so that no product waits for a division.
    Four stretches[kMaxHeadDim / kGroup];
    Four units[kMaxHeadDim / kGroup];
    Four offsets[kMaxHeadDim / kGroup];
    const float* of_row[kRows];
    for (int r = 0; r < kRows; ++r) of_row[r] = weights + lesser(r, rows - 1) * kTile;
    for (int64_t group = 0; group < groups; ++group) {
      const float* scales = &scales_[group * kTile];
      Vec tops[kRows] = {};
      Vec sums[kRows] = {};
      KVSTORE_UNROLL
      for (int t = 0; t < kTile; t += 2 * kLanes) {
        const Vec both[2] = {load(scales + t), load(scales + t + kLanes)};
        KVSTORE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec own[2] = {load(of_row[r] + t), load(of_row[r] + t + kLanes)};
          if constexpr (Limit::kBySums) {
            const Vec sum = fma(own[0], both[0], own[1] * both[1]);
            tops[r] = larger(sum + swap_neighbours(sum), tops[r]);
          } else {
            tops[r] = larger(larger(own[0] * both[0], own[1] * both[1]), tops[r]);
          }
          for (int i = 0; i < 2 && kMinimum; ++i)
            sums[r] = fma(own[i], load(scales + pool_.layout.groups * kTile + t + i * kLanes), sums[r]);
        }
      }
      const Four unit = largest_each(tops[0], tops[1], tops[2], tops[3]) * (1.0f / Limit::kLargest);
      stretches[group] = unit >= FLT_MIN ? 1.0f / unit : Four{};
      units[group] = unit + unknowns_[group];
      if (kMinimum) offsets[group] = sum_each(sums[0], sums[1], sums[2], sums[3]);
    }
    for (int64_t group = 0; group < groups; ++group) {
      const float* scales = &scales_[group * kTile];
      const int32_t* levels = &levels_[group * kQuadWords * kTile];
      for (int64_t r = 0; r < rows; ++r) {
        pacer.step();
        const Vec stretch = splat(stretches[group][r]);
        Words steps[kTileVectors];
        KVSTORE_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          const Vec scaled = load(weights + r * kTile + v * kLanes) * load(scales + v * kLanes);
          steps[v] = spread_quads<1>(as_words(fma(scaled, stretch, load(kDither.data() + v * kLanes))));
        }
        float* out = totals + r * stride + group * kGroup;
        KVSTORE_UNROLL
        for (int word = 0; word < kQuadWords; word += kWords) {
          Words products[kWords / kQuads][kQuads] = {};
          multiply<Limit::kChain>(steps, levels + word * kTile, products);
          KVSTORE_UNROLL
          for (int i = 0; i < kWords / kQuads; ++i) {
            float* at = out + 4 * word + i * kLanes;
            const Vec before = kMinimum ? load(at) + offsets[group][r] : load(at);
            store(at, fma(to_floats(sum_quads(products[i])), splat(units[group][r]), before));
          }
        }
      }
    }
    shared_pacer = pacer;
  }

  /// For each of kWords words, four channels' products with the tile's weights, in a part for each quad of a vector.
  template <int kChain>
  KVSTORE_INLINE static void multiply(const Words (&steps)[kTileVectors], const int32_t* levels,
                                      Words (&totals)[kWords / kQuads][kQuads]) {
    KVSTORE_UNROLL
    for (int first = 0; first < kTileVectors; first += kChain) {
      Words sums[kWords] = {};
      KVSTORE_UNROLL
      for (int v = first; v < first + kChain; ++v) {
        KVSTORE_UNROLL
        for (int i = 0; i < kWords; ++i) sums[i] = add_quads(sums[i], steps[v], load(levels + i * kTile + v * kLanes));
      }
      KVSTORE_UNROLL
      for (int i = 0; i < kWords; ++i) totals[i / kQuads][i % kQuads] += widen_quads(sums[i]);
    }
  }

  const Pool& pool_;
  int groups_;
  Buffer<float> scales_;
  Buffer<int32_t> levels_;
  float unknowns_[kMaxHeadDim / kGroup] = {};  // NaN where one of a group's scales is, which bytes cannot carry
};

}  // namespace
}  // namespace kvstore::cpu

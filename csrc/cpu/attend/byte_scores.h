// Scores of rotated keys, by products of bytes. Rotation leaves a query no outliers and centring leaves the keys no
// offsets, so a query of 7 or 8 bits errs about a tenth as much as the codes of `rot4` do.
// Where that is still much, a second product adds what rounding took from the query.
#pragma once

#include "cpu/codecs.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

class ByteScorer {
 public:
  /// `queries` [rows, padded channels] are scaled and rotated. They must outlive the scorer.
  /// `always_twice`: every key gets the second product.
  ByteScorer(const Pool& pool, const float* queries, int rows, bool always_twice)
      : pool_(pool),
        groups_(pool.layout.groups),
        queries_(queries),
        rows_(rows),
        terms_(2 * int64_t{rows} * groups_),
        scales_(scale_count(pool.layout) * kTile),
        most_product_((always_twice ? 0.0f : kMostError) /
                      (0.6f * static_cast<float>(zero_level(pool.format)) * sqrtf(static_cast<float>(groups_)))) {
    for_each_term([&](const float* x, Terms& terms) {
      quantize(x, zero_level(pool.format), terms);
      largest_unit_ = greater(largest_unit_, terms.unit);
    });
  }

  /// Fills `scores` [rows, kTile] from `first_row` on, and fetches the next tile up to `share`.
  void score(const TileRows& tile, int count, int first_row, float* scores, Lookahead& ahead, float share) {
    with_format(pool_.format, [&](auto format) {
      if constexpr (is_rotated(format.value)) {
        const TileCodec<format.value> codec{tile.rows, pool_.layout, scales_.data()};
        codec.unpack_scales();
        const int steps = ceil_div(rows_ - first_row, kSharingRows) * ceil_div(count, kWidth * kLanes) * groups_;
        auto pacer = ahead.pace<kPacedLines>(share, steps);
        for (int row = first_row; row < rows_; row += kSharingRows) {
          const int end = lesser(row + kSharingRows, rows_);
          score_centres(tile, count, row, end, scores);
          add_products<false>(codec, count, row, end, scores, pacer);
        }
        if (!needs_rests()) return;
        auto idle = ahead.pace<kPacedLines>(0.0f, 1);
        add_products<true>(codec, count, first_row, rows_, scores, idle);
      }
    });
  }

  /// What rounding took from one score of the tile that was scored last.
  __attribute__((noinline)) float missed(const TileRows& tile, int64_t row, int t) const {
    Vec sum{};
    with_format(pool_.format, [&](auto format) {
      if constexpr (is_rotated(format.value)) {
        const TileCodec<format.value> codec{tile.rows, pool_.layout, scales_.data()};
        for (int group = 0; group < groups_; ++group) {
          const Terms& terms = terms_[int64_t{group} * rows_ + row];
          if (scales_[group * kTile + t] * terms.unit > most_product_) continue;  // it had the second product
          uint32_t nibbles[4];
          float key[kGroup];
          float rest[kGroup];
          read_nibbles<code_bits(format.value)>(tile.rows[t], pool_.layout, group, nibbles);
          codec.decode(t, group, reinterpret_cast<const uint8_t*>(nibbles), key);
          find_rest(queries_ + (row * groups_ + group) * kGroup, terms, rest);
          for (int c = 0; c < kGroup; c += kLanes) sum = fma(load(rest + c), load(key + c), sum);
        }
      }
    });
    return sum_of(sum);
  }

 private:
  /// Rows that share one unpacking of the keys. Their scores must stay in the L1 cache.
  static constexpr int kSharingRows = 32;
  /// The deviation that one product may leave in a score. The codes of `rot4` then err eight times as much.
  static constexpr float kMostError = 0.08f;
  /// Vectors of keys that are held unpacked.
  static constexpr int kWidth = kRegisters / 16;
  static constexpr int kPacedLines = lines_for(Format::kRot4, kWidth * kLanes * kGroup) < kMostPacedLines
                                         ? lines_for(Format::kRot4, kWidth * kLanes * kGroup) + 1
                                         : kMostPacedLines;

  /// The words of a group whose products are added up before they are widened.
  static constexpr int chain_for(int zero_level) {
    return kNarrowQuads && zero_level > 31 ? kQuadWords / 2 : kQuadWords;
  }

  /// One group of one query.
  struct Terms {
    int8_t steps[kGroup];
    int32_t starts[2];  // for each chain: what the products of the zero level add up to, negated
    float unit;         // the value of one step
  };

  template <class Run>
  void for_each_term(const Run& run) const {
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t group = 0; group < groups_; ++group)
        run(queries_ + (row * groups_ + group) * kGroup, terms_[group * rows_ + row]);
    }
  }

  KVSTORE_INLINE static void find_rest(const float* x, const Terms& terms, float* rest) {
    for (int c = 0; c < kGroup; ++c) rest[c] = x[c] - terms.unit * static_cast<float>(terms.steps[c]);
  }

  /// Whether some key of the tile needs the second product. Its terms are made when first needed.
  bool needs_rests() {
    Vec tops[4] = {};
    for (int64_t t = 0; t < int64_t{groups_} * kTile; t += 4 * kLanes) {
      for (int i = 0; i < 4; ++i) tops[i] = larger(load(&scales_[t + i * kLanes]), tops[i]);
    }
    const Vec top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    if (lanes_above(top * largest_unit_, splat(most_product_)) == 0) return false;
    if (std::exchange(has_rests_, true)) return true;
    for_each_term([&](const float* x, Terms& first) {
      float rest[kGroup];
      find_rest(x, first, rest);
      quantize(rest, zero_level(pool_.format), (&first)[int64_t{rows_} * groups_]);
    });
    return true;
  }

  /// Narrow sums may wrap around on the way, but must end within 16 bits, and no two products may pass that.
  static float stretch_for(const float* x, float largest, int zero) {
    if (!kNarrowQuads) return 127.0f / largest;
    const int chain = chain_for(zero);
    float pairs[kGroup / 2];
    for (int i = 0; i < kGroup / 2; ++i) pairs[i] = magnitude(x[2 * i]) + magnitude(x[2 * i + 1]);
    float sums[4] = {};  // of each half of a lane, in each half of the group
    for (int i = 0; i < kGroup / 2; ++i) sums[i / kQuadWords * 2 + i % 2] += pairs[i];
    const float even = chain == kQuadWords ? sums[0] + sums[2] : greater(sums[0], sums[2]);
    const float odd = chain == kQuadWords ? sums[1] + sums[3] : greater(sums[1], sums[3]);
    const int room = INT16_MAX / zero;  // of which each rounding may take half a step
    const float by_sums = static_cast<float>(room - chain) / greater(even, odd);
    const int pair_room = room / 2 - 1;
    return lesser(lesser(127.0f / largest, by_sums),
                  static_cast<float>(pair_room) / largest_magnitude(pairs, kGroup / 2));
  }

  static void quantize(const float* x, int zero, Terms& terms) {
    const float largest = largest_magnitude(x, kGroup);
    const bool is_usable = largest >= 256 * FLT_MIN && largest <= FLT_MAX / kGroup;
    const float stretch = is_usable ? stretch_for(x, largest, zero) : 0.0f;
    int32_t steps[kGroup];
    for (int c = 0; c < kGroup; ++c) {
      constexpr float kRounder = 0x1.8p23f;
      steps[c] = static_cast<int32_t>(bits_of(x[c] * stretch + kRounder) - bits_of(kRounder));
      terms.steps[c] = static_cast<int8_t>(steps[c]);
    }
    uint32_t sums[2][2] = {};
    for (int c = 0; c < kGroup; ++c) sums[c / (kGroup / 2)][c / 2 % 2] -= static_cast<uint32_t>(steps[c]) * zero;
    for (int half = 0; half < 2 && chain_for(zero) == kQuadWords; ++half) sums[0][half] += sums[1][half];
    for (int i = 0; i < 2; ++i)
      terms.starts[i] =
          static_cast<int32_t>(kNarrowQuads ? (sums[i][0] & 0xffff) | (sums[i][1] << 16) : sums[i][0] + sums[i][1]);
    terms.unit = is_usable ? 1.0f / stretch : largest < 1.0f ? 0.0f : kNan;
  }

  /// Each key and group decides on the second product by itself, so that no score depends on its neighbours.
  template <bool kRests, Format kFormat>
  __attribute__((noinline)) void add_products(const TileCodec<kFormat> codec, int count, int first_row, int end_row,
                                              float* scores, Pacer<kPacedLines>& shared_pacer) const {
    constexpr int kChain = chain_for(zero_level(kFormat));
    const int64_t groups = groups_;
    const int64_t rows = rows_;
    auto pacer = shared_pacer;
    for (int64_t t = 0; t < count; t += kWidth * kLanes) {
      for (int64_t group = 0; group < groups; ++group) {
        pacer.step();
        Words levels[kWidth][kQuadWords];
        Vec scales[kWidth];
        KVSTORE_UNROLL
        for (int v = 0; v < kWidth; ++v) {
          typename TileCodec<kFormat>::Columns columns;
          codec.load_group(t + v * kLanes, group, columns);
          columns.template to_bytes<0>(levels[v]);
          scales[v] = load(codec.scales + group * kTile + t + v * kLanes);
        }
        const Terms* terms = &terms_[(kRests * groups + group) * rows + first_row];
        for (float* out = scores + first_row * kTile + t; out < scores + end_row * kTile; out += kTile, ++terms) {
          Vec factors[kWidth];
          uint32_t wanted = 0;
          for (int v = 0; v < kWidth; ++v) {
            factors[v] = scales[v] * terms->unit;
            if constexpr (kRests) {
              const Vec product = scales[v] * terms[-groups * rows].unit;
              wanted |= lanes_above(product, splat(most_product_));
              factors[v] = product > most_product_ ? factors[v] : Vec{};
            }
          }
          if (kRests && wanted == 0) continue;
          Words totals[kWidth] = {};
          KVSTORE_UNROLL
          for (int first = 0; first < kQuadWords; first += kChain) {
            Words sums[kWidth];
            for (Words& sum : sums) sum = splat(terms->starts[first / kChain]);
            KVSTORE_UNROLL
            for (int word = first; word < first + kChain; ++word) {
              const Words query = splat(read_as<int32_t>(terms->steps + 4 * word));
              for (int v = 0; v < kWidth; ++v) sums[v] = add_quads(sums[v], levels[v][word], query);
            }
            for (int v = 0; v < kWidth; ++v) totals[v] += widen_quads(sums[v]);
          }
          for (int v = 0; v < kWidth; ++v)
            store(out + v * kLanes, fma(to_floats(totals[v]), factors[v], load(out + v * kLanes)));
        }
      }
    }
    shared_pacer = pacer;
  }

  /// Starts each score at the query times its key's centre, in float32, as centres can be far larger than the rest.
  void score_centres(const TileRows& tile, int count, int first_row, int end_row, float* scores) const {
    const int64_t channels = int64_t{groups_} * kGroup;
    for (int t = 0; t < count;) {
      // Two runs of keys at a time. The second may be empty.
      const int middle = t + tile.centre_runs[t];
      const int bounds[3] = {t, middle, middle < count ? middle + tile.centre_runs[middle] : middle};
      const uint8_t* centres[2] = {tile.centres[t], tile.centres[middle < count ? middle : t]};
      const bool whole_tile = t == 0 && middle == kTile / 2 && bounds[2] == kTile;
      for_row_blocks<4>(first_row, end_row, [&](auto rows, int row) {
        const auto products =
            multiply_centres<rows.value, 2>(queries_ + row * channels, channels, [&](size_t i) { return centres[i]; });
        KVSTORE_UNROLL
        for (int i = 0; i < 2 * rows.value; ++i) {
          float* out = scores + (row + i / 2) * kTile;
          const float product = products[i % 2][i / 2];
          if (whole_tile) {
            for (int at = 0; at < kTile / 2; at += kLanes) store(out + i % 2 * kTile / 2 + at, splat(product));
          } else {
            fill_run(product, bounds[i % 2], bounds[i % 2 + 1], out);
          }
        }
      });
      t = bounds[2];
    }
  }

  KVSTORE_INLINE static void fill_run(float value, int at, int end, float* out) {
    for (; at + kLanes <= end; at += kLanes) store(out + at, splat(value));
    for (; at < end; ++at) out[at] = value;
  }

  const Pool& pool_;
  int groups_;
  const float* queries_;
  int rows_;
  Buffer<Terms> terms_;  // [the first product and the second, groups, rows]
  Buffer<float> scales_;
  float most_product_;  // of a unit and a scale, for which one product is enough
  float largest_unit_ = 0.0f;
  bool has_rests_ = false;
};

}  // namespace
}  // namespace kvstore::cpu

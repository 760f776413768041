// Scores of quantized keys, by products of integers.
#pragma once

#include "cpu/attend/rounded_queries.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

class PackedScorer {
 public:
  /// `queries` [rows, padded channels] are scaled, and rotated if the keys are. They must outlive the scorer.
  /// `always_twice`: every key gets the second product.
  PackedScorer(const Pool& pool, const float* queries, int rows, bool always_twice)
      : pool_(pool),
        packer_(pool),
        groups_(pool.layout.groups),
        queries_(queries),
        rows_(rows),
        rounded_(pool, queries, rows, always_twice) {
    with_format(pool.format, [&](auto format) {
      if constexpr (is_quantized(format.value))
        kernel_ = with_span(rounded_.span(),
                            [](auto span) { return &PackedScorer::add_products<decltype(format)::value, span.value>; });
    });
  }

  /// Whether a score may have had only one product.
  bool is_rough() const { return code_bits(pool_.format) < 8; }

  /// Fills `scores` [rows, kTile] from `first_row` on, and fetches the next tile up to `share`.
  void score(const TileRows& tile, int count, int first_row, float* scores, Lookahead& ahead, float share) {
    Fetcher fetcher = ahead.take(Side::kKeys, share);
    const PackedTile packed = packer_.pack(tile, count, 0, fetcher);
    for (int row = first_row; row < rows_; row += kSharingRows) {
      const int end = lesser(row + kSharingRows, rows_);
      if (!pool_.centred()) {
        for (int at = row * kTile; at < end * kTile; at += kLanes) store(scores + at, Vec{});
      } else if (count == kTile && tile.runs[0] == kHalf && tile.runs[kHalf] == kHalf) {
        score_halves(tile, row, end, scores);
      } else {
        fetcher = score_centres(tile, count, row, end, scores, fetcher);
      }
      (this->*kernel_)(packed, count, row, end, scores, std::exchange(fetcher, {}));
    }
  }

  /// What rounding took from the score of key `t` of a tile.
  __attribute__((noinline)) float missed(const TileRows& tile, int64_t row, int t) const {
    const uint8_t* stored = tile.row(t, pool_.layout.bytes);
    Vec sum{};
    with_format(pool_.format, [&](auto format) {
      if constexpr (is_quantized(format.value) && code_bits(format.value) < 8) {
        for (int group = 0; group < groups_; ++group) {
          const auto term = [&](int index) { return rounded_.term_of(row, group, index); };
          const float scale = read_scale<format.value>(stored, group);
          if (magnitude(scale) > float_of(term(Term::kBar))) continue;  // it had the second product
          uint32_t nibbles[4];
          int32_t steps[kQuadWords];
          float key[kGroup];
          read_nibbles<code_bits(format.value)>(stored, pool_.layout, group, nibbles);
          decode_levels<format.value>(stored, pool_.layout, group, reinterpret_cast<const uint8_t*>(nibbles), scale,
                                      scale * -float{middle_level(format.value)}, key);
          for (int word = 0; word < kQuadWords; ++word) steps[word] = term(Term::kCoarse + word);
          const float unit = float_of(term(Term::kUnit));
          for (int c = 0; c < kGroup; c += kLanes) {
            const Words rounded = shift_up(load_bytes(reinterpret_cast<const uint8_t*>(steps) + c), 24) >> 24;
            const Vec rest = load(queries_ + (row * groups_ + group) * kGroup + c) - unit * to_floats(rounded);
            sum = fma(rest, load(key + c), sum);
          }
        }
      }
    });
    return sum_of(sum);
  }

 private:
  static constexpr int kHalf = PackedTile::kHalf;
  /// Rows that share one unpacking of the keys. Their scores must stay in the L1 cache.
  static constexpr int kSharingRows = 32;

  /// For each of kRows rows and kCount vectors of keys, the products with the steps from term `first` on.
  template <Format kFormat, int kSpan, int kRows, int kCount>
  KVSTORE_INLINE static void multiply(const Words (&levels)[kCount][kQuadWords], const int32_t* terms, int first,
                                      Words (&totals)[kRows][kCount]) {
    constexpr int kChain = QuerySteps<kFormat>::kChain;
    KVSTORE_UNROLL
    for (int chain = 0; chain < kQuadWords / kChain; ++chain) {
      Words sums[kRows][kCount];
      PairSum pairs[kRows][kCount];
      KVSTORE_UNROLL
      for (int i = 0; i < kRows * kCount; ++i)
        sums[i / kCount][i % kCount] = load_term<kSpan>(terms, i / kCount * Term::kCount + first + kQuadWords + chain);
      KVSTORE_UNROLL
      for (int word = chain * kChain; word < (chain + 1) * kChain; ++word) {
        KVSTORE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Words steps = load_term<kSpan>(terms, r * Term::kCount + first + word);
          if (kCount > 1) KVSTORE_PIN(steps);
          for (int v = 0; v < kCount; ++v) {
            if constexpr (QuerySteps<kFormat>::kInPairs) {
              pairs[r][v].add(levels[v][word], steps);
            } else {
              sums[r][v] = add_quads(sums[r][v], levels[v][word], steps);
            }
          }
        }
      }
      KVSTORE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        for (int v = 0; v < kCount; ++v) {
          const Words sum = QuerySteps<kFormat>::kInPairs ? sums[r][v] + pairs[r][v].total() : widen_quads(sums[r][v]);
          totals[r][v] = chain == 0 ? sum : totals[r][v] + sum;
        }
      }
    }
  }

  /// Each key and group decides on the second product by itself, so that no score depends on its neighbours.
  template <Format kFormat, int kSpan>
  void add_products(PackedTile tile, int count, int first_row, int end_row, float* scores, Fetcher fetcher) const {
    using Rows = PackedRows<kFormat, kSpan, false>;
    using Own = QuerySteps<kFormat>;
    constexpr int kHeld = kRegisters / 16;  // vectors of keys, unpacked
    constexpr int kRowFloats = kSpan * kTile;
    constexpr int64_t kRowTerms = Term::kCount * (kSpan == 1 ? 1 : kLanes);
    // Each group of a span has a part of a score.
    alignas(kLineBytes) float parts[kSpan == 1 ? 1 : kDecodeRows * kRowFloats];
    alignas(kLineBytes) static constexpr float kZeros[kSpan == 1 ? 1 : kDecodeRows * kRowFloats] = {};
    float* const sums = kSpan == 1 ? scores + first_row * kTile : parts;
    const RowLayout layout = pool_.layout;
    const int64_t floats = (end_row - first_row) * kRowFloats;
    const int keys = round_up(count, kHalf);
    for (int64_t group = 0; group < layout.groups; group += kSpan) {
      const int32_t* const first_terms = rounded_.terms_of(first_row, group / kSpan);
      const Vec lowest_bar = as_floats(load_term<kSpan>(rounded_.lowest_bars(), static_cast<int>(group / kSpan)));
      const float* const earlier = kSpan > 1 && group == 0 ? kZeros : sums;
      const uint8_t* row = tile.halves[0];
      for (int64_t t = 0; t < keys; t += kHeld * Rows::kKeys, row += kHeld * Rows::kKeys * int64_t{layout.bytes}) {
        if (t == kHalf) row = tile.halves[1];
        fetcher.step<ceil_div(kHeld * Rows::kHalfLines, 4)>();
        const auto rows = [&](int v) KVSTORE_INLINED {
          return Rows{row + v * Rows::kKeys * int64_t{layout.bytes}, layout, group};
        };
        Words levels[kHeld][kQuadWords];
        Vec scales[kHeld];
        Vec middles[kHeld];
        uint32_t twice = 0;
        KVSTORE_UNROLL
        for (int v = 0; v < kHeld; ++v) {
          scales[v] = rows(v).scales();
          if (has_minimum(kFormat)) middles[v] = fma(scales[v], splat(float{Own::kMiddle}), rows(v).minimums());
          twice |= lanes_above(is_rotated(kFormat) ? scales[v] : absolute(scales[v]), lowest_bar);
        }
        const auto add_rows = [&](auto products, int first, const float* from) KVSTORE_INLINED {
          const int32_t* terms = first_terms;
          const auto add_block = [&](auto block, int64_t at) KVSTORE_INLINED {
            Words totals[block.value][kHeld];
            Words fine[block.value][kHeld];
            multiply<kFormat, kSpan>(levels, terms, first, totals);
            if constexpr (products.value == 2) multiply<kFormat, kSpan>(levels, terms, Term::kFine, fine);
            KVSTORE_UNROLL
            for (int r = 0; r < block.value; ++r, at += kRowFloats, terms += kRowTerms) {
              Vec unit = as_floats(load_term<kSpan>(terms, Term::kUnit));
              if constexpr (products.value == 2) unit *= 1.0f / (1 << Own::kFineBits);
              for (int v = 0; v < kHeld; ++v) {
                Words total = totals[r][v];
                if constexpr (products.value == 2) {
                  total = shift_up(total, Own::kFineBits);
                  total = Rows::kBits == 8 || absolute(scales[v]) > as_floats(load_term<kSpan>(terms, Term::kBar))
                              ? total + fine[r][v]
                              : total;
                }
                Vec sum = fma(to_floats(total), scales[v] * unit, load(from + at + v * kLanes));
                if (has_minimum(kFormat)) sum = fma(middles[v], as_floats(load_term<kSpan>(terms, Term::kSum)), sum);
                store(sums + at + v * kLanes, sum);
              }
            }
          };
          // It takes eight sums to hide the latency of VNNI's products.
          constexpr int kBlock = kNarrowQuads ? 1 : 4 / products.value;
          int64_t at = t * kSpan;
          KVSTORE_PRAGMA(GCC unroll 1)
          for (; kBlock > 1 && at + (kBlock - 1) * kRowFloats < floats; at += kBlock * kRowFloats)
            add_block(Constant<kBlock>{}, at);
          KVSTORE_PRAGMA(GCC unroll 1)
          for (; at < floats; at += kRowFloats) add_block(Constant<1>{}, at);
        };
        if constexpr (Own::kInPairs) {
          KVSTORE_UNROLL
          for (int half = 0; half < 2; ++half) {
            KVSTORE_UNROLL
            for (int v = 0; v < kHeld; ++v) {
              Words codes[4];
              rows(v).codes(half, codes);
              for (int word = 0; word < kQuadWords; ++word) levels[v][word] = byte_of_halves(codes[word / 2], word % 2);
            }
            add_rows(Constant<1>{}, half == 0 ? Term::kCoarse : Term::kFine, half == 0 ? earlier : sums);
          }
          continue;
        }
        KVSTORE_UNROLL
        for (int v = 0; v < kHeld; ++v) rows(v).template levels<0>(levels[v], Words{});
        if (Rows::kBits == 8 || twice != 0) {
          add_rows(Constant<2>{}, Term::kCoarse, earlier);
        } else {
          add_rows(Constant<1>{}, Term::kCoarse, earlier);
        }
      }
    }
    fetcher.finish();
    for (int64_t r = 0; r < end_row - first_row && kSpan > 1; ++r) {
      for (int t = 0; t < keys; t += kLanes) {
        Vec own[kSpan];
        for (int i = 0; i < kSpan; ++i) own[i] = load(parts + r * kRowFloats + t * kSpan + i * kLanes);
        float* out = scores + (first_row + r) * kTile + t;
        store(out, load(out) + sum_runs<kSpan, 1>(own));
      }
    }
  }

  /// Byte `index` of every 16 bits.
  KVSTORE_INLINE static Words byte_of_halves(Words x, int index) {
    return index == 0 ? x & 0x00ff00ff : reinterpret_cast<Words>(reinterpret_cast<Halves>(x) >> 8);
  }

  /// Starts each score at the query times its key's centre, in float32, as centres can be far larger than the rest.
  __attribute__((noinline)) Fetcher score_centres(const TileRows& tile, int count, int first_row, int end_row,
                                                  float* scores, Fetcher fetcher) const {
    const int64_t channels = int64_t{groups_} * kGroup;
    for (int t = 0; t < count;) {
      fetcher.step<3>();
      // Two runs of keys at a time. The second may be empty.
      const int middle = t + tile.runs[t];
      const int bounds[3] = {t, middle, middle < count ? middle + tile.runs[middle] : middle};
      const uint8_t* centres[2] = {tile.centres[t], tile.centres[middle < count ? middle : t]};
      for_row_blocks<4>(first_row, end_row, [&](auto rows, int row) {
        const auto products =
            multiply_centres<rows.value, 2>(queries_ + row * channels, channels, [&](size_t i) { return centres[i]; });
        const bool are_single = bounds[2] == t + 2 && middle == t + 1;
        KVSTORE_UNROLL
        for (int i = 0; i < 2 * rows.value; ++i) {
          float* out = scores + (row + i / 2) * kTile;
          if (are_single) {
            out[t + i % 2] = products[i % 2][i / 2];
          } else {
            fill_run(products[i % 2][i / 2], bounds[i % 2], bounds[i % 2 + 1], out);
          }
        }
      });
      t = bounds[2];
    }
    return fetcher;
  }

  /// The same where each half has one centre.
  KVSTORE_INLINE void score_halves(const TileRows& tile, int first_row, int end_row, float* scores) const {
    const int64_t channels = int64_t{groups_} * kGroup;
    for_row_blocks<4>(first_row, end_row, [&](auto rows, int row) KVSTORE_INLINED {
      const auto products = multiply_centres<rows.value, 2>(queries_ + row * channels, channels,
                                                            [&](size_t i) { return tile.centres[i * kHalf]; });
      KVSTORE_UNROLL
      for (int t = 0; t < rows.value * kTile; t += kLanes)
        store(scores + row * kTile + t, splat(products[t / kHalf % 2][t / kTile]));
    });
  }

  KVSTORE_INLINE static void fill_run(float value, int at, int end, float* out) {
    for (; at + kLanes <= end; at += kLanes) store(out + at, splat(value));
    for (; at < end; ++at) out[at] = value;
  }

  const Pool& pool_;
  TilePacker packer_;
  int groups_;
  const float* queries_;
  int rows_;
  RoundedQueries rounded_;
  void (PackedScorer::*kernel_)(PackedTile, int, int, int, float*, Fetcher) const = nullptr;
};

}  // namespace
}  // namespace kvstore::cpu

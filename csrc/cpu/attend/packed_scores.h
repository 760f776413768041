// Scores of quantized keys, by products of integers. Each group of a query is rounded to bytes. Where that would leave
// too large an error in a key's score, a second product adds what the rounding took.
#pragma once

#include "cpu/attend/packed_rows.h"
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
        span_(rows > kDecodeRows ? 1 : span_for(groups_)),
        copies_(span_ == 1 ? 1 : kLanes),
        terms_(int64_t{rows} * groups_ / span_ * kTerms * copies_),
        bars_(groups_ / span_ * copies_) {
    // The levels of a group deviate by about 0.6 of the middle one, over 32 channels, and rounding by 12^-0.5.
    const float error_of_product =
        0.6f * static_cast<float>(middle_level(pool.format)) * sqrtf(static_cast<float>(groups_));
    const float most_error = always_twice ? 0.0f : is_rotated(pool.format) ? kMostRotatedError : kMostError;
    with_format(pool.format, [&](auto format) {
      if constexpr (is_quantized(format.value)) {
        with_span(span_, [&](auto span) {
          prepare<decltype(format)::value, span.value>(most_error / error_of_product);
          kernel_ = &PackedScorer::add_products<decltype(format)::value, span.value>;
        });
      }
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
          const int32_t* terms = terms_of(row, group);
          const float scale = read_scale<format.value>(stored, group);
          if (magnitude(scale) > read_as<float>(terms + kBar * copies_)) continue;  // it had the second product
          uint32_t nibbles[4];
          int32_t steps[kQuadWords];
          float key[kGroup];
          read_nibbles<code_bits(format.value)>(stored, pool_.layout, group, nibbles);
          decode_levels<format.value>(stored, pool_.layout, group, reinterpret_cast<const uint8_t*>(nibbles), scale,
                                      scale * -float{middle_level(format.value)}, key);
          for (int word = 0; word < kQuadWords; ++word) steps[word] = terms[(kCoarse + word) * copies_];
          const float unit = read_as<float>(terms + kUnit * copies_);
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
  /// The deviation that one product may leave in a score. The codes of `rot4` then err eight times as much. ggml's
  /// formats promise 2% whatever their own error.
  static constexpr float kMostRotatedError = 0.08f;
  static constexpr float kMostError = 0.01f;

  /// One group of one query is a list of these words. Where a vector has several groups, each word is a vector.
  static constexpr int kUnit = 0;    // the value of one coarse step
  static constexpr int kBar = 1;     // a key whose scale is larger gets the second product
  static constexpr int kSum = 2;     // of the channels, which a key's minimum is multiplied by
  static constexpr int kCoarse = 3;  // kQuadWords of steps; then for each chain its products with the middle, negated
  static constexpr int kFine = kCoarse + kQuadWords + 2;  // the same for the second product
  static constexpr int kTerms = kFine + kQuadWords + 2;

  template <Format kFormat>
  struct Plan {
    static constexpr int kMiddle = middle_level(kFormat);
    /// Narrow sums cannot hold two products with 8-bit levels. Those are widened, and meet a query of 16 bits, whose
    /// two halves take the places of the coarse and the fine steps.
    static constexpr bool kInPairs = kNarrowQuads && code_bits(kFormat) == 8;
    /// The words of a group whose products are added up before they are widened.
    static constexpr int kChain = kNarrowQuads && kMiddle > 31 && !kInPairs ? kQuadWords / 2 : kQuadWords;
    /// A fine step is this many bits smaller than a coarse one.
    static constexpr int kFineBits =
        kNarrowQuads ? lesser(static_cast<int>(std::bit_width<unsigned>((INT16_MAX + 1) / (2 * kChain * kMiddle))), 8)
                     : 8;
  };

  int32_t* terms_of(int64_t row, int group) const {
    return &terms_[(group / span_ * int64_t{rows_} + row) * kTerms * copies_ + group % span_ * 4];
  }

  /// Narrow sums may wrap around on the way, but must end within 16 bits, and no two products may pass that.
  template <Format kFormat>
  static float stretch_for(const float* x, float largest) {
    constexpr int kChain = Plan<kFormat>::kChain;
    constexpr int kRoom = INT16_MAX / Plan<kFormat>::kMiddle;  // of which each rounding may take half a step
    if (Plan<kFormat>::kInPairs) return INT16_MAX / largest;
    if (!kNarrowQuads || kRoom >= 2 * kChain * INT8_MAX) return INT8_MAX / largest;
    float pairs[kGroup / 2];
    for (int i = 0; i < kGroup / 2; ++i) pairs[i] = magnitude(x[2 * i]) + magnitude(x[2 * i + 1]);
    float sums[4] = {};  // of each half of a lane, in each half of the group
    for (int i = 0; i < kGroup / 2; ++i) sums[i / kQuadWords * 2 + i % 2] += pairs[i];
    const float even = kChain == kQuadWords ? sums[0] + sums[2] : greater(sums[0], sums[2]);
    const float odd = kChain == kQuadWords ? sums[1] + sums[3] : greater(sums[1], sums[3]);
    constexpr int kPairRoom = kRoom / 2 - 1;
    return lesser(lesser(INT8_MAX / largest, (kRoom - kChain) / greater(even, odd)),
                  kPairRoom / largest_magnitude(pairs, kGroup / 2));
  }

  KVSTORE_INLINE static int32_t rounded(float x) {
    constexpr float kRounder = 0x1.8p23f;
    return static_cast<int32_t>(bits_of(x + kRounder) - bits_of(kRounder));
  }

  /// Writes a group's steps as bytes, and after them what each chain starts from.
  template <Format kFormat>
  KVSTORE_INLINE static void write_bytes(const int32_t* steps, int32_t* out) {
    int8_t bytes[kGroup];
    for (int c = 0; c < kGroup; ++c) bytes[c] = static_cast<int8_t>(steps[c]);
    memcpy(out, bytes, kGroup);
    uint32_t sums[2][4] = {};
    for (int c = 0; c < kGroup; c += 4) {
      for (int i = 0; i < 4; ++i) sums[c / (4 * Plan<kFormat>::kChain)][i] -= static_cast<uint32_t>(steps[c + i]);
    }
    for (int chain = 0; chain < 2; ++chain) {
      const uint32_t low = (sums[chain][0] + sums[chain][1]) * Plan<kFormat>::kMiddle;
      const uint32_t high = (sums[chain][2] + sums[chain][3]) * Plan<kFormat>::kMiddle;
      out[kQuadWords + chain] = static_cast<int32_t>(kNarrowQuads ? (low & 0xffff) | (high << 16) : low + high);
    }
  }

  /// The same for half a group in 16 bits. A word has two channels that lie two apart, as masking leaves the levels.
  KVSTORE_INLINE static void write_pairs(const int32_t* steps, int32_t* out) {
    int32_t sum = 0;
    for (int word = 0; word < kQuadWords; ++word) {
      const int c = word / 2 * 4 + word % 2;
      out[word] = (steps[c] & 0xffff) | (steps[c + 2] << 16);
      sum += steps[c] + steps[c + 2];
    }
    out[kQuadWords] = -middle_level(Format::kQ8_0) * sum;
  }

  template <Format kFormat>
  static void quantize(const float* x, float most_product, int32_t (&terms)[kTerms]) {
    const float largest = largest_magnitude(x, kGroup);
    const bool is_usable = largest >= 0x1p16f * FLT_MIN && largest <= FLT_MAX / kGroup;
    const float stretch = is_usable ? stretch_for<kFormat>(x, largest) : 0.0f;
    const float unit = is_usable ? 1.0f / stretch : largest < 1.0f ? 0.0f : kNan;
    write_as(terms + kUnit, unit);
    write_as(terms + kBar, is_usable ? most_product * stretch : kInfinity);
    int32_t steps[kGroup];
    for (int c = 0; c < kGroup; ++c) steps[c] = is_usable ? rounded(x[c] * stretch) : 0;
    if constexpr (Plan<kFormat>::kInPairs) {
      write_pairs(steps, terms + kCoarse);
      write_pairs(steps + kGroup / 2, terms + kFine);
      return;
    }
    write_bytes<kFormat>(steps, terms + kCoarse);
    for (int c = 0; c < kGroup; ++c) {
      const float rest = x[c] * stretch - static_cast<float>(steps[c]);
      steps[c] = clamped(rounded(rest * (1 << Plan<kFormat>::kFineBits)), -INT8_MAX, int{INT8_MAX});
    }
    write_bytes<kFormat>(steps, terms + kFine);
    if constexpr (has_minimum(kFormat)) {
      Vec sum{};
      for (int c = 0; c < kGroup; c += kLanes) sum += load(x + c);
      write_as(terms + kSum, sum_of(sum));
    }
  }

  /// `most_product`: of a unit and a scale, for which one product is enough.
  template <Format kFormat, int kSpan>
  __attribute__((noinline)) void prepare(float most_product) const {
    const auto put = [](int32_t word, int32_t* out) KVSTORE_INLINED {
      if (kSpan == 1) *out = word;
      for (int quad = 0; quad < kQuads && kSpan > 1; quad += kSpan) std::fill_n(out + 4 * quad, 4, word);
    };
    for (int group = 0; group < groups_; ++group) {
      float lowest = kInfinity;
      for (int64_t row = 0; row < rows_; ++row) {
        int32_t terms[kTerms] = {};
        quantize<kFormat>(queries_ + (row * groups_ + group) * kGroup, most_product, terms);
        lowest = lesser(lowest, read_as<float>(terms + kBar));
        int32_t* out = terms_of(row, group);
        for (int i = 0; i < kTerms; ++i) put(terms[i], out + i * (kSpan == 1 ? 1 : kLanes));
      }
      put(static_cast<int32_t>(bits_of(lowest)), &bars_[group / kSpan * copies_ + group % kSpan * 4]);
    }
  }

  template <int kSpan>
  KVSTORE_INLINE static Words term(const int32_t* terms, int index) {
    return kSpan == 1 ? splat(terms[index]) : load(terms + index * kLanes);
  }

  /// For each of kRows rows and kCount vectors of keys, the products with the steps from term `first` on.
  template <Format kFormat, int kSpan, int kRows, int kCount>
  KVSTORE_INLINE static void multiply(const Words (&levels)[kCount][kQuadWords], const int32_t* terms, int first,
                                      Words (&totals)[kRows][kCount]) {
    constexpr int kChain = Plan<kFormat>::kChain;
    KVSTORE_UNROLL
    for (int chain = 0; chain < kQuadWords / kChain; ++chain) {
      Words sums[kRows][kCount];
      PairSum pairs[kRows][kCount];
      KVSTORE_UNROLL
      for (int i = 0; i < kRows * kCount; ++i)
        sums[i / kCount][i % kCount] = term<kSpan>(terms, i / kCount * kTerms + first + kQuadWords + chain);
      KVSTORE_UNROLL
      for (int word = chain * kChain; word < (chain + 1) * kChain; ++word) {
        KVSTORE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Words steps = term<kSpan>(terms, r * kTerms + first + word);
          if (kCount > 1) KVSTORE_PIN(steps);
          for (int v = 0; v < kCount; ++v) {
            if constexpr (Plan<kFormat>::kInPairs) {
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
          const Words sum = Plan<kFormat>::kInPairs ? sums[r][v] + pairs[r][v].total() : widen_quads(sums[r][v]);
          totals[r][v] = chain == 0 ? sum : totals[r][v] + sum;
        }
      }
    }
  }

  /// Each key and group decides on the second product by itself, so that no score depends on its neighbours.
  template <Format kFormat, int kSpan>
  void add_products(PackedTile tile, int count, int first_row, int end_row, float* scores, Fetcher fetcher) const {
    using Rows = PackedRows<kFormat, kSpan, false>;
    using Own = Plan<kFormat>;
    constexpr int kHeld = kRegisters / 16;  // vectors of keys, unpacked
    constexpr int kRowFloats = kSpan * kTile;
    constexpr int64_t kRowTerms = kTerms * (kSpan == 1 ? 1 : kLanes);
    // Each group of a span has a part of a score.
    alignas(kLineBytes) float parts[kSpan == 1 ? 1 : kDecodeRows * kRowFloats];
    alignas(kLineBytes) static constexpr float kZeros[kSpan == 1 ? 1 : kDecodeRows * kRowFloats] = {};
    float* const sums = kSpan == 1 ? scores + first_row * kTile : parts;
    const RowLayout layout = pool_.layout;
    const int64_t floats = (end_row - first_row) * kRowFloats;
    const int keys = round_up(count, kHalf);
    for (int64_t group = 0; group < layout.groups; group += kSpan) {
      const int32_t* const first_terms = &terms_[(group / kSpan * rows_ + first_row) * kRowTerms];
      const Vec lowest_bar = as_floats(term<kSpan>(bars_.data(), static_cast<int>(group / kSpan)));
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
            if constexpr (products.value == 2) multiply<kFormat, kSpan>(levels, terms, kFine, fine);
            KVSTORE_UNROLL
            for (int r = 0; r < block.value; ++r, at += kRowFloats, terms += kRowTerms) {
              Vec unit = as_floats(term<kSpan>(terms, kUnit));
              if constexpr (products.value == 2) unit *= 1.0f / (1 << Own::kFineBits);
              for (int v = 0; v < kHeld; ++v) {
                Words total = totals[r][v];
                if constexpr (products.value == 2) {
                  total = shift_up(total, Own::kFineBits);
                  total = Rows::kBits == 8 || absolute(scales[v]) > as_floats(term<kSpan>(terms, kBar))
                              ? total + fine[r][v]
                              : total;
                }
                Vec sum = fma(to_floats(total), scales[v] * unit, load(from + at + v * kLanes));
                if (has_minimum(kFormat)) sum = fma(middles[v], as_floats(term<kSpan>(terms, kSum)), sum);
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
            add_rows(Constant<1>{}, half == 0 ? kCoarse : kFine, half == 0 ? earlier : sums);
          }
          continue;
        }
        KVSTORE_UNROLL
        for (int v = 0; v < kHeld; ++v) rows(v).template levels<0>(levels[v], Words{});
        if (Rows::kBits == 8 || twice != 0) {
          add_rows(Constant<2>{}, kCoarse, earlier);
        } else {
          add_rows(Constant<1>{}, kCoarse, earlier);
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
  int span_;
  int copies_;             // of each term
  Buffer<int32_t> terms_;  // [groups / span, rows, kTerms, copies]
  Buffer<int32_t> bars_;   // [groups / span, copies]: the lowest of all rows
  void (PackedScorer::*kernel_)(PackedTile, int, int, int, float*, Fetcher) const = nullptr;
};

}  // namespace
}  // namespace kvstore::cpu

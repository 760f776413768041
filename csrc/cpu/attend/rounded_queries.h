// Queries as integers, for products with quantized keys. Each group is rounded to bytes. Where that would leave too
// large an error in a key's score, a second product adds what the rounding took.
#pragma once

#include "cpu/attend/packed_rows.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

/// One group of one query is a list of these words. Where a vector has several groups, each word is a vector.
struct Term {
  static constexpr int kUnit = 0;    // the value of one coarse step
  static constexpr int kBar = 1;     // a key whose scale is larger gets the second product
  static constexpr int kSum = 2;     // of the channels, which a key's minimum is multiplied by
  static constexpr int kCoarse = 3;  // kQuadWords of steps; then for each chain its products with the middle, negated
  static constexpr int kFine = kCoarse + kQuadWords + 2;  // the same for the second product
  static constexpr int kCount = kFine + kQuadWords + 2;
};

template <int kSpan>
KVSTORE_INLINE Words load_term(const int32_t* terms, int index) {
  return kSpan == 1 ? splat(terms[index]) : load(terms + index * kLanes);
}

template <Format kFormat>
struct QuerySteps {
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

class RoundedQueries {
 public:
  /// `queries` are [rows, padded channels]. `always_twice`: every key gets the second product.
  RoundedQueries(const Pool& pool, const float* queries, int rows, bool always_twice)
      : groups_(pool.layout.groups),
        rows_(rows),
        span_(rows > kDecodeRows ? 1 : span_for(groups_)),
        copies_(span_ == 1 ? 1 : kLanes),
        terms_(int64_t{rows} * groups_ / span_ * Term::kCount * copies_),
        bars_(groups_ / span_ * copies_) {
    // A group's levels deviate by about 0.37 of the middle one. Over 32 channels, each rounded, that makes 0.6.
    const float error_of_product =
        0.6f * static_cast<float>(middle_level(pool.format)) * sqrtf(static_cast<float>(groups_));
    const float most_error = always_twice ? 0.0f : is_rotated(pool.format) ? kMostRotatedError : kMostError;
    with_format(pool.format, [&](auto format) {
      if constexpr (is_quantized(format.value)) {
        with_span(span_, [&](auto span) {
          prepare<decltype(format)::value, span.value>(queries, most_error / error_of_product);
        });
      }
    });
  }

  /// Prefill has one group in a vector, which spares it a sum across the vector for each row.
  int span() const { return span_; }
  /// Of a row's `index`th span of groups. Those of the next row follow.
  int32_t* terms_of(int64_t row, int64_t index) const {
    return &terms_[(index * rows_ + row) * Term::kCount * copies_];
  }
  int32_t term_of(int64_t row, int group, int term) const {
    return terms_of(row, group / span_)[term * copies_ + group % span_ * 4];
  }
  /// A term for each span: the lowest bar of any row.
  const int32_t* lowest_bars() const { return bars_.data(); }

 private:
  /// The deviation that one product may leave in a score. The codes of `rot4` then err eight times as much. ggml's
  /// formats promise 2% whatever their own error.
  static constexpr float kMostRotatedError = 0.08f;
  static constexpr float kMostError = 0.01f;

  /// Narrow sums may wrap around on the way, but must end within 16 bits, and no two products may pass that.
  template <Format kFormat>
  static float stretch_for(const float* x, float largest) {
    constexpr int kChain = QuerySteps<kFormat>::kChain;
    constexpr int kRoom = INT16_MAX / QuerySteps<kFormat>::kMiddle;  // of which each rounding may take half a step
    if (QuerySteps<kFormat>::kInPairs) return INT16_MAX / largest;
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
      for (int i = 0; i < 4; ++i) sums[c / (4 * QuerySteps<kFormat>::kChain)][i] -= static_cast<uint32_t>(steps[c + i]);
    }
    for (int chain = 0; chain < 2; ++chain) {
      const uint32_t low = (sums[chain][0] + sums[chain][1]) * QuerySteps<kFormat>::kMiddle;
      const uint32_t high = (sums[chain][2] + sums[chain][3]) * QuerySteps<kFormat>::kMiddle;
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
  static void quantize(const float* x, float most_product, int32_t (&terms)[Term::kCount]) {
    const float largest = largest_magnitude(x, kGroup);
    const bool is_usable = largest >= 0x1p16f * FLT_MIN && largest <= FLT_MAX / kGroup;
    const float stretch = is_usable ? stretch_for<kFormat>(x, largest) : 0.0f;
    const float unit = is_usable ? 1.0f / stretch : largest < 1.0f ? 0.0f : kNan;
    write_as(terms + Term::kUnit, unit);
    write_as(terms + Term::kBar, is_usable ? most_product * stretch : kInfinity);
    int32_t steps[kGroup];
    for (int c = 0; c < kGroup; ++c) steps[c] = is_usable ? rounded(x[c] * stretch) : 0;
    if constexpr (QuerySteps<kFormat>::kInPairs) {
      write_pairs(steps, terms + Term::kCoarse);
      write_pairs(steps + kGroup / 2, terms + Term::kFine);
      return;
    }
    write_bytes<kFormat>(steps, terms + Term::kCoarse);
    for (int c = 0; c < kGroup; ++c) {
      const float rest = x[c] * stretch - static_cast<float>(steps[c]);
      steps[c] = clamped(rounded(rest * (1 << QuerySteps<kFormat>::kFineBits)), -INT8_MAX, int{INT8_MAX});
    }
    write_bytes<kFormat>(steps, terms + Term::kFine);
    if constexpr (has_minimum(kFormat)) {
      Vec sum{};
      for (int c = 0; c < kGroup; c += kLanes) sum += load(x + c);
      write_as(terms + Term::kSum, sum_of(sum));
    }
  }

  /// `most_product`: of a unit and a scale, for which one product is enough.
  template <Format kFormat, int kSpan>
  __attribute__((noinline)) void prepare(const float* queries, float most_product) const {
    const auto put = [](int32_t word, int32_t* out) KVSTORE_INLINED {
      if (kSpan == 1) *out = word;
      for (int quad = 0; quad < kQuads && kSpan > 1; quad += kSpan) std::fill_n(out + 4 * quad, 4, word);
    };
    for (int group = 0; group < groups_; ++group) {
      float lowest = kInfinity;
      for (int64_t row = 0; row < rows_; ++row) {
        int32_t terms[Term::kCount] = {};
        quantize<kFormat>(queries + (row * groups_ + group) * kGroup, most_product, terms);
        lowest = lesser(lowest, read_as<float>(terms + Term::kBar));
        int32_t* out = terms_of(row, group / kSpan) + group % kSpan * 4;
        for (int i = 0; i < Term::kCount; ++i) put(terms[i], out + i * (kSpan == 1 ? 1 : kLanes));
      }
      put(static_cast<int32_t>(bits_of(lowest)), &bars_[group / kSpan * copies_ + group % kSpan * 4]);
    }
  }

  int groups_;
  int rows_;
  int span_;
  int copies_;             // of each term
  Buffer<int32_t> terms_;  // [groups / span, rows, Term::kCount, copies]
  Buffer<int32_t> bars_;   // [groups / span, copies]
};

}  // namespace
}  // namespace kvstore::cpu

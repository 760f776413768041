// Estimates scores from sketches. Four signs at a time index a table of the query's signed sums, in registers.
#pragma once

#include "cpu/attend/scores.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

class SketchScorer {
 public:
  /// The lines for each step of the pacer: enough for a sketch, which takes fewer steps in wider vectors.
  static constexpr int kPacedLines = kLanes == 16 ? 4 : 3;
  using Fetcher = Pacer<kPacedLines>;

  /// Only keys before `limit` are looked at.
  SketchScorer(const Queries& queries, const Summaries& summaries, int64_t limit)
      : queries_(queries),
        summaries_(summaries),
        stored_(queries.stored(queries.params.k_pool)),
        layout_{queries.channels},
        rows_(queries.rows),
        limit_(limit),
        rotated_(int64_t{rows_} * layout_.channels),
        tables_(int64_t{rows_} * table_bytes()),
        terms_(rows_) {
    for (int row = 0; row < rows_; ++row) {
      float* query = &rotated_[int64_t{row} * layout_.channels];
      for (int c = 0; c < layout_.channels; ++c) query[c] = queries.row(row)[c] * queries.params.scoring.scale;
      rotate(query, layout_.channels);
      make_tables(query, row);
    }
  }

  /// Fills `scores` [rows, kTile] for the keys from `first`, a multiple of kTile, on. Passes over a sketch
  /// with no key among the bits of `wanted`. `exact` is one thread's, and made here if keys have no sketch.
  void score(int64_t first, uint64_t wanted, float* scores, Fetcher& pacer, std::optional<Scorer>& exact) const {
    if constexpr (kScoresPairs) {
      if (first + kTile <= limit_ && static_cast<uint32_t>(wanted) != 0 && wanted >> kHeaderTokens != 0) {
        const Sketches<2> pair = {summaries_.of(stored_, first), summaries_.of(stored_, first + kHeaderTokens)};
        if (read_as<int32_t>(pair[0]) == kHeaderTokens && read_as<int32_t>(pair[1]) == kHeaderTokens)
          return score_sketches(pair, scores, pacer);
      }
    }
    for (int64_t key = first; key < lesser(first + kTile, limit_); key += kHeaderTokens) {
      if (static_cast<uint32_t>(wanted >> (key - first)) == 0) continue;
      const auto count = static_cast<int>(lesser<int64_t>(kHeaderTokens, limit_ - key));
      const uint8_t* sketch = summaries_.of(stored_, key);
      if (count < kHeaderTokens || read_as<int32_t>(sketch) != count) {
        score_exactly(key, count, scores + key - first, exact);
      } else {
        score_sketches<1>({sketch}, scores + key - first, pacer);
      }
    }
  }

  /// How many times `score` steps its pacer for one tile.
  int pacer_steps() const {
    return kTile / kHeaderTokens * ceil_div(rows_, 4) *
           (2 + greater(kHeaderTokens / kVectorBytes, 1) * ceil_div(table_bytes() / 2, 4 * kStride));
  }

 private:
  /// A tile's two sketches then share the loads of queries and tables, and hide each other's latency.
  static constexpr bool kScoresPairs = kLanes == 16;
  static_assert(kTile == 2 * kHeaderTokens);
  template <size_t kCount>
  using Sketches = std::array<const uint8_t*, kCount>;

  static constexpr int kVectorBytes = sizeof(Words);
  /// A vector of signs is half a column, one, or two.
  static constexpr int kStride = greater(kVectorBytes, kHeaderTokens);
  /// Table entries go up to this, so that eight of them add up within a byte.
  static constexpr int kLargestEntry = 31;

  /// An estimate is (sum of entries * step + offset) * the key's scale.
  struct Terms {
    float step;
    float offset;
  };

  /// A row's tables lie as the signs do, 16 entries twice for each column: first all for low halves of bytes,
  /// then all for high halves.
  int table_bytes() const { return 2 * layout_.channels / 8 * kHeaderTokens; }

  void make_tables(const float* query, int row) {
    float widest = 0.0f;
    float total = 0.0f;
    for (int c = 0; c < layout_.channels; c += 4) {
      const float size =
          magnitude(query[c]) + magnitude(query[c + 1]) + magnitude(query[c + 2]) + magnitude(query[c + 3]);
      widest = greater(widest, size);
      total += size;
    }
    const float step = 2.0f * widest / kLargestEntry;
    const float inverse = step > 0.0f ? 1.0f / step : 0.0f;
    terms_[row] = {step, -total};
    for (int c = 0; c < layout_.channels; c += 4) {
      uint8_t* table = &tables_[int64_t{row} * table_bytes() + c % 8 / 4 * (table_bytes() / 2) + c / 8 * kHeaderTokens];
      float sums[16] = {};  // above the least that these four channels can give
      for (int bit = 0; bit < 4; ++bit) {
        const float x = query[c + bit];
        for (int signs = 0; signs < 16; ++signs) sums[signs] += magnitude(x) + ((signs >> bit & 1) != 0 ? x : -x);
      }
      for (int signs = 0; signs < 16; ++signs) {
        table[signs] = table[signs + 16] =
            static_cast<uint8_t>(clamped<float>(sums[signs] * inverse + 0.5f, 0.0f, kLargestEntry));
      }
    }
  }

  __attribute__((noinline)) void score_exactly(int64_t key, int count, float* scores,
                                               std::optional<Scorer>& exact) const {
    if (!exact) exact.emplace(queries_, false);
    KeyTile tile;
    TileRows stored;
    Lookahead ahead;
    tile.set_range(key, count);
    stored.locate(stored_, tile, false, ahead);
    ahead.seal();
    ahead.finish();
    const Buffer<float> whole(int64_t{rows_} * kTile);
    exact->score(tile, stored, 0, whole.data(), ahead, 0.0f);
    for (int row = 0; row < rows_; ++row) std::copy_n(&whole[row * kTile], count, scores + row * kTile);
  }

  template <size_t kCount>
  KVSTORE_INLINE void score_sketches(Sketches<kCount> sketches, float* scores, Fetcher& pacer) const {
    for_row_blocks<4>(0, rows_,
                      [&](auto rows, int row) { score_rows<rows.value>(sketches, row, scores + row * kTile, pacer); });
  }

  template <int kRows, size_t kCount>
  void score_rows(Sketches<kCount> sketches, int row, float* __restrict__ scores, Fetcher& shared_pacer) const {
    constexpr int kKeys = lesser(kVectorBytes, kHeaderTokens);
    constexpr int kSums = kCount * kRows;  // by sketch, then by row
    const int64_t half = table_bytes() / 2;
    const int64_t signs = layout_.signs();
    const uint8_t* tables = &tables_[row * 2 * half];
    Fetcher pacer = shared_pacer;
    const auto step_pacer = [&]() __attribute__((always_inline)) {
      KVSTORE_UNROLL
      for (size_t s = 0; s < kCount; ++s) pacer.step();
    };
    step_pacer();
    const auto centres = multiply_centres<kRows, kCount>(&rotated_[int64_t{row} * layout_.channels], layout_.channels,
                                                         [&](size_t s) { return sketches[s] + kSummaryCountBytes; });

    for (int key = 0; key < kHeaderTokens; key += kKeys) {
      // Sums of bytes never carry, so they are made 16 bits at a time. Those are summed both whole and shifted down to
      // their odd keys; the even keys' sums are the difference.
      Halves whole[kSums] = {};
      Halves odd[kSums] = {};
      for (int64_t start = key; start < half; start += 4 * kStride) {
        step_pacer();
        Halves bytes[kSums] = {};
        const auto add_signs = [&](int64_t at) __attribute__((always_inline)) {
          Words indices[kCount][2];
          KVSTORE_UNROLL
          for (size_t s = 0; s < kCount; ++s) {
            const Words both = in_register(load_as<Words>(sketches[s] + signs + at));
            indices[s][0] = both & 0x0f0f0f0f;
            indices[s][1] = shift_down(both, 4) & 0x0f0f0f0f;
          }
          KVSTORE_UNROLL
          for (int i = 0; i < 2 * kRows; ++i) {
            const Words table = load_as<Words>(tables + i * half + at);
            KVSTORE_UNROLL
            for (size_t s = 0; s < kCount; ++s) {
              Halves& sum = bytes[s * kRows + i / 2];
              sum += reinterpret_cast<Halves>(look_up(table, indices[s][i % 2]));
              KVSTORE_PIN(sum);
            }
          }
        };
        add_signs(start);
        add_signs(start + kStride);
        if (kStride == kHeaderTokens || start + 2 * kStride < half) {
          add_signs(start + 2 * kStride);
          add_signs(start + 3 * kStride);
        }
        KVSTORE_UNROLL
        for (int i = 0; i < kSums; ++i) {
          whole[i] += bytes[i];
          odd[i] += bytes[i] >> 8;
        }
      }
      KVSTORE_UNROLL
      for (int i = 0; i < kSums; ++i) {
        const int s = i / kRows;
        const int r = i % kRows;
        Words sums[kKeys / kLanes];
        join_byte_sums(reinterpret_cast<Words>(whole[i] - (odd[i] << 8)), reinterpret_cast<Words>(odd[i]), sums);
        KVSTORE_UNROLL
        for (int v = 0; v < kKeys / kLanes; ++v) {
          const Vec product = fma(to_floats(sums[v]), splat(terms_[row + r].step), splat(terms_[row + r].offset));
          const Vec scales = load_bf16(sketches[s] + layout_.scales() + 2 * (key + v * kLanes));
          store(scores + r * kTile + s * kHeaderTokens + key + v * kLanes, fma(product, scales, splat(centres[s][r])));
        }
      }
    }
    step_pacer();
    shared_pacer = pacer;
  }

  const Queries& queries_;
  const Summaries& summaries_;
  StoredHead stored_;
  SketchLayout layout_;
  int rows_;
  int64_t limit_;
  Buffer<float> rotated_;  // [rows, channels], scaled
  Buffer<uint8_t> tables_;
  Buffer<Terms> terms_;
};

}  // namespace
}  // namespace kvstore::cpu

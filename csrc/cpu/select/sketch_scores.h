// Estimates scores from sketches. Four signs at a time index a table of the query's signed sums, in registers.
#pragma once

#include "cpu/attend/scores.h"
#include "cpu/simd/products.h"

namespace kvstore::cpu {
namespace {

/// Where the sketches of some neighbouring keys lie for KV head 0. Other heads' lie at a fixed distance from them.
template <int kKeys>
struct SketchPlaces {
  const uint8_t* at[kKeys / kHeaderTokens];

  /// A sketch that is not stored gets an address that is good for fetching.
  void locate(const SelectParams& params, int64_t seq, int64_t first, int64_t limit) {
    const StoredHead stored{params.k_pool, params.paging, seq, 0};
    const KeyRange released = params.paging.released_keys(seq);
    for (const uint8_t*& sketch : at) {
      sketch =
          first < limit && !released.holds(first) ? params.summaries.of(stored, first) : params.summaries.bytes.data;
      first += kHeaderTokens;
    }
  }
};

/// One head's sketches: those of a tile, and those of later tiles after them.
struct HeadSketches {
  const uint8_t* const* places;
  int64_t offset;

  KVSTORE_INLINE const uint8_t* operator[](int64_t index) const { return places[index] + offset; }
  KVSTORE_INLINE HeadSketches from(int64_t index) const { return {places + index, offset}; }
};

class SketchScorer {
 public:
  /// Only keys before `limit` are looked at. Their scales are multiplied by `scale_factor`.
  SketchScorer(const Queries& queries, int64_t limit, float scale_factor)
      : queries_(queries),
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
      make_tables(query, row, scale_factor);
    }
  }

  /// Fills `scores` [rows, kTile] for the keys from `first`, a multiple of kTile, on, and fetches the `next` tile's
  /// sketches. Passes over a sketch with no key among the bits of `wanted`. `exact` is one thread's, and made here if
  /// keys have no sketch.
  KVSTORE_INLINE void score(int64_t first, uint64_t wanted, HeadSketches own, HeadSketches next, float* scores,
                            std::unique_ptr<Scorer>& exact) const {
    if constexpr (kScoresPairs) {
      if (first + kTile <= limit_ && static_cast<uint32_t>(wanted) != 0 && wanted >> kHeaderTokens != 0 &&
          read_as<int32_t>(own[0]) == kHeaderTokens && read_as<int32_t>(own[1]) == kHeaderTokens) {
        return score_sketches<2>(own, next, scores);
      }
    }
    for (int half = 0; half < kTile / kHeaderTokens; ++half) {
      const int64_t at = int64_t{half} * kHeaderTokens;
      const auto count = static_cast<int>(lesser<int64_t>(kHeaderTokens, limit_ - first - at));
      if (count <= 0 || static_cast<uint32_t>(wanted >> at) == 0) continue;
      if (count < kHeaderTokens || read_as<int32_t>(own[half]) != count) {
        score_exactly(first + at, count, scores + at, exact);
      } else {
        score_sketches<1>(own.from(half), next.from(half), scores + at);
      }
    }
  }

 private:
  /// A tile's two sketches then share the loads of queries and tables, and hide each other's latency.
  static constexpr bool kScoresPairs = kLanes == 16;
  static_assert(kTile == 2 * kHeaderTokens);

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

  void make_tables(const float* query, int row, float scale_factor) {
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
    terms_[row] = {scale_factor * step, scale_factor * -total};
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
                                               std::unique_ptr<Scorer>& exact) const {
    if (!exact) exact = std::make_unique<Scorer>(queries_, false);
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
  KVSTORE_INLINE void score_sketches(HeadSketches own, HeadSketches next, float* scores) const {
    for_row_blocks<4>(
        0, rows_, [&](auto rows, int row) { score_rows<rows.value, kCount>(own, next, row, scores + row * kTile); });
  }

  template <int kRows, size_t kCount>
  __attribute__((noinline)) void score_rows(HeadSketches own, HeadSketches next, int row,
                                            float* __restrict__ scores) const {
    constexpr int kKeys = lesser(kVectorBytes, kHeaderTokens);
    constexpr int kSums = kCount * kRows;  // by sketch, then by row
    const int64_t half = table_bytes() / 2;
    const int64_t signs = layout_.signs();
    const uint8_t* tables = &tables_[row * 2 * half];
    const uint8_t* sketches[kCount];
    const uint8_t* coming[kCount];
    for (size_t s = 0; s < kCount; ++s) sketches[s] = own[s], coming[s] = next[s];
    // Centres are half as large as signs, so the loop over the signs fetches half as much again as it reads.
    const auto fetch = [&](auto lines) __attribute__((always_inline)) {
      prefetch<kCount * lines.value>([&](int i) { return coming[i % kCount] + i / kCount * kLineBytes; });
      for (const uint8_t*& sketch : coming) sketch += lines.value * kLineBytes;
    };
    fetch(Constant<2>{});
    const auto centres = multiply_centres<kRows, kCount>(&rotated_[int64_t{row} * layout_.channels], layout_.channels,
                                                         [&](size_t s) { return sketches[s] + kSummaryCountBytes; });

    for (int key = 0; key < kHeaderTokens; key += kKeys) {
      // Sums of bytes never carry, so they are made 16 bits at a time. Those are summed both whole and shifted down to
      // their odd keys; the even keys' sums are the difference.
      Halves whole[kSums] = {};
      Halves odd[kSums] = {};
      for (int64_t start = key; start < half; start += 4 * kStride) {
        if (key == 0) fetch(Constant<6 * kStride / kLineBytes>{});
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
  }

  const Queries& queries_;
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

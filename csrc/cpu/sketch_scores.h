// Estimates scores from sketches. Four signs at a time index a table of the query's signed sums, in registers.
#pragma once

#include "cpu/queries.h"
#include "cpu/tiles.h"

namespace kvstore::cpu {
namespace {

class SketchScorer {
 public:
  /// The lines for each step of the pacer: enough for a sketch, which takes fewer steps in wider vectors.
  static constexpr int kPacedLines = kLanes == 16 ? 4 : 3;
  using Fetcher = Pacer<kPacedLines>;

  /// Only keys before `limit` are looked at.
  SketchScorer(const Queries& queries, const Summaries& summaries, int64_t limit)
      : summaries_(summaries),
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
  /// with no key among the bits of `wanted`.
  void score(int64_t first, uint64_t wanted, float* scores, Fetcher& pacer) const {
    for (int64_t key = first; key < lesser(first + kTile, limit_); key += kHeaderTokens) {
      if (static_cast<uint32_t>(wanted >> (key - first)) == 0) continue;
      const auto count = static_cast<int>(lesser<int64_t>(kHeaderTokens, limit_ - key));
      const uint8_t* sketch = summaries_.of(stored_, key);
      if (count < kHeaderTokens || read_as<int32_t>(sketch) != count) {
        score_afresh(key, count, scores + key - first, pacer);
      } else {
        score_sketch(sketch, scores + key - first, pacer);
      }
    }
  }

  /// How many times `score` steps its pacer for one tile.
  int pacer_steps() const {
    return kTile / kHeaderTokens * ceil_div(rows_, 4) *
           (2 + greater(kHeaderTokens / kVectorBytes, 1) * ceil_div(table_bytes() / 2, 4 * kStride));
  }

 private:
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

  __attribute__((noinline)) void score_afresh(int64_t key, int count, float* scores, Fetcher& pacer) const {
    const Buffer<float> scratch(kHeaderTokens * layout_.channels);
    const Buffer<uint8_t> sketch(layout_.bytes());
    make_sketch(stored_, key, count, scratch.data(), sketch.data());
    score_sketch(sketch.data(), scores, pacer);
  }

  KVSTORE_INLINE void score_sketch(const uint8_t* sketch, float* scores, Fetcher& pacer) const {
    for_row_blocks<4>(0, rows_,
                      [&](auto rows, int row) { score_rows<rows.value>(sketch, row, scores + row * kTile, pacer); });
  }

  template <int kRows>
  void score_rows(const uint8_t* sketch, int row, float* __restrict__ scores, Fetcher& shared_pacer) const {
    Fetcher pacer = shared_pacer;
    pacer.step();
    constexpr int kKeys = lesser(kVectorBytes, kHeaderTokens);
    const int64_t channels = layout_.channels;
    const int64_t half = table_bytes() / 2;
    const uint8_t* signs = sketch + layout_.signs();
    const uint8_t* tables = &tables_[row * 2 * half];

    Vec centre_sums[4] = {};
    for (int64_t group = 0; group < channels; group += kGroup) {
      KVSTORE_UNROLL
      for (int64_t c = group; c < group + kGroup; c += kLanes) {
        const Vec centre = load_f16(sketch + kSummaryCountBytes + 2 * c);
        KVSTORE_UNROLL
        for (int r = 0; r < kRows; ++r)
          centre_sums[r] = fma(load(&rotated_[(row + r) * channels + c]), centre, centre_sums[r]);
      }
    }
    const Four centres = sum_each(centre_sums[0], centre_sums[1], centre_sums[2], centre_sums[3]);

    for (int key = 0; key < kHeaderTokens; key += kKeys) {
      // Sums of bytes never carry, so they are made 16 bits at a time. Those are summed both whole and shifted down to
      // their odd keys; the even keys' sums are the difference.
      Halves whole[kRows] = {};
      Halves odd[kRows] = {};
      for (int64_t start = key; start < half; start += 4 * kStride) {
        pacer.step();
        Halves bytes[kRows] = {};
        const auto add_signs = [&](int64_t at) __attribute__((always_inline)) {
          const Words both = in_register(load_as<Words>(signs + at));
          const Words indices[2] = {both & 0x0f0f0f0f, shift_down(both, 4) & 0x0f0f0f0f};
          KVSTORE_UNROLL
          for (int i = 0; i < 2 * kRows; ++i) {
            const Words entries = look_up(load_as<Words>(tables + i * half + at), indices[i % 2]);
            bytes[i / 2] = in_register(bytes[i / 2] + reinterpret_cast<Halves>(entries));
          }
        };
        add_signs(start);
        add_signs(start + kStride);
        if (kStride == kHeaderTokens || start + 2 * kStride < half) {
          add_signs(start + 2 * kStride);
          add_signs(start + 3 * kStride);
        }
        KVSTORE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          whole[r] += bytes[r];
          odd[r] += bytes[r] >> 8;
        }
      }
      KVSTORE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Words sums[kKeys / kLanes];
        join_byte_sums(reinterpret_cast<Words>(whole[r] - (odd[r] << 8)), reinterpret_cast<Words>(odd[r]), sums);
        KVSTORE_UNROLL
        for (int v = 0; v < kKeys / kLanes; ++v) {
          const Vec product = fma(to_floats(sums[v]), splat(terms_[row + r].step), splat(terms_[row + r].offset));
          store(scores + r * kTile + key + v * kLanes,
                fma(product, load_bf16(sketch + layout_.scales() + 2 * (key + v * kLanes)), splat(centres[r])));
        }
      }
    }
    pacer.step();
    shared_pacer = pacer;
  }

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

// Scaled products of a task's queries with a tile's keys, by the fastest route for the format and the row count.
#pragma once

#include "cpu/attend/decoded_tile.h"
#include "cpu/attend/packed_scores.h"
#include "cpu/attend/pair_scores.h"
#include "cpu/attend/queries.h"

namespace kvstore::cpu {
namespace {

/// Decode on float keys: each key stays a row, and lanes are summed at the end. `queries` is
/// [channels / kLanes, kDecodeRows, kLanes], in the order of `load_in_pairs`.
template <Format kFormat, int kRows>
__attribute__((noinline)) void dot_rows(const float* queries, int channels, const uint8_t* const* keys, int count,
                                        float* scores, Lookahead& ahead, float share) {
  constexpr int kKeys = kRows * 5 < kRegisters ? 4 : 2;
  auto pacer =
      ahead.pace<lines_for(kFormat, kKeys * kGroup)>(share, ceil_div(count, kKeys) * ceil_div(channels, kGroup));
  for (int t = 0; t < count; t += kKeys) {
    Vec sums[kRows * kKeys] = {};
    const float* query = queries;
    for (int64_t next = 0; next < channels; next += kGroup) {
      const int64_t group = lesser<int64_t>(next, channels - kGroup);
      pacer.step();
      KVSTORE_UNROLL
      for (int vector = 0; vector < kGroup / kLanes; ++vector, query += kDecodeRows * kLanes) {
        add_outer_product<kRows, kKeys>([&](int r) { return load(query + r * kLanes); },
                                        [&](int k) { return load_in_pairs<kFormat>(keys[t + k], group, vector); },
                                        sums);
      }
    }
    KVSTORE_UNROLL
    for (int i = 0; i < kRows * kKeys; i += 4) {
      const Four four = sum_each(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
      for (int k = 0; k < 4; ++k) scores[(i + k) / kKeys * kTile + t + (i + k) % kKeys] = four[k];
    }
  }
}

class Scorer {
 public:
  Scorer(const Queries& queries, bool precise)
      : queries_(queries), pool_(queries.params.k_pool), rows_(queries.rows), channels_(queries.channels) {
    const QueryParams& params = queries.params;
#ifdef KVSTORE_BF16_DOT
    if (!precise && PairScorer::suits(params, rows_)) {
      pairs_.emplace(queries);
      return;
    }
#endif
    prepared_ = Buffer<float>(int64_t{rows_} * channels_);
    for (int r = 0; r < rows_; ++r) {
      float* query = &prepared_[int64_t{r} * channels_];
      for (int c = 0; c < channels_; c += kLanes) store(query + c, load(queries.row(r) + c) * params.scoring.scale);
      if (is_rotated(pool_.format) && !params.scoring.rope_cos) rotate(query, channels_);
    }
    if (is_quantized(pool_.format) && !precise && (is_rotated(pool_.format) || fits_16_bits())) {
      // What a score missed cannot be added once it is capped.
      packed_.emplace(pool_, prepared_.data(), rows_, params.scoring.softcap != 0.0f);
      return;
    }
    const bool in_place =
        rows_ > kDecodeRows ? pool_.format == Format::kF32 && has_whole_steps(pool_, kGroup) : is_read_in_place(pool_);
    if (!in_place || params.scoring.rope_cos) decoded_.emplace(pool_, channels_);
    if (rows_ > kDecodeRows) {
      columns_ = Buffer<int32_t>(channels_ * kTile);
    } else {
      lay_out_for_dot();
    }
  }

  /// Fills `scores` [rows, kTile] from `first_row` on, for the tile's keys. Fetches the next tile up to `share`.
  KVSTORE_INLINE void score(const KeyTile& tile, const TileRows& stored, int first_row, float* scores, Lookahead& ahead,
                            float share) {
    if (packed_) return packed_->score(stored, tile.count, first_row, scores, ahead, share);
    score_floats(tile, stored, first_row, scores, ahead, share);
  }

  /// The route by products of integers, if it was chosen.
  const PackedScorer* packed() const { return packed_ ? &*packed_ : nullptr; }

#ifdef KVSTORE_BF16_DOT
  /// The route that can also score a band of rows at a time, if it was chosen.
  PairScorer* pairs() { return pairs_ ? &*pairs_ : nullptr; }
#endif

 private:
  __attribute__((noinline)) void score_floats(const KeyTile& tile, const TileRows& stored, int first_row, float* scores,
                                              Lookahead& ahead, float share) {
#ifdef KVSTORE_BF16_DOT
    if (pairs_) {
      pairs_->load_tile(stored, tile.count);
      return pairs_->score({first_row, rows_}, scores + first_row * kTile, ahead, share);
    }
#endif
    if (decoded_) decoded_->decode(stored, tile.count);
    if (queries_.params.scoring.rope_cos) turn_keys(tile);
    const uint8_t* const* keys = decoded_ ? decoded_->rows() : stored.rows;
    if (rows_ > kDecodeRows) {
      transpose_rows(keys, channels_, columns_.data());
      return multiply_rows<FloatSum, false>({prepared_.data(), channels_}, {columns_.data(), kTile}, {first_row, rows_},
                                            kTile, channels_, 1.0f, scores, kTile, ahead, share);
    }
    with_format(decoded_ ? Format::kF32 : pool_.format, [&](auto format) {
      if constexpr (!is_quantized(format.value)) {
        for_row_blocks<4>(first_row, rows_, [&](auto count, int row) {
          dot_rows<decltype(format)::value, count.value>(
              &prepared_[row * kLanes], decoded_ ? channels_ : pool_.channels, keys, tile.count, scores + row * kTile,
              ahead, share * static_cast<float>(row + count.value) / static_cast<float>(rows_));
        });
      }
    });
  }

  /// False if a query has a channel so large that most of its others would keep 5 bits or fewer beside it.
  bool fits_16_bits() const {
    constexpr float kMostRatio = 1024.0f;
    for (int r = 0; r < rows_; ++r) {
      const float* query = queries_.row(r);
      const float least = largest_magnitude(query, channels_) / kMostRatio;
      int balance = 0;
      for (int c = 0; c < channels_; ++c) balance += query[c] == 0.0f ? 0 : magnitude(query[c]) < least ? -1 : 1;
      if (balance < 0) return false;
    }
    return true;
  }

  void lay_out_for_dot() {
    const bool paired = !decoded_ && pool_.format == Format::kBf16;
    Buffer<float> laid_out(kDecodeRows * channels_);
    const int overlap = decoded_ ? 0 : channels_ - pool_.channels;
    for (int r = 0; r < rows_; ++r) {
      if (float* last = &prepared_[(r + 1) * channels_ - kGroup]; overlap > 0)
        std::rotate(last, last + kGroup - overlap, last + kGroup);  // the zeros meet the channels that come again
      for (int c = 0; c < channels_; c += 2 * kLanes) {
        const float* in = &prepared_[r * channels_ + c];
        float* out = &laid_out[c * kDecodeRows + r * kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          out[lane] = paired ? in[2 * lane] : in[lane];
          out[kDecodeRows * kLanes + lane] = paired ? in[2 * lane + 1] : in[kLanes + lane];
        }
      }
    }
    prepared_ = std::move(laid_out);
  }

  void turn_keys(const KeyTile& tile) const {
    const Sequence& sequence = queries_.sequence;
    for (int t = 0; t < tile.count; ++t) {
      if (is_rotated(pool_.format)) unrotate(decoded_->row(t), channels_);
      apply_rope(sequence.scoring, sequence.key_position(tile.keys[t], sequence.key_place(tile.keys[t])),
                 decoded_->row(t));
    }
  }

  const Queries& queries_;
  const Pool& pool_;
  int rows_;
  int channels_;
  Buffer<float> prepared_;   // the queries as the chosen route wants them
  Buffer<int32_t> columns_;  // prefill: the tile transposed, [words, kTile]
  std::optional<PackedScorer> packed_;
  std::optional<DecodedTile> decoded_;
#ifdef KVSTORE_BF16_DOT
  std::optional<PairScorer> pairs_;
#endif
};

}  // namespace
}  // namespace kvstore::cpu

// Prefill's scores as products of bf16 pairs. What bf16 cannot hold is split into two terms, which keep 16 bits.
#pragma once

#include "cpu/attend/decoded_tile.h"
#include "cpu/attend/queries.h"
#include "cpu/simd/pair_products.h"

#ifdef KVSTORE_BF16_DOT
namespace kvstore::cpu {
namespace {

class PairScorer {
 public:
  /// Whether this is the fastest route that keeps the promised accuracy.
  static bool suits(const QueryParams& params, int rows) {
    const Pool& pool = params.k_pool;
    if (is_quantized(pool.format)) return kHasMatrices && rows >= kFewestDecodedRows;
    return rows > kDecodeRows && params.q.dtype == Dtype::kBf16 && pool.format == Format::kBf16 &&
           has_whole_steps(pool, 8);
  }

  explicit PairScorer(const Queries& queries)
      : rows_(queries.rows),
        channels_(queries.channels),
        terms_(terms_for(queries.params)),
        words_(terms_ * channels_ / 2),
        stored_words_(terms_ > 1 ? words_ : queries.params.k_pool.channels / 2),
        queries_(int64_t{rows_} * words_),
        columns_(words_ * kTile) {
    const QueryParams& params = queries.params;
    std::fill(&columns_[stored_words_ * kTile], &columns_[words_ * kTile], 0);
    if (terms_ > 1) {
      decoded_.emplace(params.k_pool, channels_);
      split_ = Buffer<int32_t>(words_ * kTile);
    }
    // A power of two leaves bf16 queries exact. Any other scale must wait for the scores.
    const float scale = params.scoring.scale;
    const bool scales_queries = terms_ == 3 || (bits_of(scale) & 0x7fffff) == 0;
    factor_ = scales_queries ? 1.0f : scale;
    alignas(kLineBytes) float query[kMaxHeadDim];
    for (int row = 0; row < rows_; ++row) {
      for (int c = 0; c < channels_; c += kLanes)
        store(query + c, load(queries.row(row) + c) * (scales_queries ? scale : 1.0f));
      if (is_rotated(params.k_pool.format)) rotate(query, channels_);
      write_terms(query, 2, &queries_[int64_t{row} * words_]);
    }
  }

  void load_tile(const TileRows& stored, int count) {
    const uint8_t* split_rows[kTile];
    if (decoded_) {
      decoded_->decode(stored, count);
      for (int t = 0; t < count; ++t) write_terms(decoded_->row(t), 1, &split_[t * words_]);
      for (int t = 0; t < kTile; ++t)
        split_rows[t] = reinterpret_cast<const uint8_t*>(&split_[lesser(t, count - 1) * words_]);
    }
    transpose_rows(decoded_ ? split_rows : stored.rows, stored_words_, columns_.data());
  }

  /// Fills `scores` with those of `rows` for the loaded tile, and fetches the next one up to `share`.
  void score(KeyRange rows, float* scores, Lookahead& ahead, float share) const {
    multiply_pairs<false>({&queries_[rows.begin * words_], words_}, {columns_.data(), kTile}, {0, rows.size()}, kTile,
                          words_, factor_, scores, kTile, ahead, share);
  }

 private:
  /// A score is the rounded query times the rounded key, plus times the key's rest, plus the query's rest times the
  /// rounded key: as many of these as are not zero.
  static int terms_for(const QueryParams& params) {
    if (!is_quantized(params.k_pool.format)) return 1;
    return params.q.dtype == Dtype::kBf16 && !is_rotated(params.k_pool.format) ? 2 : 3;
  }

  KVSTORE_INLINE void write_terms(const float* x, int term_of_rest, int32_t* out) const {
    for (int term = 0; term < terms_; ++term, out += channels_ / 2) {
      if (term == term_of_rest) {
        write_pairs<true>(x, channels_, out);
      } else {
        write_pairs<false>(x, channels_, out);
      }
    }
  }

  int rows_;
  int channels_;
  int terms_;
  int words_;         // of a row, over all terms
  int stored_words_;  // those that are not padding
  float factor_ = 1.0f;
  Buffer<int32_t> queries_;  // [rows, words]
  Buffer<int32_t> columns_;  // the tile transposed, [words, kTile]
  Buffer<int32_t> split_;    // quantized keys' terms, [kTile, words]
  std::optional<DecodedTile> decoded_;
  [[maybe_unused]] MatrixLease lease_;
};

}  // namespace
}  // namespace kvstore::cpu
#endif

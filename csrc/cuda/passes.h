// What is done to a score after the product: the cap, biases, masks and visibility. A hidden key's becomes -infinity.
#pragma once

#include "cuda/rows.h"
#include "cuda/tasks.h"

namespace kvstore::cuda {

constexpr float kLog2E = 1.4426950408889634f;

struct QueryRow {
  int token = 0;
  int head = 0;
  int place = 0;
  int position = 0;
  KeySpan sinks, recent;  // the places that it sees

  KVSTORE_DEVICE static QueryRow of(const Sequence& sequence, int token, int head) {
    const int64_t place = sequence.query_place(token);
    const VisibleKeys visible = sequence.visible_places(place, place);
    return {token,
            head,
            static_cast<int>(place),
            static_cast<int>(sequence.query_position(token, place)),
            KeySpan::of(visible.sinks),
            KeySpan::of(visible.recent)};
  }

  KVSTORE_DEVICE bool sees(int place) const { return sinks.holds(place) || recent.holds(place); }
};

struct PlacedKey {
  int key = -1;  // negative: absent
  int place = -1;
  int position = 0;

  KVSTORE_DEVICE static PlacedKey of(const Sequence& sequence, int key) {
    if (key < 0) return {};
    const int64_t place = sequence.key_place(key);
    return {key, static_cast<int>(place), static_cast<int>(sequence.key_position(key, place))};
  }
};

/// Whether `biased` does more than hide what `QueryRow::sees` does not.
KVSTORE_INLINE bool has_biases(const Scoring& scoring) {
  return scoring.alibi_slopes || scoring.relative_buckets || scoring.mask || scoring.tree_mask;
}

KVSTORE_INLINE bool modifies_scores(const Scoring& scoring) {
  return has_biases(scoring) || scoring.softcap != 0.0f || scoring.relative_keys;
}

KVSTORE_DEVICE float capped(const Scoring& scoring, float score) {
  return scoring.softcap == 0.0f ? score : scoring.softcap * tanhf(score / scoring.softcap);
}

/// In error by about 1e-7 of the cap, which is far below the rounding of 16-bit operands.
KVSTORE_DEVICE float roughly_capped(float score, float cap, float inverse_cap) {
  return fmaf(-2.0f * cap, fast_reciprocal(fast_exp2(score * inverse_cap * (2.0f * kLog2E)) + 1.0f), cap);
}

/// The passes after the cap. Hiding replaces the score, which may be NaN.
KVSTORE_DEVICE float biased(const Sequence& sequence, const QueryRow& row, PlacedKey key, float score) {
  const Scoring& scoring = sequence.scoring;
  if (!row.sees(key.place) || sequence.tree_hides(row.token, key.key)) return -kInfinity;
  const ExactRule& exact = scoring.exact;
  if (exact.tokens && sequence.exact_keys(row.token, row.place).holds(key.key, key.place) != exact.on_copies)
    return -kInfinity;
  if (scoring.alibi_slopes) {
    const float distance = magnitude(static_cast<float>(int64_t{row.position} - key.position));
    score = fmaf(-scoring.alibi_slopes(sequence.index, row.head), distance, score);
  }
  if (scoring.relative_buckets) {
    const int64_t distance = relative_distance(row.position, key.position, scoring.relative_buckets.size[0]);
    score += scoring.relative_table(scoring.relative_buckets(distance), row.head);
  }
  if (!scoring.mask) return score;
  const float term = scoring.mask_term(row.token, row.head, key.key);
  return term == -kInfinity ? term : score + term;
}

/// log(exp(score) + exp(floor)), within 2e-7. See `Floors`.
KVSTORE_DEVICE float with_floor(float score, float floor) {
  if (floor == -kInfinity || score < floor - Floors::kReach) return score;
  const float ratio = fast_exp2(-magnitude(score - floor) * kLog2E);
  const float x = ratio * fast_reciprocal(ratio + 2.0f);  // log(1 + ratio) is 2 atanh(x)
  float series = 2.0f / 11;
#pragma unroll
  for (int odd = 9; odd > 0; odd -= 2) series = fmaf(series, x * x, 2.0f / static_cast<float>(odd));
  return fmaf(series, x, fmaxf(score, floor));
}

/// The last pass of `attend`.
KVSTORE_DEVICE float floored(const AttendParams& params, int64_t seq, const QueryRow& row, int key, float score) {
  if (!params.floors || !params.reads_list(seq) || !params.floors.range(row.token).holds(key)) return score;
  return with_floor(score, params.floors.logits(row.token, row.head));
}

/// A query's product with the row of `relative_keys` for each lane's key, by a warp. `query(c)` is a channel. Distant
/// keys share a row, so the lanes take the distinct rows one at a time.
template <class Query>
KVSTORE_DEVICE float relative_product(const Scoring& scoring, const QueryRow& row, PlacedKey key, Query query) {
  const Floats<3>& table = scoring.relative_keys;
  const auto own = static_cast<int>(relative_distance(row.position, key.position, table.size[0]));
  float product = 0.0f;
  for (uint32_t left = ballot(key.key >= 0); left != 0;) {
    const int distance = shuffle(own, lowest_bit(left));
    float sum = 0.0f;
    for (int c = lane_index(); c < table.size[2]; c += kLanes) sum = fmaf(query(c), table(distance, row.head, c), sum);
    sum = sum_of_lanes(sum);
    if (own == distance) product = sum;
    left &= ~ballot(own == distance);
  }
  return product;
}

/// All the passes, for an estimate of one scaled score. Lanes need not share their query.
KVSTORE_COLD float modified(const QueryParams& params, const Sequence& sequence, const QueryRow& row, int key,
                            float score) {
  const Scoring& scoring = params.scoring;
  const PlacedKey placed = PlacedKey::of(sequence, key);
  if (scoring.relative_keys) {
    const Floats<3>& table = scoring.relative_keys;
    const float* added = &table(relative_distance(row.position, placed.position, table.size[0]), row.head, 0);
    const uint8_t* query = params.q.row(row.token, row.head);
    for (int c = 0; c < table.size[2]; ++c)
      score = fmaf(scoring.scale * channel_of(params.q, query, c), added[c], score);
  }
  return biased(sequence, row, placed, capped(scoring, score));
}

/// Whether the mask shows any of the lanes' keys to any row. All threads call it, and it is a barrier.
KVSTORE_DEVICE bool mask_shows_any(const Scoring& scoring, const QueryBlock& block, int key) {
  const bool by_head = scoring.mask.heads() > 1;
  const int tokens = scoring.mask.tokens() == 1 ? 1 : block.token(block.rows - 1) - block.first_token + 1;
  bool shown = false;
  for (int i = warp_index(); i < (by_head ? block.rows : tokens) && key >= 0 && !shown; i += warp_count())
    shown = scoring.mask_term(by_head ? block.token(i) : block.first_token + i, block.head(i), key) != -kInfinity;
  return any_thread(shown);
}

}  // namespace kvstore::cuda

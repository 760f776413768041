// Short passes over a tile of scores: biases, masks and visibility. A hidden key's score becomes -infinity.
#pragma once

#include "cpu/attend/queries.h"
#include "cpu/attend/tiles.h"

namespace kvstore::cpu {
namespace {

class Passes {
 public:
  /// `needs_distances`: the caller will ask for key positions itself.
  explicit Passes(const Queries& queries, bool needs_distances = false)
      : queries_(queries),
        sequence_(queries.sequence),
        scoring_(queries.params.scoring),
        positional_(needs_distances || scoring_.relative_keys || scoring_.alibi_slopes || scoring_.relative_buckets) {
    if (scoring_.exact.tokens) disputed_ = sequence_.disputed_keys(queries.block.first_token, queries.block.tokens);
    if (modifies() || (scoring_.tree_mask && scoring_.window != 0) || queries.block.tokens == 0) return;
    const auto seen_by = [&](int token) {
      return sequence_.visible_places(queries.places[token], queries.places[token]).recent;
    };
    plain_ = seen_by(0).overlap(seen_by(queries.block.tokens - 1));
    if (scoring_.tree_mask) plain_.end = lesser(plain_.end, sequence_.first_new_key());
    if (disputed_.size() > 0) plain_.end = lesser(plain_.end, disputed_.begin);
  }

  /// Whether any score is changed, other than by hiding its key from all heads.
  bool modifies() const { return positional_ || scoring_.mask || scoring_.softcap != 0.0f; }

  /// Whether there is a mask, and it adds `value` to all of the tile's scores in every row.
  bool mask_is_all(const KeyTile& tile, float value) const { return scoring_.mask && terms_are_all(tile, value); }

  /// Earlier rows lie before the whole tile.
  int first_row(const KeyTile& tile) const {
    if (scoring_.lookahead < 0 || scoring_.tree_mask || !tile.consecutive || queries_.block.tokens == 1) return 0;
    const int64_t tokens =
        clamped<int64_t>(tile.keys[0] - scoring_.lookahead - queries_.places[0], 0, queries_.block.tokens - 1);
    return static_cast<int>(tokens) * queries_.block.heads;
  }

  /// `scores` are those of `rows`, which are whole tokens.
  KVSTORE_INLINE void apply(const KeyTile& tile, KeyRange rows, float* scores) {
    if (tile.count < kTile || !tile.consecutive || tile.keys[0] < plain_.begin || tile.keys[kTile - 1] >= plain_.end)
      apply_each(tile, rows, scores);
  }

  /// Calls `run(distance, begin, end)` for each run of the last tile's keys that share a row of a relative table.
  template <class Run>
  void for_distances(int64_t query_position, int64_t distances, const Run& run) const {
    if (query_position - latest_ >= distances - 1) return run(distances - 1, 0, kTile);
    for (int t = 0, end = 0; t < kTile; t = end) {
      const int64_t distance = relative_distance(query_position, positions_[t], distances);
      for (end = t + 1; end < kTile && relative_distance(query_position, positions_[end], distances) == distance;)
        ++end;
      run(distance, t, end);
    }
  }

 private:
  __attribute__((noinline)) bool terms_are_all(const KeyTile& tile, float value) const {
    const QueryBlock& block = queries_.block;
    const int tokens = scoring_.mask.tokens() == 1 ? 1 : block.tokens;
    const int heads = scoring_.mask.heads() == 1 ? 1 : block.heads;
    alignas(kLineBytes) float terms[kTile];
    for (int i = tokens - 1; i >= 0; --i) {
      for (int h = 0; h < heads; ++h) {
        read_mask(tile, block.first_token + i, block.first_head + h, terms);
        int others = 0;
        for (const float term : terms) others += term != value ? 1 : 0;
        if (others > 0) return false;
      }
    }
    return true;
  }

  __attribute__((noinline)) void apply_each(const KeyTile& tile, KeyRange rows, float* scores) {
    const QueryBlock& block = queries_.block;
    const bool has_nodes =
        scoring_.tree_mask && (!tile.consecutive || tile.keys[tile.count - 1] >= sequence_.first_new_key());
    const KeyRange span = tile.consecutive ? KeyRange{tile.keys[0], tile.keys[tile.count - 1] + 1} : disputed_;
    const bool is_disputed = span.overlap(disputed_).size() > 0;
    if (!modifies() && !has_nodes && !is_disputed && shows_all(tile, 0) && shows_all(tile, block.tokens - 1) &&
        (!scoring_.tree_mask || scoring_.window == 0)) {
      return;
    }
    place_keys(tile, has_nodes);
    alignas(kLineBytes) float hidden[kTile];
    alignas(kLineBytes) float masked[kTile];
    for (auto i = static_cast<int>(rows.begin) / block.heads; i * block.heads < rows.end; ++i) {
      const int64_t token = block.first_token + i;
      const bool hides = has_nodes || is_disputed || !shows_all(tile, i);
      if (hides) find_hidden(tile, i, has_nodes, hidden);
      if (is_disputed) hide_other_part(tile, i, hidden);
      for (int h = 0; h < block.heads; ++h) {
        const int row = i * block.heads + h;
        const int head = block.first_head + h;
        float* out = scores + (row - rows.begin) * kTile;
        if (scoring_.relative_keys) add_relative_keys(row, head, queries_.position(i), out);
        if (scoring_.softcap != 0.0f) cap(out);
        if (scoring_.alibi_slopes) add_alibi(scoring_.alibi_slopes(block.seq, head), queries_.position(i), out);
        if (scoring_.relative_buckets) add_buckets(head, queries_.position(i), out);
        if (scoring_.mask && (h == 0 || scoring_.mask.heads() > 1)) read_mask(tile, token, head, masked);
        if (scoring_.mask) add_or_hide(masked, out);
        if (hides) add_or_hide(hidden, out);
      }
    }
  }

  /// Whether a query's window and causality leave a whole tile visible. False where unsure.
  bool shows_all(const KeyTile& tile, int token_index) const {
    const int64_t place = queries_.places[token_index];
    const KeyRange range = sequence_.visible_places(place, place).recent;
    if (tile.count < kTile) return false;
    if (tile.consecutive) return range.holds(tile.keys[0]) && range.holds(tile.keys[kTile - 1]);
    return range.begin == 0 && range.end == sequence_.length;
  }

  void place_keys(const KeyTile& tile, bool has_nodes) {
    std::copy_n(tile.keys, kTile, places_);
    for (int t = 0; t < kTile && has_nodes; ++t) places_[t] = static_cast<int32_t>(sequence_.key_place(tile.keys[t]));
    if (!positional_) return;
    std::copy_n(places_, kTile, positions_);
    for (int t = 0; t < kTile && scoring_.k_positions; ++t)
      positions_[t] = scoring_.k_positions(sequence_.index, tile.keys[t]);
    int32_t latest = INT32_MIN;
    for (const int32_t position : positions_) latest = greater(latest, position);
    latest_ = latest;
  }

  void find_hidden(const KeyTile& tile, int token_index, bool has_nodes, float* terms) const {
    const int64_t place = queries_.places[token_index];
    const VisibleKeys visible = sequence_.visible_places(place, place);
    for (int t = 0; t < kTile; t += kLanes) {
      const Words at = load(places_ + t);
      const Vec in_sinks = at >= narrow(visible.sinks.begin)
                               ? (at < narrow(visible.sinks.end) ? Vec{} : splat(-kInfinity))
                               : splat(-kInfinity);
      store(terms + t,
            at >= narrow(visible.recent.begin) ? (at < narrow(visible.recent.end) ? Vec{} : in_sinks) : in_sinks);
    }
    for (int t = 0; t < tile.count && has_nodes; ++t) {
      if (sequence_.tree_hides(queries_.block.first_token + token_index, tile.keys[t])) terms[t] = -kInfinity;
    }
    std::fill(terms + tile.count, terms + kTile, -kInfinity);
  }

  /// Hides the keys that a query reads from their copies, or those that it does not.
  void hide_other_part(const KeyTile& tile, int token_index, float* terms) const {
    const ExactKeys exact =
        sequence_.exact_keys(queries_.block.first_token + token_index, queries_.places[token_index]);
    const Words flip = splat(scoring_.exact.on_copies ? -1 : 0);
    for (int t = 0; t < kTile; t += kLanes) {
      const Words keys = load(tile.keys + t);
      // The sign bit of each difference is a comparison.
      const Words too_early = (keys - narrow(exact.first_kept)) | (load(places_ + t) - narrow(exact.first_place));
      const Words is_exact = (keys - narrow(exact.first_end)) | ~too_early;
      store(terms + t, (is_exact ^ flip) < 0 ? splat(-kInfinity) : load(terms + t));
    }
  }

  static int32_t narrow(int64_t bound) { return static_cast<int32_t>(clamped<int64_t>(bound, 0, INT32_MAX)); }

  void read_mask(const KeyTile& tile, int64_t token, int head, float* terms) const {
    const Rows& mask = scoring_.mask;
    if (!tile.consecutive || tile.count < kTile || mask.channel_bytes() != element_bytes(mask.dtype)) {
      for (int t = 0; t < kTile; ++t) terms[t] = scoring_.mask_term(token, head, tile.keys[t]);
      return;
    }
    const uint8_t* at = &mask.bytes(token, head, tile.keys[0]);
    for (int t = 0; t < kTile; t += kLanes) {
      switch (mask.dtype) {
        case Dtype::kBool:
          store(terms + t, load_bytes(at + t) == 0 ? splat(-kInfinity) : Vec{});
          break;
        case Dtype::kF16:
          store(terms + t, load_f16(at + 2 * t));
          break;
        case Dtype::kBf16:
          store(terms + t, load_bf16(at + 2 * t));
          break;
        default:
          store(terms + t, load_as<Vec>(at + 4 * t));
      }
    }
  }

  /// Hiding replaces the score, which may be NaN.
  static void add_or_hide(const float* terms, float* scores) {
    for (int t = 0; t < kTile; t += kLanes) {
      const Vec term = load(terms + t);
      store(scores + t, term == -kInfinity ? term : load(scores + t) + term);
    }
  }

  void add_relative_keys(int row, int head, int64_t position, float* scores) const {
    for_distances(position, scoring_.relative_keys.size[0], [&](int64_t distance, int begin, int end) {
      const float term = scoring_.scale * dot(queries_.row(row), &scoring_.relative_keys(distance, head, 0),
                                              queries_.params.q.channels());
      for (int t = begin; t < end; ++t) scores[t] += term;
    });
  }

  void cap(float* scores) const {
    const float limit = scoring_.softcap;
    for (int t = 0; t < kTile; t += kLanes)
      store(scores + t, limit * hyperbolic_tangent(load(scores + t) * (1.0f / limit)));
  }

  void add_alibi(float slope, int64_t position, float* scores) const {
    const Words query = splat(static_cast<int32_t>(position));
    for (int t = 0; t < kTile; t += kLanes) {
      const auto distance =
          reinterpret_cast<Words>(reinterpret_cast<Unsigned>(query) - reinterpret_cast<Unsigned>(load(positions_ + t)));
      store(scores + t, fma(absolute(to_floats(distance)), splat(-slope), load(scores + t)));
    }
  }

  void add_buckets(int head, int64_t position, float* scores) const {
    const Ints<1>& buckets = scoring_.relative_buckets;
    const bool all_far = position - latest_ >= buckets.size[0] - 1;
    const Vec far = splat(scoring_.relative_table(buckets(buckets.size[0] - 1), head));
    for (int t = 0; t < kTile && all_far; t += kLanes) store(scores + t, load(scores + t) + far);
    for (int t = 0; t < kTile && !all_far; ++t) {
      scores[t] += scoring_.relative_table(buckets(relative_distance(position, positions_[t], buckets.size[0])), head);
    }
  }

  const Queries& queries_;
  const Sequence& sequence_;
  const Scoring& scoring_;
  bool positional_;
  KeyRange plain_;      // keys that all the queries see, with their scores as they are
  KeyRange disputed_;   // keys that only some of the queries read from their copies
  int64_t latest_ = 0;  // of the positions
  alignas(kLineBytes) int32_t places_[kTile];
  alignas(kLineBytes) int32_t positions_[kTile];
};

}  // namespace
}  // namespace kvstore::cpu

// A task's tiles in turn, each with its finished scores.
#pragma once

#include "cpu/attend/passes.h"
#include "cpu/attend/scores.h"

namespace kvstore::cpu {
namespace {

struct Tile {
  KeyTile keys;
  TileRows k;
  TileRows v;
};

class ScoredTiles {
 public:
  struct Options {
    bool precise = false;
    const Pool* v_pool = nullptr;  // without it, a tile's `v` is not set
    bool needs_distances = false;  // see Passes
    bool side_by_side = false;     // see Bundle
    bool packed_values = false;    // they are read by a PackedAdder
  };

  ScoredTiles(const Queries& queries, const KeySource& source, const Options& options)
      : queries_(queries),
        options_(options),
        walk_(source),
        passes_(queries, options.needs_distances),
        scorer_(queries, options.precise),
        scores_(int64_t{queries.rows} * kTile) {
    if (options.v_pool != nullptr) {
      const auto key_bytes = static_cast<float>(queries.params.k_pool.layout.bytes);
      key_share_ = key_bytes / (key_bytes + static_cast<float>(options.v_pool->layout.bytes));
    }
    std::fill_n(scores_.data(), queries.rows * kTile, 0.0f);
  }

  void restart(const TileFilter& filter) {
    walk_.restart(filter);
    found_ = scored_ = 0;
  }

  /// Finds the first tile not yet found, and makes it what `ahead` fetches. At most two may wait to be scored.
  void find(Lookahead& ahead) {
    Tile& tile = tiles_[found_++ % 2];
    do walk_.next(tile.keys);
    while (tile.keys.count > 0 && passes_.mask_is_all(tile.keys, -kInfinity));
    ahead.finish();
    ahead.clear();
    if (tile.keys.count > 0) locate(tile, ahead);
    ahead.seal();
  }

  /// Turns to the tile that has waited longest. False if the keys have ended.
  bool next_tile() {
    ++scored_;
    if (tile().keys.count == 0) return false;
    band_.begin = band_.end = passes_.first_row(tile().keys);
    return true;
  }

  /// Scores the tile for the next band of rows, which are whole tokens. False if no row is left.
  bool score_band(Lookahead& ahead) {
    if (band_.end == queries_.rows) return false;
    [[maybe_unused]] const bool is_first = band_.size() == 0;
    band_ = {band_.end, queries_.rows};
#ifdef KVSTORE_BF16_DOT
    if (PairScorer* pairs = scorer_.pairs()) {
      const int heads = queries_.block.heads;
      band_.end = lesser(band_.end, band_.begin + greater(kBandRows / heads, 1) * heads);
      origin_ = band_.begin;
      if (is_first) pairs->load_tile(tile().k, tile().keys.count);
      pairs->score(band_, scores_.data(), ahead, share_by(key_share_));
      passes_.apply(tile().keys, band_, scores_.data());
      return true;
    }
#endif
    scorer_.score(tile().keys, tile().k, static_cast<int>(band_.begin), scores_.data(), ahead, key_share_);
    passes_.apply(tile().keys, band_, scores(band_.begin));
    return true;
  }

  /// Scores every tile, and calls `run()` after each band.
  template <class Run>
  void for_each(const Run& run) {
    Lookahead ahead;
    for (find(ahead); find(ahead), next_tile();) {
      while (score_band(ahead)) run();
    }
  }

  /// The one scored last.
  const Tile& tile() const { return tiles_[(scored_ - 1) % 2]; }
  /// The rows that have scores. Those that see none of the tile are in no band.
  KeyRange band() const { return band_; }
  float* scores(int64_t row) const { return &scores_[(row - origin_) * kTile]; }
  /// How much of the next tile is due once `done` of the work on this band is.
  float share_by(float done) const {
    return (static_cast<float>(band_.begin) + done * static_cast<float>(band_.size())) /
           static_cast<float>(queries_.rows);
  }
  const Scorer& scorer() const { return scorer_; }
  const Passes& passes() const { return passes_; }

 private:
  KVSTORE_INLINE void locate(Tile& tile, Lookahead& ahead) const {
    const bool by_halves[2] = {tile.keys.consecutive && scorer_.packed() != nullptr,
                               tile.keys.consecutive && options_.packed_values};
    Slot starts[2];
    for (int half = 0; half < 2 && (by_halves[0] || by_halves[1]); ++half)
      starts[half] =
          queries_.params.paging.slot_of(queries_.block.seq, tile.keys.keys[half * (kTile - 1)] & -kHeaderTokens);
    const auto locate_in = [&](const Pool& pool, Side side, TileRows& rows) KVSTORE_INLINED {
      if (by_halves[side == Side::kValues])
        return rows.locate_halves(queries_.stored(pool), tile.keys, starts, ahead.halves(side));
      rows.locate(queries_.stored(pool), tile.keys, options_.side_by_side, ahead);
    };
    locate_in(queries_.params.k_pool, Side::kKeys, tile.k);
    if (options_.v_pool != nullptr) locate_in(*options_.v_pool, Side::kValues, tile.v);
  }

  const Queries& queries_;
  Options options_;
  KeyWalk walk_;
  Passes passes_;
  Scorer scorer_;
  Buffer<float> scores_;    // [rows, kTile]
  float key_share_ = 0.5f;  // of the next tile, fetched while this one is scored
  Tile tiles_[2];
  unsigned found_ = 0;
  unsigned scored_ = 0;
  KeyRange band_;
  int64_t origin_ = 0;  // the row whose scores come first
};

}  // namespace
}  // namespace kvstore::cpu

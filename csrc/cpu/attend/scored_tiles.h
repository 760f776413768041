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

  /// Finds the first tile not yet found, and makes it what `ahead` fetches. At most two may wait to be scored.
  void find(Lookahead& ahead) {
    Tile& tile = tiles_[found_++ % 2];
    do walk_.next(tile.keys);
    while (tile.keys.count > 0 && passes_.masks_out(tile.keys));
    ahead.finish();
    ahead.clear();
    if (tile.keys.count > 0) {
      tile.k.locate(queries_.stored(queries_.params.k_pool), tile.keys, options_.side_by_side, ahead);
      if (options_.v_pool != nullptr)
        tile.v.locate(queries_.stored(*options_.v_pool), tile.keys, options_.side_by_side, ahead);
    }
    ahead.seal();
  }

  /// Scores the tile that has waited longest. False if the keys have ended.
  bool score(Lookahead& ahead) {
    ++scored_;
    if (tile().keys.count == 0) return false;
    first_row_ = passes_.first_row(tile().keys);
    scorer_.score(tile().keys, tile().k, first_row_, scores(0), ahead, key_share_);
    passes_.apply(tile().keys, first_row_, scores(0));
    return true;
  }

  /// Scores every tile, and calls `run()` after each.
  template <class Run>
  void for_each(const Run& run) {
    Lookahead ahead;
    for (find(ahead); find(ahead), score(ahead);) run();
  }

  /// The one scored last.
  const Tile& tile() const { return tiles_[(scored_ - 1) % 2]; }
  /// Earlier rows see none of the tile, and have no scores.
  int first_row() const { return first_row_; }
  float* scores(int row) const { return &scores_[int64_t{row} * kTile]; }
  const Passes& passes() const { return passes_; }

 private:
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
  int first_row_ = 0;
};

}  // namespace
}  // namespace kvstore::cpu

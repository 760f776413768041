// A task's tiles in turn, each with its finished scores.
#pragma once

#include "cpu/passes.h"
#include "cpu/scores.h"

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
    bool bundled = false;          // see Bundle
  };

  ScoredTiles(const Queries& queries, const KeySource& source, const Options& options)
      : queries_(queries),
        options_(options),
        walk_(source),
        passes_(queries, options.needs_distances),
        scorer_(queries, options.precise),
        scores_(int64_t{queries.rows} * kTile) {
    std::fill_n(scores_.data(), queries.rows * kTile, 0.0f);
    find(tiles_[now_ ^ 1]);
  }

  /// Scores the next tile, if there is one, and starts to fetch the one after.
  bool next() {
    if (tiles_[now_ ^ 1].keys.count == 0) return false;
    ahead_.finish();
    find(tiles_[now_]);
    now_ ^= 1;
    first_row_ = passes_.first_row(tile().keys);
    scorer_.score(tile().keys, tile().k, first_row_, scores(0), ahead_, 0.5f);
    passes_.apply(tile().keys, first_row_, scores(0));
    return true;
  }

  const Tile& tile() const { return tiles_[now_]; }
  /// Earlier rows see none of the tile, and have no scores.
  int first_row() const { return first_row_; }
  float* scores(int row) const { return &scores_[int64_t{row} * kTile]; }
  const Passes& passes() const { return passes_; }
  Lookahead& ahead() { return ahead_; }

 private:
  void find(Tile& tile) {
    do walk_.next(tile.keys);
    while (tile.keys.count > 0 && passes_.masks_out(tile.keys));
    ahead_.clear();
    if (tile.keys.count > 0) {
      tile.k.locate(queries_.stored(queries_.params.k_pool), tile.keys, options_.bundled, ahead_);
      if (options_.v_pool != nullptr)
        tile.v.locate(queries_.stored(*options_.v_pool), tile.keys, options_.bundled, ahead_);
    }
    ahead_.seal();
  }

  const Queries& queries_;
  Options options_;
  KeyWalk walk_;
  Passes passes_;
  Scorer scorer_;
  Buffer<float> scores_;  // [rows, kTile]
  Lookahead ahead_;
  Tile tiles_[2];
  int now_ = 0;
  int first_row_ = 0;
};

}  // namespace
}  // namespace kvstore::cpu

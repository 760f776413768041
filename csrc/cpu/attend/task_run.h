// The one attention computation: for each tile, score, modify, fold into the softmax, add the values.
#pragma once

#include "cpu/attend/floors.h"
#include "cpu/attend/heavy_keys.h"
#include "cpu/attend/scored_tiles.h"
#include "cpu/attend/softmax.h"
#include "cpu/attend/values.h"

namespace kvstore::cpu {
namespace {

/// One task's attention, a tile at a time.
class TaskRun {
 public:
  /// `channels` of the values are added up, into rows of `width`.
  TaskRun(const AttendParams& params, const QueryBlock& queries, const KeySource& keys, int channels, int width,
          bool side_by_side)
      : params_(params),
        queries_(params, queries),
        channels_(channels),
        width_(width),
        totals_(int64_t{queries_.rows} * width),
        values_(params, channels, queries_.rows, is_precise(params)),
        tiles_(queries_, keys,
               {is_precise(params), params.latent ? nullptr : &params.v_pool, params.relative_values.given,
                side_by_side, values_.takes_integers()}),
        softmax_(queries_.rows) {
    const PackedScorer* packed = tiles_.scorer().packed();
    if (packed != nullptr && packed->is_rough() && params.refine == 0.0f)
      heavy_.emplace(queries_.rows, HeavyKeys::kCorrectedShare);
    std::fill_n(totals_.data(), int64_t{queries_.rows} * width, 0.0f);
  }

  /// Call before the first tile, to have the heavy keys left out and listed in `aside`. `exact` has each row's state
  /// over its exact tokens.
  void set_heavy_keys_aside(const SoftmaxState* exact, KeyLists& aside) {
    heavy_.emplace(queries_.rows, params_.refine, exact);
    tops_ = Buffer<Vec>(queries_.block.heads);
    aside.resize(queries_.block.tokens);
    aside_ = &aside;
  }

  /// Goes through its keys again, for the tiles that `filter` passes.
  void restart(const TileFilter& filter) { tiles_.restart(filter); }

  void find_tile(Lookahead& ahead) { tiles_.find(ahead); }

  /// False if no tile was left.
  bool add_tile(Lookahead& ahead) {
    if (!tiles_.next_tile()) return false;
    const Tile& tile = tiles_.tile();
    const TileRows& values = params_.latent ? tile.k : tile.v;
    for (bool is_first = true; tiles_.score_band(ahead); is_first = false) {
      const KeyRange band = tiles_.band();
      fold(band, ahead);
      if (params_.relative_values) add_relative_values();
      if (is_first) values_.load_tile(values, tile.keys.count);
      values_.add(values, tile.keys, static_cast<int>(band.size()), tiles_.scores(band.begin), totals(band.begin),
                  width_, ahead, tiles_.share_by(1.0f));
    }
    return true;
  }

  /// Takes over a finished run of the same queries on the keys that they read from copies.
  void join(std::unique_ptr<TaskRun> copies) { copies_ = std::move(copies); }

  /// Call once, after the last tile. The totals are then relative to `state`.
  void finish() const {
    values_.finish(totals(0), width_);
    for (int row = 0; row < queries_.rows && copies_; ++row) {
      float* others = copies_->totals(row);
      if (is_rotated(params_.v_pool.format)) rotate(others, channels_);
      const SoftmaxState all = state(row);
      const SoftmaxState own = softmax_.state(row);
      const SoftmaxState theirs = copies_->state(row);
      // Hidden values may have been NaN.
      if (own.sum == 0.0f) std::fill_n(totals(row), width_, 0.0f);
      scale_by(all.weight_of(own), width_, totals(row));
      if (theirs.sum != 0.0f) add_scaled(all.weight_of(theirs), others, width_, totals(row));
    }
  }

  SoftmaxState state(int row) const {
    SoftmaxState all = softmax_.state(row);
    if (copies_) all.merge(copies_->softmax_.state(row));
    return all;
  }

  const Queries& queries() const { return queries_; }
  float* totals(int64_t row) const { return &totals_[row * width_]; }

 private:
  /// In a head of one group, too few errors meet for the byte products of a rotated format to even out.
  static bool is_precise(const AttendParams& params) {
    const bool has_rotated = is_rotated(params.k_pool.format) || is_rotated(params.v_pool.format);
    return params.precise || (has_rotated && lesser<int64_t>(params.q.channels(), params.out.channels()) <= kGroup);
  }

  void fold(KeyRange band, Lookahead& ahead) {
#ifdef KVSTORE_BF16_DOT
    if (values_.takes_pairs()) return fold<Weights::kPairs>(band, ahead);
#endif
    values_.takes_integers() ? fold<Weights::kRough>(band, ahead) : fold<Weights::kExact>(band, ahead);
  }

  template <Weights kWeights>
  __attribute__((noinline)) void fold(KeyRange band, Lookahead& ahead) {
    if (aside_ != nullptr) return fold_light_keys<kWeights>(band, ahead);
    float* scores = tiles_.scores(band.begin);
    for (int64_t row = band.begin; row < band.end; ++row, scores += kTile) {
      if (kWeights == Weights::kExact) ahead.nudge();
      const auto missed = [&](int t) { return tiles_.scorer().packed()->missed(tiles_.tile().k, row, t); };
      Vec top = heavy_ ? heavy_->correct(row, scores, softmax_, missed) : top_of_tile(scores);
      if (params_.floors) top = lift(static_cast<int>(row), scores);
      softmax_.fold<kWeights>(row, scores, top, totals(row), width_);
    }
  }

  template <Weights kWeights>
  KVSTORE_INLINE void fold_light_keys(KeyRange band, Lookahead& ahead) {
    const int heads = queries_.block.heads;
    std::vector<int32_t>* list = &(*aside_)[band.begin == 0 ? 0 : band.begin / heads];
    for (int64_t first = band.begin; first < band.end; first += heads, ++list) {
      heavy_->set_aside({first, first + heads}, tiles_.scores(first), softmax_, tiles_.tile().keys, *list,
                        tops_.data());
      for (int64_t row = first; row < first + heads; ++row) {
        if (kWeights == Weights::kExact) ahead.nudge();
        softmax_.fold<kWeights>(row, tiles_.scores(row), tops_[row - first], totals(row), width_);
      }
    }
  }

  /// Returns the new `top_of_tile`.
  Vec lift(int row, float* scores) const {
    if (params_.reads_list(queries_.block.seq))
      add_floor(params_.floors, queries_.block.token(row), queries_.block.head(row), tiles_.tile().keys, scores);
    return top_of_tile(scores);
  }

  /// They go to the second half of a row's totals, as the first may be rotated.
  __attribute__((noinline)) void add_relative_values() const {
    const Floats<3>& table = params_.relative_values;
    for (auto row = static_cast<int>(tiles_.band().begin); row < tiles_.band().end; ++row) {
      tiles_.passes().for_distances(queries_.position(row / queries_.block.heads), table.size[0],
                                    [&](int64_t distance, int begin, int end) {
                                      float weight = 0.0f;
                                      for (int t = begin; t < end; ++t) weight += tiles_.scores(row)[t];
                                      if (weight != 0.0f)
                                        add_scaled(weight, &table(distance, queries_.block.head(row), 0),
                                                   params_.out.channels(), totals(row) + channels_);
                                    });
    }
  }

  const AttendParams& params_;
  Queries queries_;
  int channels_;
  int width_;
  Buffer<float> totals_;
  ValueAdder values_;
  ScoredTiles tiles_;
  OnlineSoftmax softmax_;
  std::optional<HeavyKeys> heavy_;
  KeyLists* aside_ = nullptr;
  Buffer<Vec> tops_;  // of one token's rows, where heavy keys are set aside
  std::unique_ptr<TaskRun> copies_;
};

using TaskRuns = std::span<const std::unique_ptr<TaskRun>>;

/// Lets `runs` take turns at their tiles until none is left. See Bundle for `side_by_side`.
inline void take_turns(TaskRuns runs, bool side_by_side) {
  // Tiles are found, and fetched, a turn before they are added; or a whole round, if that is what fetches one.
  Lookahead ahead;
  size_t finder = 0;
  const auto find_tile = [&] {
    runs[finder]->find_tile(ahead);
    finder = finder + 1 < runs.size() ? finder + 1 : 0;
  };
  for (size_t turn = 0; turn < (side_by_side ? runs.size() : 1); ++turn) find_tile();
  for (bool more = true; more;) {
    more = false;
    for (const auto& run : runs) {
      find_tile();
      more |= run->add_tile(ahead);
    }
  }
}

}  // namespace
}  // namespace kvstore::cpu

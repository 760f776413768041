// Sparse prefill: which tiles of keys one tile of queries reads, for one KV head.
//
// The tiles that cannot be skipped are read first, which gives their exact mass for free. Were another tile's channels
// independent and normal, its log-mass for a scaled query q would be log 64 + q.mean + q^2.variance / 2.
#pragma once

#include "cpu/attend/moments.h"
#include "cpu/attend/task_run.h"

namespace kvstore::cpu {
namespace {

class TileChoice {
 public:
  TileChoice(const Moments& moments, KeyRange skippable)
      : moments_(moments),
        tiles_(skippable),
        panels_(Moments::panels_of(skippable)),
        fates_(panels_.size() * kTile, kFixed),
        weights_(fates_.size()) {
    for (int64_t tile = tiles_.begin; tile < tiles_.end; ++tile) fates_[place_of(tile)] = kOpen;
  }

  /// The estimate knows nothing of single keys, so a tile in which a mask hides or weighs some is always read.
  void fix_masked(const Queries& queries) {
    if (!queries.params.scoring.mask) return;
    const Passes passes(queries);
    KeyTile keys;
    for (int64_t tile = tiles_.begin; tile < tiles_.end; ++tile) {
      keys.set_range(tile * kTile, kTile);
      if (!passes.mask_is_all(keys, 0.0f)) fates_[place_of(tile)] = kFixed;
    }
  }

  TileFilter fixed_tiles() const { return filter(kFixed); }

  /// Adds each row's share of its mass to the open tiles' weights. `fixed` has seen the fixed tiles.
  void weigh(const TaskRun& fixed) {
    const Queries& queries = fixed.queries();
    const int64_t panel_floats = int64_t{queries.rows + 1} * kTile;  // no power of two, which would share cache sets
    const Buffer<float> estimates(panels_.size() * panel_floats);
    estimate(queries, estimates.data(), panel_floats);
    for (int row = 0; row < queries.rows; ++row) {
      const auto for_vectors = [&](const auto& run) {
        for (int64_t panel = 0; panel < panels_.size(); ++panel) {
          KVSTORE_UNROLL
          for (int t = 0; t < kTile; t += kLanes)
            run(&estimates[panel * panel_floats + row * kTile + t], panel * kTile + t);
        }
      };
      Vec top = splat(-kInfinity);
      for_vectors([&](float* at, int64_t place) {
        store(at, load(&fates_[place]) == kOpen ? load(at) : splat(-kInfinity));
        top = larger(load(at), top);
      });
      const float exact = fixed.state(row).lse() - logf(kTile);
      const float max = greater(largest_of(top), exact);
      Vec sum{};
      for_vectors([&](float* at, int64_t /*place*/) {
        store(at, rough_exponential(load(at) - max));
        sum += load(at);
      });
      const Vec share = splat(1.0f / (sum_of(sum) + expf(exact - max)));
      for_vectors(
          [&](float* at, int64_t place) { store(&weights_[place], fma(load(at), share, load(&weights_[place]))); });
    }
    rows_ += queries.rows;
  }

  /// Leaves the lightest tiles open while they hold less than `1 - mass`, and returns the others.
  TileFilter chosen_tiles(float mass) {
    std::vector<std::pair<float, int32_t>> open;
    for (int32_t place = 0; place < std::ssize(fates_); ++place) {
      if (fates_[place] != kOpen) continue;
      fates_[place] = kChosen;
      if (is_finite(weights_[place])) open.emplace_back(weights_[place], place);  // NaN shows as in dense attention
    }
    std::sort(open.begin(), open.end());
    double room = (1.0 - mass) * rows_;
    for (const auto& [weight, place] : open) {
      room -= weight;
      if (room <= 0.0) break;
      fates_[place] = kOpen;
    }
    return filter(kChosen);
  }

  /// Records the tiles that stayed open, for the tile of queries that starts at `token`.
  void report(const PrefillRule& rule, int64_t token, int kv_head) const {
    int32_t& count = rule.skipped_counts(token / kTile, kv_head);
    for (int64_t tile = tiles_.begin; tile < tiles_.end; ++tile) {
      if (fates_[place_of(tile)] != kOpen) continue;
      if (count < rule.skipped.size[2]) rule.skipped(token / kTile, kv_head, count) = static_cast<int32_t>(tile);
      ++count;
    }
  }

 private:
  static constexpr int32_t kFixed = 0;  // as TileFilter takes the tiles that it has no entry for
  static constexpr int32_t kOpen = 1;
  static constexpr int32_t kChosen = 2;

  int64_t place_of(int64_t tile) const { return tile - panels_.begin * kTile; }
  TileFilter filter(int32_t fate) const { return {{panels_.begin * kTile, panels_.end * kTile}, fates_.data(), fate}; }

  /// Fills `out` [panels, rows, kTile] with the log-mass of a tile's mean key. Biases are those of its middle one.
  void estimate(const Queries& queries, float* out, int64_t panel_floats) const {
    const auto of_panel = [&](int64_t panel) { return out + (panel - panels_.begin) * panel_floats; };
    moments_.estimate(queries, panels_, of_panel);
    Passes passes(queries);
    for (int64_t panel = panels_.begin; panel < panels_.end && passes.modifies(); ++panel) {
      KeyTile middles{kTile, false, {}};
      for (int t = 0; t < kTile; ++t)
        middles.keys[t] =
            static_cast<int32_t>(clamped(panel * kTile + t, tiles_.begin, tiles_.end - 1) * kTile + kTile / 2);
      passes.apply(middles, {0, queries.rows}, of_panel(panel));
    }
  }

  const Moments& moments_;
  KeyRange tiles_;
  KeyRange panels_;
  std::vector<int32_t> fates_;  // these two have an entry for each tile of the panels
  std::vector<float> weights_;
  int rows_ = 0;  // that have been weighed
};

}  // namespace
}  // namespace kvstore::cpu

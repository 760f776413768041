// Scores one KV head's keys or blocks for one token, and keeps those that may be chosen.
#pragma once

#include "cpu/passes.h"
#include "cpu/sketch_scores.h"
#include "cpu/softmax.h"

namespace kvstore::cpu {
namespace {

/// What a scan found for one query head.
struct Found {
  std::vector<Candidate> candidates;  // in the order of their items
  SoftmaxState mass;                  // estimated, of all the open keys; kept only under top_p
};

/// The keys that a scan may propose: allowed, and not yet taken.
struct OpenKeys {
  const KeySet& allowed;
  const KeySet& taken;

  uint64_t word(int64_t first) const { return allowed.word(first) & ~taken.word(first); }
  int64_t count(KeyRange keys) const { return allowed.count_without(taken, keys); }
};

class KeyScan {
 public:
  KeyScan(const SelectParams& params, const QueryBlock& block, OpenKeys open, int64_t limit)
      : params_(params),
        queries_(params, block),
        scorer_(queries_, params.summaries, limit),
        open_(open),
        limit_(limit) {}

  /// Keeps the keys of `span`, whose start is a multiple of kTile, that score above their row's threshold.
  void scan(KeyRange span, const float* thresholds, Found* found) const {
    OnlineSoftmax softmax(queries_.rows);
    for_tiles(span, kTile, [&](int64_t first, uint64_t open, int row, float* scores) {
      uint64_t above = 0;
      KVSTORE_UNROLL
      for (int t = 0; t < kTile; t += kLanes)
        above |= uint64_t{lanes_above(load(scores + t), splat(thresholds[row]))} << t;
      for (above &= open; above != 0; above &= above - 1) {
        const int t = __builtin_ctzll(above);
        found[row].candidates.push_back({scores[t], static_cast<int32_t>(first + t)});
      }
      if (params_.top_p == 0.0f) return;
      for (uint64_t closed = ~open; closed != 0; closed &= closed - 1) scores[__builtin_ctzll(closed)] = -kInfinity;
      softmax.fold(row, scores, nullptr, 0);
    });
    for (int row = 0; row < queries_.rows; ++row) found[row].mass = softmax.state(row);
  }

  /// Estimates for each row the score that about `wanted` of the `open_count` keys exceed, from some of the tiles.
  void estimate_thresholds(KeyRange span, int64_t open_count, int64_t wanted, float* thresholds) const {
    // How many sampled keys lie above a threshold. More make it surer, and cost a larger sample.
    constexpr int64_t kSampleRank = 128;
    std::fill_n(thresholds, queries_.rows, -kInfinity);
    const int64_t every = lesser(wanted / kSampleRank, span.size() / (16 * kTile));
    if (2 * wanted > open_count || every < 4) return;
    const auto rank = static_cast<size_t>(wanted / every);
    std::vector<std::vector<float>> best(queries_.rows);
    for_tiles({span.begin + every / 2 * kTile, span.end}, every * kTile,
              [&](int64_t, uint64_t open, int row, const float* scores) {
                std::vector<float>& kept = best[row];
                uint64_t above = 0;
                for (int t = 0; t < kTile; t += kLanes)
                  above |= uint64_t{lanes_above(load(scores + t), splat(thresholds[row]))} << t;
                for (above &= open; above != 0; above &= above - 1) kept.push_back(scores[__builtin_ctzll(above)]);
                if (kept.size() >= 3 * rank) thresholds[row] = keep_best(kept, rank);
              });
    for (int row = 0; row < queries_.rows; ++row) {
      if (best[row].size() >= rank) thresholds[row] = keep_best(best[row], rank);
    }
  }

 private:
  static constexpr int kTilesAhead = 2;

  /// Drops all but the `count` largest scores and returns the least of those.
  static float keep_best(std::vector<float>& scores, size_t count) {
    std::nth_element(scores.begin(), scores.begin() + static_cast<int64_t>(count) - 1, scores.end(), std::greater<>());
    scores.resize(count);
    return scores.back();
  }

  /// Calls `run(first key, open keys, row, its scores)` for a tile in every `stride` keys.
  template <class Run>
  void for_tiles(KeyRange span, int64_t stride, const Run& run) const {
    Passes passes(queries_);
    const Buffer<float> scores(queries_.rows * kTile);
    std::fill_n(scores.data(), queries_.rows * kTile, 0.0f);
    KeyTile tile;
    for (int64_t first = span.begin; first < span.end; first += stride) {
      const int64_t later = first + kTilesAhead * stride;
      if (later < span.end) scorer_.fetch(later, open_.word(later));
      const uint64_t open = open_.word(first);
      if (open == 0) continue;
      scorer_.score(first, open, scores.data());
      tile.set_range(first, static_cast<int>(lesser<int64_t>(kTile, limit_ - first)));
      passes.apply(tile, 0, scores.data());
      for (int row = 0; row < queries_.rows; ++row) run(first, open, row, &scores[row * kTile]);
    }
  }

  const SelectParams& params_;
  Queries queries_;
  SketchScorer scorer_;
  OpenKeys open_;
  int64_t limit_;
};

__attribute__((noinline)) inline const float* block_anchors(const Summaries& summaries, const StoredHead& stored,
                                                            KeyRange keys, const Floats<3>& importance,
                                                            float* scratch) {
  return current_anchors(summaries, stored, keys, importance, scratch);
}

/// Scores every block of `span`, whose start is a block's, that has an open key. Keys from `limit` on are not seen.
inline void scan_blocks(const SelectParams& params, const QueryBlock& block, OpenKeys open, KeyRange span,
                        int64_t limit, Found* found) {
  const Queries queries(params, block);
  const StoredHead stored = queries.stored(params.k_pool);
  const int channels = queries.channels;
  const int anchor_count = params.summaries.anchors;
  const int64_t block_size = params.paging.block_size;
  const Buffer<float> scratch(anchor_count * channels);
  for (int64_t first = span.begin; first < span.end; first += block_size) {
    const KeyRange keys{first, lesser(first + block_size, limit)};
    const int64_t count = open.count(keys);
    if (count == 0) continue;
    const int64_t later = first + 2 * block_size;
    if (later < span.end && open.allowed.holds(later) && params.summaries.selector != Selector::kImportant) {
      const uint8_t* summary = params.summaries.of(stored, later);
      for (int at = 0; at < params.summaries.bytes_each(channels); at += kLineBytes)
        __builtin_prefetch(summary + at, 0, 2);
    }
    const float* anchors = block_anchors(params.summaries, stored, keys, params.importance, scratch.data());
    for (int row = 0; row < queries.rows; ++row) {
      Vec sum{};
      for (int c = 0; c < channels; c += kLanes) {
        const Vec query = load(queries.row(row) + c) * (params.scoring.scale < 0.0f ? -1.0f : 1.0f);
        Vec best = query * load(anchors + c);
        for (int a = 1; a < anchor_count; ++a) best = larger(query * load(anchors + a * channels + c), best);
        sum += best;
      }
      const float score = sum_of(sum) * magnitude(params.scoring.scale);
      if (!(score > -kInfinity)) continue;
      found[row].candidates.push_back({score, static_cast<int32_t>(first / block_size)});
      if (params.top_p != 0.0f) found[row].mass.merge({score, static_cast<float>(count)});
    }
  }
}

inline void anchors(const AnchorParams& params) {
  const int channels = params.k_pool.layout.padded_channels();
  const int64_t block_size = params.paging.block_size;
  parallel_for(params.k_pool.heads, thread_count(), [&](int64_t head) {
    const StoredHead stored{params.k_pool, params.paging, 0, static_cast<int>(head)};
    const Buffer<float> scratch(params.summaries.anchors * channels);
    for (int64_t block = 0; block < params.anchors.size[0]; ++block) {
      const KeyRange keys{block * block_size, lesser<int64_t>((block + 1) * block_size, params.paging.lengths(0))};
      const float* found = block_anchors(params.summaries, stored, keys, params.importance, scratch.data());
      for (int a = 0; a < params.summaries.anchors; ++a)
        std::copy_n(found + a * channels, params.k_pool.channels, &params.anchors(block, a, head, 0));
    }
  });
}

}  // namespace
}  // namespace kvstore::cpu

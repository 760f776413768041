// Scores one KV head's keys or blocks for one token, and keeps those that may be chosen.
#pragma once

#include "cpu/attend/passes.h"
#include "cpu/select/sketch_scores.h"

namespace kvstore::cpu {
namespace {

/// What a scan found for one query head.
struct Found {
  Candidates candidates;
  SoftmaxState mass;  // estimated, of all the open keys; kept only under top_p
};

/// The keys that a scan may propose: allowed, and not yet taken.
struct OpenKeys {
  const KeySet& allowed;
  const KeySet& taken;

  uint64_t word(int64_t first) const { return allowed.word(first) & ~taken.word(first); }
  int64_t count(KeyRange keys) const { return allowed.count_without(taken, keys); }
};

__attribute__((noinline)) inline const float* block_anchors(const Summaries& summaries, const StoredHead& stored,
                                                            KeyRange keys, const Floats<3>& importance,
                                                            float* scratch) {
  return current_anchors(summaries, stored, keys, importance, scratch);
}

/// Keys are scanned in chunks of kRunTokens, which start at its multiples and so hold whole blocks.
class Scan {
 public:
  /// Keys from `limit` on are not looked at.
  Scan(const SelectParams& params, const QueryBlock& block, OpenKeys open, int64_t limit)
      : params_(params),
        queries_(params, block),
        stored_(queries_.stored(params.k_pool)),
        open_(open),
        limit_(limit),
        thresholds_(block.heads, -kInfinity) {
    if (params.summaries.selector == Selector::kSketch) sketches_.emplace(queries_, limit);
  }

  bool sums_mass() const { return params_.top_p != 0.0f; }
  int first_head() const { return queries_.block.first_head; }
  /// Whether some of a row's open keys are kept from its candidates.
  bool is_cut_short(int row) const { return thresholds_[row] != -kInfinity; }

  /// From now on keeps about the `wanted` best of each row's `open_count` keys, going by a sample of `span`.
  void estimate_thresholds(KeyRange span, int64_t open_count, int64_t wanted) {
    // How many sampled keys lie above a threshold. More make it surer, and cost a larger sample.
    constexpr int64_t kSampleRank = 64;
    std::fill(thresholds_.begin(), thresholds_.end(), -kInfinity);
    const int64_t every = lesser(wanted / kSampleRank, span.size() / (16 * kTile));
    if (!sketches_ || 2 * wanted > open_count || every < 4) return;
    // Of each tile, the best score in each lane. Those that this hides only make the threshold lower.
    const int64_t tiles = ceil_div(span.size() - every / 2 * kTile, every * kTile);
    const Buffer<float> sample(queries_.rows * tiles * kLanes);
    Worker worker(*this);
    SketchPlaces<kTile> places[2];
    const auto first_of = [&](int64_t tile) { return span.begin + (every / 2 + tile * every) * kTile; };
    places[0].locate(params_, stored_.seq, first_of(0), limit_);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      places[(tile + 1) % 2].locate(params_, stored_.seq, first_of(tile + 1), limit_);
      const uint64_t open = score_tile(first_of(tile), of_head(places[tile % 2].at), of_head(places[(tile + 1) % 2].at),
                                       worker.scores.data(), worker);
      for (int row = 0; row < queries_.rows; ++row)
        store(&sample[(row * tiles + tile) * kLanes], best_of_lanes(open, &worker.scores[row * kTile]));
    }
    for (int row = 0; row < queries_.rows; ++row)
      thresholds_[row] = threshold_of(&sample[row * tiles * kLanes], tiles * kLanes, wanted / every);
  }

  /// What one thread needs for a scan.
  struct Worker {
    explicit Worker(const Scan& scan) : passes(scan.queries_), scores(scan.queries_.rows * kRunTokens) {
      std::fill_n(scores.data(), scan.queries_.rows * kRunTokens, 0.0f);
    }

    Passes passes;
    Buffer<float> scores;
    std::unique_ptr<Scorer> exact;
  };

  HeadSketches of_head(const uint8_t* const* places) const {
    return {places, stored_.head * params_.summaries.bytes.stride[1]};
  }

  /// Adds one chunk's keys to `found`, which has an entry for each row. Fetches the sketches that are read `next`.
  void scan_keys(int64_t chunk, HeadSketches own, HeadSketches next, Found* found, Worker& worker) const {
    const int rows = queries_.rows;
    // These sets lie in the cache of the core that wrote them.
    for (const KeySet* set : {&open_.allowed, &open_.taken}) set->prefetch(chunk + 4 * kRunTokens);
    for (int row = 0; row < rows; ++row) found[row].candidates.make_room(kRunTokens + kTakenBlindly);
    // In a long sequence most tiles have no candidate for a row. Those that do are listed, without a branch.
    Hit hits[kListedHits + 1];
    int count = 0;
    const auto keep_hits = [&] {
      for (const Hit& hit : std::span(hits, std::exchange(count, 0))) keep(hit, found[hit.row].candidates);
    };
    float* scores = worker.scores.data();
    const int64_t end = lesser(chunk + kRunTokens, limit_);
    for (int64_t first = chunk; first < end; first += kTile, scores += rows * kTile) {
      const int64_t index = (first - chunk) / kHeaderTokens;
      const uint64_t open = score_tile(first, own.from(index), next.from(index), scores, worker);
      for (int row = 0; row < rows && open != 0; ++row) {
        const uint64_t above = open & scores_above(scores + row * kTile, thresholds_[row]);
        hits[count] = {above, scores + row * kTile, static_cast<int32_t>(first), row};
        count += above != 0 ? 1 : 0;
        if (count > kListedHits) keep_hits();
      }
      for (int row = 0; row < rows && open != 0 && sums_mass(); ++row)
        found[row].mass.merge(mass_of(open, scores + row * kTile));
    }
    keep_hits();
  }

  /// Lists the memory that scanning the blocks of `keys` will read.
  void list_anchors(KeyRange keys, Lookahead& ahead) const {
    constexpr int kMostFetchedBytes = 16384;  // of one summary, so that a chunk's fit a Lookahead
    const Summaries& summaries = params_.summaries;
    const int bytes = summaries.selector == Selector::kImportant
                          ? kSummaryCountBytes
                          : lesser(summaries.bytes_each(queries_.channels), kMostFetchedBytes);
    for (int64_t key = keys.begin; key < lesser(keys.end, limit_); key += params_.paging.block_size) {
      if (open_.allowed.holds(key)) ahead.add(summaries.of(stored_, key), bytes);
    }
  }

  /// Scores every block that has an open key.
  void scan_blocks(int64_t start, Found* found, float* scratch, Lookahead& ahead) const {
    const KeyRange chunk{start, lesser(start + kRunTokens, limit_)};
    const int channels = queries_.channels;
    const int64_t block_size = params_.paging.block_size;
    const float scale = params_.scoring.scale;
    auto pacer = ahead.pace<4>(1.0f, static_cast<int>(kRunTokens / block_size) * queries_.rows * channels / kGroup);
    for (int64_t first = chunk.begin; first < chunk.end; first += block_size) {
      const KeyRange keys = chunk.overlap({first, first + block_size});
      const int64_t count = open_.count(keys);
      if (count == 0) continue;
      const float* anchors = block_anchors(params_.summaries, stored_, keys, params_.importance, scratch);
      for (int row = 0; row < queries_.rows; ++row) {
        Vec sum{};
        for (int c = 0; c < channels; c += kLanes) {
          if (c % kGroup == 0) pacer.step();
          const Vec query = load(queries_.row(row) + c) * (scale < 0.0f ? -1.0f : 1.0f);
          Vec best = query * load(anchors + c);
          for (int a = 1; a < params_.summaries.anchors; ++a)
            best = larger(query * load(anchors + a * channels + c), best);
          sum += best;
        }
        const float score = sum_of(sum) * magnitude(scale);
        if (!(score > -kInfinity)) continue;
        found[row].candidates.add({score, static_cast<int32_t>(params_.paging.block_of(first))});
        if (params_.top_p != 0.0f) found[row].mass.merge({score, static_cast<float>(count)});
      }
    }
  }

 private:
  /// A score that at least `rank` of `sample` exceed, and few more; or else -infinity. Found by halving its range.
  static float threshold_of(const float* sample, int64_t count, int64_t rank) {
    constexpr int kHalvings = 10;
    Vec tops = splat(-kInfinity);
    Vec bottoms = tops;  // negated
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec scores = load(sample + i);
      tops = larger(scores, tops);
      bottoms = larger(scores == -kInfinity ? scores : -scores, bottoms);
    }
    float high = largest_of(tops);
    float low = -largest_of(bottoms);
    float threshold = -kInfinity;
    for (int halving = 0; halving < kHalvings; ++halving) {
      const float middle = 0.5f * low + 0.5f * high;
      Words above{};
      for (int64_t i = 0; i < count; i += kLanes) above -= load(sample + i) > middle;
      if (sum_of(to_floats(above)) < static_cast<float>(rank)) {
        high = middle;
      } else {
        threshold = low = middle;
      }
    }
    return threshold;
  }

  /// Returns the tile's open keys. Only their scores mean anything.
  KVSTORE_INLINE uint64_t score_tile(int64_t first, HeadSketches own, HeadSketches next, float* scores,
                                     Worker& worker) const {
    const uint64_t open = open_.word(first);
    if (open == 0) return 0;
    sketches_->score(first, open, own, next, scores, worker.exact);
    if (worker.passes.modifies()) {
      KeyTile tile;
      tile.set_range(first, static_cast<int>(lesser<int64_t>(kTile, limit_ - first)));
      worker.passes.apply(tile, {0, queries_.rows}, scores);
    }
    return open;
  }

  /// Hides the keys that are not `open`.
  static Vec best_of_lanes(uint64_t open, float* scores) {
    for (uint64_t closed = ~open; closed != 0; closed &= closed - 1) scores[__builtin_ctzll(closed)] = -kInfinity;
    return top_of_tile(scores);
  }

  /// One row's candidates in one tile.
  struct Hit {
    uint64_t keys;
    const float* scores;
    int32_t first;
    int row;
  };
  static constexpr int kListedHits = 32;

  /// A tile rarely has more candidates than this. Writing that many whether or not they exist spares a branch that
  /// could not be predicted.
  static constexpr int kTakenBlindly = 4;

  KVSTORE_INLINE static void keep(Hit hit, Candidates& candidates) {
    uint64_t keys = hit.keys;
    Candidate* out = candidates.end();
    candidates.grow(__builtin_popcountll(keys));
    do {
      KVSTORE_UNROLL
      for (int i = 0; i < kTakenBlindly; ++i, keys &= keys - 1) {
        const int t = __builtin_ctzll(keys | uint64_t{1} << 63);
        *out++ = {hit.scores[t], hit.first + t};
      }
    } while (keys != 0);
  }

  static SoftmaxState mass_of(uint64_t open, float* scores) {
    const float max = largest_of(best_of_lanes(open, scores));
    if (max == -kInfinity) return {};
    Vec sum{};
    for (int t = 0; t < kTile; t += kLanes) sum += exponential(load(scores + t) - max);
    return {max, sum_of(sum)};
  }

  const SelectParams& params_;
  Queries queries_;
  StoredHead stored_;
  OpenKeys open_;
  int64_t limit_;
  std::vector<float> thresholds_;
  std::optional<SketchScorer> sketches_;
};

}  // namespace
}  // namespace kvstore::cpu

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
    if (params.summaries.selector == Selector::kSketch) sketches_.emplace(queries_, params.summaries, limit);
  }

  bool sums_mass() const { return params_.top_p != 0.0f; }
  int first_head() const { return queries_.block.first_head; }
  /// Whether some of a row's open keys are kept from its candidates.
  bool is_cut_short(int row) const { return thresholds_[row] != -kInfinity; }
  /// The floats of scratch that `scan` needs.
  int scratch_size() const {
    return sketches_ ? queries_.rows * kRunTokens : params_.summaries.anchors * queries_.channels;
  }

  /// From now on keeps about the `wanted` best of each row's `open_count` keys, going by a sample of `span`.
  void estimate_thresholds(KeyRange span, int64_t open_count, int64_t wanted) {
    // How many sampled keys lie above a threshold. More make it surer, and cost a larger sample.
    constexpr int64_t kSampleRank = 64;
    std::fill(thresholds_.begin(), thresholds_.end(), -kInfinity);
    const int64_t every = lesser(wanted / kSampleRank, span.size() / (16 * kTile));
    if (!sketches_ || 2 * wanted > open_count || every < 4) return;
    const auto rank = static_cast<size_t>(wanted / every);
    std::vector<std::vector<float>> best(queries_.rows);
    const Buffer<float> scores(scratch_size());
    Passes passes(queries_);
    std::optional<Scorer> exact;
    Lookahead ahead;
    for (int64_t first = span.begin + every / 2 * kTile; first < span.end; first += every * kTile) {
      ahead.clear();
      list_summaries({first + every * kTile, first + (every + 1) * kTile}, ahead);
      ahead.seal();
      ahead.finish();
      auto idle = ahead.pace<SketchScorer::kPacedLines>(0.0f, 1);
      const uint64_t open = score_tile(first, passes, scores.data(), idle, exact);
      for (int row = 0; row < queries_.rows && open != 0; ++row) {
        for (uint64_t keys = open & above_threshold(row, scores.data()); keys != 0; keys &= keys - 1) {
          best[row].push_back(scores[row * kTile + __builtin_ctzll(keys)]);
        }
        if (best[row].size() >= 3 * rank) thresholds_[row] = keep_best(best[row], rank);
      }
    }
    for (int row = 0; row < queries_.rows; ++row) {
      if (best[row].size() >= rank) thresholds_[row] = keep_best(best[row], rank);
    }
  }

  /// Lists the memory that scanning `keys`, which start a summary, will read.
  void list_summaries(KeyRange keys, Lookahead& ahead) const {
    const Summaries& summaries = params_.summaries;
    const int64_t each = summaries.keys_each(params_.paging.block_size);
    const int bytes = summaries.selector == Selector::kImportant
                          ? kSummaryCountBytes
                          : lesser(summaries.bytes_each(queries_.channels), kMostFetchedBytes);
    for (int64_t key = keys.begin; key < lesser(keys.end, limit_); key += each) {
      if (open_.allowed.holds(key)) ahead.add(summaries.of(stored_, key), bytes);
    }
  }

  /// Adds one chunk's candidates to `found`, which has an entry for each row.
  void scan(int64_t chunk, Found* found, float* scratch, Lookahead& ahead) const {
    const KeyRange keys{chunk, lesser(chunk + kRunTokens, limit_)};
    if (keys.size() == 0) return;
    // These sets lie in the cache of the core that wrote them.
    for (const KeySet* set : {&open_.allowed, &open_.taken}) set->prefetch(chunk + 4 * kRunTokens);
    if (sketches_) return scan_keys(keys, found, scratch, ahead);
    scan_blocks(keys, found, scratch, ahead);
  }

 private:
  static constexpr int kMostFetchedBytes = 16384;  // of one summary, so that a chunk's fit a Lookahead

  /// Drops all but the `count` largest scores and returns the least of those.
  static float keep_best(std::vector<float>& scores, size_t count) {
    std::nth_element(scores.begin(), scores.begin() + static_cast<int64_t>(count) - 1, scores.end(), std::greater<>());
    scores.resize(count);
    return scores.back();
  }

  /// Returns the tile's open keys. Only their scores mean anything.
  KVSTORE_INLINE uint64_t score_tile(int64_t first, Passes& passes, float* scores, SketchScorer::Fetcher& pacer,
                                     std::optional<Scorer>& exact) const {
    const uint64_t open = open_.word(first);
    if (open == 0) return 0;
    sketches_->score(first, open, scores, pacer, exact);
    if (passes.modifies()) {
      KeyTile tile;
      tile.set_range(first, static_cast<int>(lesser<int64_t>(kTile, limit_ - first)));
      passes.apply(tile, {0, queries_.rows}, scores);
    }
    return open;
  }

  KVSTORE_INLINE uint64_t above_threshold(int row, const float* scores) const {
    uint64_t above = 0;
    KVSTORE_UNROLL
    for (int t = 0; t < kTile; t += kLanes)
      above |= uint64_t{lanes_above(load(scores + row * kTile + t), splat(thresholds_[row]))} << t;
    return above;
  }

  void scan_keys(KeyRange keys, Found* found, float* scores, Lookahead& ahead) const {
    Passes passes(queries_);
    std::optional<Scorer> exact;
    auto pacer = ahead.pace<SketchScorer::kPacedLines>(1.0f, kRunTokens / kTile * sketches_->pacer_steps());
    const int rows = queries_.rows;
    for (int row = 0; row < rows; ++row) found[row].candidates.make_room(kRunTokens + kTakenBlindly);
    // In a long sequence most tiles have no candidate for a row. Those that do are listed, without a branch.
    Hit hits[kListedHits + 1];
    int count = 0;
    const auto keep_hits = [&] {
      for (const Hit& hit : std::span(hits, std::exchange(count, 0))) keep(hit, found[hit.row].candidates);
    };
    for (int64_t first = keys.begin; first < keys.end; first += kTile, scores += rows * kTile) {
      const uint64_t open = score_tile(first, passes, scores, pacer, exact);
      for (int row = 0; row < rows && open != 0; ++row) {
        const uint64_t above = open & above_threshold(row, scores);
        hits[count] = {above, scores + row * kTile, static_cast<int32_t>(first), row};
        count += above != 0 ? 1 : 0;
        if (count > kListedHits) keep_hits();
        if (params_.top_p != 0.0f) found[row].mass.merge(mass_of(open, scores + row * kTile));
      }
    }
    keep_hits();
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
    for (uint64_t closed = ~open; closed != 0; closed &= closed - 1) scores[__builtin_ctzll(closed)] = -kInfinity;
    Vec top = splat(-kInfinity);
    for (int t = 0; t < kTile; t += kLanes) top = larger(load(scores + t), top);
    const float max = largest_of(top);
    if (max == -kInfinity) return {};
    Vec sum{};
    for (int t = 0; t < kTile; t += kLanes) sum += exponential(load(scores + t) - max);
    return {max, sum_of(sum)};
  }

  /// Scores every block that has an open key.
  void scan_blocks(KeyRange chunk, Found* found, float* scratch, Lookahead& ahead) const {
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

  const SelectParams& params_;
  Queries queries_;
  StoredHead stored_;
  OpenKeys open_;
  int64_t limit_;
  std::vector<float> thresholds_;
  std::optional<SketchScorer> sketches_;
};

/// Runs `scans` over `keys` and returns what they found, [spans, heads] for the `heads` from `first_head` on.
///
/// The scans take turns at each chunk. One block's summaries lie together, so memory is then read in long streams.
inline std::vector<Found> run_scans(const std::vector<const Scan*>& scans, KeyRange keys, int first_head, int heads,
                                    int threads) {
  // A span is one task. Sums of mass would change with the cuts, so those must not depend on the thread count.
  // Otherwise few are best, unless they are so long that a thread which finishes early would wait for long.
  constexpr int64_t kLongestSpan = 32768;
  const int64_t shared_spans = threads == 1 ? 1 : greater<int64_t>(2 * threads, keys.size() / kLongestSpan);
  const int64_t most_spans = scans[0]->sums_mass() ? 32 : shared_spans;
  const auto span_keys = round_up<int64_t>(ceil_div(keys.size(), most_spans), 4 * kRunTokens);
  const int64_t spans = ceil_div(keys.size(), span_keys);
  std::vector<Found> found(spans * heads);
  parallel_for(spans, threads, [&](int64_t span) {
    const int64_t begin = keys.begin + span * span_keys;
    const int64_t end = lesser(begin + span_keys, keys.end);
    const Buffer<float> scratch(scans[0]->scratch_size());
    std::fill_n(scratch.data(), scans[0]->scratch_size(), 0.0f);
    Lookahead ahead;
    for (int64_t chunk = begin; chunk < end; chunk += kRunTokens) {
      for (size_t index = 0; index < scans.size(); ++index) {
        const int64_t next_chunk = index + 1 < scans.size() ? chunk : chunk + kRunTokens;
        ahead.clear();
        scans[(index + 1) % scans.size()]->list_summaries({next_chunk, lesser(next_chunk + kRunTokens, end)}, ahead);
        ahead.seal();
        scans[index]->scan(chunk, &found[span * heads + scans[index]->first_head() - first_head], scratch.data(),
                           ahead);
        ahead.finish();
      }
    }
  });
  return found;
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

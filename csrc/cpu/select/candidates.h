// Scores one KV head's keys or blocks for one token, and keeps those that may be chosen.
#pragma once

#include "cpu/attend/passes.h"
#include "cpu/select/sketch_scores.h"

namespace kvstore::cpu {
namespace {

/// What a scan found in one span of keys.
struct Found {
  /// `passed` counts in this unit. Whole numbers add up to the same however the keys were cut into spans.
  static constexpr float kUnit = 0x1p-30f;

  /// Keeps its memory.
  void clear(int rows) {
    candidates.clear(rows);
    masses.assign(rows, {});
    passed.assign(rows, 0);
  }

  Candidates candidates;             // the open items that exceed some row's threshold
  std::vector<SoftmaxState> masses;  // under top_p: each row's estimate for all the open items
  std::vector<int64_t> passed;       // under `compensate`: exp(score - threshold), summed over the other open keys
};

/// A score that at least `rank` of `scores` exceed, and few more; or else -infinity. Found by halving their range.
/// Up to a whole vector they are followed by -infinity.
inline float threshold_of(const float* scores, int64_t count, int64_t rank) {
  constexpr int kHalvings = 10;
  Vec tops = splat(-kInfinity);
  Vec bottoms = tops;  // negated
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec own = load(scores + i);
    tops = larger(own, tops);
    bottoms = larger(own == -kInfinity ? own : -own, bottoms);
  }
  float high = largest_of(tops);
  float low = -largest_of(bottoms);
  float threshold = -kInfinity;
  for (int halving = 0; halving < kHalvings; ++halving) {
    const float middle = 0.5f * low + 0.5f * high;
    int64_t above = 0;
    for (int64_t i = 0; i < count; i += kLanes)
      above += __builtin_popcount(lanes_above(load(scores + i), splat(middle)));
    if (above < rank) {
      high = middle;
    } else {
      threshold = low = middle;
    }
  }
  return threshold;
}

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
  Scan(const SelectParams& params, const QueryBlock& block, OpenKeys open, int64_t limit, float scale_factor)
      : params_(params),
        queries_(params, block),
        stored_(queries_.stored(params.k_pool)),
        open_(open),
        limit_(limit),
        thresholds_(block.heads, -kInfinity) {
    if (params.summaries.selector == Selector::kSketch) sketches_.emplace(queries_, limit, scale_factor);
  }

  int rows() const { return queries_.rows; }
  float threshold(int row) const { return thresholds_[row]; }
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
      score_tile(first_of(tile), of_head(places[tile % 2].at), of_head(places[(tile + 1) % 2].at), worker.scores.data(),
                 worker);
      for (int row = 0; row < queries_.rows; ++row)
        store(&sample[(row * tiles + tile) * kLanes], top_of_tile(&worker.scores[row * kTile]));
    }
    for (int row = 0; row < queries_.rows; ++row)
      thresholds_[row] = threshold_of(&sample[row * tiles * kLanes], tiles * kLanes, wanted / every);
  }

  /// What one thread needs for a scan.
  struct Worker {
    explicit Worker(const Scan& scan) : passes(scan.queries_), scores(scan.rows() * kRunTokens), passed(scan.rows()) {
      std::fill_n(scores.data(), scan.rows() * kRunTokens, 0.0f);
      std::fill_n(passed.data(), scan.rows(), Vec{});
    }

    Passes passes;
    Buffer<float> scores;  // a chunk's: [tiles, rows, kTile]
    Buffer<Vec> passed;    // the chunk's part of `Found::passed`, for each row
    std::unique_ptr<Scorer> exact;
  };

  HeadSketches of_head(const uint8_t* const* places) const {
    return {places, stored_.head * params_.summaries.bytes.stride[1]};
  }

  /// Adds one chunk's keys to `found`. Fetches the sketches that are read `next`.
  void scan_keys(int64_t chunk, HeadSketches own, HeadSketches next, Found& found, Worker& worker) const {
    const int rows = queries_.rows;
    // These sets lie in the cache of the core that wrote them.
    for (const KeySet* set : {&open_.allowed, &open_.taken}) set->prefetch(chunk + 4 * kRunTokens);
    found.candidates.prefetch_end();
    int32_t places[kRunTokens + kLanes];  // of the candidates, in the chunk
    int count = 0;
    for (int at = 0; at < lesser<int64_t>(kRunTokens, limit_ - chunk); at += kTile) {
      float* scores = &worker.scores[at * rows];
      score_tile(chunk + at, own.from(at / kHeaderTokens), next.from(at / kHeaderTokens), scores, worker);
      for (int row = 0; row < rows && params_.top_p != 0.0f; ++row)
        found.masses[row].merge(mass_of(scores + row * kTile));
      count += sift(at, scores, places + count, worker.passed.data());
    }
    for (int row = 0; row < rows && params_.floors; ++row) {
      const float sum = sum_of(std::exchange(worker.passed[row], Vec{}));
      found.passed[row] += static_cast<int64_t>(sum * (1.0f / (kChordExcess * Found::kUnit)));
    }
    const int64_t entry = found.candidates.append(count);
    for (int i = 0; i < count; ++i) found.candidates.items()[entry + i] = static_cast<int32_t>(chunk + places[i]);
    for_row_blocks<4>(0, rows, [&](auto block, int row) {
      const float* scores = &worker.scores[row * kTile];
      float* kept[block.value];
      for (int r = 0; r < block; ++r) kept[r] = found.candidates.scores(row + r) + entry;
      for (int i = 0; i < count; ++i) {
        const float* own_scores = scores + (places[i] & -kTile) * rows + (places[i] & (kTile - 1));
        for (int r = 0; r < block; ++r) kept[r][i] = own_scores[r * kTile];
      }
    });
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
  void scan_blocks(int64_t start, Found& found, float* scratch, Lookahead& ahead) const {
    const KeyRange chunk{start, lesser(start + kRunTokens, limit_)};
    const int channels = queries_.channels;
    const int64_t block_size = params_.paging.block_size;
    const float scale = params_.scoring.scale;
    auto pacer = ahead.pace<4>(1.0f, static_cast<int>(kRunTokens / block_size) * queries_.rows * channels / kGroup);
    for (int64_t first = chunk.begin; first < chunk.end; first += block_size) {
      const KeyRange keys = chunk.overlap({first, first + block_size});
      const int64_t count = open_.count(keys);
      if (count == 0) continue;
      const int64_t entry = found.candidates.append(1);
      found.candidates.items()[entry] = static_cast<int32_t>(params_.paging.block_of(first));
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
        found.candidates.scores(row)[entry] = score;
        if (params_.top_p != 0.0f && score > -kInfinity) found.masses[row].merge({score, static_cast<float>(count)});
      }
    }
  }

 private:
  /// Keys that are not open get -infinity.
  KVSTORE_INLINE void score_tile(int64_t first, HeadSketches own, HeadSketches next, float* scores,
                                 Worker& worker) const {
    const uint64_t open = open_.word(first);
    if (open == 0) return void(std::fill_n(scores, rows() * kTile, -kInfinity));
    sketches_->score(first, open, own, next, scores, worker.exact);
    if (worker.passes.modifies()) {
      KeyTile tile;
      tile.set_range(first, static_cast<int>(lesser<int64_t>(kTile, limit_ - first)));
      worker.passes.apply(tile, {0, rows()}, scores);
    }
    for (uint64_t closed = ~open; closed != 0; closed &= closed - 1) {
      for (int row = 0; row < rows(); ++row) scores[row * kTile + __builtin_ctzll(closed)] = -kInfinity;
    }
  }

  /// The mean ratio of a float's bits, read as a straight line between powers of two, to the exponential.
  static constexpr float kChordExcess = 1.0407f;

  /// Within 4% of kChordExcess times exp(x), for x up to 0, and 0 for NaN. That is far closer than a sketch's estimate,
  /// and evens out over many keys.
  KVSTORE_INLINE static Vec chord(Vec x) {
    const Vec bits = fma(x, splat(0x1p23f * 1.44269504f), splat(0x1p23f * 127));
    return as_floats(__builtin_convertvector(larger(bits, Vec{}), Words));
  }

  /// Lists the keys of a tile that exceed some row's threshold, numbered from `first`, and returns how many there are.
  /// Under `compensate` the others are added to `passed`.
  __attribute__((noinline)) int sift(int first, const float* scores, int32_t* places, Vec* passed) const {
    const int rows = queries_.rows;
    const float* thresholds = thresholds_.data();
    Vec most[kTileVectors] = {};  // by which a threshold is exceeded
    for (int row = 0; row < rows; ++row) {
      KVSTORE_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        most[v] = larger(load(scores + row * kTile + v * kLanes) - thresholds[row], most[v]);
    }
    int count = 0;
    KVSTORE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Packer above(lanes_above(most[v], Vec{}));
      store(places + count, above.pack(lane_numbers() + (first + v * kLanes)));
      count += above.count;
    }
    for (int row = 0; row < rows && params_.floors; ++row) {
      Vec sum = passed[row];
      KVSTORE_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Vec weights = chord(load(scores + row * kTile + v * kLanes) - thresholds[row]);
        sum = most[v] > 0.0f ? sum : sum + weights;
      }
      passed[row] = sum;
    }
    return count;
  }

  static SoftmaxState mass_of(const float* scores) {
    const float max = largest_of(top_of_tile(scores));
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

// Estimates scores from summaries. A thread block takes a span of one KV head's summaries, for up to eight of its
// query heads. Warps score those that are current; the rare others are then scored from their keys by the whole thread
// block.
#include "cuda/products.h"
#include "cuda/select/selection.h"
#include "cuda/summaries.h"

namespace kvstore::cuda {
namespace {

constexpr int kScoredHeads = 8;  // their two terms fill the 16 rows of a product
constexpr int kScoreWarps = kSummaryThreads / kLanes;
/// More amortize staging the queries; fewer share one sequence among more of the GPU.
constexpr int kWarpSummaries = 16;
constexpr int kSpanSummaries = kScoreWarps * kWarpSummaries;

struct ScoreLaunch {
  Selection selection;
  int64_t spans;
  int head_blocks;  // of a group
  bool modifies;
  // Offsets into shared memory, whose first words say which of each warp's summaries are stale.
  int scratch, factors, queries;
};

struct ScoredHeads {
  const Chooser& query;
  int first;
  int count;

  KVSTORE_DEVICE int64_t head_row(int row) const { return query.selection.head_row(query.token, first + row); }
  KVSTORE_DEVICE float* scores(int row) const { return query.selection.scores + head_row(row) * query.selection.items; }
  KVSTORE_DEVICE uint16_t* bins(int row) const { return query.selection.bins + head_row(row) * query.selection.items; }
};

/// The passes, for a key that its list may yet take.
KVSTORE_COLD float modified_if_open(const Selection& selection, int64_t token, int head, int64_t index, float score) {
  const int list = head / selection.list_heads;
  if (selection.rooms[selection.list_row(token, list)] <= 0 || KeySets(selection, token, list).open_keys(index, 1) == 0)
    return -kInfinity;
  const Chooser query(selection, token);
  return modified(selection.params, query.sequence, QueryRow::of(query.sequence, static_cast<int>(token), head),
                  static_cast<int>(query.key_at(index)), score);
}

/// Signs become +1 and -1 in f16, and meet the rotated queries on tensor cores.
class SketchScorer {
 public:
  KVSTORE_DEVICE SketchScorer(const ScoreLaunch& launch, const ScoredHeads& heads)
      : launch_(launch), heads_(heads), layout_{launch.selection.params.k_pool.layout.padded_channels()} {
    const SelectParams& params = launch.selection.params;
    const int stride = operand_stride(layout_.channels);
    for (int row = warp_index(); row < kScoredHeads; row += kScoreWarps) {
      uint8_t* high = shared_at(launch.queries + row * stride);
      const float factor = stage_query(
          params.q, row < heads.count ? params.q.row(heads.query.token, heads.first + row) : nullptr,
          {Dtype::kF16, ChannelOrder::kSigns, true}, shared_at<float>(launch.scratch) + warp_index() * layout_.channels,
          high, high + kScoredHeads * stride);
      if (lane_index() == 0) shared_at<float>(launch.factors)[row] = factor * params.scoring.scale;
    }
    sync_threads();
  }

  KVSTORE_DEVICE static bool is_current(const uint8_t* sketch, KeyRange keys) {
    return keys.size() == kHeaderTokens && load<int32_t>(sketch) == kHeaderTokens;
  }

  /// A word of signs is four keys, so column `c` of fragment `j` is key `4c + j`.
  KVSTORE_DEVICE void score(int64_t index, const uint8_t* sketch) const {
    const int g = fragment_row();
    const int t = fragment_pair();
    float of_signs[4][4] = {};
    float of_centre[4] = {};
#pragma unroll 4
    for (int group = 0; group < layout_.channels / kGroup; ++group) {
      const auto signs = load<uint32_t>(sketch + layout_.signs() + (4 * group + t) * kHeaderTokens + 4 * g);
      const uint8_t* centre = sketch + kSummaryCountBytes + 2 * (kGroup * group + 8 * t);
      uint32_t b[4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        b[2 * i] = lower_halves(load<uint32_t>(centre + 4 * i), load<uint32_t>(centre + 4 * i + 8));
        b[2 * i + 1] = upper_halves(load<uint32_t>(centre + 4 * i), load<uint32_t>(centre + 4 * i + 8));
      }
      GroupOfQueries queries;
      queries.read(shared_at(launch_.queries), operand_stride(layout_.channels), group);
      queries.add_product<Dtype::kF16>(of_centre, b);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t nibbles = ((signs >> (8 * j)) & 0xffu) * 0x1001u;  // the upper one also at bit 16
#pragma unroll
        for (int i = 0; i < 4; ++i) b[i] = ((nibbles << (15 - i)) & 0x80008000u) ^ 0xbc00bc00u;
        queries.add_product<Dtype::kF16>(of_signs[j], b);
      }
    }
    if (g >= heads_.count) return;
    const float factor = shared_at<float>(launch_.factors)[g];
    const float origin = launch_.selection.origins[heads_.head_row(g)];
    const int64_t first = index * kHeaderTokens + 8 * t;
    Words<4> bins{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float scale =
          launch_.selection.scale_factor * from_bf16(load<uint16_t>(sketch + layout_.scales() + 2 * (8 * t + i)));
      const float* sums = of_signs[i % 4];
      const float score = factor * fmaf(sums[i / 4] + sums[i / 4 + 2], scale, of_centre[0] + of_centre[2]);
      bins.x[i / 2] |= bin_of(passed(g, first + i, score) - origin) << (16 * (i % 2));
    }
    store(heads_.bins(g) + first, bins);
  }

  /// Keys without a sketch are scored exactly, each by one lane.
  KVSTORE_DEVICE void score_afresh(int64_t index, const StoredHead& stored, KeyRange keys) const {
    const SelectParams& params = launch_.selection.params;
    const auto count = static_cast<int>(keys.size());
    float* tile = shared_at<float>(launch_.scratch);
    sync_threads();
    decode_tile(stored, lane_index() < count ? keys.begin + lane_index() : -1, count, Basis::kPlain, tile);
    sync_threads();
    const float* key = tile + lane_index() * float_stride(layout_.channels);
    for (int row = warp_index(); row < heads_.count; row += kScoreWarps) {
      const uint8_t* query = params.q.row(heads_.query.token, heads_.first + row);
      float sum = 0.0f;
      for (int c = 0; c < params.q.channels() && lane_index() < count; ++c)
        sum = fmaf(channel_of(params.q, query, c), key[c], sum);
      const int64_t own = index * kHeaderTokens + lane_index();
      const float origin = launch_.selection.origins[heads_.head_row(row)];
      heads_.bins(row)[own] = static_cast<uint16_t>(bin_of(passed(row, own, sum * params.scoring.scale) - origin));
    }
  }

 private:
  KVSTORE_DEVICE float passed(int row, int64_t index, float score) const {
    if (!launch_.modifies) return score;
    return modified_if_open(launch_.selection, heads_.query.token, heads_.first + row, index, score);
  }

  const ScoreLaunch& launch_;
  const ScoredHeads& heads_;
  SketchLayout layout_;
};

class AnchorScorer {
 public:
  KVSTORE_DEVICE AnchorScorer(const ScoreLaunch& launch, const ScoredHeads& heads)
      : launch_(launch), params_(launch.selection.params), heads_(heads) {
    for (int row = warp_index(); row < heads.count; row += kScoreWarps) {
      const uint8_t* source = params_.q.row(heads.query.token, heads.first + row);
      for (int c = lane_index(); c < channels(); c += kLanes)
        query(row)[c] = channel_of(params_.q, source, c) * (params_.scoring.scale < 0.0f ? -1.0f : 1.0f);
    }
    sync_threads();
  }

  KVSTORE_DEVICE static bool is_current(const uint8_t* summary, KeyRange keys) {
    return load<int32_t>(summary) == keys.size();
  }

  KVSTORE_DEVICE void score(int64_t index, const uint8_t* summary) const {
    score_anchors(index, {reinterpret_cast<const float*>(summary + kSummaryCountBytes), channels()}, {0, 1});
  }

  KVSTORE_DEVICE void score_afresh(int64_t index, const StoredHead& stored, KeyRange keys) const {
    const Anchors made =
        anchor_keys(params_.summaries, stored, keys, params_.importance, shared_at<float>(launch_.scratch));
    score_anchors(index, made, {warp_index(), kScoreWarps});
  }

 private:
  KVSTORE_DEVICE int channels() const { return params_.k_pool.layout.padded_channels(); }
  KVSTORE_DEVICE float* query(int row) const { return shared_at<float>(launch_.queries) + row * channels(); }

  KVSTORE_DEVICE void score_anchors(int64_t index, Anchors anchors, Share rows) const {
    for (int row = rows.first; row < heads_.count; row += rows.step) {
      float sum = 0.0f;
#pragma unroll 4
      for (int c = lane_index(); c < channels(); c += kLanes) {
        float best = query(row)[c] * anchors(0, c);
        for (int a = 1; a < params_.summaries.anchors; ++a) best = greater(best, query(row)[c] * anchors(a, c));
        sum += best;
      }
      sum = sum_of_lanes(sum);
      if (lane_index() == 0) heads_.scores(row)[index] = sum * magnitude(params_.scoring.scale);
    }
  }

  const ScoreLaunch& launch_;
  const SelectParams& params_;
  const ScoredHeads& heads_;
};

template <class Scorer>
__global__ void __launch_bounds__(kSummaryThreads, 4) score_kernel(const __grid_constant__ ScoreLaunch launch) {
  const Selection& selection = launch.selection;
  const SelectParams& params = selection.params;
  const int64_t first_summary = grid_index() % launch.spans * kSpanSummaries;
  const int64_t head_block = grid_index() / launch.spans;
  const int in_group = static_cast<int>(head_block % launch.head_blocks) * kScoredHeads;
  const int first_head =
      static_cast<int>(head_block / launch.head_blocks % params.k_pool.heads) * params.group() + in_group;
  const int64_t token = selection.first_token + head_block / launch.head_blocks / params.k_pool.heads;
  const int head_count = lesser(params.group() - in_group, int{kScoredHeads});
  const KeyRange lists{first_head / selection.list_heads, (first_head + head_count - 1) / selection.list_heads + 1};
  const auto ranks = [&](int64_t list) { return selection.rooms[selection.list_row(token, list)] > 0; };
  if (ballot(lists.holds(lists.begin + lane_index()) && ranks(lists.begin + lane_index())) == 0) return;

  const Chooser query(selection, token);
  const auto keys_each = static_cast<int>(params.summaries.keys_each(params.paging.block_size));
  const auto keys_of = [&](int64_t index) {
    const int64_t first = query.key_at(index * keys_each);
    return KeyRange{first, lesser(first + keys_each, query.limit)};
  };
  const int64_t first_of_warp = first_summary + warp_index() * kWarpSummaries;
  const int64_t own = first_of_warp + lane_index();
  bool wanted = false;
  for (int64_t list = lists.begin;
       list < lists.end && lane_index() < kWarpSummaries && own * keys_each < query.indices(); ++list)
    wanted |= ranks(list) && KeySets(selection, token, list).open_keys(own, keys_each) > 0;
  if (!any_thread(wanted)) return;

  const StoredHead stored = query.keys_of(first_head);
  const uint8_t* summary = wanted ? params.summaries.of(stored, keys_of(own).begin) : nullptr;
  const bool current = wanted && Scorer::is_current(summary, keys_of(own));
  const ScoredHeads heads{query, first_head, head_count};
  const Scorer scorer(launch, heads);
  for (uint32_t left = ballot(current); left != 0; left &= left - 1)
    scorer.score(first_of_warp + lowest_bit(left), shuffle(summary, lowest_bit(left)));

  const uint32_t stale = ballot(wanted && !current);
  if (lane_index() == 0) shared_at<uint32_t>(0)[warp_index()] = stale;
  sync_threads();
  for (int warp = 0; warp < kScoreWarps; ++warp) {
    for (uint32_t left = shared_at<uint32_t>(0)[warp]; left != 0; left &= left - 1) {
      const int64_t index = first_summary + warp * kWarpSummaries + lowest_bit(left);
      scorer.score_afresh(index, stored, keys_of(index));
    }
  }
}

}  // namespace

void score_items(const Selection& selection) {
  const SelectParams& params = selection.params;
  const int channels = params.k_pool.layout.padded_channels();
  const bool sketches = params.summaries.selector == Selector::kSketch;
  const int64_t summaries = selection.words * kLanes / params.summaries.keys_each(params.paging.block_size);
  SharedBytes bytes;
  bytes.take(4 * kScoreWarps);
  const ScoreLaunch score{selection,
                          ceil_div<int64_t>(summaries, kSpanSummaries),
                          ceil_div(params.group(), kScoredHeads),
                          modifies_scores(params.scoring),
                          bytes.take(summary_scratch_bytes(channels)),
                          bytes.take(4 * kScoredHeads),
                          bytes.take(2 * kScoredHeads * operand_stride(channels))};
  void (*kernel)(ScoreLaunch) = score_kernel<AnchorScorer>;
  if (sketches) kernel = score_kernel<SketchScorer>;
  launch(kernel, selection.tokens * params.k_pool.heads * score.head_blocks * score.spans, kSummaryThreads, bytes.total,
         score);
}

}  // namespace kvstore::cuda

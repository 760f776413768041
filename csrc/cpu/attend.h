// The one attention computation: for each tile, score, modify, fold into the softmax, add the values.
#pragma once

#include "cpu/passes.h"
#include "cpu/scores.h"
#include "cpu/softmax.h"
#include "cpu/values.h"

namespace kvstore::cpu {
namespace {

/// Below this many products of a query row and a key, waking other threads costs more than it saves.
constexpr int64_t kFewestThreadedKeys = 1024;

struct Tile {
  KeyTile keys;
  TileRows k;
  TileRows v;
};

/// Calls `run(tile, first_row, scores, ahead)` with each tile's finished scores [rows, kTile]. Without `v_pool`, or
/// where it is the key pool, `tile.v` is not set.
template <class Run>
void for_scored_tiles(const Queries& queries, const KeySource& source, Passes& passes, bool precise, const Pool* v_pool,
                      const Run& run) {
  const Pool& k_pool = queries.params.k_pool;
  Scorer scorer(queries, precise);
  const Buffer<float> scores(int64_t{queries.rows} * kTile);
  std::fill_n(scores.data(), queries.rows * kTile, 0.0f);
  Lookahead ahead;
  KeyWalk walk(source);
  const auto find_next = [&](Tile& tile) {
    do walk.next(tile.keys);
    while (tile.keys.count > 0 && passes.masks_out(tile.keys));
    ahead.clear();
    if (tile.keys.count > 0) tile.k.locate(queries.stored(k_pool), tile.keys, &ahead);
    if (tile.keys.count > 0 && v_pool != nullptr) tile.v.locate(queries.stored(*v_pool), tile.keys, &ahead);
    ahead.seal();
  };
  Tile tiles[2];
  find_next(tiles[0]);
  for (int now = 0; tiles[now].keys.count > 0; now ^= 1) {
    ahead.finish();
    find_next(tiles[now ^ 1]);
    const Tile& tile = tiles[now];
    const int first_row = passes.first_row(tile.keys);
    scorer.score(tile.keys, tile.k, first_row, scores.data(), ahead, 0.5f);
    passes.apply(tile.keys, first_row, scores.data());
    run(tile, first_row, scores.data(), ahead);
  }
}

class Attention {
 public:
  explicit Attention(const AttendParams& params)
      : params_(params),
        plan_(plan_attention(params)),
        stored_channels_(is_rotated(params.v_pool.format)
                             ? rotated_prefix(params.v_pool.layout.padded_channels(), params.out.channels())
                             : round_up(params.out.channels(), kGroup)),
        width_(stored_channels_ * (params.relative_values ? 2 : 1)),
        partial_totals_(plan_.partial_rows * width_),
        partial_states_(plan_.partial_rows) {}

  void run() const {
    const int threads = plan_.keys_read < kFewestThreadedKeys ? 1 : thread_count();
    parallel_for(std::ssize(plan_.tasks), threads, [this](int64_t task) { run_task(plan_.tasks[task]); });
    const bool few_merges = plan_.partial_rows < kFewestThreadedKeys;
    parallel_for(std::ssize(plan_.merges), few_merges ? 1 : threads,
                 [this](int64_t merge) { merge_splits(plan_.tasks[plan_.merges[merge]]); });
    for (int64_t token = params_.paging.token_starts(params_.paging.batch()); token < params_.q.tokens(); ++token) {
      for (int head = 0; head < params_.q.heads(); ++head) {
        std::fill_n(params_.out.row(token, head), params_.out.channels() * element_bytes(params_.out.dtype), 0);
        params_.lse(token, head) = -kInfinity;
      }
    }
  }

 private:
  void run_task(const Task& task) const {
    const Queries queries(params_, task.queries);
    const int rows = queries.rows;
    const Buffer<float> own_totals(int64_t{rows} * width_);
    float* totals = own_totals.data();
    std::fill_n(totals, int64_t{rows} * width_, 0.0f);
    Passes passes(queries, params_.relative_values.given);
    OnlineSoftmax softmax(rows);
    ValueAdder values(params_, stored_channels_, rows);
    for_scored_tiles(queries, task.keys, passes, params_.precise, params_.latent ? nullptr : &params_.v_pool,
                     [&](const Tile& tile, int first_row, float* scores, Lookahead& ahead) {
                       for (int row = first_row; row < rows; ++row)
                         softmax.fold(row, scores + row * kTile, totals + int64_t{row} * width_, width_);
                       if (params_.relative_values) add_relative_values(queries, passes, first_row, scores, totals);
                       values.add(params_.latent ? tile.k : tile.v, tile.keys.count, first_row, scores, totals, width_,
                                  ahead);
                     });
    for (int row = 0; row < rows; ++row) {
      if (task.splits == 1) {
        finish_row(task.queries, row, softmax.state(row), totals + int64_t{row} * width_);
      } else {
        partial_states_[task.partial_row + row] = softmax.state(row);
        std::copy_n(totals + int64_t{row} * width_, width_, &partial_totals_[(task.partial_row + row) * width_]);
      }
    }
  }

  /// They go to the second half of a row's totals, as the first may be rotated.
  void add_relative_values(const Queries& queries, const Passes& passes, int first_row, const float* weights,
                           float* totals) const {
    const Floats<3>& table = params_.relative_values;
    for (int row = first_row; row < queries.rows; ++row) {
      passes.for_distances(queries.position(row / queries.block.heads), table.size[0],
                           [&](int64_t distance, int begin, int end) {
                             float weight = 0.0f;
                             for (int t = begin; t < end; ++t) weight += weights[row * kTile + t];
                             if (weight == 0.0f) return;
                             add_scaled(weight, &table(distance, queries.block.head(row), 0), params_.out.channels(),
                                        totals + int64_t{row} * width_ + stored_channels_);
                           });
    }
  }

  void merge_splits(const Task& first) const {
    const int rows = first.queries.rows();
    float totals[2 * kMaxHeadDim];
    for (int row = 0; row < rows; ++row) {
      const auto part = [&](int64_t split) { return first.partial_row + split * rows + row; };
      SoftmaxState state;
      for (int split = 0; split < first.splits; ++split) state.merge(partial_states_[part(split)]);
      std::fill_n(totals, width_, 0.0f);
      for (int split = 0; split < first.splits; ++split) {
        add_scaled(state.weight_of(partial_states_[part(split)]), &partial_totals_[part(split) * width_], width_,
                   totals);
      }
      finish_row(first.queries, row, state, totals);
    }
  }

  void finish_row(const QueryBlock& queries, int row, SoftmaxState keys, float* totals) const {
    const int64_t token = queries.token(row);
    const int head = queries.head(row);
    const Rows& out = params_.out;
    SoftmaxState all = keys;
    if (params_.sink_logits) all.merge({params_.sink_logits(head), 1.0f});
    if (is_rotated(params_.v_pool.format)) unrotate(totals, stored_channels_);
    if (params_.relative_values) add_scaled(1.0f, totals + stored_channels_, out.channels(), totals);
    if (keys.sum == 0.0f) {
      std::fill_n(totals, out.channels(), 0.0f);  // hidden values may have been NaN
    } else {
      const float divisor = all.sum / all.weight_of(keys);
      for (int c = 0; c < stored_channels_; c += kLanes) store(totals + c, load(totals + c) / divisor);
    }
    write_floats(totals, out.channels(), out.dtype, element_bytes(out.dtype), out.row(token, head));
    params_.lse(token, head) = all.lse();
  }

  const AttendParams& params_;
  Plan plan_;
  int stored_channels_;  // of the values, as they are added up: whole groups, and rotated in `rot4`
  int width_;            // of a row's totals
  Buffer<float> partial_totals_;
  Buffer<SoftmaxState> partial_states_;
};

inline void attend(const AttendParams& params) { Attention(params).run(); }

inline void add_mass(const MassParams& params, const QueryBlock& block) {
  const Queries queries(params, block);
  Passes passes(queries);
  for_scored_tiles(queries, keys_for(params, block), passes, params.precise, nullptr,
                   [&](const Tile& tile, int first_row, float* scores, Lookahead&) {
                     for (int h = 0; h < block.heads; ++h) {
                       Vec sums[kTileVectors] = {};
                       for (int row = first_row + h; row < queries.rows; row += block.heads) {
                         const float lse = params.lse(block.token(row), block.first_head + h);
                         if (lse == -kInfinity) continue;
                         for (int v = 0; v < kTileVectors; ++v)
                           sums[v] += exponential(load(scores + row * kTile + v * kLanes) - lse);
                       }
                       for (int t = 0; t < tile.keys.count; ++t)
                         params.mass(block.seq, block.first_head + h, tile.keys.keys[t]) +=
                             sums[t / kLanes][t % kLanes];
                     }
                   });
}

inline void mass(const MassParams& params) {
  const int kv_heads = params.k_pool.heads;
  const int each = tokens_per_task(params.group());
  std::fill_n(params.mass.data, params.mass.size[0] * params.mass.size[1] * params.mass.size[2], 0.0f);
  parallel_for(params.paging.batch() * kv_heads, thread_count(), [&](int64_t task) {
    const int64_t seq = task / kv_heads;
    const auto kv_head = static_cast<int>(task % kv_heads);
    const int64_t end = params.paging.token_starts(seq + 1);
    for (int64_t token = params.paging.token_starts(seq); token < end; token += each) {
      add_mass(params, {seq, token, static_cast<int>(lesser<int64_t>(each, end - token)), kv_head,
                        kv_head * params.group(), params.group()});
    }
  });
}

}  // namespace
}  // namespace kvstore::cpu

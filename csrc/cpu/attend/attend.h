// The one attention computation: for each tile, score, modify, fold into the softmax, add the values.
#pragma once

#include "cpu/attend/scored_tiles.h"
#include "cpu/attend/softmax.h"
#include "cpu/attend/values.h"

namespace kvstore::cpu {
namespace {

/// Below this many products of a query row and a key, waking other threads costs more than it saves.
constexpr int64_t kFewestThreadedKeys = 1024;

/// One task's attention, a tile at a time.
class TaskRun {
 public:
  /// `channels` of the values are added up, into rows of `width`.
  TaskRun(const AttendParams& params, const Task& task, int channels, int width, bool side_by_side)
      : params_(params),
        queries_(params, task.queries),
        channels_(channels),
        width_(width),
        totals_(int64_t{queries_.rows} * width),
        tiles_(queries_, task.keys,
               {params.precise, params.latent ? nullptr : &params.v_pool, params.relative_values.given, side_by_side}),
        softmax_(queries_.rows),
        values_(params, channels, queries_.rows) {
    std::fill_n(totals_.data(), int64_t{queries_.rows} * width, 0.0f);
  }

  void find_tile(Lookahead& ahead) { tiles_.find(ahead); }

  /// False if no tile was left.
  bool add_tile(Lookahead& ahead) {
    if (!tiles_.score(ahead)) return false;
    const Tile& tile = tiles_.tile();
    const int first_row = tiles_.first_row();
    for (int row = first_row; row < queries_.rows; ++row) {
      ahead.nudge();
      softmax_.fold(row, tiles_.scores(row), totals(row), width_);
    }
    if (params_.relative_values) add_relative_values();
    values_.add(params_.latent ? tile.k : tile.v, tile.keys.count, first_row, tiles_.scores(0), totals(0), width_,
                ahead);
    return true;
  }

  /// Call once, after the last tile.
  void finish() const { values_.finish(totals(0), width_); }

  SoftmaxState state(int row) const { return softmax_.state(row); }
  float* totals(int row) const { return &totals_[int64_t{row} * width_]; }

 private:
  /// They go to the second half of a row's totals, as the first may be rotated.
  void add_relative_values() const {
    const Floats<3>& table = params_.relative_values;
    for (int row = tiles_.first_row(); row < queries_.rows; ++row) {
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
  ScoredTiles tiles_;
  OnlineSoftmax softmax_;
  ValueAdder values_;
};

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
    parallel_for(std::ssize(plan_.bundles), threads, [this](int64_t bundle) { run_bundle(plan_.bundles[bundle]); });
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
  void run_bundle(const Bundle& bundle) const {
    const auto task = [&](int index) -> const Task& {
      return plan_.tasks[bundle.first + int64_t{index} * plan_.tasks[bundle.first].splits];
    };
    std::vector<std::unique_ptr<TaskRun>> runs(bundle.tasks);
    for (int index = 0; index < bundle.tasks; ++index)
      runs[index] = std::make_unique<TaskRun>(params_, task(index), stored_channels_, width_, bundle.side_by_side);
    // Tiles are found, and fetched, a turn before they are added; or a whole round, if that is what fetches one.
    Lookahead ahead;
    int finder = 0;
    const auto find_tile = [&] {
      runs[finder]->find_tile(ahead);
      finder = finder + 1 < bundle.tasks ? finder + 1 : 0;
    };
    for (int turn = 0; turn < (bundle.side_by_side ? bundle.tasks : 1); ++turn) find_tile();
    for (bool more = true; more;) {
      more = false;
      for (const auto& run : runs) {
        find_tile();
        more |= run->add_tile(ahead);
      }
    }
    for (int index = 0; index < bundle.tasks; ++index) hand_in(task(index), *runs[index]);
  }

  void hand_in(const Task& task, const TaskRun& run) const {
    run.finish();
    for (int row = 0; row < task.queries.rows(); ++row) {
      if (task.splits == 1) {
        finish_row(task.queries, row, run.state(row), run.totals(row));
      } else {
        partial_states_[task.partial_row + row] = run.state(row);
        std::copy_n(run.totals(row), width_, &partial_totals_[(task.partial_row + row) * width_]);
      }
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

}  // namespace
}  // namespace kvstore::cpu

// Runs a call of attention: its bundles of tasks, then the merges of their splits.
#pragma once

#include "cpu/attend/task_run.h"
#include "cpu/attend/tile_choice.h"

namespace kvstore::cpu {
namespace {

/// Below this many products of a query row and a key, waking other threads costs more than it saves.
constexpr int64_t kFewestThreadedKeys = 1024;

class Attention {
 public:
  explicit Attention(const AttendParams& params)
      : params_(params),
        on_copies_(params.on_copies()),
        plan_(plan_attention(params)),
        stored_channels_(is_rotated(params.v_pool.format)
                             ? rotated_prefix(params.v_pool.layout.padded_channels(), params.out.channels())
                             : round_up(params.out.channels(), kGroup)),
        width_(stored_channels_ * (params.relative_values ? 2 : 1)),
        partial_totals_(plan_.partial_rows * width_),
        partial_states_(plan_.partial_rows) {}

  void run() {
    const int threads = plan_.keys_read < kFewestThreadedKeys ? 1 : thread_count();
    if (params_.prefill.ends) prepare_choices(threads);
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
    if (clipped_) warn_of_clipping("results, which have the dtype of the queries,", Format::kF16);
  }

 private:
  void run_bundle(const Bundle& bundle) const {
    const auto task = [&](int index) -> const Task& {
      return plan_.tasks[bundle.first + int64_t{index} * plan_.tasks[bundle.first].splits];
    };
    std::vector<std::unique_ptr<TaskRun>> runs(bundle.tasks);
    std::vector<std::unique_ptr<TaskRun>> on_copies;
    for (int index = 0; index < bundle.tasks; ++index) {
      const Task& own = task(index);
      runs[index] =
          std::make_unique<TaskRun>(params_, own.queries, own.keys, stored_channels_, width_, bundle.side_by_side);
      if (params_.scoring.exact.tokens && own.is_first)
        on_copies.push_back(
            std::make_unique<TaskRun>(on_copies_, own.queries, own.copies, stored_channels_, width_, false));
    }
    if (!on_copies.empty()) take_turns(on_copies, false);
    for (size_t index = 0; index < on_copies.size(); ++index) {
      on_copies[index]->finish();
      runs[index]->join(std::move(on_copies[index]));
    }
    if (bundle.skippable.size() > 0) {
      run_sparsely(runs, bundle.skippable);
    } else {
      take_turns(runs, bundle.side_by_side);
    }
    for (int index = 0; index < bundle.tasks; ++index) hand_in(task(index), *runs[index]);
  }

  /// The tasks of one tile of queries. They are too large to take turns.
  void run_sparsely(TaskRuns runs, KeyRange skippable) const {
    const QueryBlock& first = runs[0]->queries().block;
    TileChoice choice(moments_[first.seq], skippable);
    const auto read = [&](const TileFilter& filter) {
      for (const auto& run : runs) {
        run->restart(filter);
        take_turns({&run, 1}, false);
      }
    };
    for (const auto& run : runs) choice.fix_masked(run->queries());
    read(choice.fixed_tiles());
    for (const auto& run : runs) choice.weigh(*run);
    read(choice.chosen_tiles(params_.prefill.mass));
    choice.report(params_.prefill, first.first_token, first.kv_head);
  }

  void prepare_choices(int threads) {
    const PrefillRule& rule = params_.prefill;
    const int64_t choices = rule.skipped.size[0] * rule.skipped.size[1];
    std::fill_n(rule.skipped_counts.data, choices, 0);
    std::fill_n(rule.skipped.data, choices * rule.skipped.size[2], -1);
    for (const KeyRange tiles : plan_.skippable) {
      const Moments& moments = moments_.emplace_back(params_, std::ssize(moments_), tiles);
      parallel_for(moments.panel_count(), threads, [&](int64_t panel) { moments.make_panel(panel); });
    }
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
    if (out.dtype == Dtype::kF16 && saturates(Format::kF16, totals, round_up(out.channels(), kGroup))) clipped_ = true;
    write_floats(totals, out.channels(), out.dtype, element_bytes(out.dtype), out.row(token, head));
    params_.lse(token, head) = all.lse();
  }

  const AttendParams& params_;
  AttendParams on_copies_;
  Plan plan_;
  int stored_channels_;  // of the values, as they are added up: whole groups, and still rotated
  int width_;            // of a row's totals
  Buffer<float> partial_totals_;
  Buffer<SoftmaxState> partial_states_;
  std::vector<Moments> moments_;  // in sparse prefill, for each sequence
  mutable std::atomic<bool> clipped_ = false;
};

inline void attend(const AttendParams& params) { Attention(params).run(); }

}  // namespace
}  // namespace kvstore::cpu

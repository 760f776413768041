// Runs a call of attention: its bundles of tasks, then the merges of their splits.
#pragma once

#include "cpu/attend/refine.h"
#include "cpu/attend/tile_choice.h"

namespace kvstore::cpu {
namespace {

class Attention {
 public:
  /// `refined` is the call whose originals these pools are, if any. The sequences that it refines are left out.
  explicit Attention(const AttendParams& params, const AttendParams* refined = nullptr)
      : params_(params),
        on_copies_(params.on_copies()),
        plan_(plan_attention(params, refined)),
        results_(params, plan_.partial_rows) {}

  void run() {
    const int threads = plan_.keys_read < kFewestThreadedKeys ? 1 : thread_count();
    if (params_.prefill.ends) prepare_choices(threads);
    parallel_for(std::ssize(plan_.bundles), threads, [this](int64_t bundle) { run_bundle(plan_.bundles[bundle]); });
    const bool few_merges = plan_.partial_rows < kFewestThreadedKeys;
    parallel_for(std::ssize(plan_.merges), few_merges ? 1 : threads, [this](int64_t merge) {
      const Task& first = plan_.tasks[plan_.merges[merge]];
      results_.merge(first.queries, first.partial_row, first.splits);
    });
    results_.close();
  }

 private:
  void run_bundle(const Bundle& bundle) const {
    std::vector<std::unique_ptr<TaskRun>> runs(bundle.tasks);
    std::vector<std::unique_ptr<TaskRun>> on_copies;
    for (int index = 0; index < bundle.tasks; ++index) {
      const Task& task = plan_.tasks[plan_.task_of(bundle, index)];
      runs[index] = results_.start(params_, task.queries, task.keys, bundle.side_by_side);
      if (params_.scoring.exact.tokens && task.split == 0)
        on_copies.push_back(results_.start(on_copies_, task.queries, task.copies));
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
    for (int index = 0; index < bundle.tasks; ++index) {
      const Task& task = plan_.tasks[plan_.task_of(bundle, index)];
      task.splits == 1 ? results_.write(*runs[index]) : results_.keep(*runs[index], task.partial_row);
    }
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

  const AttendParams& params_;
  AttendParams on_copies_;
  Plan plan_;
  Results results_;
  std::vector<Moments> moments_;  // in sparse prefill, for each sequence
};

inline void attend(const AttendParams& params) {
  if (params.refine == 0.0f) return Attention(params).run();
  RefinedAttention(params).run();
  const AttendParams on_originals = params.on_originals();
  Attention(on_originals, &params).run();
}

}  // namespace
}  // namespace kvstore::cpu

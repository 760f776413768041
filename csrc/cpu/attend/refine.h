// Attention that reads its exact tokens and its heavy keys from their originals, and all other keys quantized.
#pragma once

#include "cpu/attend/results.h"

namespace kvstore::cpu {
namespace {

/// A block of queries has a part for each of its tasks, then one for its exact tokens, then one for its heavy keys.
class RefinedAttention {
 public:
  explicit RefinedAttention(const AttendParams& params)
      : params_(params),
        on_copies_(params.on_copies()),
        on_originals_(params.on_originals()),
        plan_(plan_refined(params)),
        results_(params, plan_.partial_rows),
        heavy_(plan_.tasks.size()) {}

  void run() {
    const int threads = plan_.keys_read < kFewestThreadedKeys ? 1 : thread_count();
    const int64_t blocks = std::ssize(plan_.merges);
    parallel_for(blocks, threads, [this](int64_t block) { read_exact_tokens(plan_.tasks[plan_.merges[block]]); });
    parallel_for(std::ssize(plan_.bundles), threads, [this](int64_t bundle) { read_codes(plan_.bundles[bundle]); });
    if (params_.fetch_originals) fetch_heavy_keys();
    parallel_for(blocks, threads, [this](int64_t block) { read_heavy_keys(plan_.merges[block]); });
    results_.close();
  }

 private:
  static int64_t exact_row(const Task& first) {
    return first.partial_row + int64_t{first.splits} * first.queries.rows();
  }

  void read_exact_tokens(const Task& first) const {
    const auto run = results_.start(on_copies_, first.queries, first.copies);
    take_turns({&run, 1}, false);
    results_.keep(*run, exact_row(first), true);
  }

  void read_codes(const Bundle& bundle) {
    std::vector<std::unique_ptr<TaskRun>> runs(bundle.tasks);
    for (int index = 0; index < bundle.tasks; ++index) {
      const int64_t at = plan_.task_of(bundle, index);
      const Task& task = plan_.tasks[at];
      runs[index] = results_.start(params_, task.queries, task.keys, bundle.side_by_side);
      runs[index]->set_heavy_keys_aside(results_.states(exact_row(plan_.tasks[at - task.split])), heavy_[at]);
    }
    take_turns(runs, bundle.side_by_side);
    for (int index = 0; index < bundle.tasks; ++index)
      results_.keep(*runs[index], plan_.tasks[plan_.task_of(bundle, index)].partial_row);
  }

  void fetch_heavy_keys() const {
    Pages pages;
    for (size_t at = 0; at < heavy_.size(); ++at) {
      const QueryBlock& queries = plan_.tasks[at].queries;
      for (const std::vector<int32_t>& keys : heavy_[at]) {
        for (const int32_t key : keys) {
          const Slot slot = params_.copies.paging.slot_of(queries.seq, key);
          for (const Pool* pool : {&params_.copies.k_pool, &params_.copies.v_pool})
            pages.add(pool->row(slot, queries.kv_head), pool->layout.bytes);
        }
      }
    }
    pages.fetch();
  }

  void read_heavy_keys(int64_t first_task) const {
    const Task& first = plan_.tasks[first_task];
    const int64_t heavy_row = exact_row(first) + first.queries.rows();
    std::vector<int32_t> keys;
    for (int token = 0; token < first.queries.tokens; ++token) {
      keys.clear();
      for (int split = 0; split < first.splits; ++split) {
        const std::vector<int32_t>& own = heavy_[first_task + split][token];
        keys.insert(keys.end(), own.begin(), own.end());
      }
      QueryBlock queries = first.queries;
      queries.first_token += token;
      queries.tokens = 1;
      const int64_t row = heavy_row + int64_t{token} * queries.heads;
      if (keys.empty()) {
        results_.keep_none(row, queries.heads);
        continue;
      }
      const auto run = results_.start(on_originals_, queries, KeySource::of_list(keys.data(), 1, std::ssize(keys)));
      take_turns({&run, 1}, false);
      results_.keep(*run, row, true);
    }
    results_.merge(first.queries, first.partial_row, first.splits + kRefinedParts);
  }

  const AttendParams& params_;
  AttendParams on_copies_;
  AttendParams on_originals_;
  Plan plan_;
  Results results_;
  std::vector<KeyLists> heavy_;  // for each task
};

}  // namespace
}  // namespace kvstore::cpu

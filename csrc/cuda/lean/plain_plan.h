// The plan of a *plain* step: no window, no copies, a job for each KV head, and a thread for each sequence, which has
// at most one query. It is a tenth of the code in plan.h, all of which runs once and so is fetched from memory.
#pragma once

#include "cuda/lean/plan.h"

namespace kvstore::cuda::lean {

struct PlainSequence {
  Load load;
  int token = 0;
  int length = 0;
  bool listed = false;
  bool several_queries = false;

  KVSTORE_DEVICE static PlainSequence of(const Launch& launch, int seq) {
    const AttendParams& params = launch.rule.params;
    const Paging& paging = launch.main.paging;
    if (seq >= paging.batch()) return {};
    const int begin = paging.token_starts(seq);
    const int end = paging.token_starts(seq + 1);
    const int length = paging.lengths(seq);
    const bool listed = params.reads_list(seq);
    const int64_t capacity = paging.table.size[1] * paging.block_size;
    if (end <= begin || begin < 0 || end > params.q.tokens() || length < 0 || length > capacity) return {};
    const KeySpan walked{0, listed ? static_cast<int>(params.visible.size[2]) : length};
    return {{launch.main.k_pool.heads, greater(walked.tiles(), 1)}, begin, length, listed, end - begin > 1};
  }

  /// As `plan_task`, with the rows' rules too.
  KVSTORE_DEVICE void plan(const Launch& launch, int worker, int seq, int index, int splits) const {
    const int head = index / splits;
    const KeySpan all{0, length};
    Task task;
    task.queries = {seq, head, token, head * launch.group, launch.group, 0, launch.group};
    task.recent = all;
    if (const Ints<3>& visible = launch.rule.params.visible; !listed) {
      task.keys.recent = task.clear = all;
    } else if (visible.size[2] > 0) {
      const int32_t* list = &visible(token, visible.size[1] == 1 ? 0 : head, 0);
      task.keys = {{}, KeySpan::of({0, visible.size[2]}), list, visible.stride[2], {}, all};
    }
    post_split(launch, task, worker, index - head * splits, splits);
    for (int row = 0; row < launch.rows; ++row)
      board().rules[row] = row < launch.group ? RowRule{{}, all, all} : RowRule{};
  }
};

/// As `find_task`. Returns false, having done nothing, if a sequence has several queries, which the host cannot see.
KVSTORE_DEVICE bool find_plain_task(const Launch& launch, int worker) {
  const PlainSequence own = PlainSequence::of(launch, thread_index());
  if (thread_index() == 0) board().task.queries.rows = 0;
  // The NaN reaches every thread with the sum, which spares a barrier.
  const StepLoad all = (own.several_queries ? StepLoad{kNan, 0.0f} : StepLoad::of(own.load)).of_all_threads();
  if (!is_finite(all.jobs)) return false;
  const int splits = splits_of(launch.main, own.load, all);
  const int index = worker - running_sum(own.load.jobs * splits).before;
  if (index >= 0 && index < own.load.jobs * splits) own.plan(launch, worker, thread_index(), index, splits);
  sync_threads();
  return true;
}

}  // namespace kvstore::cuda::lean

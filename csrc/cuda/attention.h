// The one attention computation: for each tile, score, modify, fold into the softmax, add the values. A *math* does
// that for a warp's rows, on tensor cores (tensor_math.h) or in float32 (float_math.h).
#pragma once

#include "cuda/passes.h"
#include "cuda/staging.h"

namespace kvstore::cuda {

constexpr int kMostWarps = 8;

/// Offsets into a thread block's shared memory, whose first bytes are its Task, and how it is filled.
struct SharedLayout {
  int query_rows = 0;   // QueryRow [rows]
  int row_results = 0;  // RowResult [rows]
  int exchange = 0;     // float [warps, 16 or fewer rows, kExchangeStride]
  int queries = 0;
  int low_queries = 0;  // 0: none
  int stages = 0;       // each holds a tile: its keys, then the two parts below
  int values = 0;
  int centres = 0;
  int stage_bytes = 0;
  int stage_count = 1;
  RowCopy q, k, v, centre;  // without a unit where rows are converted on the way
  OperandRule operands;
};

/// Between a warp's fragments and one lane for each key or channel. Pairs of floats meet in no bank.
constexpr int kExchangeStride = kTile + 8;

struct AttendLaunch {
  AttendParams params;
  Verdicts verdicts;
  Splits splits;
  Cuts cuts;
  int stored_channels = 0;          // of the values, as they are added up: whole groups
  float* rotated_totals = nullptr;  // [tokens, heads, stored_channels] in place of `out`, where those are rotated
  bool split = false;               // which of the two kinds of job this launch runs
  JobShape shape;
  SharedLayout shared;
};

/// One math's kernel, and what it can hold.
struct AttendKernel {
  void (*entry)(AttendLaunch);
  int warp_rows;
  int slice_channels;
};

// Each is in a file of its own, so that they compile side by side.
AttendKernel decode_kernel();
AttendKernel wide_kernel();
AttendKernel prefill_kernel(bool quantized);
AttendKernel float_kernel();

struct RowResult {
  uint8_t* out;  // the first channel of the slice
  float factor;  // 0: write zeros, as hidden values may have been NaN
};

/// Writes a finished row's LSE, and returns what its totals are multiplied by.
KVSTORE_DEVICE float finish_row(const AttendParams& params, int64_t token, int head, SoftmaxState keys,
                                bool writes_lse) {
  SoftmaxState all = keys;
  if (params.sink_logits) all.merge({params.sink_logits(head), 1.0f});
  if (writes_lse) params.lse(token, head) = all.lse();
  return keys.sum == 0.0f ? 0.0f : all.weight_of(keys) / all.sum;
}

/// Where a task's rows go: to the output, or as float32 to the last kernel.
struct Results {
  const AttendLaunch& launch;
  const Task& task;

  KVSTORE_DEVICE int first_channel() const { return task.slice * launch.shape.slice_channels; }
  KVSTORE_DEVICE bool is_final() const { return task.partial_row < 0 && launch.rotated_totals == nullptr; }
  KVSTORE_DEVICE Dtype dtype() const { return is_final() ? launch.params.out.dtype : Dtype::kF32; }
  KVSTORE_DEVICE int channels() const {
    const int all = is_final() ? launch.params.out.channels() : launch.stored_channels;
    return lesser(all - first_channel(), launch.shape.slice_channels);
  }

  /// One thread calls it for each row.
  KVSTORE_DEVICE RowResult settle(int row, const QueryRow& query, SoftmaxState state) const {
    const AttendParams& params = launch.params;
    const auto bytes = [](float* floats) { return reinterpret_cast<uint8_t*>(floats); };
    if (task.partial_row >= 0) {
      const Partials& partials = launch.split ? launch.splits.partials : launch.cuts.partials;
      partials.states[task.partial_row + row] = state;
      return {bytes(partials.totals + (task.partial_row + row) * launch.shape.slice_channels),
              state.sum == 0.0f ? 0.0f : 1.0f};
    }
    const float factor = finish_row(params, query.token, query.head, state, task.slice == 0);
    if (is_final()) return {params.out.row(query.token, query.head) + first_channel() * element_bytes(dtype()), factor};
    const int64_t index = int64_t{query.token} * params.q.heads() + query.head;
    return {bytes(launch.rotated_totals + index * launch.stored_channels + first_channel()), factor};
  }
};

KVSTORE_DEVICE void write_total(RowResult result, Dtype dtype, int channel, float total) {
  store_float(result.out + channel * element_bytes(dtype), dtype, result.factor == 0.0f ? 0.0f : total * result.factor);
}

/// Whether some row of a task may not read one of the lanes' keys, beyond what `QueryRow::sees` says.
KVSTORE_DEVICE bool is_disputed(const AttendLaunch& launch, const Task& task, int key) {
  return launch.params.scoring.exact.tokens && ballot(key >= 0 && !task.undisputed.holds(key)) != 0;
}

/// Plans in shared memory, which keeps the task out of the main loop's registers.
KVSTORE_DEVICE void plan_task(const AttendLaunch& launch, int64_t at) {
  sync_threads();
  if (thread_index() == 0) {
    Task& task = *shared_at<Task>(0);
    task = launch.split ? split_task(launch.params, launch.splits, grid_index(), at)
                        : prefill_task(launch.params, launch.shape, launch.cuts, launch.verdicts, grid_index());
    if (task.queries.rows > 0)
      task.undisputed = KeySpan::of(Jobs(launch.params, launch.shape, task.queries.seq).undisputed_keys(task.queries));
  }
  sync_threads();
}

/// With two stages a tile is fetched while the one before it is folded. With one, the two take turns.
template <class Math>
KVSTORE_DEVICE void run_task(const AttendLaunch& launch, const Task& task) {
  const Scoring& scoring = launch.params.scoring;
  Math math(launch, task);
  int next_tile = task.first_tile;
  int stage = 0;
  int key = -1;
  bool holding = false;  // whether `stage` has a tile, in which this lane has `key`
  do {
    wait_for_copies();
    sync_threads();  // the tile has landed, and the one before it is done with
    const int free_stage = (stage + 1) & (launch.shared.stage_count - 1);
    int next_key = -1;
    bool fetched = false;
    while (!fetched && next_tile < task.end_tile && (!holding || free_stage != stage)) {
      next_key = task.keys.key(next_tile++);
      fetched = scoring.mask ? mask_shows_any(scoring, task.queries, next_key) : ballot(next_key >= 0) != 0;
    }
    if (fetched) math.fetch(next_key, free_stage);
    if (holding) math.fold(key, stage);
    key = next_key;
    stage = free_stage;
    holding = fetched;
  } while (holding || next_tile < task.end_tile);
  math.finish();
}

template <class Math>
__global__ void __launch_bounds__(kMostWarps* kLanes) attend_kernel(const __grid_constant__ AttendLaunch launch) {
  const Task& task = *shared_at<Task>(0);
  int64_t at = -1;
  do {
    plan_task(launch, at);
    if (task.queries.rows > 0) run_task<Math>(launch, task);
    at = task.next;
  } while (at >= 0);
}

template <class Math>
AttendKernel kernel_of() {
  return {attend_kernel<Math>, Math::kWarpRows, Math::kSliceChannels};
}

}  // namespace kvstore::cuda

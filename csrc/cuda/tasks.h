// How attention is cut into work.
//
// A *job* is a block of query rows that share their keys, and a slice of the value channels. A sequence with many
// rows gives each job a thread block, or several where those would not fill the GPU. The tiles of all other sequences'
// jobs are laid end to end and dealt evenly to as many thread blocks as the GPU holds at once (stream-K). A last kernel
// merges the jobs that several thread blocks had.
#pragma once

#include "cuda/checks.h"

namespace kvstore::cuda {

/// Up to this many rows for a KV head, a sequence has too few jobs to fill a GPU without splitting its keys.
constexpr int64_t kMostSplitRows = 256;
/// Below this many tiles, staging the queries and merging cost more than another thread block gains.
constexpr int64_t kFewestWorkerTiles = 4;

/// Rows are pairs of a token and a head, heads innermost.
struct QueryBlock {
  int seq = 0;
  int kv_head = 0;
  int first_token = 0;
  int first_head = 0;
  int heads = 1;
  int skipped = 0;  // heads of the first token that belong to the previous block
  int rows = 0;

  KVSTORE_DEVICE int token(int row) const { return first_token + (skipped + row) / heads; }
  KVSTORE_DEVICE int head(int row) const { return first_head + (skipped + row) % heads; }
};

/// The keys of a job: two spans in tiles that start at multiples of kTile, or the entries of a list.
struct KeyWalk {
  KeySpan sinks, recent;
  const int32_t* list = nullptr;
  int64_t list_stride = 0;
  KeySpan first_listed{}, later_listed{};  // other entries are passed over

  KVSTORE_DEVICE int tiles() const { return sinks.tiles() + recent.tiles(); }
  KVSTORE_DEVICE bool takes(int listed) const { return first_listed.holds(listed) || later_listed.holds(listed); }

  /// Of a tile's first key, or of its first entry of the list.
  KVSTORE_DEVICE int first_index(int tile) const {
    return (tile < sinks.tiles() ? sinks.begin / kTile + tile : recent.begin / kTile + tile - sinks.tiles()) * kTile;
  }

  /// This lane's key, or -1.
  KVSTORE_DEVICE int key(int tile) const {
    const KeySpan span = tile < sinks.tiles() ? sinks : recent;
    const int index = first_index(tile) + lane_index();
    if (!span.holds(index)) return -1;
    if (list == nullptr) return index;
    const int listed = list[index * list_stride];
    return takes(listed) ? listed : -1;
  }
};

struct JobShape {
  int rows = 0;
  int slices = 1;
  int slice_channels = 0;
};

/// The jobs of one sequence. A *stream* is all the rows that share keys: those of a KV head, or of a list.
struct Jobs {
  const AttendParams& params;
  JobShape shape;
  Sequence sequence;
  bool on_copies;
  bool listed;
  int heads;     // of a stream
  int64_t rows;  // of a stream

  KVSTORE_DEVICE Jobs(const AttendParams& call, JobShape job_shape, int64_t seq)
      : Jobs(call, job_shape, seq, call.scoring.exact.on_copies) {}
  KVSTORE_DEVICE Jobs(const AttendParams& call, JobShape job_shape, int64_t seq, bool of_copies)
      : params(call),
        shape(job_shape),
        sequence(call.scoring, call.paging, seq),
        on_copies(of_copies),
        listed(call.reads_list(seq)),
        heads(listed && call.visible.size[1] == call.q.heads() ? 1 : call.group()),
        rows(listed ? heads : heads * sequence.new_tokens) {}

  KVSTORE_DEVICE bool splits_keys() const { return listed || sequence.new_tokens == 1 || rows <= kMostSplitRows; }
  KVSTORE_DEVICE int streams_of_token() const { return params.q.heads() / heads; }
  KVSTORE_DEVICE int64_t blocks_of_stream() const { return ceil_div<int64_t>(rows, shape.rows); }
  KVSTORE_DEVICE int64_t count() const {
    return (listed ? sequence.new_tokens : 1) * streams_of_token() * blocks_of_stream() * shape.slices;
  }

  KVSTORE_DEVICE QueryBlock queries(int64_t stream, int64_t block) const {
    const int64_t first_row = block * shape.rows;
    const int first_head = static_cast<int>(stream % streams_of_token()) * heads;
    return {static_cast<int>(sequence.index),
            first_head / params.group(),
            static_cast<int>(sequence.first_token + stream / streams_of_token() + first_row / heads),
            first_head,
            heads,
            static_cast<int>(first_row % heads),
            static_cast<int>(lesser<int64_t>(shape.rows, rows - first_row))};
  }

  struct Place {
    int64_t first_job;  // that of slice 0
    int row;
  };

  KVSTORE_DEVICE Place place_of(int64_t token, int head) const {
    const int64_t index = token - sequence.first_token;
    const int64_t stream = (listed ? index * streams_of_token() : 0) + head / heads;
    const int64_t row = (listed ? 0 : index * heads) + head % heads;
    return {(stream * blocks_of_stream() + row / shape.rows) * shape.slices, static_cast<int>(row % shape.rows)};
  }

  /// For the sequence's queries from `first` to `last`, counted from its first.
  KVSTORE_DEVICE KeyWalk dense_keys(int64_t first, int64_t last) const {
    const bool tree = params.scoring.tree_mask.given;
    const VisibleKeys keys = sequence.keys_to_read(sequence.first_new_key() + (tree ? 0 : first),
                                                   tree ? sequence.length - 1 : sequence.first_new_key() + last);
    const VisibleKeys own = part_of(keys, sequence.first_token + first, last - first + 1);
    return {KeySpan::of(own.sinks), KeySpan::of(own.recent)};
  }

  KVSTORE_DEVICE VisibleKeys part_of(VisibleKeys keys, int64_t token, int64_t count) const {
    return sequence.part_of(keys, token, count, on_copies);
  }

  /// Keys that every row of `block` reads from this kind of pool. A split job also walks those of other rows.
  KVSTORE_DEVICE KeyRange undisputed_keys(const QueryBlock& block) const {
    if (!params.scoring.exact.tokens) return {0, sequence.length};
    const int count = block.token(block.rows - 1) - block.first_token + 1;
    const KeyRange disputed = sequence.disputed_keys(block.first_token, count);
    return on_copies ? KeyRange{disputed.end, sequence.length} : KeyRange{0, disputed.begin};
  }

  /// Where keys are split, every job of a sequence has as many tiles.
  KVSTORE_DEVICE KeyWalk split_keys(const QueryBlock& block) const {
    if (!listed) return dense_keys(0, sequence.new_tokens - 1);
    const Ints<3>& visible = params.visible;
    if (visible.size[2] == 0) return {};
    const int64_t list = block.first_head / (params.q.heads() / visible.size[1]);
    const VisibleKeys own = part_of({{}, {0, sequence.length}}, block.first_token, 1);
    return {{},
            KeySpan::of({0, visible.size[2]}),
            &visible(block.first_token, list, 0),
            visible.stride[2],
            KeySpan::of(own.sinks),
            KeySpan::of(own.recent)};
  }

  /// A job without keys still has its results to write.
  KVSTORE_DEVICE int64_t tiles_each() const { return greater(split_keys(queries(0, 0)).tiles(), 1); }
};

/// Results over some of the keys.
struct Partials {
  SoftmaxState* states = nullptr;  // [rows]
  float* totals = nullptr;         // [rows, slice_channels]
};

/// The jobs whose keys are split, and their partial results. A worker has two places for those: one for the job
/// that it starts in, and one for a later job that it ends in.
struct Splits {
  JobShape shape;
  int workers = 0;
  int64_t* first_tiles = nullptr;  // [batch + 1]
  Partials partials;               // [2 * workers, rows]

  KVSTORE_DEVICE int64_t worker_tiles(int64_t batch) const {
    return greater(ceil_div<int64_t>(first_tiles[batch], workers), kFewestWorkerTiles);
  }
  KVSTORE_DEVICE int64_t first_partial_row(int64_t worker, bool later_job) const {
    return (2 * worker + (later_job ? 1 : 0)) * shape.rows;
  }
};

/// The jobs of sequences with many rows each have their tiles cut into `count` even runs, one for each thread block.
struct Cuts {
  int count = 1;
  Partials partials;  // [count, slices, kv_heads, tokens, group], with more than one run

  KVSTORE_DEVICE static int64_t partial_row(const AttendParams& params, JobShape shape, int run, int slice,
                                            int64_t token, int head) {
    const int64_t stream = (int64_t{run} * shape.slices + slice) * params.k_pool.heads + head / params.group();
    return (stream * params.q.tokens() + token) * params.group() + head % params.group();
  }
};

/// Some tiles of one job.
struct Task {
  QueryBlock queries;  // no rows: nothing to do
  KeyWalk keys;
  int first_tile = 0;
  int end_tile = 0;
  int slice = 0;
  int64_t partial_row = -1;  // -1: the task is the whole job
  int64_t next = -1;         // the worker's next tile among all; -1: none
  KeySpan undisputed;        // see Jobs::undisputed_keys
};

/// The task of `worker` that starts at tile `at` of all; -1 asks for its first.
KVSTORE_DEVICE Task split_task(const AttendParams& params, const Splits& splits, int64_t worker, int64_t at) {
  const int64_t batch = params.paging.batch();
  const int64_t each = splits.worker_tiles(batch);
  const int64_t end = lesser((worker + 1) * each, splits.first_tiles[batch]);
  at = greater(at, worker * each);
  if (at >= end) return {};
  const int64_t seq = last_not_after(batch, at, [&](int64_t index) { return splits.first_tiles[index]; });
  const Jobs jobs(params, splits.shape, seq);
  const int64_t tiles = jobs.tiles_each();
  const int64_t job = (at - splits.first_tiles[seq]) / tiles;
  const int64_t job_start = splits.first_tiles[seq] + job * tiles;
  const int64_t block = job / splits.shape.slices;
  const int64_t stop = lesser(end, job_start + tiles);
  Task task;
  task.queries = jobs.queries(block / jobs.blocks_of_stream(), block % jobs.blocks_of_stream());
  task.keys = jobs.split_keys(task.queries);
  task.first_tile = static_cast<int>(at - job_start);
  task.end_tile = lesser(static_cast<int>(stop - job_start), task.keys.tiles());
  task.slice = static_cast<int>(job % splits.shape.slices);
  if (stop - at < tiles) task.partial_row = splits.first_partial_row(worker, job_start > worker * each);
  task.next = stop < end ? stop : -1;
  return task;
}

/// Where the numbers of a sequence's query blocks start, without a sum over the sequences before it.
KVSTORE_INLINE int64_t first_query_block(int64_t first_token, int64_t seq, int group, JobShape shape) {
  return first_token * group / shape.rows + seq;
}

/// The latest queries see the most keys. They go first, so that the GPU's multiprocessors finish together.
KVSTORE_DEVICE Task prefill_task(const AttendParams& params, JobShape shape, const Cuts& cuts, const Verdicts& verdicts,
                                 int64_t thread_block) {
  const Paging& paging = params.paging;
  if (!verdicts.step_passed()) return {};
  const int64_t index = thread_block / cuts.count;
  const int group = params.group();
  const int64_t inner = int64_t{params.k_pool.heads} * shape.slices;
  const int64_t number = first_query_block(params.q.tokens(), paging.batch(), group, shape) - 1 - index / inner;
  const auto first = [&](int64_t seq) { return first_query_block(paging.token_starts(seq), seq, group, shape); };
  const int64_t seq = last_not_after(paging.batch(), number, first);
  if (!verdicts.passed(seq)) return {};
  const Jobs jobs(params, shape, seq);
  if (jobs.splits_keys() || number - first(seq) >= jobs.blocks_of_stream()) return {};
  Task task;
  task.queries = jobs.queries(index % inner / shape.slices, number - first(seq));
  task.keys = jobs.dense_keys(task.queries.token(0) - jobs.sequence.first_token,
                              task.queries.token(task.queries.rows - 1) - jobs.sequence.first_token);
  const auto run = static_cast<int>(thread_block % cuts.count);
  task.first_tile = static_cast<int>(int64_t{task.keys.tiles()} * run / cuts.count);
  task.end_tile = static_cast<int>(int64_t{task.keys.tiles()} * (run + 1) / cuts.count);
  task.slice = static_cast<int>(index % shape.slices);
  if (cuts.count > 1)
    task.partial_row = Cuts::partial_row(params, shape, run, task.slice, task.queries.token(0), task.queries.head(0));
  return task;
}

}  // namespace kvstore::cuda

// Cuts attention into tasks. A sequence's cuts depend on that sequence alone, which makes its result independent
// of the thread count and of the rest of the batch.
#pragma once

#include <vector>

#include "core/params.h"

namespace kvstore::cpu {

/// Keys scored at a time. More amortize the softmax; fewer keep a decoded tile in the L1 cache.
constexpr int kTile = 64;
static_assert(kTile == kPrefillTile);

/// Queries that read the same keys of one KV head. Row `r` is token `r / heads` and head `r % heads`.
struct QueryBlock {
  int64_t seq = 0;
  int64_t first_token = 0;
  int tokens = 0;
  int kv_head = 0;
  int first_head = 0;
  int heads = 0;

  int rows() const { return tokens * heads; }
  int64_t token(int row) const { return first_token + row / heads; }
  int head(int row) const { return first_head + row % heads; }
};

/// The keys of one task: a share of two ranges, or of a list's keys that lie in them.
struct KeySource {
  VisibleKeys ranges;
  const int32_t* list = nullptr;
  int64_t list_stride = 0;
  KeyRange share;           // indices into the two ranges taken as one, or into the list
  bool is_aligned = false;  // the ranges are cut at multiples of kTile keys, and a tile is read where it starts

  static KeySource of_list(const int32_t* list, int64_t stride, int64_t count) {
    return {{{}, {0, INT32_MAX}}, list, stride, {0, count}};
  }
};

struct Task {
  QueryBlock queries;
  KeySource keys;
  KeySource copies;         // those that the queries read from their copies
  int split = 0;            // the first one reads the copies
  int splits = 1;           // tasks that share these queries; they are neighbours in the plan
  int64_t partial_row = 0;  // where a task that has not all the keys leaves its rows
};

/// What one thread takes at a time: one task or, in decode, the same split of neighbouring KV heads. Those take turns
/// at each tile, so that memory is read in order. In sparse prefill it is the tasks of one tile of queries, which
/// choose together.
struct Bundle {
  int64_t first;  // the others follow at intervals of its splits
  int tasks;
  bool side_by_side;        // they are all the heads, and a slot holds them side by side as in flash-attn's caches
  KeyRange skippable = {};  // tiles of keys, in sparse prefill
};

struct Plan {
  std::vector<Task> tasks;
  std::vector<Bundle> bundles;
  std::vector<int64_t> merges;      // the first task of each set to be merged
  std::vector<KeyRange> skippable;  // for each sequence, the span of its bundles' own
  int64_t partial_rows = 0;
  int64_t keys_read = 0;  // times query rows, as a measure of the work

  int64_t task_of(const Bundle& bundle, int index) const {
    return bundle.first + int64_t{index} * tasks[bundle.first].splits;
  }
};

/// Under `refine`, the parts that a block of queries has after those of its tasks.
constexpr int kRefinedParts = 2;

/// How many tokens' queries one task takes.
int tokens_per_task(int group);
KeySource keys_for(const QueryParams& params, const QueryBlock& queries);
/// Leaves out the sequences that `refined`, if given, refines.
Plan plan_attention(const AttendParams& params, const AttendParams* refined);
/// Those sequences. Each block of queries is among the merges.
Plan plan_refined(const AttendParams& params);

}  // namespace kvstore::cpu

#include "cpu/attend/plan.h"

#include <bit>
#include <span>

#include "cpu/threads.h"

namespace kvstore::cpu {
namespace {

// Query rows that share each decoded tile. More amortize the decoding; fewer keep their state in the L2 cache.
constexpr int kTaskRows = 288;
// Keys are split until a sequence has about this many tasks, to occupy a large machine.
constexpr int64_t kTasksPerSequence = 128;
// Below this many keys a task's set-up and its first tile, which nothing prefetches, cost more than they gain.
constexpr int64_t kFewestSplitKeys = 1024;
// Quantized keys take longer to set up and less time to read. They are split more finely only to have a few tasks.
constexpr int64_t kPackedSplitKeys = 8192;
constexpr int64_t kFewestTasks = 16;
// A bundle keeps all its tasks' state at hand, which pays only while that is small beside the keys that it reads.
// Short tasks gain from a small one, as each has its first tile fetched by the one before.
constexpr int kMostBundledHeads = 8;
constexpr int kMostBundledShortTasks = 4;
constexpr int kMostBundledRows = 16;
constexpr int64_t kShortTaskKeys = 512;
// Aligned tiles meet the fewest blocks and centres. From this many keys on, that pays for one more tile.
constexpr int64_t kFewestAlignedKeys = int64_t{16} * kTile;
// Under `refine` each stretch of keys counts its own mass, so longer ones find fewer heavy keys. The first ones are
// short, for a short sequence to have several tasks.
constexpr int64_t kFirstStretchKeys = 2048;
constexpr int64_t kMostStretchKeys = 8192;

KeySource all_of(const VisibleKeys& ranges) {
  return {ranges, nullptr, 0, {0, ranges.size()}, ranges.recent.size() >= kFewestAlignedKeys};
}

KeySource listed_keys(const AttendParams& params, int64_t token, int list) {
  int64_t count = params.visible.size[2];
  while (count > 0 && params.visible(token, list, count - 1) < 0) --count;
  if (count == 0) return {};
  return KeySource::of_list(&params.visible(token, list, 0), params.visible.stride[2], count);
}

KeySource part_of(const AttendParams& params, const QueryBlock& queries, KeySource keys, bool on_copies) {
  const Sequence sequence(params.scoring, params.paging, queries.seq);
  keys.ranges = sequence.part_of(keys.ranges, queries.first_token, queries.tokens, on_copies);
  return keys.list == nullptr ? all_of(keys.ranges) : keys;
}

/// Quantized rows are read in place only in aligned tiles. Weights are also rounded tile by tile, and heavy keys found
/// so. Tiles must therefore hold the same keys whichever queries share the task, or a result would depend on where its
/// prompt was cut.
void fix_tiles(const AttendParams& params, KeySource& keys) {
  if (keys.list != nullptr || !(is_quantized(params.k_pool.format) || is_quantized(params.v_pool.format))) return;
  keys.is_aligned = true;
  const KeyRange recent = keys.ranges.recent;
  const int64_t sinks = params.scoring.window > 0 ? params.scoring.sink_tokens : 0;
  if (recent.begin < sinks && sinks < recent.end) keys.ranges = {{recent.begin, sinks}, {sinks, recent.end}};
}

/// `blocks` is how many query blocks the sequence has.
void add_tasks(const AttendParams& params, const QueryBlock& queries, const KeySource& all, int64_t blocks,
               Plan& plan) {
  KeySource keys = part_of(params, queries, all, false);
  const KeySource copies = params.scoring.exact.tokens ? part_of(params, queries, all, true) : KeySource{};
  fix_tiles(params, keys);
  const int64_t count = keys.share.size();
  const bool is_packed = is_quantized(params.k_pool.format) && keys.list == nullptr;
  const int64_t most = is_packed ? clamped(kFewestTasks / blocks, count / kPackedSplitKeys, count / kFewestSplitKeys)
                                 : count / kFewestSplitKeys;
  const int64_t wanted = clamped<int64_t>(kTasksPerSequence / blocks, 1, greater<int64_t>(most, 1));
  const auto each = round_up<int64_t>(greater<int64_t>(ceil_div(count, wanted), 1), kTile);
  const auto splits = static_cast<int>(greater<int64_t>(ceil_div(count, each), 1));
  if (splits > 1) plan.merges.push_back(std::ssize(plan.tasks));
  for (int split = 0; split < splits; ++split) {
    keys.share = {split * each, lesser((split + 1) * each, count)};
    plan.tasks.push_back({queries, keys, copies, split, splits, plan.partial_rows});
    if (splits > 1) plan.partial_rows += queries.rows();
  }
  plan.keys_read += all.share.size() * queries.rows();
}

/// The stretch that holds `key`. It depends on nothing else, so neither do a query's heavy keys.
KeyRange stretch_of(int64_t key) {
  const int64_t size = clamped<int64_t>(std::bit_floor<uint64_t>(key), kFirstStretchKeys, kMostStretchKeys);
  return {key / size * size, key / size * size + size};
}

/// A task for each stretch. The last come first, so that threads finish on short ones.
void add_refined_tasks(const AttendParams& params, const QueryBlock& queries, const KeySource& all, Plan& plan) {
  KeySource keys = part_of(params, queries, all, false);
  const KeySource copies = part_of(params, queries, all, true);
  fix_tiles(params, keys);
  const VisibleKeys ranges = keys.ranges;
  const int64_t first = std::ssize(plan.tasks);
  for (int64_t end = greater<int64_t>(ranges.hull().end, 1); end > 0;) {
    const KeyRange stretch = stretch_of(end - 1);
    keys.ranges = ranges.within(stretch);
    keys.share = {0, keys.ranges.size()};
    plan.tasks.push_back(
        {queries, keys, copies, static_cast<int>(std::ssize(plan.tasks) - first), 1, plan.partial_rows});
    plan.partial_rows += queries.rows();
    const VisibleKeys earlier = ranges.within({0, stretch.begin});
    end = earlier.size() > 0 ? earlier.hull().end : 0;
  }
  for (Task& task : std::span(plan.tasks).subspan(first)) task.splits = plan.tasks.back().split + 1;
  plan.merges.push_back(first);
  plan.partial_rows += int64_t{kRefinedParts} * queries.rows();
  plan.keys_read += all.share.size() * queries.rows();
}

void plan_lists(const AttendParams& params, const Sequence& sequence, Plan& plan) {
  const auto lists = static_cast<int>(params.visible.size[1]);
  const int heads = lists == params.q.heads() ? 1 : params.group();
  const int64_t blocks = sequence.new_tokens * (params.q.heads() / heads);
  for (int64_t token = sequence.first_token; token < sequence.first_token + sequence.new_tokens; ++token) {
    for (int head = 0; head < params.q.heads(); head += heads) {
      const QueryBlock queries{sequence.index, token, 1, head / params.group(), head, heads};
      add_tasks(params, queries, listed_keys(params, token, head / (params.q.heads() / lists)), blocks, plan);
    }
  }
}

bool has_heads_side_by_side(const Pool& pool) {
  return pool.head_bytes == pool.layout.bytes && pool.slot_bytes == pool.heads * pool.head_bytes;
}

/// Makes a bundle of each task from `first` on.
void add_singly(int64_t first, Plan& plan) {
  for (int64_t task = first; task < std::ssize(plan.tasks); ++task) plan.bundles.push_back({task, 1, false});
}

/// Bundles the tasks from `first` on, which are one sequence's. It changes no result.
void add_bundles(const AttendParams& params, const Sequence& sequence, int64_t first, Plan& plan) {
  const int64_t count = std::ssize(plan.tasks) - first;
  const int heads = params.k_pool.heads;
  const bool decodes = sequence.new_tokens == 1 || sequence.new_tokens * params.group() <= kMostBundledRows;
  if (count == 0 || !decodes) return add_singly(first, plan);
  const int64_t splits = count / heads;
  const auto bundles_each = [&](int size) {
    return splits * ceil_div(heads, size) * params.paging.batch() / thread_count();
  };
  const bool side_by_side =
      has_heads_side_by_side(params.k_pool) && has_heads_side_by_side(params.v_pool) && bundles_each(heads) >= 2;
  const bool is_short = plan.tasks[first].keys.share.size() < kShortTaskKeys;
  int size = side_by_side ? heads : lesser(heads, is_short ? kMostBundledShortTasks : kMostBundledHeads);
  while (!side_by_side && size > 1 && bundles_each(size) < (is_short ? 1 : 4)) size = ceil_div(size, 2);
  for (int head = 0; head < heads; head += size) {
    for (int64_t split = 0; split < splits; ++split)
      plan.bundles.push_back({first + head * splits + split, lesser(size, heads - head), side_by_side});
  }
}

void plan_ranges(const AttendParams& params, const Sequence& sequence, Plan& plan) {
  const int64_t each = tokens_per_task(params.group());
  const int64_t chunks = ceil_div(sequence.new_tokens, each);
  for (int kv_head = 0; kv_head < params.k_pool.heads; ++kv_head) {
    // The latest queries see the most keys. They go first, so that threads finish together.
    for (int64_t start = (chunks - 1) * each; start >= 0; start -= each) {
      const auto tokens = static_cast<int>(lesser(each, sequence.new_tokens - start));
      const QueryBlock queries{sequence.index, sequence.first_token + start, tokens,
                               kv_head,        kv_head * params.group(),     params.group()};
      if (params.refine != 0.0f) {
        add_refined_tasks(params, queries, keys_for(params, queries), plan);
      } else {
        add_tasks(params, queries, keys_for(params, queries), chunks * params.k_pool.heads, plan);
      }
    }
  }
}

/// Sparse prefill. What is done for a tile of queries depends on that tile alone, and not on the rest of the step.
void plan_tiles(const AttendParams& params, const Sequence& sequence, Plan& plan) {
  const int group = params.group();
  const int64_t each = std::bit_floor<unsigned>(lesser(tokens_per_task(group), kTile));
  KeyRange& span = plan.skippable[sequence.index];
  for (int kv_head = 0; kv_head < params.k_pool.heads; ++kv_head) {
    for (int64_t end = sequence.length, begin = 0; end > sequence.first_new_key(); end = begin) {
      begin = greater((end - 1) & -kTile, sequence.first_new_key());
      const bool whole = end - begin == kTile;
      const int64_t blocks = whole ? kTasksPerSequence : ceil_div(end - begin, each) * params.k_pool.heads;
      const int64_t first = std::ssize(plan.tasks);
      for (int64_t place = begin; place < end; place += each) {
        const QueryBlock queries{sequence.index,
                                 sequence.first_token + place - sequence.first_new_key(),
                                 static_cast<int>(lesser(each, end - place)),
                                 kv_head,
                                 kv_head * group,
                                 group};
        add_tasks(params, queries, keys_for(params, queries), blocks, plan);
      }
      const KeyRange skippable = whole ? params.prefill.skippable_tiles(sequence, begin) : KeyRange{};
      if (skippable.size() == 0) {
        add_singly(first, plan);
        continue;
      }
      plan.bundles.push_back({first, static_cast<int>(kTile / each), false, skippable});
      span = {skippable.begin, greater(span.end, skippable.end)};
    }
  }
}

}  // namespace

int tokens_per_task(int group) { return greater(kTaskRows / group, 1); }

KeySource keys_for(const QueryParams& params, const QueryBlock& queries) {
  const Sequence sequence(params.scoring, params.paging, queries.seq);
  const int64_t earliest =
      params.scoring.tree_mask ? sequence.first_new_key() : sequence.query_place(queries.first_token);
  return all_of(sequence.keys_to_read(earliest, earliest + queries.tokens - 1));
}

Plan plan_attention(const AttendParams& params, const AttendParams* refined) {
  Plan plan;
  if (params.prefill.ends) plan.skippable.resize(params.paging.batch());
  for (int64_t seq = 0; seq < params.paging.batch(); ++seq) {
    if (refined != nullptr && !refined->reads_originals(seq)) continue;
    const Sequence sequence(params.scoring, params.paging, seq);
    const int64_t first = std::ssize(plan.tasks);
    if (params.reads_list(seq)) {
      plan_lists(params, sequence, plan);
      add_singly(first, plan);
    } else if (params.prefill.applies(seq)) {
      plan_tiles(params, sequence, plan);
    } else {
      plan_ranges(params, sequence, plan);
      add_bundles(params, sequence, first, plan);
    }
  }
  return plan;
}

Plan plan_refined(const AttendParams& params) {
  Plan plan;
  for (int64_t seq = 0; seq < params.paging.batch(); ++seq) {
    if (params.reads_originals(seq)) continue;
    const Sequence sequence(params.scoring, params.paging, seq);
    const int64_t first = std::ssize(plan.tasks);
    plan_ranges(params, sequence, plan);
    add_bundles(params, sequence, first, plan);
  }
  return plan;
}

}  // namespace kvstore::cpu

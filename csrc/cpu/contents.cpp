#include "cpu/contents.h"

#include "cpu/select/ranking.h"
#include "ops/require.h"

namespace kvstore::cpu {
namespace {

using ops::require;

void check_length(const Paging& paging, int64_t seq) {
  const int64_t length = paging.lengths(seq);
  const int64_t released = paging.released_blocks(seq);
  require(released >= 0, "released_blocks[", seq, "] is ", released, ", but cannot be negative");
  const int64_t columns = paging.table.size[1];
  const int64_t capacity = (columns + (columns >= paging.sink_blocks ? released : 0)) * paging.block_size;
  require(length >= 0 && length <= capacity, "cache_seqlens[", seq, "] is ", length, ", but must be from 0 to the ",
          capacity, " slots that the sequence's blocks hold");
}

void check_step(const Paging& paging, int64_t tokens) {
  require(paging.token_starts(0) == 0, "cu_seqlens_q[0] is ", paging.token_starts(0), ", but must be 0");
  for (int64_t seq = 0; seq < paging.batch(); ++seq) {
    const int64_t end = paging.token_starts(seq + 1);
    require(end >= paging.token_starts(seq) && end <= tokens, "cu_seqlens_q[", seq + 1, "] is ", end,
            ", but must be from ", paging.token_starts(seq), " to the ", tokens, " tokens given");
    check_length(paging, seq);
  }
}

/// Checks the blocks that hold `keys`, which lie within the sequence's length.
void check_blocks(const Paging& paging, int64_t seq, KeyRange keys) {
  if (keys.size() == 0) return;
  const KeyRange released = paging.released_keys(seq);
  require(keys.overlap(released).size() == 0, "tokens ", keys.begin, " to ", keys.end - 1, " are needed, but ",
          released.begin, " to ", released.end - 1, " were released behind the window");
  const int64_t first = paging.column_of(seq, paging.block_of(keys.begin));
  const int64_t last = paging.column_of(seq, paging.block_of(keys.end - 1));
  const int32_t* ids = &paging.table(seq, 0);
  const int64_t stride = paging.table.stride[1];
  const auto blocks = static_cast<uint32_t>(lesser<int64_t>(paging.pool_blocks, INT32_MAX));
  int bad = 0;
  for (int64_t column = first; column <= last; ++column)
    bad |= static_cast<uint32_t>(ids[column * stride]) >= blocks ? 1 : 0;
  for (int64_t column = first; bad != 0 && column <= last; ++column) {
    const int64_t id = ids[column * stride];
    require(id >= 0 && id < blocks, "block_table[", seq, ", ", column, "] is ", id, ", but the pool has ", blocks,
            " blocks");
  }
}

void check_kept_blocks(const Paging& paging, int64_t seq) {
  const KeyRange released = paging.released_keys(seq);
  check_blocks(paging, seq, {0, lesser<int64_t>(released.begin, paging.lengths(seq))});
  check_blocks(paging, seq, {released.end, paging.lengths(seq)});
}

void check_covers(int64_t size, int64_t needed, const char* name, const char* what) {
  require(size >= needed, name, " has ", size, " columns, but a sequence has ", needed, " ", what);
}

void check_tree(const Sequence& sequence) {
  const auto& tree = sequence.scoring.tree_mask;
  check_covers(tree.size[1], sequence.new_tokens, "tree_mask", "new tokens");
  require(sequence.first_new_key() >= 0, "tree_mask is given for ", sequence.new_tokens,
          " queries, but their sequence has ", sequence.length, " tokens");
  for (int64_t node = 0; node < sequence.new_tokens; ++node) {
    require(tree(sequence.first_token + node, node) != 0, "tree_mask[", sequence.first_token + node, ", ", node,
            "] is False, but a node must see itself");
  }
}

void check_rope(const Sequence& sequence) {
  const Scoring& scoring = sequence.scoring;
  const auto check = [&](int64_t position, const char* whose) {
    require(position >= 0 && position < scoring.rope_cos.size[0], "a ", whose, " has position ", position,
            ", but the rope tables have ", scoring.rope_cos.size[0], " rows");
  };
  for (int64_t token = sequence.first_token; token < sequence.first_token + sequence.new_tokens; ++token) {
    check(sequence.query_position(token, sequence.query_place(token)), "query");
  }
  // A tree's nodes are placed no later than its deepest query; other keys have their index.
  const int64_t stored = scoring.tree_mask && !scoring.k_positions ? sequence.first_new_key() : sequence.length;
  for (int64_t key = scoring.k_positions ? 0 : greater<int64_t>(stored - 1, 0); key < stored; ++key)
    check(sequence.key_position(key, key), "key");
  for (int64_t key = stored; key < sequence.length; ++key) check(sequence.key_place(key), "key");
}

void check_query_first_keys(const Sequence& sequence) {
  int64_t least = 0;
  for (int64_t token = sequence.first_token; token < sequence.first_token + sequence.new_tokens; ++token) {
    const int64_t first = sequence.scoring.query_first_keys(token);
    require(first >= least, "query_first_keys[", token, "] is ", first, ", but must be at least ", least,
            ": it cannot be negative, or fall within a sequence");
    least = first;
  }
}

void check_scoring(const QueryParams& params) {
  const Scoring& scoring = params.scoring;
  check_step(params.paging, params.q.tokens());
  for (int64_t i = 0; i < scoring.relative_buckets.size[0]; ++i) {
    const int64_t bucket = scoring.relative_buckets(i);
    require(bucket >= 0 && bucket < scoring.relative_table.size[0], "relative_buckets[", i, "] is ", bucket,
            ", but the table has ", scoring.relative_table.size[0], " rows");
  }
  for (int64_t seq = 0; seq < params.paging.batch(); ++seq) {
    const Sequence sequence(scoring, params.paging, seq);
    if (sequence.new_tokens == 0) continue;
    if (scoring.first_keys)
      require(scoring.first_keys(seq) >= 0, "first_keys[", seq, "] is ", scoring.first_keys(seq),
              ", but cannot be negative");
    if (scoring.mask && scoring.mask.channels() != 1)
      check_covers(scoring.mask.channels(), sequence.length, "mask", "tokens");
    if (scoring.k_positions) check_covers(scoring.k_positions.size[1], sequence.length, "k_positions", "tokens");
    if (scoring.query_first_keys) check_query_first_keys(sequence);
    if (scoring.tree_mask) check_tree(sequence);
    if (scoring.rope_cos) check_rope(sequence);
  }
}

/// Checks the blocks that a sequence's queries can see.
void check_visible_blocks(const QueryParams& params, int64_t seq) {
  const Sequence sequence(params.scoring, params.paging, seq);
  if (sequence.new_tokens == 0) return;
  const VisibleKeys keys = sequence.keys_to_read(sequence.first_new_key(), sequence.length - 1);
  check_blocks(params.paging, seq, keys.sinks);
  check_blocks(params.paging, seq, keys.recent);
}

void check_list(const AttendParams& params, int64_t seq, int64_t token, int64_t list) {
  const Ints<3>& visible = params.visible;
  const int64_t length = params.paging.lengths(seq);
  const KeyRange released = params.paging.released_keys(seq);
  int64_t previous = -1;
  bool ascending = true;
  for (int64_t i = 0; i < visible.size[2]; ++i) {
    const int64_t key = visible(token, list, i);
    if (key == -1) continue;
    require(key >= 0 && key < length, "visible[", token, ", ", list, ", ", i, "] is ", key, ", but the sequence has ",
            length, " tokens (pad with -1)");
    require(!released.holds(key), "visible[", token, ", ", list, ", ", i, "] is ", key,
            ", which was released behind the window");
    ascending &= key > previous;
    previous = key;
  }
  if (ascending) return;
  KeySet seen(length);
  for (int64_t i = 0; i < visible.size[2]; ++i) {
    const int64_t key = visible(token, list, i);
    if (key == -1) continue;
    require(!seen.holds(key), "visible[", token, ", ", list, "] holds key ", key, " twice, but keys must be distinct");
    seen.add(key);
  }
}

template <class Check>
void of_copies(const Check& check) {
  try {
    check();
  } catch (const std::invalid_argument& error) {
    ops::fail("exact_table or exact_bounds is wrong for the copies: ", error.what());
  }
}

/// Exact keys are read in two ranges, which may span keys that no query sees.
void check_exact_blocks(const AttendParams& params, int64_t seq) {
  const Sequence sequence(params.scoring, params.paging, seq);
  if (params.reads_list(seq) || sequence.new_tokens == 0 || (params.refine != 0.0f && params.reads_originals(seq)))
    return;
  const VisibleKeys seen = sequence.keys_to_read(sequence.first_new_key(), sequence.length - 1);
  const VisibleKeys read = sequence.part_of(seen, sequence.first_token, sequence.new_tokens, true);
  check_blocks(params.paging, seq, read.sinks);
  check_blocks(params.paging, seq, read.recent);
}

void check_copies(const AttendParams& params, int64_t seq) {
  const Ints<2>& bounds = params.scoring.exact.bounds;
  const Paging& paging = params.copies.paging;
  const int64_t length = paging.lengths(seq);
  require(bounds(seq, 0) >= 0 && bounds(seq, 1) >= 0, "exact_bounds[", seq, "] cannot be negative");
  if (params.copies.are_originals) return check_exact_blocks(params, seq);
  of_copies([&] {
    check_length(paging, seq);
    check_blocks(paging, seq, {0, lesser<int64_t>(bounds(seq, 0), length)});
    check_blocks(paging, seq, {bounds(seq, 1), length});
  });
}

}  // namespace

void check_contents(const UpdateParams& params) {
  const Paging& paging = params.paging;
  check_step(paging, params.k ? params.k.tokens() : params.v.tokens());
  for (int64_t seq = 0; seq < paging.batch(); ++seq) {
    const KeyRange keys = params.written_keys(seq);
    const int64_t length = paging.lengths(seq);
    if (params.starts) {
      require(keys.begin >= 0 && keys.end <= length, "starts[", seq, "] is ", keys.begin, " for ", keys.size(),
              " tokens, but the sequence has ", length);
    }
    require(keys.begin >= 0, "cache_seqlens[", seq, "] is ", length, ", but must include the step's ", keys.size(),
            " tokens");
    if (params.check_history) check_kept_blocks(paging, seq);
    if (keys.size() == 0) continue;
    // A new centre reads the header before its own, unless it starts a run.
    const bool chained = params.k_pool.centred() && !params.centres.keep;
    const int64_t header = keys.begin - keys.begin % kHeaderTokens;
    check_blocks(paging, seq, {chained && header % kRunTokens != 0 ? header - kHeaderTokens : keys.begin, keys.end});
  }
  if (params.has_copies() && !params.copies.are_originals) of_copies([&] { check_contents(params.of_copies()); });
}

void check_contents(const GetParams& params) {
  check_length(params.paging, params.seq);
  require<std::out_of_range>(params.keys.end <= params.paging.lengths(params.seq), "stop is ", params.keys.end,
                             ", but the sequence has ", params.paging.lengths(params.seq), " tokens");
  check_blocks(params.paging, params.seq, params.keys);
}

void check_contents(const AttendParams& params) {
  check_scoring(params);
  for (int64_t seq = 0; seq < params.paging.batch(); ++seq) {
    if (params.scoring.exact.tokens) check_copies(params, seq);
    if (!params.reads_list(seq)) {
      check_visible_blocks(params, seq);
      continue;
    }
    check_kept_blocks(params.paging, seq);
    for (int64_t token = params.paging.token_starts(seq); token < params.paging.token_starts(seq + 1); ++token) {
      for (int64_t list = 0; list < params.visible.size[1]; ++list) check_list(params, seq, token, list);
    }
  }
}

void check_contents(const MassParams& params) {
  check_scoring(params);
  for (int64_t seq = 0; seq < params.paging.batch(); ++seq) {
    require(params.paging.lengths(seq) <= params.mass.size[2], "longest is ", params.mass.size[2],
            ", but cache_seqlens[", seq, "] is ", params.paging.lengths(seq));
    check_visible_blocks(params, seq);
  }
}

void check_contents(const SelectParams& params) {
  check_scoring(params);
  for (int64_t seq = 0; seq < params.paging.batch(); ++seq) check_visible_blocks(params, seq);
  for (int64_t token = 0; token < params.modes.size[0]; ++token) {
    const int32_t mode = params.modes(token);
    require(mode >= 0 && mode <= 2, "modes[", token, "] is ", mode, ", but must be 0 (skip), 1 (choose) or 2 (reuse)");
    require(params.mode(token) != SelectMode::kReuse || params.reused, "modes[", token,
            "] asks for reuse, but reused is None");
  }
}

void check_contents(const SummarizeParams& params) {
  for (int64_t seq = 0; seq < params.paging.batch(); ++seq) {
    check_length(params.paging, seq);
    check_kept_blocks(params.paging, seq);
  }
}

void check_contents(const AnchorParams& params) {
  check_length(params.paging, 0);
  const int64_t blocks = ceil_div<int64_t>(params.paging.lengths(0), params.paging.block_size);
  require(blocks == params.anchors.size[0], "block_table has ", params.anchors.size[0],
          " columns, but the sequence has ", blocks, " blocks");
  check_kept_blocks(params.paging, 0);
}

}  // namespace kvstore::cpu

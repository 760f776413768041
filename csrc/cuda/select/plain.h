// Selection for a *plain* step: `sketch`, 128 channels, a list for each KV head of up to four heads, and no option.
//
//   plain_scan.cu   gives each key a bin for each head, and counts the bins
//   plain_lists.cu  turns a bin into the head's turn for that key, and counts each key's earliest turn. It then finds
//                   the turn at which the budget ends, and writes the list. Within that turn, later keys win.
//                   Under `compensate` turns follow merits, and a last kernel sums the bins that are left.
//
// A *job* is one query's list for one KV head. Its tiles are cut into even *splits*, one for each thread block.
#pragma once

#include "cuda/select/selection.h"

namespace kvstore::cuda::plain {

constexpr int kChannels = 128;
/// A smaller group repeats its last head.
constexpr int kHeads = 4;
constexpr int kThreads = 512;
/// A bin is the top 11 bits of a score in f16, so it is 3% of the score's distance from its head's origin wide.
constexpr int kBins = 2048;
/// A warp's share of the scan at a time. Their centres are the rows of one product.
constexpr int kRunTiles = 16;
constexpr int kSketchBytes = SketchLayout{kChannels}.bytes();

/// What a query may read. It means nothing unless its sequence has passed the check.
struct Query {
  int seq = -1;  // -1: the token is unused
  int limit = 0;
  int budget = 0;
  KeySpan open;  // keys that compete for the budget; all others below `limit` are taken

  KVSTORE_DEVICE int taken() const { return limit - (open.end - open.begin); }
  KVSTORE_DEVICE int room() const { return budget - taken(); }
};

/// Work on some of a step's tokens, from `first_token` on. Workspaces are indexed from that one.
struct Launch {
  SelectRule rule;
  Verdicts verdicts;
  int64_t first_token = 0;
  int tokens = 0;
  int splits = 0;
  int64_t quads = 0;                // fours of keys, in a row of the block table
  Query* queries = nullptr;         // [tokens]
  Words<2>* bins = nullptr;         // [jobs, quads, kHeads]: 16 bits for each key
  uint32_t* bin_counts = nullptr;   // [jobs, kHeads, kBins]
  uint32_t* turns = nullptr;        // [jobs, quads]: a byte for each key
  uint32_t* turn_counts = nullptr;  // [jobs, splits, kPlainTurns]
  // Under `compensate`:
  int64_t most_taken = 0;
  float* origins = nullptr;       // [jobs, kHeads], as scores
  float* taken_scores = nullptr;  // [jobs, kHeads, most_taken]: exact, of the keys that are not open

  KVSTORE_INLINE int jobs() const { return tokens * rule.params.k_pool.heads; }
};

/// The tiles of this thread block.
struct Split {
  int kv_head;
  int index;
  int token;  // counted from the launch's first
  int64_t job;
  Query query;
  bool refused;
  int begin, end;

  KVSTORE_DEVICE explicit Split(const Launch& launch) {
    const int kv_heads = launch.rule.params.k_pool.heads;
    const auto block = static_cast<int>(grid_index());
    kv_head = block % kv_heads;
    index = block / kv_heads % launch.splits;
    token = block / kv_heads / launch.splits;
    job = int64_t{token} * kv_heads + kv_head;
    query = launch.queries[token];
    refused = query.seq < 0 ? !launch.verdicts.step_passed() : !launch.verdicts.passed(query.seq);
    const int tiles = refused ? 0 : KeySpan{0, query.limit}.tiles();
    const int each = round_up(ceil_div(tiles, launch.splits), kRunTiles);
    begin = lesser(tiles, each * index);
    end = lesser(tiles, begin + each);
  }

  KVSTORE_DEVICE bool has_scores() const { return begin < end && query.open.end > 0; }
};

void scan(const Launch& launch);

}  // namespace kvstore::cuda::plain

// What must hold before attention reads a sequence.
#pragma once

#include "cuda/list_checks.h"

namespace kvstore::cuda {

/// What takes no loop. Without it, not even the sequence's number of keys may be worked out.
KVSTORE_DEVICE bool bad_extent(const AttendParams& params, int64_t seq) {
  const Paging& paging = params.paging;
  const Scoring& scoring = params.scoring;
  if (bad_token_range(paging, seq, params.q.tokens()) || bad_length(paging, seq)) return true;
  if (scoring.first_keys && scoring.first_keys(seq) < 0) return true;
  if (scoring.tree_mask && scoring.tree_mask.size[1] < paging.new_tokens(seq)) return true;
  if (!scoring.exact.tokens) return false;
  return scoring.exact.bounds(seq, 0) < 0 || scoring.exact.bounds(seq, 1) < 0 || bad_length(params.copies.paging, seq);
}

KVSTORE_DEVICE bool bad_copies(const AttendParams& params, int64_t seq, Share share) {
  const Ints<2>& bounds = params.scoring.exact.bounds;
  const Paging& paging = params.copies.paging;
  const int64_t length = paging.lengths(seq);
  return bad_blocks(paging, seq, {0, lesser<int64_t>(bounds(seq, 0), length)}, share) ||
         bad_blocks(paging, seq, {bounds(seq, 1), length}, share);
}

/// A rule for `check_item`. With lists it needs kListCheckBytes of shared memory.
struct AttendRule {
  AttendParams params;

  KVSTORE_DEVICE bool bad_step() const { return bad_buckets(params.scoring); }

  KVSTORE_DEVICE bool bad_sequence(int64_t seq, Share share) const {
    if (bad_extent(params, seq)) return true;
    const bool listed = params.reads_list(seq);
    const Share lists{share.first / thread_count(), share.step / thread_count()};
    if (listed && (params.own_lists ? refused_by_select(params, seq) : bad_lists(params, seq, lists))) return true;
    if (bad_scoring(params, seq, share) || (params.scoring.exact.tokens && bad_copies(params, seq, share))) return true;
    return listed ? !params.own_lists && bad_kept_blocks(params.paging, seq, share)
                  : bad_visible_blocks(params, seq, share);
  }
};

}  // namespace kvstore::cuda

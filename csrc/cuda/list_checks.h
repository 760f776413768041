// Checks the keys of `visible`: each is stored, and none is listed twice.
#pragma once

#include "cuda/checks.h"

namespace kvstore::cuda {

/// A bit for each key of a stretch of the sequence. More take fewer passes over a list that is not in order.
constexpr int kListCheckBytes = 16 * 1024;

/// All threads call it.
KVSTORE_DEVICE bool repeats_a_key(const Ints<3>& visible, int64_t token, int64_t list, int64_t length) {
  auto* seen = shared_at<uint32_t>(0);
  bool repeats = false;
  for (int64_t first = 0; first < length; first += 8 * kListCheckBytes) {
    const KeyRange stretch{first, lesser(first + 8 * kListCheckBytes, length)};
    for (int word = thread_index(); word * kLanes < stretch.size(); word += thread_count()) seen[word] = 0;
    sync_threads();
    for (int64_t i = thread_index(); i < visible.size[2]; i += thread_count()) {
      const int64_t key = visible(token, list, i);
      const uint32_t bit = 1u << (key & 31);
      // A sum carries into another key's bit only after a repeat.
      if (stretch.holds(key)) repeats |= (atomic_add(seen + (key - first) / kLanes, bit) & bit) != 0;
    }
    sync_threads();
  }
  return repeats;
}

/// `select` fills every list of a sequence that it refuses with a number below -1.
KVSTORE_DEVICE bool refused_by_select(const AttendParams& params, int64_t seq) {
  return params.visible.size[2] > 0 && params.visible(params.paging.token_starts(seq), 0, 0) < -1;
}

/// Checks this thread block's share of a sequence's lists. All threads call it.
KVSTORE_DEVICE bool bad_lists(const AttendParams& params, int64_t seq, Share lists) {
  const Paging& paging = params.paging;
  const Ints<3>& visible = params.visible;
  const KeyRange allowed{-1, paging.lengths(seq)};
  const KeyRange released = paging.released_keys(seq);
  bool bad = false;
  for (int64_t index = lists.first; index < paging.new_tokens(seq) * visible.size[1]; index += lists.step) {
    const int64_t token = paging.token_starts(seq) + index / visible.size[1];
    const int64_t list = index % visible.size[1];
    bool out_of_order = false;  // `select` gives ascending keys, which are distinct as they stand
#pragma unroll 4
    for (int64_t i = thread_index(); i < visible.size[2]; i += thread_count()) {
      const int64_t key = visible(token, list, i);
      const int64_t previous = visible(token, list, greater<int64_t>(i - 1, 0));
      bad |= !allowed.holds(key) || released.holds(key);
      out_of_order |= i > 0 && key >= 0 && (previous < 0 || previous >= key);
    }
    if (any_thread(out_of_order)) bad |= repeats_a_key(visible, token, list, allowed.end);
  }
  return bad;
}

}  // namespace kvstore::cuda

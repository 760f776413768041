// Ends each list of blocks, in a thread block: its heads take turns, and the keys are written in ascending order.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

constexpr int kChooseThreads = 512;

KVSTORE_DEVICE void take_turns(const Selection& selection, int64_t token, int list, int64_t room) {
  const int heads = selection.list_heads;
  const int64_t first_head = selection.head_row(token, list * heads);
  const uint32_t* turns = selection.turns + selection.list_row(token, list) * selection.items;
  int64_t ranks = 0;
  for (int h = 0; h < heads; ++h) ranks = greater<int64_t>(ranks, selection.ranked_counts[first_head + h]);
  KeySets(selection, token, list).take_in_order(ranks * heads, selection.item_keys, room, [&](int64_t turn) -> int64_t {
    const int64_t head = first_head + static_cast<uint32_t>(turn) % heads;
    const int64_t rank = static_cast<uint32_t>(turn) / heads;
    if (rank >= selection.ranked_counts[head]) return -1;
    const int64_t item = item_of(selection.ranked[head * 2 * selection.most_ranked + rank]);
    return turns[item] == turn ? item : -1;
  });
}

/// Returns how many there are, which is within the budget and so the width.
KVSTORE_DEVICE int64_t write_keys(const Selection& selection, int64_t token, int list, int32_t* out) {
  const Chooser query(selection, token);
  const KeySets sets(selection, token, list);
  int64_t written = 0;
  for (int64_t first = 0; first < query.words(); first += thread_count()) {
    const int64_t word = first + thread_index();
    uint32_t bits = word < query.words() ? sets.taken[word] : 0;
    if (bits != 0 && selection.params.retrieved_only) bits &= ~sets.fixed[word];
    const RunningSum<int> keys = running_sum(count_bits(bits));
    for (int64_t at = written + keys.before; bits != 0; bits &= bits - 1)
      out[at++] = static_cast<int32_t>(query.key_at(word * kLanes) + lowest_bit(bits));
    written += keys.total;
  }
  return written;
}

__global__ void __launch_bounds__(kChooseThreads) choose_kernel(const __grid_constant__ Selection selection) {
  const int64_t token = selection.first_token + grid_index() / selection.lists;
  const auto list = static_cast<int>(grid_index() % selection.lists);
  const int32_t room = selection.rooms[grid_index()];
  int32_t* out = &selection.params.chosen(token, list, 0);
  if (room > 0) take_turns(selection, token, list, room);
  const int64_t written = room >= 0 ? write_keys(selection, token, list, out) : 0;
  for (int64_t at = written + thread_index(); at < selection.params.chosen.size[2]; at += thread_count())
    out[at] = room == kRefused ? kRefused : -1;
}

}  // namespace

void choose_keys(const Selection& selection) {
  launch(choose_kernel, selection.tokens * selection.lists, kChooseThreads, kExchangeBytes, selection);
}

}  // namespace kvstore::cuda

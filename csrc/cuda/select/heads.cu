// Starts each query head, in a thread block: the origin and the empty histogram of its keys' scores, and where it
// is needed the mass of the keys that are taken already.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

constexpr int kHeadThreads = 512;

/// By a warp.
KVSTORE_DEVICE float exact_score(const Chooser& query, int head, int64_t key) {
  const SelectParams& params = query.selection.params;
  const StoredHead stored = query.keys_of(head);
  float* x = shared_at<float>(kExchangeBytes) + warp_index() * stored.pool.layout.padded_channels();
  decode_into(stored.pool, locate(stored, key), Basis::kPlain, x);
  float sum = 0.0f;
  for (int c = lane_index(); c < stored.pool.channels; c += kLanes)
    sum = fmaf(channel_of(params.q, params.q.row(query.token, head), c), x[c], sum);
  return sum_of_lanes(sum) * params.scoring.scale;
}

/// Exact, as sink tokens often hold most of the mass and are what summaries describe worst.
KVSTORE_DEVICE SoftmaxState mass_of_taken(const Chooser& query, const RowHead& own) {
  const KeySets sets(query.selection, own.token, own.list);
  const QueryRow row = QueryRow::of(query.sequence, static_cast<int>(own.token), own.head);
  SoftmaxState mass;
  const SelectParams& params = query.selection.params;
  // Unless blocks are preselected, no key between the sink and the local tokens has been taken.
  const int64_t sink_words = ceil_div<int64_t>(query.index_of(params.sink_tokens), kLanes);
  const int64_t local_word = params.preselect > 0 ? 0 : query.index_of(query.place + 1 - params.local_tokens) / kLanes;
  for (int64_t word = 0; word < query.words(); ++word) {
    if (word == sink_words) word = greater(word, lesser(local_word, query.words() - 1));
    const uint32_t taken = sets.taken[word] & 0x00010001u << warp_index();
    static_assert(kHeadThreads == 16 * kLanes);
    const auto first = static_cast<int>(query.key_at(word * kLanes));
    for (uint32_t left = taken; left != 0; left &= left - 1) {
      const float score = exact_score(query, own.head, first + lowest_bit(left));
      if (lane_index() == 0) mass.merge({modified(params, query.sequence, row, first + lowest_bit(left), score), 1.0f});
    }
  }
  return join_threads(mass, [](SoftmaxState a, SoftmaxState b) { return merged(a, b); });
}

__global__ void __launch_bounds__(kHeadThreads) head_kernel(const __grid_constant__ Selection selection) {
  const RowHead own(selection, grid_index());
  if (own.room <= 0) return;
  const Chooser query(selection, own.token);
  if (selection.weighs()) {
    const SoftmaxState mass = mass_of_taken(query, own);
    if (thread_index() == 0) selection.masses[grid_index()] = mass;
  }
  if (!selection.of_keys()) return;
  for (int bin = 4 * thread_index(); bin < kScoreBins; bin += 4 * kHeadThreads)
    store(selection.bin_counts + grid_index() * kScoreBins + bin, Words<4>{});
  if (warp_index() != 0) return;
  // The latest key's score has whatever offset all the keys share.
  const float origin = capped(selection.params.scoring, exact_score(query, own.head, query.limit - 1));
  if (lane_index() == 0) selection.origins[grid_index()] = is_finite(origin) ? origin : 0.0f;
}

}  // namespace

void start_heads(const Selection& selection) {
  const int row_bytes = 4 * selection.params.k_pool.layout.padded_channels();
  launch(head_kernel, selection.tokens * selection.params.q.heads(), kHeadThreads,
         kExchangeBytes + kHeadThreads / kLanes * row_bytes, selection);
}

}  // namespace kvstore::cuda

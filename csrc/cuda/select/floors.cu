// The general kernels of `compensate`. Each has a thread block for a query head.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kOwnBins = kScoreBins / kThreads;

__global__ void __launch_bounds__(kThreads) merit_kernel(const __grid_constant__ Selection selection) {
  const int64_t row = grid_index();
  const RowHead own(selection, row);
  if (own.room <= 0) return;
  const int top = kScoreBins - 1 - kOwnBins * thread_index();  // earlier threads have higher bins
  uint32_t counts[kOwnBins];
  uint32_t held = 0;
  SoftmaxState open;
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) held += counts[i] = selection.bin_counts[row * kScoreBins + top - i];
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) open.merge(edges_of(top - i).mass(counts[i]));
  open = join_threads(open, [](SoftmaxState a, SoftmaxState b) { return merged(a, b); });
  const float offset = merit_offset(selection.masses[row], open, selection.origins[row]);
  MeritRange range;
  uint32_t better = running_sum(held).before;
#pragma unroll
  for (int i = 0; i < kOwnBins; better += counts[i++])
    range.note(edges_of(top - i), offset, better, counts[i], own.room, selection.list_heads);
  range = join_threads(range, [](MeritRange a, MeritRange b) { return MeritRange::join(a, b); });
  if (thread_index() == 0) selection.merits[row] = {offset, range};
}

__global__ void __launch_bounds__(kThreads) floor_kernel(const __grid_constant__ Selection selection) {
  const SelectParams& params = selection.params;
  const int64_t row = grid_index();
  const RowHead own(selection, row);
  if (thread_index() == 0 && own.room <= 0) params.floors.spread(own.token, own.head, {}, 0);
  if (thread_index() == 0 && own.room < 0 && own.head == 0) params.floors.set_range(own.token, {});
  if (own.room < 0) return;
  const Chooser query(selection, own.token);
  const KeyRange floored = params.floored_keys(query.sequence, query.place);
  if (thread_index() == 0 && own.head == 0) params.floors.set_range(own.token, floored);
  if (own.room == 0) return;
  const KeySets sets(selection, own.token, own.list);
  const auto bin_of_key = [&](int key) {
    const int64_t index = query.index_of(key);
    const int bin = sets.open_keys(index, 1) != 0 ? selection.bins[row * selection.items + index] : 0;
    return bin != 0 ? bin : -1;
  };
  const auto shares = [&](int key) {
    return floored.holds(key) &&
           !(params.scoring.mask && Floors::hides(params.scoring.mask_term(own.token, own.head, key)));
  };
  spread_skipped<kScoreBins, kThreads>(
      params, own.token, own.head, &params.chosen(own.token, own.list, 0), selection.bin_counts + row * kScoreBins,
      selection.origins[row], [](int bin) { return edges_of(bin); }, bin_of_key, shares);
}

}  // namespace

void find_merits(const Selection& selection) {
  launch(merit_kernel, selection.tokens * selection.params.q.heads(), kThreads, kExchangeBytes, selection);
}

void set_floors(const Selection& selection) {
  launch(floor_kernel, selection.tokens * selection.params.q.heads(), kThreads, kExchangeBytes + 4 * kScoreBins,
         selection);
}

}  // namespace kvstore::cuda

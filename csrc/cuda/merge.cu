// Joins finished attention results over disjoint keys.
#include "cuda/rows.h"

namespace kvstore::cuda {
namespace {

constexpr int kMergeWarps = 4;

/// A warp for each row.
__global__ void __launch_bounds__(kMergeWarps* kLanes) merge_kernel(const __grid_constant__ MergeParams params) {
  const Rows& parts = params.parts;
  const int64_t row = grid_index() * kMergeWarps + warp_index();
  if (row >= parts.heads()) return;
  SoftmaxState state;
  for (int64_t part = 0; part < parts.tokens(); ++part) state.merge(SoftmaxState::of_lse(params.lses(part, row)));
  for (int c = lane_index(); c < parts.channels(); c += kLanes) {
    float total = 0.0f;
    for (int64_t part = 0; part < parts.tokens(); ++part) {
      const SoftmaxState own = SoftmaxState::of_lse(params.lses(part, row));
      if (own.sum == 0.0f) continue;  // an empty part's output may be anything
      total = fmaf(state.weight_of(own) / state.sum, channel_of(parts, parts.row(part, row), c), total);
    }
    store_float(params.out.row(0, row) + c * element_bytes(params.out.dtype), params.out.dtype, total);
  }
  if (lane_index() == 0) params.lse(row) = state.lse();
}

}  // namespace

void merge(const MergeParams& params) {
  launch(merge_kernel, ceil_div<int64_t>(params.parts.heads(), kMergeWarps), kMergeWarps * kLanes, 0, params);
}

}  // namespace kvstore::cuda

// Reading back tokens and anchors. What a bad length or block id stands for reads as NaN.
#include "cuda/checks.h"
#include "cuda/summaries.h"

namespace kvstore::cuda {
namespace {

constexpr int kGetWarps = 4;

KVSTORE_DEVICE void get_row(const StoredHead& stored, int64_t key, bool bad, float* out) {
  float* x = shared_at<float>(0) + warp_index() * kMaxHeadDim;
  if (!bad) decode_into(stored.pool, locate(stored, key), Basis::kPlain, x);
  for (int c = lane_index(); c < stored.pool.channels; c += kLanes) out[c] = bad ? kNan : x[c];
}

/// A warp for each key of each head.
__global__ void __launch_bounds__(kGetWarps* kLanes) get_kernel(const __grid_constant__ GetParams params) {
  const Paging& paging = params.paging;
  const int64_t row = grid_index() * kGetWarps + warp_index();
  const int64_t index = row / params.k_pool.heads;
  const auto head = static_cast<int>(row % params.k_pool.heads);
  if (index >= params.keys.size()) return;
  const int64_t key = params.keys.begin + index;
  const bool bad = bad_length(paging, params.seq) || params.keys.end > paging.lengths(params.seq) ||
                   bad_blocks(paging, params.seq, {key, key + 1}, {0, 1});
  get_row({params.k_pool, paging, params.seq, head}, key, bad, &params.k(index, head, 0));
  if (params.v_pool.channels > 0)
    get_row({params.v_pool, paging, params.seq, head}, key, bad, &params.v(index, head, 0));
}

/// A thread block for each block of each head.
__global__ void __launch_bounds__(kSummaryThreads) anchor_kernel(const __grid_constant__ AnchorParams params) {
  const Paging& paging = params.paging;
  const int64_t block = grid_index() / params.k_pool.heads;
  const StoredHead keys{params.k_pool, paging, 0, static_cast<int>(grid_index() % params.k_pool.heads)};
  const KeyRange range{block * paging.block_size, lesser<int64_t>((block + 1) * paging.block_size, paging.lengths(0))};
  const bool bad = bad_length(paging, 0) || range.size() == 0 || bad_blocks(paging, 0, range, {0, 1});
  Anchors found{};
  if (!bad) found = stored_anchors(params.summaries, keys, range);
  if (!bad && found.values == nullptr)
    found = anchor_keys(params.summaries, keys, range, params.importance, shared_at<float>(0));
  for (int anchor = warp_index(); anchor < params.summaries.anchors; anchor += warp_count()) {
    for (int c = lane_index(); c < keys.pool.channels; c += kLanes)
      params.anchors(block, anchor, keys.head, c) = bad ? kNan : found(anchor, c);
  }
}

}  // namespace

void get(const GetParams& params) {
  require_aligned(params.k_pool, "k_pool");
  require_aligned(params.v_pool, "v_pool");
  launch(get_kernel, ceil_div<int64_t>(params.keys.size() * params.k_pool.heads, kGetWarps), kGetWarps * kLanes,
         kGetWarps * kMaxHeadDim * 4, params);
}

void anchors(const AnchorParams& params) {
  require_aligned(params.k_pool, "k_pool");
  launch(anchor_kernel, params.anchors.size[0] * params.k_pool.heads, kSummaryThreads,
         summary_scratch_bytes(params.k_pool.layout.padded_channels()), params);
}

}  // namespace kvstore::cuda

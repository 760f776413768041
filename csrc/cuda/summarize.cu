// Makes every summary anew from the stored keys. A block with a bad length or id is left alone.
#include "cuda/checks.h"
#include "cuda/summaries.h"

namespace kvstore::cuda {
namespace {

KVSTORE_INLINE int64_t summaries_of_row(const SummarizeParams& params) {
  const int64_t block_size = params.paging.block_size;
  return params.paging.table.size[1] * (block_size / params.summaries.keys_each(block_size));
}

__global__ void __launch_bounds__(kSummaryThreads) summarize_kernel(const __grid_constant__ SummarizeParams params) {
  const Paging& paging = params.paging;
  const int64_t index = grid_index() / params.k_pool.heads;
  const int64_t seq = index / summaries_of_row(params);
  if (bad_length(paging, seq)) return;
  const KeyRange released = paging.released_keys(seq);
  int64_t first = index % summaries_of_row(params) * params.summaries.keys_each(paging.block_size);
  if (first >= released.begin) first += released.size();
  if (first >= paging.lengths(seq) || bad_blocks(paging, seq, {first, first + 1}, {0, 1})) return;
  const StoredHead keys{params.k_pool, paging, seq, static_cast<int>(grid_index() % params.k_pool.heads)};
  renew_summary(params.summaries, keys, first, shared_at<float>(0));
}

}  // namespace

void summarize(const SummarizeParams& params) {
  require_aligned(params.k_pool, "k_pool");
  launch(summarize_kernel, params.paging.batch() * summaries_of_row(params) * params.k_pool.heads, kSummaryThreads,
         summary_scratch_bytes(params.k_pool.layout.padded_channels()), params);
}

}  // namespace kvstore::cuda

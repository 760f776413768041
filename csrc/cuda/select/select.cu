// Checks a call of `select`, and runs its kernels on as many tokens at a time as a workspace of bounded size holds.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

/// A list gets a thread block for this many keys.
constexpr int64_t kSpanKeys = 4096;

void compensate(Selection selection) {
  if (!selection.params.by_share()) {  // the choice was made on other estimates
    selection.scale_factor = kLeastSquaresScale;
    start_heads(selection);
    score_items(selection);
    count_bins(selection);
  }
  set_floors(selection);
}

}  // namespace

void select(const SelectParams& params) {
  require_aligned(params.k_pool, "k_pool");
  const int64_t tokens = params.q.tokens();
  const int64_t width = params.chosen.size[2];
  const int heads = params.q.heads();
  if (tokens == 0 || width == 0 || plain::select(params)) return;
  const int64_t capacity = params.paging.table.size[1] * params.paging.block_size;
  Selection selection;
  selection.params = params;
  selection.lists = static_cast<int>(params.chosen.size[1]);
  selection.list_heads = heads / selection.lists;
  selection.item_keys = params.summaries.selector == Selector::kSketch ? 1 : static_cast<int>(params.paging.block_size);
  selection.words = capacity / kLanes;
  selection.items = capacity / selection.item_keys;
  const bool of_keys = selection.of_keys();
  if (of_keys) {
    selection.spans = static_cast<int>(clamped<int64_t>(capacity / kSpanKeys, 1, kMostSpans));
  } else {
    selection.most_ranked = lesser(selection.items, width + width / 2 + selection.item_keys);
    ops::require(selection.most_ranked * selection.list_heads < UINT32_MAX, "width is ", width, " for ",
                 selection.list_heads, " heads a list, but on CUDA their product must be below 2^31");
  }

  const int64_t list_bytes = 4 * (3 * selection.words + selection.items + int64_t{selection.spans} * kTurns);
  const int64_t head_bytes =
      of_keys ? 2 * selection.items + 4 * kScoreBins : 4 * selection.items + 16 * selection.most_ranked;
  const int64_t each =
      clamped<int64_t>(kSelectWorkspaceBytes / (selection.lists * list_bytes + heads * head_bytes), 1, tokens);
  selection.sets = workspace<uint32_t>(each * selection.lists * 3 * selection.words);
  selection.rooms = workspace<int32_t>(each * selection.lists);
  selection.turns = workspace<uint32_t>(each * selection.lists * selection.items);
  selection.masses = workspace<SoftmaxState>(each * heads);
  if (of_keys) {
    selection.origins = workspace<float>(each * heads);
    selection.merits = workspace<HeadMerits>(selection.pools_shares() ? each * heads : 0);
    selection.bins = workspace<uint16_t>(each * heads * selection.items);
    selection.bin_counts = workspace<uint32_t>(each * heads * kScoreBins);
    selection.turn_counts = workspace<uint32_t>(each * selection.lists * selection.spans * kTurns);
  } else {
    selection.scores = workspace<float>(each * heads * selection.items);
    selection.ranked = workspace<uint64_t>(each * heads * 2 * selection.most_ranked);
    selection.ranked_counts = workspace<int32_t>(each * heads);
  }
  selection.verdicts = check_step(SelectRule{params}, tokens);
  for (; selection.first_token < tokens; selection.first_token += each) {
    selection.tokens = lesser(each, tokens - selection.first_token);
    open_lists(selection);
    if (of_keys || params.has_top_p()) start_heads(selection);
    selection.scale_factor = params.scale_factor();
    score_items(selection);
    if (of_keys) {
      count_bins(selection);
      if (selection.pools_shares()) find_merits(selection);
      sift_keys(selection);
      if (params.floors) compensate(selection);
    } else {
      rank_items(selection);
      choose_keys(selection);
    }
  }
}

}  // namespace kvstore::cuda

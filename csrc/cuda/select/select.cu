// Checks a call of `select`, and runs its kernels on as many tokens at a time as a workspace of bounded size holds.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

/// More takes larger batches at once. This much holds 19 queries of 32 heads over 131,072 keys.
constexpr int64_t kWorkspaceBytes = int64_t{256} << 20;
/// Each span of a list reads the counts of all the others, so they must be few.
constexpr int64_t kSpanKeys = 4096;
constexpr int64_t kMostSpans = 32;

struct SelectRule {
  SelectParams params;

  KVSTORE_DEVICE bool bad_step() const { return bad_buckets(params.scoring); }

  KVSTORE_DEVICE bool bad_sequence(int64_t seq, Share share) const {
    const Paging& paging = params.paging;
    const KeyRange modes{0, static_cast<int64_t>(SelectMode::kReuse) + (params.reused ? 1 : 0)};
    for (int64_t token = paging.token_starts(seq) + int64_t{share.first}; token < paging.token_starts(seq + 1);
         token += share.step) {
      if (!modes.holds(static_cast<int64_t>(params.mode(token)))) return true;
    }
    return bad_scoring(params, seq, share) || bad_visible_blocks(params, seq, share);
  }
};

}  // namespace

void select(const SelectParams& params) {
  require_aligned(params.k_pool, "k_pool");
  const int64_t tokens = params.q.tokens();
  const int64_t width = params.chosen.size[2];
  const int heads = params.q.heads();
  if (tokens == 0 || width == 0) return;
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
      clamped<int64_t>(kWorkspaceBytes / (selection.lists * list_bytes + heads * head_bytes), 1, tokens);
  selection.sets = workspace<uint32_t>(each * selection.lists * 3 * selection.words);
  selection.rooms = workspace<int32_t>(each * selection.lists);
  selection.turns = workspace<uint32_t>(each * selection.lists * selection.items);
  selection.masses = workspace<SoftmaxState>(each * heads);
  if (of_keys) {
    selection.origins = workspace<float>(each * heads);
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
    if (of_keys || selection.has_top_p()) start_heads(selection);
    score_items(selection);
    if (of_keys) {
      sift_keys(selection);
    } else {
      rank_items(selection);
      choose_keys(selection);
    }
  }
}

}  // namespace kvstore::cuda

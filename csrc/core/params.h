// What each kernel takes. Shapes, dtypes and strides have been checked; the contents of tensors have not.
#pragma once

#include "core/scoring.h"
#include "core/softmax_state.h"
#include "core/summaries.h"

namespace kvstore {

/// Float copies of each sequence's first and latest tokens. The table lists the first block, then the latest ones.
/// *Originals* are copies of all its tokens, in blocks with the ids of the main pools' own.
struct Copies {
  Paging paging;
  Pool k_pool, v_pool;
  bool are_originals = false;
};

struct UpdateParams {
  Paging paging;
  Pool k_pool, v_pool;
  Rows k, v;  // [tokens, kv_heads, channels]; either may be absent, with its pool
  Summaries summaries;
  Ints<1> starts;  // [batch], optional: overwrite from these keys, instead of writing each sequence's last ones
  bool check_history = false;  // check every block id in use, not only those written
  CentreRule centres;
  Copies copies;  // optional

  KVSTORE_INLINE bool has_copies() const { return copies.paging.table.given; }
  KVSTORE_INLINE UpdateParams of_copies() const {
    return {copies.paging, copies.k_pool, v ? copies.v_pool : Pool{}, k, v, {}, starts, false, {}, {}};
  }

  KVSTORE_INLINE KeyRange written_keys(int64_t seq) const {
    const int64_t begin = starts ? starts(seq) : paging.lengths(seq) - paging.new_tokens(seq);
    return {begin, begin + paging.new_tokens(seq)};
  }
};

struct GetParams {
  Paging paging;  // without token_starts
  Pool k_pool, v_pool;
  int64_t seq = 0;
  KeyRange keys;
  View<float, 3> k, v;  // [keys, kv_heads, channels], contiguous
};

/// Queries and the keys that they score.
struct QueryParams {
  Paging paging;
  Pool k_pool;
  Rows q;  // [tokens, heads, head_dim]; tokens past the last sequence's are unused
  Scoring scoring;

  // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the operators refuse a pool without heads
  KVSTORE_INLINE int group() const { return q.heads() / k_pool.heads; }
};

/// Sparse prefill. Queries and keys are taken in tiles of kPrefillTile positions, counted from 0.
constexpr int kPrefillTile = 64;

struct PrefillRule {
  Ints<1> ends;  // [batch], optional: whole tiles of queries before this place are sparse. 0: the sequence decodes.
  float mass = 1.0f;
  int64_t sink_tokens = 0;
  int64_t local_tokens = 0;
  // Both are contiguous. A tile of queries has the index of its first token, divided by kPrefillTile.
  View<int32_t, 2> skipped_counts;  // [tokens / kPrefillTile, kv_heads]
  View<int32_t, 3> skipped;         // the same by any width: the first of those tiles of keys, padded with -1

  KVSTORE_INLINE bool applies(int64_t seq) const { return ends && ends(seq) > 0; }

  /// The tiles of keys that the whole tile of queries at `place` may skip: all its queries see them, and none has one
  /// of them as its first key or among its sink, local and exact tokens.
  KVSTORE_INLINE KeyRange skippable_tiles(const Sequence& sequence, int64_t place) const {
    const int64_t last = place + kPrefillTile - 1;
    if (last >= ends(sequence.index) || sequence.scoring.tree_mask) return {};
    const int64_t begin = greater(sink_tokens, sequence.visible_places(last, last).recent.begin + 1);
    int64_t end = lesser(place + 1 - local_tokens, place);
    if (sequence.scoring.exact.tokens)
      end = lesser(end,
                   sequence.disputed_keys(sequence.first_token + place - sequence.first_new_key(), kPrefillTile).begin);
    return {ceil_div<int64_t>(begin, kPrefillTile), end / kPrefillTile};
  }
};

/// How `select` tells `attend` of the mass that a query skips: exp(logit) is added to the weight of each listed key in
/// the query's range. Both are absent, or contiguous.
struct Floors {
  /// A key whose score is this far under the logit gets nothing: a mask has hidden it, if only by a finite term.
  static constexpr float kReach = 1000.0f;

  View<float, 2> logits;  // [tokens, heads]; -infinity where nothing is skipped
  View<int32_t, 2> keys;  // [tokens, 2]: the first key of the range, and its end

  KVSTORE_INLINE explicit operator bool() const { return logits.given; }
  KVSTORE_INLINE KeyRange range(int64_t token) const { return {keys(token, 0), keys(token, 1)}; }

  KVSTORE_INLINE static bool hides(float mask_term) { return mask_term < -kReach; }

  /// Spreads a head's `skipped` mass over `count` keys.
  KVSTORE_INLINE void spread(int64_t token, int head, SoftmaxState skipped, int64_t count) const {
    const float logit = count > 0 ? skipped.lse() - logf(static_cast<float>(count)) : -kInfinity;
    logits(token, head) = is_finite(logit) ? logit : -kInfinity;
  }

  KVSTORE_INLINE void set_range(int64_t token, KeyRange range) const {
    keys(token, 0) = static_cast<int32_t>(range.begin);
    keys(token, 1) = static_cast<int32_t>(range.end);
  }
};

struct AttendParams : QueryParams {
  Pool v_pool;
  Copies copies;              // where `scoring.exact` has tokens
  bool latent = false;        // the values are the leading channels of the keys, and `v_pool` is `k_pool`
  Floats<3> relative_values;  // [distances, heads, v_head_dim]
  Floats<1> sink_logits;      // [heads]
  Ints<3> visible;            // [tokens, 1 or kv_heads or heads, keys], padded with -1
  Ints<1> use_visible;        // [batch], optional: sequences with 0 ignore `visible`
  bool own_lists = false;     // `select` has just made `visible` for this call, and has checked their blocks
  Floors floors;              // optional, with `visible`
  PrefillRule prefill;
  float refine = 0.0f;           // the share of the mass from which a key is read from its original; 0: none is
  bool fetch_originals = false;  // they lie in a file, which is asked for all heavy keys at once
  bool precise = false;
  Rows out;            // [tokens, heads, v_head_dim], contiguous
  View<float, 2> lse;  // [tokens, heads], contiguous

  KVSTORE_INLINE bool reads_list(int64_t seq) const { return visible && (!use_visible || use_visible(seq) != 0); }

  /// The same call, for the keys that are read from their copies.
  KVSTORE_INLINE AttendParams on_copies() const {
    AttendParams other = *this;
    other.paging = copies.paging;
    other.k_pool = copies.k_pool;
    other.v_pool = copies.v_pool;
    other.scoring.exact.on_copies = true;
    other.refine = 0.0f;
    return other;
  }

  /// The same call with the originals for its pools.
  KVSTORE_INLINE AttendParams on_originals() const {
    AttendParams other = on_copies();
    other.scoring.exact = {};
    other.copies = {};
    return other;
  }

  /// Under `refine`: whether all of a sequence's keys are read from their originals, as a prompt's and a list's are.
  KVSTORE_INLINE bool reads_originals(int64_t seq) const {
    return reads_list(seq) || paging.new_tokens(seq) == 0 ||
           scoring.exact.tokens(paging.token_starts(seq)) >= paging.lengths(seq);
  }
};

/// Sums each key's attention weight over a sequence's queries.
struct MassParams : QueryParams {
  Floats<2> lse;  // [tokens, heads], from attend
  bool precise = false;
  View<float, 3> mass;  // [batch, heads, longest sequence], contiguous
};

/// What `select` does for one query.
enum class SelectMode : int32_t { kSkip, kChoose, kReuse };

struct SelectParams : QueryParams {
  Summaries summaries;
  int64_t budget = 0;
  double budget_share = 0.0;  // the budget is at least this share of the keys up to the query
  int64_t sink_tokens = 0;
  int64_t local_tokens = 0;
  float top_p = 0.0f;  // 0: none
  int64_t preselect = 0;
  Floats<3> importance;         // [batch, keys, kv_heads], optional
  Ints<1> modes;                // [tokens] of SelectMode, optional: all choose
  Ints<3> reused;               // [tokens, lists, keys], for kReuse: read in place of a new ranking
  bool retrieved_only = false;  // leave the sink and local tokens out of the result
  View<int32_t, 3> chosen;      // [tokens, lists, width], contiguous: ascending, padded with -1
  Floors floors;                // optional, under `sketch`

  /// The keys that share the mass which a query skips, if it retrieves them: those between its sink and local tokens.
  KVSTORE_INLINE KeyRange floored_keys(const Sequence& sequence, int64_t place) const {
    const int64_t first = scoring.first_keys ? scoring.first_keys(sequence.index) : 0;
    const int64_t end = scoring.tree_mask ? sequence.first_new_key() : sequence.length;
    return {greater(sink_tokens, first), lesser(place + 1 - local_tokens, end)};
  }

  KVSTORE_INLINE bool has_top_p() const { return top_p != 0.0f && top_p < 1.0f; }

  /// Whether keys are chosen by their largest estimated share of any head's attention. Otherwise heads take turns.
  KVSTORE_INLINE bool by_share() const { return floors && !has_top_p(); }
  /// What a key's scale is multiplied by, to choose. `top_p` would stop too soon on estimates that err low.
  KVSTORE_INLINE float scale_factor() const { return by_share() ? kLeastSquaresScale : 1.0f; }

  KVSTORE_INLINE SelectMode mode(int64_t token) const {
    return modes ? static_cast<SelectMode>(modes(token)) : SelectMode::kChoose;
  }

  KVSTORE_INLINE int64_t budget_at(int64_t place) const {
    const auto share = static_cast<int64_t>(budget_share * static_cast<double>(place + 1));
    return lesser(greater(budget, share), chosen.size[2]);
  }
};

/// Makes every summary of every sequence anew, from the stored keys.
struct SummarizeParams {
  Paging paging;  // without token_starts
  Pool k_pool;
  Summaries summaries;
};

struct AnchorParams {
  Paging paging;  // of one sequence, without token_starts
  Pool k_pool;
  Summaries summaries;
  Floats<3> importance;    // [1, keys, kv_heads], optional
  View<float, 4> anchors;  // [blocks, anchors, kv_heads, head_dim], contiguous
};

struct MergeParams {
  Rows parts;      // [parts, rows, channels]
  Floats<2> lses;  // [parts, rows]
  Rows out;        // [1, rows, channels], contiguous
  View<float, 1> lse;
};

/// All are bf16. Rows are contiguous, and `inputs` is a multiple of kGroup.
struct LinearParams {
  View<const uint16_t, 2> x;       // [tokens, inputs]
  View<const uint16_t, 2> weight;  // [outputs, inputs]
  View<const uint16_t, 1> bias;    // [outputs], optional
  View<uint16_t, 2> out;           // [tokens, outputs]
};

/// Adds a sparse step to the counts of keys that were read, as a mean over a query's lists, and that are there.
struct CountParams {
  View<double, 1> counts;            // [2 or more]
  Ints<3> chosen;                    // [tokens, lists, width], as `select` gives them: padding comes last
  View<const double, 1> dense_keys;  // [1]

  KVSTORE_INLINE int64_t lists() const { return chosen.size[0] * chosen.size[1]; }

  /// By bisection, which starts at the end, as most lists are full.
  KVSTORE_INLINE int64_t keys_in(int64_t list) const {
    int64_t low = 0;
    for (int64_t high = chosen.size[2], at = high - 1; low < high; at = (low + high) / 2) {
      if (chosen(list / chosen.size[1], list % chosen.size[1], at) >= 0) {
        low = at + 1;
      } else {
        high = at;
      }
    }
    return low;
  }

  KVSTORE_INLINE void add(int64_t keys) const {
    counts(0) += static_cast<double>(keys) / static_cast<double>(chosen.size[1]);
    counts(1) += dense_keys(0);
  }
};

/// The kernels of one kind of device.
struct Kernels {
  void (*update)(const UpdateParams&);
  void (*get)(const GetParams&);
  void (*attend)(const AttendParams&);
  void (*mass)(const MassParams&);
  void (*select)(const SelectParams&);
  void (*anchors)(const AnchorParams&);
  void (*merge)(const MergeParams&);
  void (*summarize)(const SummarizeParams&);
  void (*linear)(const LinearParams&) = nullptr;  // a GPU's own library needs no help
  void (*count)(const CountParams&) = nullptr;    // the CPU's variants share one
};

}  // namespace kvstore

// Which keys a query sees, and what is done to its scores.
#pragma once

#include "core/paging.h"

namespace kvstore {

/// Which keys a query reads from their exact copies. Attention is done once over those, and once over the others.
struct ExactRule {
  Ints<1> tokens;  // [tokens or 1], optional: how many places, up to its own
  Ints<2> bounds;  // [batch, 3]: keys before the first have a copy, which is always read; so have those from the second
  bool on_copies = false;
};

/// A score modifier is absent when its tensor is not given. They apply in the order of the fields.
struct Scoring {
  float scale = 1.0f;

  int64_t lookahead = -1;  // keys after its own position that a query sees: 0 is causal, -1 is all
  int64_t window = 0;      // 0: none
  int64_t sink_tokens = 0;
  Ints<1> first_keys;                // [batch]: earlier slots are left padding
  Ints<1> query_first_keys;          // [tokens]: the first key that each query sees, never falling within a sequence
  View<const uint8_t, 2> tree_mask;  // [tokens, largest step]

  ExactRule exact;

  Floats<2> rope_cos, rope_sin;  // [positions, rotary_dim / 2]
  bool rope_interleaved = false;
  Floats<3> relative_keys;   // [distances, heads, head_dim]
  float softcap = 0.0f;      // 0: none
  Floats<2> alibi_slopes;    // [batch, heads]
  Ints<1> relative_buckets;  // [distances]
  Floats<2> relative_table;  // [buckets, heads]
  Rows mask;                 // [tokens, heads, longest sequence]: bool, or a float to add

  Ints<1> q_positions;  // [tokens]
  Ints<2> k_positions;  // [batch, longest sequence]

  /// What the mask adds to a score; -infinity hides the key.
  KVSTORE_INLINE float mask_term(int64_t token, int64_t head, int64_t key) const {
    const uint8_t* at = &mask.bytes(token, head, key);
    if (mask.dtype != Dtype::kBool) return read_float(at, mask.dtype);
    return *at != 0 ? 0.0f : -kInfinity;
  }
};

/// The places that a query's window, sink tokens and causality leave visible: two ranges, disjoint and in order.
struct VisibleKeys {
  KeyRange sinks;
  KeyRange recent;

  KVSTORE_INLINE int64_t size() const { return sinks.size() + recent.size(); }
  KVSTORE_INLINE bool holds(int64_t place) const { return sinks.holds(place) || recent.holds(place); }
  KVSTORE_INLINE VisibleKeys within(KeyRange range) const { return {sinks.overlap(range), recent.overlap(range)}; }
  KVSTORE_INLINE KeyRange hull() const {
    return {sinks.size() > 0 ? sinks.begin : recent.begin, recent.size() > 0 ? recent.end : sinks.end};
  }
};

/// The keys that one query reads from their copies.
struct ExactKeys {
  int64_t first_end;
  int64_t first_kept;   // of the later keys: those before it have no copy
  int64_t first_place;  // of the later keys

  KVSTORE_INLINE bool holds(int64_t key, int64_t place) const {
    return key < first_end || (key >= first_kept && place >= first_place);
  }
  /// Outside a tree, the keys from `first_end` up to this one are read from the main pools.
  KVSTORE_INLINE int64_t begin() const { return greater(greater(first_end, first_kept), first_place); }
};

/// One sequence of a step. A token's *place* is its index, except that a tree's node is placed by its depth.
struct Sequence {
  const Scoring& scoring;
  int64_t index;
  int64_t length;
  int64_t first_token;  // of the step's packed tokens
  int64_t new_tokens;

  KVSTORE_INLINE Sequence(const Scoring& rule, const Paging& paging, int64_t seq)
      : scoring(rule),
        index(seq),
        length(paging.lengths(seq)),
        first_token(paging.token_starts(seq)),
        new_tokens(paging.new_tokens(seq)) {}

  /// The index of the step's first token; negative where there are more queries than keys.
  KVSTORE_INLINE int64_t first_new_key() const { return length - new_tokens; }

  KVSTORE_INLINE int64_t query_place(int64_t token) const {
    if (!scoring.tree_mask) return first_new_key() + token - first_token;
    int64_t ancestors = 0;
    for (int64_t node = 0; node < new_tokens; ++node) ancestors += scoring.tree_mask(token, node) != 0 ? 1 : 0;
    return first_new_key() + ancestors - 1;
  }

  KVSTORE_INLINE bool is_tree_node(int64_t key) const { return scoring.tree_mask && key >= first_new_key(); }

  KVSTORE_INLINE int64_t key_place(int64_t key) const {
    return is_tree_node(key) ? query_place(first_token + key - first_new_key()) : key;
  }

  KVSTORE_INLINE bool tree_hides(int64_t token, int64_t key) const {
    return is_tree_node(key) && scoring.tree_mask(token, key - first_new_key()) == 0;
  }

  /// Positions feed the biases and RoPE, and have no say in what is visible.
  KVSTORE_INLINE int64_t query_position(int64_t token, int64_t place) const {
    return scoring.q_positions ? scoring.q_positions(token) : place;
  }
  KVSTORE_INLINE int64_t key_position(int64_t key, int64_t place) const {
    return scoring.k_positions ? scoring.k_positions(index, key) : place;
  }

  /// The places seen by any query placed from `earliest` to `latest`.
  KVSTORE_INLINE VisibleKeys visible_places(int64_t earliest, int64_t latest) const {
    int64_t first = scoring.first_keys ? scoring.first_keys(index) : 0;
    if (scoring.query_first_keys && new_tokens > 0) {
      const int64_t token = first_token + clamped<int64_t>(earliest - first_new_key(), 0, new_tokens - 1);
      first = greater<int64_t>(first, scoring.query_first_keys(token));
    }
    const int64_t end = scoring.lookahead < 0 ? length : lesser(length, latest + scoring.lookahead + 1);
    const int64_t begin = scoring.window > 0 ? greater(first, earliest - scoring.window + 1) : first;
    if (begin <= scoring.sink_tokens) return {{}, {first, end}};
    return {{first, lesser(scoring.sink_tokens, end)}, {begin, end}};
  }

  /// Only where the call has copies.
  KVSTORE_INLINE ExactKeys exact_keys(int64_t token, int64_t place) const {
    const ExactRule& rule = scoring.exact;
    return {rule.bounds(index, 0), rule.bounds(index, 1), place - rule.tokens(token) + 1};
  }

  /// Where `count` queries from `token` on part ways: they read no key before this range from a copy, but for the first
  /// ones, and every key after it.
  KVSTORE_INLINE KeyRange disputed_keys(int64_t token, int64_t count) const {
    KeyRange keys{length, 0};
    for (int64_t own = token; own < token + count; ++own) {
      const int64_t begin = lesser(exact_keys(own, query_place(own)).begin(), length);
      keys = {lesser(keys.begin, begin), greater(keys.end, begin)};
    }
    return scoring.tree_mask ? KeyRange{keys.begin, length} : keys;
  }

  /// Those of `keys` that some of these queries may read from the copies, or else from the main pools.
  KVSTORE_INLINE VisibleKeys part_of(VisibleKeys keys, int64_t token, int64_t count, bool on_copies) const {
    if (!scoring.exact.tokens) return keys;
    const int64_t first_end = scoring.exact.bounds(index, 0);
    const KeyRange disputed = disputed_keys(token, count);
    if (!on_copies) return keys.within({first_end, disputed.end});
    return {keys.within({0, first_end}).hull(), keys.within({greater(first_end, disputed.begin), length}).hull()};
  }

  /// The keys to read for queries placed from `earliest` to `latest`. Any node of a tree may lie at a visible place.
  KVSTORE_INLINE VisibleKeys keys_to_read(int64_t earliest, int64_t latest) const {
    VisibleKeys keys = visible_places(earliest, latest);
    if (scoring.tree_mask) {
      keys.recent = {lesser(keys.recent.begin, first_new_key()), length};
      keys.sinks.end = lesser(keys.sinks.end, keys.recent.begin);
    }
    return keys;
  }
};

/// The row of a relative-position table for a query and a key.
KVSTORE_INLINE int64_t relative_distance(int64_t query_position, int64_t key_position, int64_t distances) {
  return clamped<int64_t>(query_position - key_position, 0, distances - 1);
}

/// Turns the leading channels of `x` by the angles of one position.
KVSTORE_INLINE void apply_rope(const Scoring& scoring, int64_t position, float* __restrict__ x) {
  const int64_t pairs = scoring.rope_cos.size[1];
  const float* cos = &scoring.rope_cos(position, 0);
  const float* sin = &scoring.rope_sin(position, 0);
  const auto turn = [&](int64_t pair, float& a, float& b) {
    const float turned = a * cos[pair] - b * sin[pair];
    b = a * sin[pair] + b * cos[pair];
    a = turned;
  };
  if (scoring.rope_interleaved) {
    for (int64_t pair = 0; pair < pairs; ++pair) turn(pair, x[2 * pair], x[2 * pair + 1]);
  } else {
    for (int64_t pair = 0; pair < pairs; ++pair) turn(pair, x[pair], x[pair + pairs]);
  }
}

}  // namespace kvstore

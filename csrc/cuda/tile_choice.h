// Sparse prefill's choice of tiles, as attention reads it. tile_choice.cu makes it.
#pragma once

#include "cuda/checks.h"

namespace kvstore::cuda {

/// A fixed tile is read first. Its exact mass then helps to choose among the open ones.
enum class Fate : uint8_t { kFixed, kOpen, kChosen };

/// The tiles of keys that one tile of queries reads in one launch, for one KV head.
struct TileFilter {
  const Fate* fates = nullptr;
  KeySpan tiles;  // that have a fate; the others are fixed
  Fate wanted = Fate::kFixed;

  KVSTORE_DEVICE bool passes(int key) const {
    const int tile = key / kPrefillTile;
    return (tiles.holds(tile) ? fates[tile - tiles.begin] : Fate::kFixed) == wanted;
  }
};

/// Tiles of queries are numbered as in PrefillRule.
struct TileChoice {
  KeySpan* skippable = nullptr;  // [tiles of queries]; null without sparse prefill
  Fate* fates = nullptr;         // [tiles of queries, kv_heads, width], from the first skippable tile on
  int64_t width = 0;
  Fate wanted = Fate::kFixed;

  KVSTORE_DEVICE TileFilter filter(const Sequence& sequence, int64_t token, int kv_head, int kv_heads) const {
    const int64_t place = sequence.first_new_key() + token - sequence.first_token;
    const int64_t first = token - place % kPrefillTile;
    const bool whole = place >= 0 && first >= sequence.first_token &&
                       first + kPrefillTile <= sequence.first_token + sequence.new_tokens;
    if (skippable == nullptr || !whole) return {nullptr, {}, wanted};
    return {fates + (first / kPrefillTile * kv_heads + kv_head) * width, skippable[first / kPrefillTile], wanted};
  }
};

/// Finds the tiles that may be skipped.
TileChoice open_tiles(const AttendParams& params, const Verdicts& verdicts);
/// `lses` [parts, tokens * heads] are of all the keys that have been read.
void choose_tiles(const AttendParams& params, const Verdicts& verdicts, const TileChoice& choice, Floats<2> lses);

}  // namespace kvstore::cuda

// Walks a task's keys a tile at a time, and finds their rows.
#pragma once

#include "cpu/lookahead.h"

namespace kvstore::cpu {
namespace {

/// Places past `count` repeat the last key, so that kernels can run whole tiles without touching unused slots.
struct KeyTile {
  int count = 0;
  bool consecutive = false;
  alignas(kLineBytes) int32_t keys[kTile];

  /// How many keys of its aligned tile come before the first. 0 if it lies in more than one.
  int lead() const { return consecutive && keys[0] % kTile + count <= kTile ? keys[0] % kTile : 0; }

  void set_range(int64_t first, int size) {
    count = size;
    consecutive = true;
    for (int t = 0; t < kTile; ++t) keys[t] = static_cast<int32_t>(first) + lesser(t, size - 1);
  }
};

/// Passes those tiles of keys, counted from key 0, that have a certain mark. Tiles without an entry have mark 0.
struct TileFilter {
  KeyRange tiles;
  const int32_t* marks = nullptr;  // null: no filter
  int32_t wanted = 0;

  bool passes(int64_t tile) const { return (tiles.holds(tile) ? marks[tile - tiles.begin] : 0) == wanted; }
};

class KeyWalk {
 public:
  explicit KeyWalk(const KeySource& source) : source_(source) { restart({}); }

  /// Starts again, over the part of the ranges that `filter` passes.
  void restart(const TileFilter& filter) {
    filter_ = filter;
    at_ = source_.share.begin;
    if (source_.is_aligned && at_ != 0 && at_ != source_.ranges.sinks.size() && ranged_key() % kTile != 0)
      at_ += rest_of_tile();
  }

  /// Leaves `tile.count` 0 at the end.
  void next(KeyTile& tile) {
    const int64_t end = source_.share.end;
    const int64_t sinks = source_.ranges.sinks.size();
    tile.count = 0;
    while ((source_.is_aligned || filter_.marks != nullptr) && at_ < end) {
      const int64_t key = ranged_key();
      const int64_t count = rest_of_tile();
      at_ += count;
      if (filter_.marks == nullptr || filter_.passes(key / kTile)) return tile.set_range(key, static_cast<int>(count));
    }
    if (at_ >= end) return;
    if (source_.list == nullptr && at_ >= sinks) {
      tile.set_range(ranged_key(), static_cast<int>(lesser<int64_t>(kTile, end - at_)));
      at_ += tile.count;
      return;
    }
    int count = 0;
    for (; at_ < end && count < kTile; ++at_) {
      tile.keys[count] =
          source_.list != nullptr ? source_.list[at_ * source_.list_stride] : static_cast<int32_t>(ranged_key());
      count += source_.ranges.holds(tile.keys[count]) ? 1 : 0;
    }
    if (count == 0) return;
    tile.count = count;
    tile.consecutive = true;
    for (int t = 1; t < count; ++t) tile.consecutive &= tile.keys[t] - t == tile.keys[0];
    std::fill(tile.keys + count, tile.keys + kTile, tile.keys[count - 1]);
  }

 private:
  int64_t ranged_key() const {
    const int64_t sinks = source_.ranges.sinks.size();
    return at_ < sinks ? source_.ranges.sinks.begin + at_ : source_.ranges.recent.begin + at_ - sinks;
  }

  int64_t rest_of_tile() const {
    const int64_t sinks = source_.ranges.sinks.size();
    return lesser(kTile - ranged_key() % kTile, (at_ < sinks ? sinks : source_.ranges.size()) - at_);
  }

  KeySource source_;
  TileFilter filter_;
  int64_t at_ = 0;
};

/// Where one pool keeps a tile's keys.
struct TileRows {
  const uint8_t* rows[kTile + 8];
  const uint8_t* centres[kTile + 8];  // of centred keys

  uint8_t centre_runs[kTile];  // at the first of some keys that share a centre: how many they are

  /// Where heads lie `side_by_side`, each head fetches its share of all the heads' rows, which is one span, and not its
  /// own rows.
  void locate(const StoredHead& stored, const KeyTile& tile, bool side_by_side, Lookahead& ahead) {
    const Pool pool = stored.pool;  // copies, which the stores below cannot change
    const Paging paging = stored.paging;
    const int64_t row_bytes = pool.layout.bytes;
    const int64_t slot_bytes = pool.slot_bytes;
    const bool centred = pool.centred();
    const bool whole_rows = is_quantized(pool.format) || pool.channel_bytes <= element_bytes(dtype_of(pool.format));
    for (int t = 0; t < tile.count && !tile.consecutive; ++t) {
      const Slot slot = paging.slot_of(stored.seq, tile.keys[t]);
      rows[t] = pool.row(slot, stored.head);
      if (centred) {
        centres[t] = pool.centre(slot, stored.head, tile.keys[t] == 0);
        centre_runs[t] = 1;
        ahead.add(centres[t], pool.layout.header_bytes / 2);
      }
      if (whole_rows) ahead.add(rows[t], row_bytes);
    }
    for (int t = 0; t < tile.count && tile.consecutive;) {
      // A run of rows in one block and under one centre.
      const Slot slot = paging.slot_of(stored.seq, tile.keys[t]);
      int64_t run = lesser<int64_t>(tile.count - t, pool.block_size - slot.index);
      if (centred) {
        run = tile.keys[t] == 0 ? 1 : lesser(run, kHeaderTokens - slot.index % kHeaderTokens);
        const uint8_t* centre = pool.centre(slot, stored.head, tile.keys[t] == 0);
        fill_addresses(centre, 0, static_cast<int>(run), centres + t);
        centre_runs[t] = static_cast<uint8_t>(run);
        ahead.add(centre, pool.layout.header_bytes / 2);
      }
      const uint8_t* first = pool.row(slot, stored.head);
      fill_addresses(first, slot_bytes, static_cast<int>(run), rows + t);
      if (side_by_side) {
        ahead.add(pool.row(slot, 0) + stored.head * run * row_bytes, run * row_bytes);
      } else if (whole_rows && slot_bytes == row_bytes) {
        ahead.add(first, run * row_bytes);
      } else if (whole_rows) {
        for (int64_t i = 0; i < run; ++i) ahead.add(rows[t + i], row_bytes);
      }
      t += static_cast<int>(run);
    }
    std::fill(rows + tile.count, rows + kTile, rows[tile.count - 1]);
  }
};

}  // namespace
}  // namespace kvstore::cpu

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
    const KeyRange recent = source_.ranges.recent;
    const bool is_plain = source_.is_aligned && filter.marks == nullptr;
    to_key_ = recent.begin - source_.ranges.sinks.size();
    whole_ = {round_up<int64_t>(recent.begin, kTile) - to_key_,
              is_plain ? lesser(source_.share.end, recent.end - kTile + 1 - to_key_) : 0};
  }

  /// Leaves `tile.count` 0 at the end.
  KVSTORE_INLINE void next(KeyTile& tile) {
    if (at_ >= whole_.begin && at_ < whole_.end) [[likely]] {
      tile.set_range(at_ + to_key_, kTile);
      at_ += kTile;
      return;
    }
    next_uneven(tile);
  }

 private:
  __attribute__((noinline)) void next_uneven(KeyTile& tile) {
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
  KeyRange whole_;      // at these indices a whole tile starts
  int64_t to_key_ = 0;  // from such an index
};

/// Where one pool keeps a tile's keys. A float pool has a row for each place. A quantized one has runs of neighbouring
/// rows under one header, and entries only for the first place of each.
struct TileRows {
  const uint8_t* rows[kTile + 8];
  const uint8_t* centres[kTile];  // of centred keys
  uint8_t runs[kTile];            // their lengths

  /// In a quantized pool.
  const uint8_t* row(int t, int64_t row_bytes) const {
    int first = 0;
    while (first + runs[first] <= t) first += runs[first];
    return rows[first] + (t - first) * row_bytes;
  }

  /// Where heads lie `side_by_side`, each head fetches its share of all the heads' rows, which is one span, and not its
  /// own rows.
  void locate(const StoredHead& stored, const KeyTile& tile, bool side_by_side, Lookahead& ahead) {
    is_quantized(stored.pool.format) ? locate_runs(stored, tile, &ahead)
                                     : locate_rows(stored, tile, side_by_side, ahead);
  }

  /// The same for consecutive keys that are read packed, and so fetched by halves. `starts` are those of the halves.
  KVSTORE_INLINE void locate_halves(const StoredHead& stored, const KeyTile& tile, const Slot (&starts)[2],
                                    Fetcher& fetcher) {
    const Pool& pool = stored.pool;
    const uint8_t* const halves[2] = {pool.row(starts[0], stored.head), pool.row(starts[1], stored.head)};
    int64_t bytes = kHeaderTokens * pool.layout.bytes;
    if (pool.centred() && pool.block_size == kHeaderTokens) {  // a centre follows its rows
      centres[0] = halves[0] + bytes;
      centres[kHeaderTokens] = halves[1] + bytes;
      bytes += pool.layout.header_bytes / 2;
    } else if (pool.centred()) {
      for (int half = 0; half < 2; ++half)
        centres[half * kHeaderTokens] = pool.centre(starts[half], stored.head, false);
      for (int at = 0; at < pool.layout.header_bytes / 2; at += kLineBytes)
        prefetch<2>([&](int half) { return centres[half * kHeaderTokens] + at; });
    }
    fetcher = {halves[0], halves[1], bytes};
    if (tile.count < kTile || tile.keys[0] % kHeaderTokens != 0 || tile.keys[0] == 0) [[unlikely]]
      return locate_runs(stored, tile, nullptr);
    rows[0] = halves[0];
    rows[kHeaderTokens] = halves[1];
    runs[0] = runs[kHeaderTokens] = kHeaderTokens;
  }

 private:
  __attribute__((noinline)) void locate_runs(const StoredHead& stored, const KeyTile& tile, Lookahead* ahead) {
    const Pool pool = stored.pool;  // copies, which the stores below cannot change
    const Paging paging = stored.paging;
    for (int t = 0, run = 0; t < tile.count; t += run) {
      const int32_t key = tile.keys[t];
      const Slot slot = paging.slot_of(stored.seq, key);
      const bool is_alone = !tile.consecutive || (key == 0 && pool.centred());
      run = is_alone ? 1 : lesser(tile.count - t, kHeaderTokens - key % kHeaderTokens);
      rows[t] = pool.row(slot, stored.head);
      if (ahead != nullptr) ahead->add(rows[t], run * int64_t{pool.layout.bytes});
      if (pool.centred()) {
        centres[t] = pool.centre(slot, stored.head, key == 0);
        if (ahead != nullptr) ahead->add(centres[t], pool.layout.header_bytes / 2);
      }
      runs[t] = static_cast<uint8_t>(run);
    }
  }

  __attribute__((noinline)) void locate_rows(const StoredHead& stored, const KeyTile& tile, bool side_by_side,
                                             Lookahead& ahead) {
    const Pool pool = stored.pool;  // copies, which the stores below cannot change
    const Paging paging = stored.paging;
    const int64_t row_bytes = pool.layout.bytes;
    const int64_t slot_bytes = pool.slot_bytes;
    const bool whole_rows = pool.channel_bytes <= element_bytes(dtype_of(pool.format));
    for (int t = 0; t < tile.count && !tile.consecutive; ++t) {
      rows[t] = pool.row(paging.slot_of(stored.seq, tile.keys[t]), stored.head);
      if (whole_rows) ahead.add(rows[t], row_bytes);
    }
    for (int t = 0; t < tile.count && tile.consecutive;) {
      // A run of rows in one block.
      const Slot slot = paging.slot_of(stored.seq, tile.keys[t]);
      const int64_t run = lesser<int64_t>(tile.count - t, pool.block_size - slot.index);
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

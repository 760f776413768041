// Walks a task's keys a tile at a time, finds their rows, and fetches the next tile while this one is computed.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

/// Places past `count` repeat the last key, so that kernels can run whole tiles without touching unused slots.
struct KeyTile {
  int count = 0;
  bool consecutive = false;
  alignas(kLineBytes) int32_t keys[kTile];

  void set_range(int64_t first, int size) {
    count = size;
    consecutive = true;
    for (int t = 0; t < kTile; ++t) keys[t] = static_cast<int32_t>(first) + lesser(t, size - 1);
  }
};

class KeyWalk {
 public:
  explicit KeyWalk(const KeySource& source) : source_(source), at_(source.share.begin) {}

  /// Leaves `tile.count` 0 at the end.
  void next(KeyTile& tile) {
    const int64_t end = source_.share.end;
    const int64_t sinks = source_.ranges.sinks.size();
    tile.count = 0;
    if (at_ >= end) return;
    if (source_.list == nullptr && at_ >= sinks) {
      tile.set_range(source_.ranges.recent.begin + at_ - sinks, static_cast<int>(lesser<int64_t>(kTile, end - at_)));
      at_ += tile.count;
      return;
    }
    int count = 0;
    for (; at_ < end && count < kTile; ++at_) {
      const int64_t ranged = at_ < sinks ? source_.ranges.sinks.begin + at_ : source_.ranges.recent.begin + at_ - sinks;
      tile.keys[count] =
          source_.list != nullptr ? source_.list[at_ * source_.list_stride] : static_cast<int32_t>(ranged);
      count += tile.keys[count] >= 0 ? 1 : 0;
    }
    if (count == 0) return;
    tile.count = count;
    tile.consecutive = true;
    for (int t = 1; t < count; ++t) tile.consecutive &= tile.keys[t] - t == tile.keys[0];
    std::fill(tile.keys + count, tile.keys + kTile, tile.keys[count - 1]);
  }

 private:
  const KeySource& source_;
  int64_t at_;
};

/// Asks for cache lines at an even pace. A burst would stall the arithmetic, and a pause would idle the memory.
struct Pacer {
  static constexpr int kOne = 1 << 16;  // `at` and `pace` are fixed point
  static constexpr int kLongestStep = 16;

  const uint8_t* const* lines;
  int64_t at;
  int64_t pace;

  template <int kLines>
  KVSTORE_INLINE void step() {
    static_assert(kLines <= kLongestStep);
    KVSTORE_UNROLL
    for (int i = 0; i < kLines; ++i) __builtin_prefetch(lines[(at >> 16) + i], 0, 2);
    at += pace;
  }
};

/// The cache lines of the next tile.
class Lookahead {
 public:
  explicit Lookahead(int bytes_per_key) : lines_(kTile * (bytes_per_key / kLineBytes + 8) + Pacer::kLongestStep) {}

  void clear() { count_ = taken_ = 0; }

  KVSTORE_INLINE void add(const uint8_t* start, int64_t bytes) {
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % kLineBytes);
    const int64_t count = ceil_div<int64_t>(skew + bytes, kLineBytes);
    const uint8_t** out = &lines_[count_];
    for (int64_t i = 0; i < count; ++i) out[i] = start + (i * kLineBytes - skew);
    count_ += count;
  }

  /// Call after the last `add`. Steps past the end ask for a line that is at hand.
  void seal() { std::fill_n(&lines_[count_], Pacer::kLongestStep, reinterpret_cast<const uint8_t*>(this)); }

  /// Hands the lines up to `share` of the tile to a loop that will make `steps` steps of kLines.
  template <int kLines>
  KVSTORE_INLINE Pacer pace(float share, int steps) {
    const float wanted = greater(share * static_cast<float>(count_) - static_cast<float>(taken_), 0.0f);
    const auto pace = static_cast<int64_t>(lesser<float>(wanted / static_cast<float>(steps), kLines) * Pacer::kOne);
    const Pacer pacer{&lines_[taken_], 0, pace};
    taken_ = lesser(taken_ + pace * steps / Pacer::kOne, count_);
    return pacer;
  }

  float share_taken() const { return static_cast<float>(taken_) / static_cast<float>(greater<int64_t>(count_, 1)); }

  /// Asks at once for all that is left.
  void finish() {
    for (; taken_ < count_; ++taken_) __builtin_prefetch(lines_[taken_], 0, 2);
  }

 private:
  Buffer<const uint8_t*> lines_;
  int64_t count_ = 0;
  int64_t taken_ = 0;
};

/// Where one pool keeps a tile's keys.
struct TileRows {
  const uint8_t* rows[kTile];
  const uint8_t* centres[kTile];  // of `rot4` keys

  void locate(const StoredHead& stored, const KeyTile& tile, Lookahead* ahead) {
    const Pool& pool = stored.pool;
    const int64_t row_bytes = pool.layout.bytes;
    const int64_t slot_bytes = pool.slot_bytes;
    const bool centred = pool.format == Format::kRot4Keys;
    if (!is_quantized(pool.format) && pool.channel_bytes > element_bytes(dtype_of(pool.format))) ahead = nullptr;
    for (int t = 0; t < tile.count;) {
      // A run of rows in one block and under one centre.
      const Slot slot = stored.paging.slot_of(stored.seq, tile.keys[t]);
      int64_t run = tile.consecutive ? lesser<int64_t>(tile.count - t, pool.block_size - slot.index) : 1;
      if (centred) {
        run = tile.keys[t] == 0 ? 1 : lesser(run, kHeaderTokens - slot.index % kHeaderTokens);
        std::fill_n(centres + t, run, pool.centre(slot, stored.head, tile.keys[t] == 0));
        if (ahead != nullptr) ahead->add(centres[t], pool.layout.header_bytes / 2);
      }
      const uint8_t* first = pool.row(slot, stored.head);
      for (int64_t i = 0; i < run; ++i) rows[t + i] = first + i * slot_bytes;
      if (ahead != nullptr && slot_bytes == row_bytes) {
        ahead->add(first, run * row_bytes);
      } else if (ahead != nullptr) {
        for (int64_t i = 0; i < run; ++i) ahead->add(rows[t + i], row_bytes);
      }
      t += static_cast<int>(run);
    }
    std::fill(rows + tile.count, rows + kTile, rows[tile.count - 1]);
  }
};

}  // namespace
}  // namespace kvstore::cpu

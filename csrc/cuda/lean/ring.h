// A warp's way through its tiles: where each lies, and its copy into the warp's own stages.
//
// Nothing here has been checked yet, so every index is held within its tensor. The verdict comes with the merge.
#pragma once

#include "cuda/lean/plan.h"

namespace kvstore::cuda::lean {

/// Bytes from one staged row of floats to the next. Eight neighbouring rows then meet in no bank.
KVSTORE_INLINE constexpr int padded(int row_bytes) { return row_bytes + 16; }

/// Of each 16 rows of floats, the even keys are staged before the odd ones. That is the order of a product's rows.
KVSTORE_INLINE constexpr int staged_row(int key) { return (key & 16) | (key & 1) << 3 | (key >> 1 & 7); }

/// Where a tile starts, or with a list where this lane's key lies.
struct Place {
  int key = -1;  // -1: none
  uint32_t block = 0;
};

/// Starts copying each lane's row of floats, or zeros for a null one. `anywhere` is not read.
KVSTORE_COLD void copy_float_rows(const uint8_t* own, const uint8_t* anywhere, int row_bytes, int to) {
  const int lanes = lesser(row_bytes / 16, int{kLanes});
  const int shift = lowest_bit(lanes);
#pragma unroll 2
  for (int key = lane_index() >> shift; key < kTile; key += kLanes >> shift) {
    const uint8_t* row = shuffle(own, key);
#pragma unroll 1
    for (int at = 16 * (lane_index() & (lanes - 1)); at < row_bytes; at += 16 * kLanes)
      copy_async<16>(shared_at(to + staged_row(key) * padded(row_bytes) + at), row != nullptr ? row + at : anywhere,
                     row != nullptr);
  }
}

/// The same for quantized rows, which are staged end to end. They are short, so a lane copies its own.
KVSTORE_COLD void copy_quantized_rows(const uint8_t* own, const uint8_t* anywhere, int row_bytes, int to) {
  uint8_t* staged = shared_at(to + lane_index() * row_bytes);
  const uint8_t* row = own != nullptr ? own : anywhere;
  if (row_bytes % 8 == 0) {
    for (int at = 0; at < row_bytes; at += 8) copy_async<8>(staged + at, row + at, own != nullptr);
  } else {
    for (int at = 0; at < row_bytes; at += 4) copy_async<4>(staged + at, row + at, own != nullptr);
  }
}

/// Starts copying those of a tile's rows of floats that are the task's.
KVSTORE_COLD void copy_edge_rows(int tile, const uint8_t* first_row, int slot_bytes, int row_bytes, int to) {
  const bool present = board().task.keys.key(tile) >= 0;
  copy_float_rows(present ? first_row + lane_index() * int64_t{slot_bytes} : nullptr, first_row, row_bytes, to);
}

/// Starts copying the first `bytes` of at most `kBytes`. Both addresses are this lane's.
template <int kBytes>
KVSTORE_DEVICE void copy_run(uint8_t* to, const uint8_t* from, int bytes = kBytes) {
#pragma unroll
  for (int at = 0; at < kBytes; at += 16 * kLanes) {
    if (at + 16 * lane_index() < bytes) copy_async<16>(to + at, from + at, true);
  }
}

/// Starts copying a whole tile of floats.
template <int kRowBytes>
KVSTORE_DEVICE void copy_float_tile(const uint8_t* first_row, uint32_t slot_bytes, uint8_t* to) {
  constexpr int kRowLanes = lesser(kRowBytes / 16, int{kLanes});
  constexpr int kRowsEach = kLanes / kRowLanes;
  const int own_row = lane_index() / kRowLanes;
  const int own_bytes = 16 * (lane_index() % kRowLanes);
  const uint8_t* from = first_row + (own_row * slot_bytes + own_bytes);
  to += staged_row(own_row) * padded(kRowBytes) + own_bytes;
#pragma unroll
  for (int row = 0; row < kTile; row += kRowsEach) {
#pragma unroll
    for (int at = 0; at < kRowBytes; at += 16 * kLanes)
      copy_async<16>(to + staged_row(row) * padded(kRowBytes) + at, from + at, true);
    from += kRowsEach * slot_bytes;
  }
}

/// As `copy_float_rows`, unrolled for a kernel that has one format.
template <int kRowBytes>
KVSTORE_DEVICE void copy_listed_tile(const uint8_t* own, const uint8_t* anywhere, uint8_t* to) {
  constexpr int kRowLanes = kRowBytes / 16;
  static_assert(kRowLanes <= kLanes);
  const int own_row = lane_index() / kRowLanes;
  const int own_bytes = 16 * (lane_index() % kRowLanes);
  const uint32_t present = ballot(own != nullptr) >> own_row;
  own = own != nullptr ? own : anywhere;
  to += staged_row(own_row) * padded(kRowBytes) + own_bytes;
#pragma unroll
  for (int row = 0; row < kTile; row += kLanes / kRowLanes)
    copy_async<16>(to + staged_row(row) * padded(kRowBytes), shuffle(own, row + own_row) + own_bytes,
                   ((present >> row) & 1) != 0);
}

/// The lists of keys that a kernel can read. It also takes the step's sequences that have none.
enum class Lists : uint8_t { kNone, kOfHalves, kAny };

/// The first key of a probe's tile: see heavy.h.
KVSTORE_COLD int probe_key(int probe) {
  const KeyWalk seen = board().task.seen();
  const int tiles = seen.tiles();
  const int between = greater(tiles - kEndProbes, 0);
  const int tile = probe == 0           ? 0
                   : probe < kEndProbes ? tiles - probe
                                        : 1 + (2 * (probe - kEndProbes) + 1) * between / (2 * (kProbes - kEndProbes));
  return seen.first_index(clamped(tile, 0, greater(tiles - 1, 0)));
}

/// With `kMayProbe`, the probes are numbered as the tiles just before the task's.
template <int kChannels, Lists kLists, bool kMayProbe>
class Walk {
 public:
  /// `tile` is the warp's first.
  KVSTORE_DEVICE Walk(const Part& part, int tile) : part_(part) {
    const Task& task = board().task;
    const KeyWalk& keys = task.keys;
    listed_ = keys.list != nullptr;
    first_tile_ = task.first_tile;
    sink_tiles_ = keys.sinks.tiles();
    first_sink_ = keys.sinks.begin & -kTile;
    first_recent_ = (keys.recent.begin & -kTile) - sink_tiles_ * kTile;
    clear_begin_ = task.clear.begin;
    clear_starts_ = greater(task.clear.end - task.clear.begin - (kTile - 1), 0);
    table_ = &part.paging.table(task.queries.seq, 0);
    released_ = static_cast<int>(part.paging.released_blocks(task.queries.seq));
    heads_[0] = part.k_pool.data + task.queries.kv_head * part.k_pool.head_bytes;
    heads_[1] = part.v_pool.data + task.queries.kv_head * part.v_pool.head_bytes;
    if (listed()) entry_ = entry_of(tile);
  }

  KVSTORE_DEVICE bool listed() const { return kLists != Lists::kNone && listed_; }
  KVSTORE_DEVICE bool is_probe(int tile) const { return kMayProbe && tile < first_tile_; }
  KVSTORE_DEVICE int probe_of(int tile) const { return tile - first_tile_ + kProbes; }
  KVSTORE_DEVICE int first_key(int tile) const {
    if (is_probe(tile)) return probe_key(probe_of(tile));
    return static_cast<int>((tile < sink_tiles_ ? first_sink_ : first_recent_) + uint32_t{kTile} * tile);
  }
  /// Whether every row reads every key of the tile that starts there.
  KVSTORE_DEVICE bool is_clear(int key) const { return static_cast<uint32_t>(key) - clear_begin_ < clear_starts_; }

  /// For each of the warp's tiles in turn, also past the last. Nothing waits for the loads until the next turn.
  KVSTORE_DEVICE Place locate(int tile) {
    const Paging& paging = part_.paging;
    int key = first_key(tile);
    if (listed()) {
      const Task& task = board().task;
      const bool seen = task.keys.takes(entry_) && (task.sinks.holds(entry_) || task.recent.holds(entry_));
      key = seen && task.keys.recent.holds(key + lane_index()) ? entry_ : -1;
      entry_ = entry_of(tile + part_.warps);
    }
    const uint32_t block = static_cast<uint32_t>(key) >> paging.block_shift;
    const uint32_t column = block < static_cast<uint32_t>(paging.sink_blocks) ? block : block - released_;
    const uint32_t last = static_cast<uint32_t>(paging.table.size[1]) - 1;
    return {key, static_cast<uint32_t>(
                     table_[uint64_t{lesser(column, last)} * static_cast<uint32_t>(paging.table.stride[1])])};
  }

  /// Starts copying a tile's keys or values to the offset `to`.
  template <Format kFormat, Side kSide>
  KVSTORE_DEVICE void fetch(int tile, Place place, int to) const {
    constexpr RowLayout kLayout = row_layout(kFormat, kChannels, kSide);
    const Pool& pool = kSide == Side::kKeys ? part_.k_pool : part_.v_pool;
    const auto block_size = static_cast<uint32_t>(pool.block_size);
    const uint32_t slot = place.key & (block_size - 1);
    const uint32_t slot_bytes = is_quantized(kFormat) ? kLayout.bytes : static_cast<uint32_t>(pool.slot_bytes);
    const uint32_t id = lesser(place.block, static_cast<uint32_t>(pool.blocks) - 1);
    const uint8_t* block =
        heads_[kSide == Side::kKeys ? 0 : 1] + uint64_t{id} * static_cast<uint32_t>(pool.block_bytes);
    const uint32_t header = block_size * kLayout.bytes + slot / kTile * kLayout.header_bytes;
    if (listed()) {
      const uint8_t* row = place.key >= 0 ? block + slot * slot_bytes : nullptr;
      if constexpr (kLists == Lists::kOfHalves) return copy_listed_tile<kLayout.bytes>(row, pool.data, shared_at(to));
      if constexpr (!is_quantized(kFormat)) return copy_float_rows(row, pool.data, kLayout.bytes, to);
      copy_quantized_rows(row, pool.data, kLayout.bytes, to);
      if constexpr (kLayout.header_bytes > 0) {
        const uint8_t* centre = block + header + (place.key == 0 ? 2 * kChannels : 0);
        copy_float_rows(place.key >= 0 ? centre : nullptr, pool.data, 2 * kChannels, to + kTile * kLayout.bytes);
      }
    } else if constexpr (is_quantized(kFormat)) {
      const uint32_t own = 16 * lane_index();
      copy_run<kTile * kLayout.bytes>(shared_at(to + own), block + (slot * slot_bytes + own));
      if constexpr (kLayout.header_bytes > 0) {
        copy_run<4 * kChannels>(shared_at(to + own + kTile * kLayout.bytes), block + (header + own),
                                place.key == 0 ? 4 * kChannels : 2 * kChannels);
      }
    } else if (is_clear(place.key) || is_probe(tile)) {
      copy_float_tile<kLayout.bytes>(block + slot * slot_bytes, slot_bytes, shared_at(to));
    } else {
      copy_edge_rows(tile, block + slot * slot_bytes, static_cast<int>(slot_bytes), kLayout.bytes, to);
    }
  }

 private:
  KVSTORE_DEVICE static int entry_of(int tile) {
    const KeyWalk& keys = board().task.keys;
    return keys.list[lesser<int64_t>(int64_t{tile} * kTile + lane_index(), keys.recent.end - 1) * keys.list_stride];
  }

  const Part& part_;
  bool listed_;
  int first_tile_;
  int sink_tiles_;
  int first_sink_;
  int first_recent_;
  uint32_t clear_begin_;
  uint32_t clear_starts_;
  const int32_t* table_;
  int released_;
  const uint8_t* heads_[2];
  int entry_ = -1;  // of the list, for the tile that is located next
};

}  // namespace kvstore::cuda::lean

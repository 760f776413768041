// From a sequence's key to its bytes in a pool.
#pragma once

#include "core/formats/dispatch.h"
#include "core/views.h"

namespace kvstore {

/// Half-open range of keys.
struct KeyRange {
  int64_t begin = 0;
  int64_t end = 0;

  KVSTORE_INLINE int64_t size() const { return greater<int64_t>(end - begin, 0); }
  KVSTORE_INLINE bool holds(int64_t key) const { return key >= begin && key < end; }
  KVSTORE_INLINE KeyRange overlap(KeyRange other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
};

struct Slot {
  int64_t block = 0;
  int64_t index = 0;  // within the block
};

/// The sequences of one step.
struct Paging {
  Ints<2> table;         // [batch, blocks]
  Ints<1> lengths;       // [batch], the step's own tokens included
  Ints<1> token_starts;  // [batch + 1], into the step's packed tokens
  Ints<1> released;      // [batch], optional: blocks left out of the table after its first `sink_blocks`
  int64_t sink_blocks = 0;
  int64_t block_size = 0;
  int block_shift = -1;  // log2(block_size), where that is whole
  int64_t pool_blocks = 0;

  KVSTORE_INLINE int64_t batch() const { return lengths.size[0]; }
  KVSTORE_INLINE int64_t new_tokens(int64_t seq) const { return token_starts(seq + 1) - token_starts(seq); }
  KVSTORE_INLINE int64_t released_blocks(int64_t seq) const { return released ? released(seq) : 0; }

  KVSTORE_INLINE KeyRange released_keys(int64_t seq) const {
    return {sink_blocks * block_size, (sink_blocks + released_blocks(seq)) * block_size};
  }

  KVSTORE_INLINE int64_t block_of(int64_t key) const {
    return block_shift >= 0 ? key >> block_shift : key / block_size;
  }

  /// The table column that holds the sequence's `block`th block, which is not a released one.
  KVSTORE_INLINE int64_t column_of(int64_t seq, int64_t block) const {
    return block < sink_blocks ? block : block - released_blocks(seq);
  }

  KVSTORE_INLINE Slot slot_of(int64_t seq, int64_t key) const {
    const int64_t block = block_of(key);
    return {table(seq, column_of(seq, block)), key - block * block_size};
  }
};

/// Keys or values of one layer. In a quantized pool a head's rows are followed by their headers.
struct Pool {
  uint8_t* data = nullptr;
  Format format = Format::kF32;
  int channels = 0;
  int heads = 0;
  RowLayout layout;
  int64_t blocks = 0;
  int64_t block_size = 0;
  int64_t block_bytes = 0;  // strides
  int64_t head_bytes = 0;
  int64_t slot_bytes = 0;
  int64_t channel_bytes = 0;

  KVSTORE_INLINE bool centred() const { return layout.header_bytes > 0; }

  KVSTORE_INLINE uint8_t* row(Slot slot, int64_t head) const {
    return data + slot.block * block_bytes + head * head_bytes + slot.index * slot_bytes;
  }

  /// The f16 vector that a centred key's row is added to. Key 0, an attention sink unlike the others, has its own.
  KVSTORE_INLINE uint8_t* centre(Slot slot, int64_t head, bool of_key_zero) const {
    uint8_t* header = row({slot.block, block_size}, head) + slot.index / kHeaderTokens * layout.header_bytes;
    return of_key_zero ? header + layout.header_bytes / 2 : header;
  }
};

/// One KV head of one sequence.
struct StoredHead {
  const Pool& pool;
  const Paging& paging;
  int64_t seq;
  int head;

  KVSTORE_INLINE uint8_t* row(int64_t key) const { return pool.row(paging.slot_of(seq, key), head); }
  KVSTORE_INLINE uint8_t* centre(int64_t key) const { return pool.centre(paging.slot_of(seq, key), head, key == 0); }
};

}  // namespace kvstore

// Reads a tile of quantized rows as they lie, for products of integers.
//
// A quad holds one group of channels of four keys. A vector has `kSpan` neighbouring groups, and if that leaves room,
// the same groups of the next keys. So rows load whole, most shuffles stay within a quad, and one loop serves every
// vector width and head size.
#pragma once

#include "cpu/codecs.h"
#include "cpu/simd/quads.h"

namespace kvstore::cpu {
namespace {

/// A group's levels are this many words of four bytes.
constexpr int kQuadWords = kGroup / 4;

/// Products count levels from this one, so it is also their largest magnitude.
constexpr int middle_level(Format format) {
  return is_rotated(format) ? zero_level(format) : 1 << (code_bits(format) - 1);
}

/// The widest span that divides `groups`.
inline int span_for(int groups) { return lesser(groups & -groups, kQuads); }

/// Returns `run(Constant<span>)`.
template <int kMost = kQuads, class Run>
KVSTORE_INLINE auto with_span(int span, const Run& run) {
  if constexpr (kMost > 1) {
    if (span < kMost) return with_span<kMost / 2>(span, run);
  }
  return run(Constant<kMost>{});
}

/// A tile as two halves of neighbouring rows, each of which may be read a vector too far.
struct PackedTile {
  static constexpr int kHalf = kHeaderTokens;
  static_assert(kTile == 2 * kHalf);

  const uint8_t* halves[2];

  /// Calls `run(index, row)` for every `kKeys`th of the first `count` rows, which are whole halves.
  template <int kKeys, class Run>
  KVSTORE_INLINE void for_every(int64_t count, int64_t row_bytes, const Run& run) const {
    const uint8_t* row = halves[0];
    KVSTORE_PRAGMA(GCC unroll 1)
    for (int64_t index = 0; index < count / kKeys; ++index, row += kKeys * row_bytes) {
      if (index == kHalf / kKeys) row = halves[1];
      run(index, row);
    }
  }
};

class TilePacker {
 public:
  explicit TilePacker(const Pool& pool)
      : row_bytes_(pool.layout.bytes),
        last_half_(pool.row({pool.blocks - 1, pool.block_size - PackedTile::kHalf}, pool.heads - 1) - sizeof(Words)) {}

  /// Whole halves are read in place. Any other tile is copied to the places from `lead` on, among rows of zeros.
  KVSTORE_INLINE PackedTile pack(const TileRows& tile, int count, int lead, Fetcher& fetcher) {
    constexpr int kHalf = PackedTile::kHalf;
    if (count == kTile && tile.runs[0] == kHalf && tile.runs[kHalf] == kHalf && tile.rows[0] <= last_half_ &&
        tile.rows[kHalf] <= last_half_) {
      return {{tile.rows[0], tile.rows[kHalf]}};
    }
    fetcher = copy(tile, count, lead, fetcher);
    return {{copy_.data(), &copy_[kHalf * row_bytes_]}};
  }

 private:
  /// Rows are copied in pieces of a fixed size, as a call would cost more than a row does.
  static constexpr int64_t kPieceBytes = lesser<int64_t>(sizeof(Words), 32);

  KVSTORE_INLINE static void move_piece(const uint8_t* in, uint8_t* out) {
    using Piece = int32_t __attribute__((vector_size(kPieceBytes)));
    const auto piece = load_as<Piece>(in);
    __builtin_memcpy(out, &piece, sizeof(piece));
  }

  __attribute__((noinline)) Fetcher copy(const TileRows& tile, int count, int lead, Fetcher fetcher) {
    const int64_t row_bytes = row_bytes_;
    const int64_t size = kTile * row_bytes + int64_t{sizeof(Words)};
    if (copy_.data() == nullptr) copy_ = Buffer<uint8_t>(size);
    uint8_t* out = std::fill_n(copy_.data(), lead * row_bytes, 0);
    for (int t = 0; t < count; t += tile.runs[t]) {
      fetcher.step<1>();
      const uint8_t* in = tile.rows[t];
      const int64_t bytes = tile.runs[t] * row_bytes;
      if (bytes < kPieceBytes) {
        memcpy(out, in, bytes);
      } else {
        for (int64_t at = 0; at < bytes - kPieceBytes; at += kPieceBytes) move_piece(in + at, reloaded(out) + at);
        move_piece(in + bytes - kPieceBytes, out + bytes - kPieceBytes);
      }
      out += bytes;
    }
    std::fill(out, &copy_[size], 0);
    return fetcher;
  }

  int64_t row_bytes_;
  const uint8_t* last_half_;  // that has room after it in the pool
  Buffer<uint8_t> copy_;
};

/// One vector's keys and groups. With `kByChannel` a lane has one channel of four keys, and else four channels of one.
template <Format kFormat, int kSpan, bool kByChannel>
struct PackedRows {
  static constexpr int kBits = code_bits(kFormat);
  static constexpr int kKeys = kLanes / kSpan;
  /// What the rows of one vector take in memory, in halves of a cache line.
  static constexpr int kHalfLines = kLanes * row_layout(kFormat, 2 * kGroup, Side::kValues).bytes / kLineBytes;

  const uint8_t* row;  // of the first key
  const RowLayout& layout;
  int64_t group;  // the first

  /// A lane for each key, as are the minimums.
  KVSTORE_INLINE Vec scales() const { return floats(2 * group); }
  KVSTORE_INLINE Vec minimums() const { return floats(2 * (layout.groups + group)); }

  /// Four words of codes: all of a group's nibbles, or one half of its bytes.
  KVSTORE_INLINE void codes(int half, Words (&out)[4]) const {
    const int64_t stride = 4 * int64_t{layout.bytes};
    const uint8_t* first = reloaded(row + layout.codes + group * code_bytes(kBits));
    KVSTORE_UNROLL
    for (int key = 0; key < 4; ++key) {
      const uint8_t* at = first + key * int64_t{layout.bytes};
      if constexpr (kBits == 8 && kSpan > 1) {
        const Words both[2] = {load_as<Words>(at), load_as<Words>(at + (kSpan == kQuads ? sizeof(Words) : stride))};
        out[key] = half == 0 ? every_other<1, 0>(both[0], both[1]) : every_other<1, 1>(both[0], both[1]);
      } else {
        out[key] = load_quads<kSpan>(at + 16 * half, stride);
      }
      KVSTORE_PIN(out[key]);  // or each shuffle loads it again, across two cache lines
      if constexpr (kBits < 4) {
        out[key] =
            shuffle<Words>(out[key], out[key], [](int i) { return first_lane(i / 4) + i / 4 % kSpan * kBits + i % 4; });
      }
    }
    transpose_quads<kByChannel>(out);
    expand_nibbles<kBits>(out);
  }

  /// The levels as bytes, less `kLess`. Word `w` has the channels from `4 * w` on. Where the bits of `flips` are set,
  /// those of ggml's codes are flipped first.
  template <int kLess>
  KVSTORE_INLINE void levels(Words (&out)[kQuadWords], Words flips) const {
    Words words[4];
    codes(0, words);
    const Words fifths = kBits == 5 ? fifth_bits() ^ flips : Words{};
    KVSTORE_UNROLL
    for (int word = 0; word < kQuadWords; ++word) {
      if (kBits == 8 && word == 4) codes(1, words);
      Words level = words[word % 4] ^ flips;
      if constexpr (kBits < 8) level = shift_down(level, word / 4 * 4);
      if constexpr (is_rotated(kFormat)) {
        out[word] = look_up_nibbles(load_table(kLevels<kFormat, kLess>.data()), level);
        continue;
      }
      if constexpr (kBits < 8) level &= 0x0f0f0f0f;
      if constexpr (kBits == 5)
        level |= (word < 4 ? shift_up(fifths, 4 - word) : shift_down(fifths, word - 4)) & 0x10101010;
      // Flipping all bits of a code and of the middle level negates their difference.
      if constexpr (kLess != 0)
        level =
            reinterpret_cast<Words>(reinterpret_cast<Bytes>(level) - (reinterpret_cast<Bytes>(flips) + uint8_t{kLess}));
      out[word] = level;
    }
  }

 private:
  /// Of the quads that have the same keys as `quad`.
  static constexpr int first_lane(int quad) { return quad / kSpan * kSpan * 4; }

  /// The first quad of each span gets the 16 bytes of its row `key` that row 0 has at `first`. Where there is one span,
  /// all do.
  KVSTORE_INLINE Words fields(int key, const uint8_t* first) const {
    const uint8_t* at = first + key * int64_t{layout.bytes};
    return kSpan == kQuads ? load_table(at) : load_quads<kSpan>(at, 4 * int64_t{layout.bytes});
  }

  KVSTORE_INLINE Vec floats(int64_t offset) const {
    const uint8_t* first = reloaded(row + offset);
    const Words pairs[2] = {interleave<Halves, 0>(fields(0, first), fields(1, first)),
                            interleave<Halves, 0>(fields(2, first), fields(3, first))};
    if constexpr (dtype_of(kFormat) == Dtype::kBf16 && kSpan == kQuads) {
      const Words each =
          shuffle<Words>(pairs[0], pairs[1], [](int i) { return i % 2 * kLanes + i / 4 * 4 + i / 8 * 2 + i % 4 / 2; });
      static constexpr auto kPlaces = [] {
        std::array<uint8_t, sizeof(Words)> places{};
        for (size_t i = 0; i < places.size(); ++i)
          places[i] = i % 4 < 2 ? 0x80 : i / 16 % 2 * 8 + i % 16 / 4 * 2 + i % 2;
        return places;
      }();
      return as_floats(look_up(each, load_as<Words>(kPlaces.data())));
    }
    // Only the lower half counts. The upper one is chosen to make the shuffle a common one.
    const Words packed = shuffle<Words>(pairs[0], pairs[1], [](int i) {
      const int quad = i / 2 % kQuads;
      return (i % 2 * kLanes + first_lane(quad) + quad % kSpan + i / (kLanes / 2) * (kLanes / 2)) % (2 * kLanes);
    });
    const auto* bytes = reinterpret_cast<const uint8_t*>(&packed);
    return dtype_of(kFormat) == Dtype::kBf16 ? load_bf16(bytes) : load_f16(bytes);
  }

  KVSTORE_INLINE Words fifth_bits() const {
    const uint8_t* first = reloaded(row + layout.fifth_bits + 4 * group);
    const auto of_keys = [&](int key) KVSTORE_INLINED {
      return shuffle<Words>(fields(key, first), fields(key + 1, first), [](int i) {
        const int quad = i / 4;
        return i % 2 * kLanes + (kSpan == kQuads ? 4 * quad : first_lane(quad)) + quad % kSpan / 2 * 2 + i % 4 / 2;
      });
    };
    const Words words = shuffle<Longs>(of_keys(0), of_keys(2),
                                       [](int i) { return i % 2 * kLanes / 2 + i / 2 * 2 + i / 2 % kSpan % 2; });
    return kByChannel ? move_bytes(words, [](int i) { return i % 4 * 4 + i / 4; }) : words;
  }
};

}  // namespace
}  // namespace kvstore::cpu

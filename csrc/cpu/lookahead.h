// Fetches the next tile from memory while this one is computed.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

/// A tile's cache lines are cut into streams, which advance together. The hardware fetches ahead within each page,
/// and a single stream leaves a third of a core's bandwidth unused. A tile too small to give each of these a page has
/// half as many.
constexpr int kStreams = 8;
constexpr int kPageLines = 4096 / kLineBytes;
/// Room for a stream of the largest tile: float32 rows of kMaxHeadDim that start anywhere in a line.
constexpr int kStreamPitch = 2 * kTile / (kStreams / 2) * (4 * kMaxHeadDim / kLineBytes + 1) + 8;

/// Asks for a few lines at a time, at an even pace. A burst would stall the arithmetic, and a pause would idle the
/// memory.
struct Pacer {
  static constexpr int kOne = 1 << 16;  // `credit` and `pace` are fixed point
  static constexpr int kHalf = kStreams / 2 * kStreamPitch;

  const uint8_t* const* lines;
  int64_t move;  // to the next turn's lines
  int64_t two_moves;
  int credit = 0;
  int pace;

  /// Starts at turn `turn`. Each turn takes a line of kStreams / 2 streams: all of them, or either half in turn.
  KVSTORE_INLINE Pacer(const uint8_t* const* streams, bool halves, int turn, int turns_per_step)
      : lines(streams + (halves ? turn / 2 + turn % 2 * kHalf : turn)),
        move(!halves         ? 1
             : turn % 2 == 0 ? kHalf
                             : 1 - kHalf),
        two_moves(halves ? 1 : 2),
        pace(turns_per_step) {}

  KVSTORE_INLINE void step() {
    credit -= pace;
    if (credit >= 0) return;
    credit += kOne;
    KVSTORE_UNROLL
    for (int stream = 0; stream < kStreams / 2; ++stream) __builtin_prefetch(lines[stream * kStreamPitch], 0, 2);
    lines += move;
    move = two_moves - move;
  }
};

/// out[i] = first + i * stride, for `count` rounded up to a multiple of 8.
KVSTORE_INLINE void fill_addresses(const uint8_t* first, int64_t stride, int count, const uint8_t** out) {
  using Addresses = uint64_t __attribute__((vector_size(32), aligned(8), may_alias));
  const auto step = static_cast<uint64_t>(stride);
  Addresses next = Addresses{0, step, 2 * step, 3 * step} + reinterpret_cast<uintptr_t>(first);
  int i = 0;
  do {
    *reinterpret_cast<Addresses*>(out + i) = next;
    *reinterpret_cast<Addresses*>(out + i + 4) = next + 4 * step;
    next += 8 * step;
  } while ((i += 8) < count);
}

class Lookahead {
 public:
  Lookahead() : lines_(kStreams * kStreamPitch) {}

  void clear() { span_count_ = count_ = taken_ = 0; }

  KVSTORE_INLINE void add(const uint8_t* start, int64_t bytes) {
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % kLineBytes);
    const auto lines = static_cast<int>(static_cast<uint64_t>(skew + bytes + kLineBytes - 1) / kLineBytes);
    spans_[span_count_++] = {start - skew, lines};
    count_ += lines;
  }

  /// Call after the last `add`.
  void seal() {
    if (span_count_ >= kTile) return seal_in_order();
    halves_ = count_ >= 3 * kStreams / 4 * kPageLines;
    const int streams = halves_ ? kStreams : kStreams / 2;
    const int each = halves_ ? ceil_div(count_, kStreams) : ceil_div(count_, kStreams / 2);
    int span = 0;
    int done = 0;  // of that span
    for (int stream = 0; stream < streams; ++stream) {
      const uint8_t** out = &lines_[stream * kStreamPitch];
      int filled = 0;
      while (filled < each && span < span_count_) {
        const int count = lesser(each - filled, spans_[span].lines - done);
        fill_addresses(spans_[span].start + done * kLineBytes, kLineBytes, count, out + filled);
        filled += count;
        done += count;
        if (done == spans_[span].lines) done = 0, ++span;
      }
      for (; filled < each; ++filled) out[filled] = reinterpret_cast<const uint8_t*>(this);  // a line that is at hand
    }
    count_ = halves_ ? 2 * each : each;
  }

  /// Hands the lines up to `share` of the tile to a loop that will make `steps` steps.
  KVSTORE_INLINE Pacer pace(float share, int steps) {
    const int wanted = clamped(static_cast<int>(share * static_cast<float>(count_ + 1)), taken_, count_) - taken_;
    const int count = lesser(wanted, steps);
    const Pacer pacer(lines_.data(), halves_, taken_, count * Pacer::kOne / steps);
    taken_ += count;
    return pacer;
  }

  float share_taken() const { return static_cast<float>(taken_) / static_cast<float>(greater(count_, 1)); }

  /// Asks at once for all that is left.
  void finish() {
    for (Pacer pacer(lines_.data(), halves_, taken_, Pacer::kOne); taken_ < count_; ++taken_) pacer.step();
  }

 private:
  /// Scattered rows gain nothing from streams. Each one's lines go out together, while its page is open.
  void seal_in_order() {
    constexpr unsigned kEach = kStreams / 2;
    const uint8_t** out = lines_.data();
    unsigned at = 0;
    for (const Span& span : std::span(spans_, span_count_)) {
      if (at % kEach == 0 && span.lines == kEach) {
        for (unsigned i = 0; i < kEach; ++i) out[i * kStreamPitch + at / kEach] = span.start + i * kLineBytes;
        at += kEach;
        continue;
      }
      for (int i = 0; i < span.lines; ++i, ++at)
        out[at % kEach * kStreamPitch + at / kEach] = span.start + i * kLineBytes;
    }
    for (; at % kEach != 0; ++at) out[at % kEach * kStreamPitch + at / kEach] = reinterpret_cast<const uint8_t*>(this);
    halves_ = false;
    count_ = static_cast<int>(at / kEach);
  }

  struct Span {
    const uint8_t* start;
    int lines;
  };

  Span spans_[3 * kTile];  // at most a key, its centre and a value for each key
  int span_count_ = 0;
  Buffer<const uint8_t*> lines_;  // [kStreams, kStreamPitch]
  int count_ = 0;                 // of lines until sealed, and then of turns
  int taken_ = 0;
  bool halves_ = false;
};

}  // namespace
}  // namespace kvstore::cpu

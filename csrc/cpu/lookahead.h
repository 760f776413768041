// Fetches the next tile from memory while this one is computed.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

/// Makes the compiler work out addresses from `pointer` where they are used. It would otherwise hoist more of them out
/// of a loop than there are registers, and park them in vector registers.
template <class T>
KVSTORE_INLINE T* reloaded(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

/// With AVX-512, AMD's cores read fastest in few streams and into the L1, and Intel's in more streams and into the L2.
inline bool is_amd() {
#if defined(__x86_64__) && !defined(KVSTORE_EMULATED)
  return __builtin_cpu_is("amd") != 0;
#else
  return false;
#endif
}

template <int kLines, class Address>
KVSTORE_INLINE void prefetch(const Address& address_of) {
  if (kLanes == 16 && is_amd()) {
    KVSTORE_UNROLL
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(address_of(line), 0, 3);
  } else {
    KVSTORE_UNROLL
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(address_of(line), 0, 2);
  }
}

/// The most lines that one step of a pacer asks for.
constexpr int kMostPacedLines = 8;

/// Asks for a few lines at a time, at an even pace. A burst would stall the arithmetic, and a pause would idle the
/// memory. Where a loop has more steps than it needs, some lines are asked for twice, which costs less than a branch.
template <int kLines>
struct Pacer {
  static_assert(kLines <= kMostPacedLines);
  static constexpr int kPoint = 16;  // `at` and `pace` are fixed point

  const uint8_t* const* lines;
  uint64_t pace;
  uint64_t at = 0;

  KVSTORE_INLINE void step() {
    const uint8_t* const* next = reloaded(lines + (at >> kPoint));
    prefetch<kLines>([&](int line) { return next[line]; });
    at += pace;
  }
};

/// The lines that a step must ask for, to keep up with a loop that reads `values` of a format between steps.
constexpr int lines_for(Format format, int values) {
  return ceil_div(values * row_layout(format, 2 * kGroup, Side::kValues).bytes, 2 * kGroup * kLineBytes);
}

using Addresses = uint64_t __attribute__((vector_size(32), aligned(8), may_alias));

/// out[i] = first + i * stride, for `count` rounded up to a multiple of 4.
KVSTORE_INLINE void fill_addresses(const uint8_t* first, int64_t stride, int count, const uint8_t** out) {
  const auto step = static_cast<uint64_t>(stride);
  Addresses next = Addresses{0, step, 2 * step, 3 * step} + reinterpret_cast<uintptr_t>(first);
  int i = 0;
  do {
    *reinterpret_cast<Addresses*>(out + i) = next;
    next += 4 * step;
  } while ((i += 4) < count);
}

/// Asks for one pool's part of the next tile: two halves side by side, or else a list of lines.
class Fetcher {
 public:
  Fetcher() = default;
  Fetcher(const uint8_t* first, const uint8_t* second, int64_t bytes)
      : at_(first), end_(first + bytes), apart_(second - first) {}
  Fetcher(const uint8_t* const* lines, int count)
      : at_(reinterpret_cast<const uint8_t*>(lines)),
        end_(reinterpret_cast<const uint8_t*>(lines + count)),
        apart_(kListed) {}

  bool is_done() const { return at_ >= end_; }

  /// Asks for twice `kLines`, if any are left.
  template <int kLines>
  KVSTORE_INLINE void step() {
    if (is_done()) return;
    const uint8_t* at = reloaded(at_);
    if (apart_ != kListed) [[likely]] {
      const uint8_t* other = reloaded(at + apart_);
      KVSTORE_UNROLL
      for (int line = 0; line < 2 * kLines; ++line)
        __builtin_prefetch((line % 2 == 0 ? at : other) + line / 2 * kLineBytes, 0, 3);
      at_ = at + kLines * kLineBytes;
    } else {
      KVSTORE_UNROLL
      for (int line = 0; line < 2 * kLines; ++line)
        __builtin_prefetch(reinterpret_cast<const uint8_t* const*>(at)[line], 0, 3);
      at_ = at + 2 * kLines * sizeof(at);
    }
  }

  KVSTORE_INLINE void finish() {
    while (!is_done()) step<2>();
  }

 private:
  static constexpr int64_t kListed = 1;  // no two halves lie this far apart

  const uint8_t* at_ = nullptr;  // in the first half, or in the list
  const uint8_t* end_ = nullptr;
  int64_t apart_ = 0;
};

class Lookahead {
 public:
  Lookahead() : lines_(kMostLines + 4 * kMostPacedLines) {
    fill_addresses(line_at_hand(), 0, kMostPacedLines, lines_.data());
  }

  void clear() { span_count_ = count_ = taken_ = 0; }

  KVSTORE_INLINE void add(const uint8_t* start, int64_t bytes) {
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(start) % kLineBytes);
    const auto lines = static_cast<int>(static_cast<uint64_t>(skew + bytes + kLineBytes - 1) / kLineBytes);
    spans_[span_count_++] = {start - skew, lines};
    count_ += lines;
  }

  /// For rows that lie in two runs, which need no list.
  Fetcher& halves(Side side) { return halves_[static_cast<int>(side)]; }

  /// Hands over a side's halves, or else the lines up to `share` of the tile.
  KVSTORE_INLINE Fetcher take(Side side, float share) {
    if (!halves(side).is_done()) return std::exchange(halves(side), {});
    const int first = taken_;
    taken_ = greater(static_cast<int>(share * static_cast<float>(count_)), first);
    return {&lines_[first], taken_ - first};
  }

  /// Call after the last `add`.
  KVSTORE_INLINE void seal() {
    if (span_count_ > 0) list();
  }

  /// Hands the lines up to `share` of the tile to a loop that will make at most `steps` steps. The last sixteenth is
  /// kept for `finish`, so that the memory has work while the tile after it is found.
  template <int kLines>
  KVSTORE_INLINE Pacer<kLines> pace(float share, int steps) {
    const int end = lesser(static_cast<int>(share * static_cast<float>(count_)), count_ - count_ / 16);
    const auto count = static_cast<uint32_t>(clamped(end - taken_, 0, kLines * steps));
    const Pacer<kLines> pacer{&lines_[taken_], (count << Pacer<kLines>::kPoint) / greater(steps, 1)};
    taken_ += static_cast<int>(count);
    return pacer;
  }

  float share_taken() const { return static_cast<float>(taken_) / static_cast<float>(greater(count_, 1)); }

  /// Asks at once for a few lines, before a short piece of work that has no pacer.
  KVSTORE_INLINE void nudge() { ask_up_to(lesser(taken_ + count_ / 64, count_)); }

  /// Asks at once for all that is left.
  void finish() { ask_up_to(count_); }

 private:
  /// Of the largest tile: float32 rows of kMaxHeadDim that start anywhere in a line.
  static constexpr int kMostLines = 2 * kTile * (4 * kMaxHeadDim / kLineBytes + 1);
  static constexpr int kPageLines = 4096 / kLineBytes;

  struct Span {
    const uint8_t* start;
    int lines;
  };

  KVSTORE_INLINE void ask_up_to(int end) {
    for (int line = taken_; line < end; line += 4) prefetch<4>([&](int i) { return lines_[line + i]; });
    taken_ = end;
  }

  const uint8_t* line_at_hand() const { return reinterpret_cast<const uint8_t*>(this); }

  __attribute__((noinline)) void list() {
    span_count_ >= kTile ? list_in_order() : list_as_streams();
    fill_addresses(line_at_hand(), 0, 3 * kMostPacedLines, &lines_[count_]);
  }

  /// Cuts the lines into streams, which take turns. The hardware fetches ahead within each page, and a single stream
  /// leaves a third of a core's bandwidth unused. Eight suit Intel's servers if each gets about a page.
  void list_as_streams() {
    const int streams = kLanes == 16 && !is_amd() && count_ >= 6 * kPageLines ? 8 : 4;
    const int each = ceil_div(count_, streams);
    spans_[span_count_] = {line_at_hand(), streams};  // fills the last turns
    count_ = streams * each;
    Span rest = spans_[0];
    int span = 0;
    for (int first = 0; first < streams && each > 0; first += 4) {
      Span heads[4];  // what is left of each stream's current span
      int indices[4];
      for (int s = 0; s < 4; ++s) {
        heads[s] = rest;
        indices[s] = span;
        int skipped = each;
        for (; skipped >= rest.lines && span < span_count_; rest = spans_[++span]) skipped -= rest.lines;
        rest = {rest.start + skipped * kLineBytes, rest.lines - skipped};
      }
      const uint8_t** out = &lines_[first];
      for (int left = each, run = 0; left > 0; left -= run) {
        run = left;
        Addresses next;
        for (int s = 0; s < 4; ++s) {
          if (heads[s].lines == 0) heads[s] = spans_[++indices[s]];
          run = lesser(run, heads[s].lines);
          next[s] = reinterpret_cast<uintptr_t>(heads[s].start);
        }
        KVSTORE_PRAGMA(GCC unroll 4)
        for (int turn = 0; turn < run; ++turn, out += streams, next += kLineBytes)
          *reinterpret_cast<Addresses*>(out) = next;
        for (Span& head : heads) head = {head.start + run * kLineBytes, head.lines - run};
      }
    }
  }

  /// Scattered rows gain nothing from streams. Each one's lines go out together, while its page is open.
  void list_in_order() {
    const uint8_t** out = lines_.data();
    for (const Span& span : std::span(spans_, span_count_)) {
      fill_addresses(span.start, kLineBytes, span.lines, out);
      out += span.lines;
    }
  }

  Span spans_[3 * kTile];  // at most a key, its centre and a value for each key
  int span_count_ = 0;
  Fetcher halves_[2];  // by side
  Buffer<const uint8_t*> lines_;
  int count_ = 0;
  int taken_ = 0;
};

}  // namespace
}  // namespace kvstore::cpu

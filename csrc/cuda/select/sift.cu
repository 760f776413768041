// Chooses keys by their bins. Several thread blocks share a list, each with a span of its keys.
//
// A head's histogram tells how many keys score better than each bin, and so a key's rank. Within a bin, later keys rank
// first. A histogram of the keys' turns then tells at which turn the budget ends, and where each span's keys go.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

constexpr int kSiftThreads = kTurns;
constexpr int kOwnBins = kScoreBins / kSiftThreads;
constexpr int kOwnKeys = 8;  // at a time
constexpr int kChunkKeys = kOwnKeys * kSiftThreads;
/// Heads whose ranks are in shared memory together.
constexpr int kRankedHeads = 4;
/// Turn 0 is that of the keys which are taken already.
constexpr uint16_t kNever = kTurns;

struct alignas(16) Eight {
  uint16_t x[kOwnKeys];
};

/// The indices of this thread block's span.
KVSTORE_DEVICE KeyRange span_of(const Chooser& query) {
  const int spans = query.selection.spans;
  const int64_t each = ceil_div<int64_t>(query.words(), spans) * kLanes;
  const int64_t begin = grid_index() % spans * each;
  return {begin, lesser(begin + each, query.indices())};
}

KVSTORE_DEVICE bool has_bit(uint32_t word, int64_t index) { return ((word >> (index % kLanes)) & 1) != 0; }

/// Those of keys that are not open are 0. They may never have been written.
KVSTORE_DEVICE Eight open_bins(const Selection& selection, int64_t head_row, int64_t index, uint32_t open) {
  auto bins = load<Eight>(selection.bins + head_row * selection.items + index);
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) bins.x[i] = has_bit(open, index + i) ? bins.x[i] : 0;
  return bins;
}

__global__ void __launch_bounds__(kSiftThreads) bin_kernel(const __grid_constant__ Selection selection) {
  const int64_t row = grid_index() / selection.spans;
  const RowHead own(selection, row);
  if (own.room <= 0) return;
  const KeySets sets(selection, own.token, own.list);
  const KeyRange span = span_of(Chooser(selection, own.token));
  auto* counts = shared_at<uint32_t>(0);
  for (int bin = thread_index(); bin < kScoreBins; bin += kSiftThreads) counts[bin] = 0;
  sync_threads();
  for (int64_t index = span.begin + kOwnKeys * thread_index(); index < span.end; index += kChunkKeys) {
    for (const uint16_t bin : open_bins(selection, row, index, sets.open_word(index / kLanes)).x) {
      if (bin != 0) atomic_add(counts + bin, 1);
    }
  }
  sync_threads();  // the keys are counted
  for (int bin = thread_index(); bin < kScoreBins; bin += kSiftThreads) {
    if (counts[bin] != 0) atomic_add(selection.bin_counts + row * kScoreBins + bin, counts[bin]);
  }
}

/// One head's ranks, in shared memory.
struct HeadRanks {
  float above[kScoreBins];  // how many keys lie in higher bins
  int lowest;               // the last bin that the head asks for

  /// All threads call it.
  KVSTORE_DEVICE void make(const Selection& selection, int64_t row, int64_t room) {
    const int top = kScoreBins - 1 - kOwnBins * thread_index();  // earlier threads have higher bins
    uint32_t counts[kOwnBins];
    uint32_t held = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) held += counts[i] = selection.bin_counts[row * kScoreBins + top - i];
    uint32_t passed = running_sum(held).before;
    int last = kScoreBins;
#pragma unroll
    for (int i = 0; i < kOwnBins; passed += counts[i++]) {
      above[top - i] = static_cast<float>(passed);
      if (counts[i] != 0 && passed < room) last = top - i;
    }
    if (selection.params.has_top_p()) last = greater(last, last_for_mass(selection, row, top));
    last = join_threads(last, [](int a, int b) { return lesser(a, b); });
    if (thread_index() == 0) lowest = last;
  }

  /// The last of this thread's bins that it takes for the estimated mass to reach `top_p`, or else kScoreBins.
  KVSTORE_COLD static int last_for_mass(const Selection& selection, int64_t row, int top) {
    const auto mass_of = [&](int bin) {
      const auto count = static_cast<float>(selection.bin_counts[row * kScoreBins + bin]);
      return count == 0.0f ? SoftmaxState{} : SoftmaxState{selection.origins[row] + middle_of(bin), count};
    };
    SoftmaxState own;
    for (int bin = top; bin > top - kOwnBins; --bin) own.merge(mass_of(bin));
    const SoftmaxState taken = selection.masses[row];
    const SoftmaxState all =
        merged(taken, join_threads(own, [](SoftmaxState a, SoftmaxState b) { return merged(a, b); }));
    const auto share = [&](SoftmaxState part) { return double{part.sum * all.weight_of(part)}; };
    double missing = selection.params.top_p * all.sum - share(taken) - running_sum(share(own)).before;
    int last = kScoreBins;
    for (int bin = top; bin > top - kOwnBins && !(missing <= 0.0); --bin) {
      const SoftmaxState mass = mass_of(bin);
      if (mass.sum != 0.0f) last = bin;
      missing -= share(mass);
    }
    return last;
  }
};

struct TurnMemory {
  uint8_t exchange[kExchangeBytes];
  uint32_t counts[kTurns];
  HeadRanks heads[kRankedHeads];
};

/// A list's turns, in half of the memory that blocks would take.
KVSTORE_DEVICE uint16_t* turns_of(const Selection& selection, int64_t row) {
  return reinterpret_cast<uint16_t*>(selection.turns + row * selection.items);
}

/// Before any head has asked.
KVSTORE_DEVICE Eight first_turns(const Selection& selection, const KeySets& sets, int64_t index) {
  const int64_t word = index / kLanes;
  const uint32_t taken = sets.taken[word] & ~(selection.params.retrieved_only ? sets.fixed[word] : 0);
  Eight turns;
#pragma unroll
  for (int i = 0; i < kOwnKeys; ++i) turns.x[i] = has_bit(taken, index + i) ? 0 : kNever;
  return turns;
}

__global__ void __launch_bounds__(kSiftThreads) turn_kernel(const __grid_constant__ Selection selection) {
  const int64_t row = grid_index() / selection.spans;
  const int64_t first_head = row * selection.list_heads;
  const RowHead own(selection, first_head);
  if (own.room < 0) return;
  const Chooser query(selection, own.token);
  const KeySets sets(selection, own.token, own.list);
  const KeyRange span = span_of(query);
  const int heads = own.room > 0 ? selection.list_heads : 0;
  const float turns_a_rank = (kTurns - 1.0f) / static_cast<float>(greater<int64_t>(own.room, 1));
  const int64_t open_end = greater<int64_t>(query.index_of(query.limit) - selection.params.local_tokens, 1);
  const float share_a_key = 1.0f / static_cast<float>(open_end);
  auto& memory = *shared_at<TurnMemory>(0);
  memory.counts[thread_index()] = 0;
  const bool by_merit = selection.pools_shares();
  MeritRange range;
  for (int h = 0; h < heads && by_merit; ++h) range = MeritRange::join(range, selection.merits[first_head + h].range);
  for (int first = 0; first < greater(heads, 1); first += kRankedHeads) {
    const int count = lesser(heads - first, int{kRankedHeads});
    for (int h = 0; h < count; ++h) memory.heads[h].make(selection, first_head + first + h, own.room);
    sync_threads();  // the ranks are ready
    for (int64_t index = span.begin + kOwnKeys * thread_index(); index < span.end; index += kChunkKeys) {
      uint16_t* stored = turns_of(selection, row) + index;
      Eight turns = first == 0 ? first_turns(selection, sets, index) : load<Eight>(stored);
      const uint32_t open = sets.open_word(index / kLanes);
      for (int h = 0; h < count; ++h) {
        const HeadRanks& ranks = memory.heads[h];
        const Eight bins = open_bins(selection, first_head + first + h, index, open);
        const float offset = by_merit ? selection.merits[first_head + first + h].offset : 0.0f;
#pragma unroll
        for (int i = 0; i < kOwnKeys; ++i) {
          const int bin = bins.x[i];
          if (bin < ranks.lowest) continue;
          const float later = static_cast<float>(greater<int64_t>(open_end - 1 - index - i, 0)) * share_a_key;
          float turn = 1.0f + fmaf(ranks.above[bin - 1] - ranks.above[bin], later, ranks.above[bin]) * turns_a_rank;
          if (by_merit) {
            const BinEdges edges = edges_of(bin);
            turn = fmaxf(range.turn_of(fmaf(edges.low - edges.high, later, edges.high) + offset, kTurns - 1), 1.0f);
          }
          turns.x[i] = lesser(turns.x[i], static_cast<uint16_t>(lesser(turn, kTurns - 1.0f)));
        }
      }
      store(stored, turns);
#pragma unroll
      for (const uint16_t turn : turns.x) {
        if (first + count == heads && turn != kNever) atomic_add(memory.counts + turn, 1);
      }
    }
    sync_threads();
  }
  selection.turn_counts[grid_index() * kTurns + thread_index()] = memory.counts[thread_index()];
}

/// All threads call it, each for one turn.
KVSTORE_DEVICE Cut find_cut(const Selection& selection, int room) {
  const auto span = static_cast<int>(grid_index() % selection.spans);
  const uint32_t* counts = selection.turn_counts + (grid_index() - span) * kTurns + thread_index();
  int count = 0;
  int earlier = 0;
  for (int other = 0; other < selection.spans; ++other) {
    const auto each = static_cast<int>(counts[other * kTurns]);
    count += each;
    earlier += other < span ? each : 0;
  }
  const auto sum = [](int a, int b) { return a + b; };
  const int budget = room + join_threads(thread_index() == 0 ? count : 0, sum);
  const RunningSum<int> sooner = running_sum(count);
  const int excess = clamped(sooner.before + count - budget, 0, count);
  const int last = join_threads(excess > 0 ? thread_index() : int{kNever}, [](int a, int b) { return lesser(a, b); });
  return {last, join_threads(thread_index() == last ? greater(excess - earlier, 0) : 0, sum),
          join_threads(greater(earlier - excess, 0), sum), lesser(sooner.total, budget)};
}

/// Returns the list's size.
KVSTORE_DEVICE int write_span(const Selection& selection, const RowHead& own, int32_t* out) {
  const Chooser query(selection, own.token);
  const KeyRange span = span_of(query);
  Cut cut = find_cut(selection, static_cast<int>(own.room));
  const uint16_t* all_turns = turns_of(selection, grid_index() / selection.spans);
  for (int64_t first = span.begin; first < span.end; first += kChunkKeys) {
    const int64_t index = first + kOwnKeys * thread_index();
    uint32_t sure = 0;
    uint32_t tied = 0;
    if (index < span.end) {
      const auto turns = load<Eight>(all_turns + index);
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        sure |= turns.x[i] < cut.last_turn ? 1u << i : 0;
        tied |= turns.x[i] == cut.last_turn && cut.last_turn != kNever ? 1u << i : 0;
      }
    }
    cut.write(sure, tied, query.key_at(index), out);
  }
  return cut.size;
}

__global__ void __launch_bounds__(kSiftThreads) gather_kernel(const __grid_constant__ Selection selection) {
  const RowHead own(selection, grid_index() / selection.spans * selection.list_heads);
  int32_t* out = &selection.params.chosen(own.token, own.list, 0);
  const int64_t size = own.room >= 0 ? write_span(selection, own, out) : 0;
  for (int64_t at = size + grid_index() % selection.spans * kSiftThreads + thread_index();
       at < selection.params.chosen.size[2]; at += int64_t{selection.spans} * kSiftThreads)
    out[at] = own.room == kRefused ? kRefused : -1;
}

}  // namespace

void count_bins(const Selection& selection) {
  const int64_t blocks = selection.tokens * selection.params.q.heads() * selection.spans;
  launch(bin_kernel, blocks, kSiftThreads, 4 * kScoreBins, selection);
}

void sift_keys(const Selection& selection) {
  const int64_t blocks = selection.tokens * selection.lists * selection.spans;
  const size_t turn_bytes =
      offsetof(TurnMemory, heads) + sizeof(HeadRanks) * lesser(selection.list_heads, kRankedHeads);
  launch(turn_kernel, blocks, kSiftThreads, static_cast<int>(turn_bytes), selection);
  launch(gather_kernel, blocks, kSiftThreads, kExchangeBytes, selection);
}

}  // namespace kvstore::cuda

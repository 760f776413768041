// Ranks one query head's blocks, in a thread block: a radix search for the few that the budget can reach, each of which
// then counts the better ones.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

constexpr int kRankThreads = 512;
constexpr int kDigitBits = 12;
constexpr int kBins = 1 << kDigitBits;

/// Follows the exchange in shared memory. The rest holds a histogram.
struct alignas(16) Tally {
  uint32_t gathered;
  uint32_t bin;     // that holds the last wanted key
  uint32_t above;   // keys in higher bins
  uint32_t within;  // keys in that bin
};
constexpr int kWorkOffset = kExchangeBytes + sizeof(Tally);

class Ranker {
 public:
  KVSTORE_DEVICE Ranker(const Selection& selection, const RowHead& own)
      : selection_(selection),
        own_(own),
        sets_(selection, own.token, own.list),
        items_(Chooser(selection, own.token).indices() / selection.item_keys),
        scores_(selection.scores + grid_index() * selection.items),
        ranked_(selection.ranked + grid_index() * 2 * selection.most_ranked) {}

  /// Returns how many blocks the head asks for.
  KVSTORE_DEVICE int64_t run() const {
    uint64_t* found = ranked_ + selection_.most_ranked;
    int64_t count = gather(find_threshold(own_.room), found);
    for (int64_t i = thread_index(); i < count; i += thread_count()) {
      const uint64_t key = found[i];
      int rank = 0;
      for (int64_t other = 0; other < count; ++other) rank += found[other] > key ? 1 : 0;
      ranked_[rank] = key;
    }
    sync_threads();
    if (selection_.params.has_top_p()) count = ranks_for_mass(count);
    uint32_t* turns = selection_.turns + selection_.list_row(own_.token, own_.list) * selection_.items;
    for (int64_t rank = thread_index(); rank < count; rank += thread_count()) {
      atomic_min(turns + item_of(ranked_[rank]),
                 static_cast<uint32_t>(rank * selection_.list_heads + own_.head % selection_.list_heads));
    }
    return count;
  }

 private:
  KVSTORE_DEVICE static Tally& tally() { return *shared_at<Tally>(kExchangeBytes); }
  KVSTORE_DEVICE int open_keys(int64_t item) const { return sets_.open_keys(item, selection_.item_keys); }

  /// Calls `run(item, score)` for this thread's share of the items that may be chosen. Others may have no score.
  template <class Run>
  KVSTORE_DEVICE void for_candidates(Run run) const {
    for (int64_t item = thread_index(); item < items_; item += kRankThreads) {
      if (open_keys(item) > 0 && scores_[item] > -kInfinity) run(item, scores_[item]);
    }
  }

  /// A rank key that candidates with `wanted` open keys reach, or all of them, and not many more. Whichever head takes
  /// those, they spend the budget.
  KVSTORE_DEVICE uint64_t find_threshold(int64_t wanted) const {
    const int64_t most =
        wanted + wanted / 2 + selection_.item_keys;  // room to spare ends the search after a digit or two
    constexpr int kOwnBins = kBins / kRankThreads;
    auto* counts = shared_at<uint32_t>(kWorkOffset);
    uint32_t* own = counts + kBins - (thread_index() + 1) * kOwnBins;  // earlier threads have higher bins
    uint64_t threshold = 0;
    int64_t above = 0;  // open keys beyond the range of rank keys that is still searched
    int64_t within = items_ * selection_.item_keys;
    for (int shift = 64; above + within > most;) {
      const uint64_t known = shift == 64 ? 0 : ~uint64_t{0} << shift;
      shift = greater(shift - kDigitBits, 0);
      for (int bin = 0; bin < kOwnBins; ++bin) own[bin] = 0;
      sync_threads();
      for_candidates([&](int64_t item, float score) {
        const uint64_t key = rank_key(score, item);
        if ((key & known) == threshold) atomic_add(counts + ((key & ~known) >> shift), open_keys(item));
      });
      sync_threads();
      int64_t held = 0;
      for (int bin = 0; bin < kOwnBins; ++bin) held += own[bin];
      const RunningSum<int64_t> higher = running_sum(held);
      if (above + higher.total <= most) break;
      int64_t passed = above + higher.before;
      for (int bin = kOwnBins - 1; bin >= 0; passed += own[bin--]) {
        if (passed < wanted && passed + own[bin] >= wanted)
          tally() = {0, static_cast<uint32_t>(own + bin - counts), static_cast<uint32_t>(passed), own[bin]};
      }
      sync_threads();
      threshold |= uint64_t{tally().bin} << shift;
      above = tally().above;
      within = tally().within;
    }
    return threshold;
  }

  KVSTORE_DEVICE int64_t gather(uint64_t threshold, uint64_t* keys) const {
    if (thread_index() == 0) tally().gathered = 0;
    sync_threads();
    for_candidates([&](int64_t item, float score) {
      if (rank_key(score, item) >= threshold) keys[atomic_add(&tally().gathered, 1)] = rank_key(score, item);
    });
    sync_threads();
    return tally().gathered;
  }

  /// How many of the first `count` ranks it takes for the estimated mass to reach `top_p`.
  KVSTORE_DEVICE int64_t ranks_for_mass(int64_t count) const {
    const auto join = [](SoftmaxState a, SoftmaxState b) { return merged(a, b); };
    const SoftmaxState covered = selection_.masses[grid_index()];
    SoftmaxState open;
    for_candidates([&](int64_t item, float score) { open.merge({score, static_cast<float>(open_keys(item))}); });
    const SoftmaxState total = merged(covered, join_threads(open, join));
    double missing = selection_.params.top_p * total.sum - covered.sum * total.weight_of(covered);
    int64_t needed = 0;
    for (int64_t first = 0; first < count && !(missing <= 0.0); first += thread_count()) {
      const bool held = first + thread_index() < count;
      const int64_t item = held ? item_of(ranked_[first + thread_index()]) : 0;
      const auto mass = running_sum(held ? open_keys(item) * double{total.weight_of({scores_[item], 1.0f})} : 0.0);
      if (held && !(missing <= mass.before)) needed = first + thread_index() + 1;
      missing -= mass.total;
    }
    return join_threads(needed, [](int64_t a, int64_t b) { return greater(a, b); });
  }

  const Selection& selection_;
  RowHead own_;
  KeySets sets_;
  int64_t items_;
  float* scores_;
  uint64_t* ranked_;
};

__global__ void __launch_bounds__(kRankThreads) rank_kernel(const __grid_constant__ Selection selection) {
  const RowHead own(selection, grid_index());
  if (own.room <= 0) return;
  const int64_t count = Ranker(selection, own).run();
  if (thread_index() == 0) selection.ranked_counts[grid_index()] = static_cast<int32_t>(count);
}

}  // namespace

void rank_items(const Selection& selection) {
  launch(rank_kernel, selection.tokens * selection.params.q.heads(), kRankThreads, kWorkOffset + 4 * kBins, selection);
}

}  // namespace kvstore::cuda

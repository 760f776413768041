// Ranks one query head's items, in a thread block: a radix search for a threshold, then a sort of what lies above it.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

constexpr int kRankThreads = 512;
constexpr int kDigitBits = 12;
constexpr int kBins = 1 << kDigitBits;
/// Longer lists are sorted in global memory.
constexpr int64_t kMostSharedSorted = 8192;

/// Follows the exchange in shared memory. The rest holds a histogram, then the sorted keys, then decoded rows.
struct alignas(16) Tally {
  uint32_t gathered;
  uint32_t bin;     // that holds the last wanted item
  uint32_t above;   // items in higher bins
  uint32_t within;  // items in that bin
};
constexpr int kWorkOffset = kExchangeBytes + sizeof(Tally);

class Ranker {
 public:
  KVSTORE_DEVICE Ranker(const Selection& selection, int64_t token, int head)
      : selection_(selection),
        params_(selection.params),
        query_(selection, token),
        sets_(selection, token, head / selection.list_heads),
        row_(QueryRow::of(query_.sequence, static_cast<int>(token), head)),
        items_(query_.indices() / selection.item_keys),
        scores_(selection.scores + selection.head_row(token, head) * selection.items),
        ranked_(selection.ranked + selection.head_row(token, head) * selection.sort_capacity) {}

  /// Every item has an open key, so no head reaches further than `room` of them. Returns how many it asks for.
  KVSTORE_DEVICE int64_t run(int64_t room) const {
    const Scoring& scoring = params_.scoring;
    if (selection_.item_keys == 1 && (has_biases(scoring) || scoring.softcap != 0.0f || scoring.relative_keys))
      modify_estimates();
    uint64_t* sorted = selection_.sort_capacity <= kMostSharedSorted ? shared_at<uint64_t>(kWorkOffset) : ranked_;
    const int64_t gathered = gather(find_threshold(room), sorted);
    sort(sorted, gathered);
    int64_t count = lesser(gathered, room);
    for (int64_t rank = thread_index(); rank < count && sorted != ranked_; rank += thread_count())
      ranked_[rank] = sorted[rank];
    sync_threads();
    if (params_.top_p != 0.0f && params_.top_p < 1.0f) count = ranks_for_mass(count);
    const int list = row_.head / selection_.list_heads;
    uint32_t* turns = selection_.turns + selection_.list_row(query_.token, list) * selection_.items;
    for (int64_t rank = thread_index(); rank < count; rank += thread_count()) {
      atomic_min(turns + item_of(ranked_[rank]),
                 static_cast<uint32_t>(rank * selection_.list_heads + row_.head % selection_.list_heads));
    }
    return count;
  }

 private:
  KVSTORE_DEVICE static Tally& tally() { return *shared_at<Tally>(kExchangeBytes); }
  KVSTORE_DEVICE int open_keys(int64_t item) const { return sets_.open_keys(item, selection_.item_keys); }

  /// Calls `run(item, score)` for this thread's share of the items that may be chosen. Others may have no score.
  template <class Run>
  KVSTORE_DEVICE void for_candidates(Run run) const {
    if (selection_.item_keys > 1) {
      for (int64_t item = thread_index(); item < items_; item += kRankThreads) {
        if (open_keys(item) > 0 && scores_[item] > -kInfinity) run(item, scores_[item]);
      }
      return;
    }
    // Keys are many, so a thread has 64 bytes in flight and waits for no load before it starts the next.
    constexpr int kLoads = 4;
    for (int64_t first = 4 * thread_index(); first < items_; first += 4 * kLoads * kRankThreads) {
      FourFloats scores[kLoads] = {};
      uint32_t open[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int64_t item = first + 4 * i * kRankThreads;
        if (item >= items_) break;
        scores[i] = load<FourFloats>(scores_ + item);
        open[i] = sets_.open_word(item >> 5) >> (item & 31);
      }
#pragma unroll
      for (int i = 0; i < 4 * kLoads; ++i) {
        const float score = scores[i / 4].x[i % 4];
        if (((open[i / 4] >> (i % 4)) & 1) != 0 && score > -kInfinity)
          run(first + i / 4 * 4 * kRankThreads + i % 4, score);
      }
    }
  }

  KVSTORE_DEVICE float query_channel(int c) const {
    return channel_of(params_.q, params_.q.row(row_.token, row_.head), c);
  }

  /// The passes for the keys of `word` that `bits` holds, by a warp. Other lanes get -infinity.
  KVSTORE_DEVICE float modified(int64_t word, uint32_t bits, float score) const {
    const Scoring& scoring = params_.scoring;
    const bool held = ((bits >> lane_index()) & 1) != 0;
    const auto key =
        PlacedKey::of(query_.sequence, held ? static_cast<int>(query_.key_at(word * kLanes)) + lane_index() : -1);
    if (scoring.relative_keys)
      score += scoring.scale * relative_product(scoring, row_, key, [&](int c) { return query_channel(c); });
    return biased(query_.sequence, row_, key, capped(scoring, score));
  }

  KVSTORE_DEVICE void modify_estimates() const {
    for (int64_t word = warp_index(); word < query_.words(); word += warp_count()) {
      const uint32_t open = sets_.open_word(word);
      float& score = scores_[word * kLanes + lane_index()];
      if (open != 0) score = modified(word, open, score);
    }
    sync_threads();
  }

  /// A rank key that at least `wanted` candidates reach, or all of them, and no more than can be sorted.
  KVSTORE_DEVICE uint64_t find_threshold(int64_t wanted) const {
    constexpr int kOwnBins = kBins / kRankThreads;
    auto* counts = shared_at<uint32_t>(kWorkOffset);
    uint32_t* own = counts + kBins - (thread_index() + 1) * kOwnBins;  // earlier threads have higher bins
    uint64_t threshold = 0;
    int64_t above = 0;  // candidates beyond the range of keys that is still searched
    int64_t within = items_;
    for (int shift = 64; above + within > selection_.sort_capacity;) {
      const uint64_t known = shift == 64 ? 0 : ~uint64_t{0} << shift;
      shift = greater(shift - kDigitBits, 0);
      for (int bin = 0; bin < kOwnBins; ++bin) own[bin] = 0;
      sync_threads();
      for_candidates([&](int64_t item, float score) {
        const uint64_t key = rank_key(score, item);
        if ((key & known) == threshold) atomic_add(counts + ((key & ~known) >> shift), 1);
      });
      sync_threads();
      int64_t held = 0;
      for (int bin = 0; bin < kOwnBins; ++bin) held += own[bin];
      const RunningSum<int64_t> higher = running_sum(held);
      if (above + higher.total <= selection_.sort_capacity) break;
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

  /// A bitonic sort, the largest first.
  KVSTORE_DEVICE static void sort(uint64_t* keys, int64_t count) {
    uint32_t size = 1;
    while (size < count) size *= 2;
    for (int64_t i = count + thread_index(); i < size; i += thread_count()) keys[i] = 0;
    sync_threads();
    for (uint32_t half = 1; half < size; half *= 2) {
      for (uint32_t distance = half; distance > 0; distance /= 2) {
        for (uint32_t pair = thread_index(); pair < size / 2; pair += kRankThreads) {
          const uint32_t low = 2 * pair - (pair & (distance - 1));
          const uint64_t a = keys[low];
          const uint64_t b = keys[low + distance];
          if ((a < b) != ((low & (2 * half)) == 0)) continue;
          keys[low] = b;
          keys[low + distance] = a;
        }
        sync_threads();
      }
    }
  }

  /// Exact, as sink tokens often hold most of the mass and are what summaries describe worst.
  KVSTORE_DEVICE SoftmaxState mass_of_taken() const {
    const StoredHead stored = query_.keys_of(row_.head);
    float* x = shared_at<float>(kWorkOffset) + warp_index() * stored.pool.layout.padded_channels();
    SoftmaxState mass;
    for (int64_t word = warp_index(); word < query_.words(); word += warp_count()) {
      const uint32_t taken = sets_.taken[word];
      if (taken == 0) continue;
      float own = 0.0f;
      for (uint32_t left = taken; left != 0; left &= left - 1) {
        decode_into(stored.pool, locate(stored, query_.key_at(word * kLanes) + lowest_bit(left)), Basis::kPlain, x);
        float sum = 0.0f;
        for (int c = lane_index(); c < stored.pool.channels; c += kLanes) sum = fmaf(query_channel(c), x[c], sum);
        sum = sum_of_lanes(sum);
        if (lane_index() == lowest_bit(left)) own = sum * params_.scoring.scale;
      }
      mass.merge({modified(word, taken, own), 1.0f});
    }
    return mass;
  }

  /// How many of the first `count` ranks it takes for the estimated mass to reach `top_p`.
  KVSTORE_DEVICE int64_t ranks_for_mass(int64_t count) const {
    const auto join = [](SoftmaxState a, SoftmaxState b) { return merged(a, b); };
    const SoftmaxState covered = join_threads(mass_of_taken(), join);
    SoftmaxState open;
    for_candidates([&](int64_t item, float score) { open.merge({score, static_cast<float>(open_keys(item))}); });
    const SoftmaxState total = merged(covered, join_threads(open, join));
    double missing = params_.top_p * total.sum - covered.sum * total.weight_of(covered);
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
  const SelectParams& params_;
  Chooser query_;
  KeySets sets_;
  QueryRow row_;
  int64_t items_;
  float* scores_;
  uint64_t* ranked_;
};

__global__ void __launch_bounds__(kRankThreads) rank_kernel(const __grid_constant__ Selection selection) {
  const int64_t token = selection.first_token + grid_index() / selection.params.q.heads();
  const auto head = static_cast<int>(grid_index() % selection.params.q.heads());
  const int64_t room = selection.rooms[selection.list_row(token, head / selection.list_heads)];
  if (room <= 0) return;
  const int64_t count = Ranker(selection, token, head).run(room);
  if (thread_index() == 0) selection.ranked_counts[grid_index()] = static_cast<int32_t>(count);
}

}  // namespace

void rank_items(const Selection& selection) {
  const int64_t sorted_bytes = selection.sort_capacity <= kMostSharedSorted ? 8 * selection.sort_capacity : 0;
  const int row_bytes = kRankThreads / kLanes * 4 * selection.params.k_pool.layout.padded_channels();
  launch(rank_kernel, selection.tokens * selection.params.q.heads(), kRankThreads,
         kWorkOffset + greater(greater(4 * kBins, row_bytes), static_cast<int>(sorted_bytes)), selection);
}

}  // namespace kvstore::cuda

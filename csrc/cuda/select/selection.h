// What the kernels of `select` share. They make the choice of cpu/select/select.h with no sequential loop and no sort.
// A list's heads take turns at asking for their best *items*: keys under `sketch`, and otherwise blocks.
//
//   open.cu    finds the allowed keys of each list, and takes the sink, local, reused and preselected ones
//   heads.cu   scores exactly what each head needs beforehand
//   score.cu   estimates a score for each query head and item
//   sift.cu    for keys, which are many: histograms of scores give ranks, and one of turns ends the budget
//   floors.cu  under `compensate`: what turns need to follow shares, and afterwards the mass that was skipped
//   rank.cu    for blocks: finds each head's few best, and counts their ranks
//   choose.cu  takes those in the order of their turns until the budget is spent, and writes the list
//
// The commonest step has shorter kernels of its own, in plain.h.
//
// Keys are counted by their *index* in the block table's row, which leaves out released blocks.
#pragma once

#include "cuda/select/shares.h"

namespace kvstore::cuda {

// What a list has in place of room in its budget. A refused list is filled with its code, which `attend` refuses too.
constexpr int32_t kSkipped = -1;
constexpr int32_t kRefused = -2;

/// More takes larger batches at once. This much holds 19 queries of 32 heads over 131,072 keys.
constexpr int64_t kSelectWorkspaceBytes = int64_t{256} << 20;
/// Each of the thread blocks that share a list reads the counts of all the others, so they must be few.
constexpr int64_t kMostSpans = 32;

/// A key's score is kept as one of this many bins, by its distance from its head's origin. Bin 0 is for no score.
/// The others are 0.8% of that distance wide, and no less than 0.0005.
constexpr int kScoreBins = 4096;
constexpr float kEvenlyBinned = 0.0625f;
/// The steps in which a list's keys are told apart by their turns.
constexpr int kTurns = 512;

KVSTORE_DEVICE uint32_t bin_of(float distance) {
  const uint32_t size = lesser((bits_of(magnitude(distance) + kEvenlyBinned) - bits_of(kEvenlyBinned)) >> 16, 2046u);
  return distance >= 0.0f ? kScoreBins / 2 + size : distance > -kInfinity ? kScoreBins / 2 - 1 - size : 0;
}

KVSTORE_DEVICE float middle_of(int bin) {
  const auto size = static_cast<uint32_t>(bin >= kScoreBins / 2 ? bin - kScoreBins / 2 : kScoreBins / 2 - 1 - bin);
  const float distance = float_of(bits_of(kEvenlyBinned) + (size << 16) + 0x8000u) - kEvenlyBinned;
  return bin >= kScoreBins / 2 ? distance : -distance;
}

/// A wide bin is cut to the part that its mass is taken from, or its keys' shares would add up to far more than that.
KVSTORE_DEVICE BinEdges edges_of(int bin) {
  const auto edge = [](int from_zero) {
    const auto size = static_cast<uint32_t>(greater(from_zero, -from_zero));
    const float distance = float_of(bits_of(kEvenlyBinned) + (size << 16)) - kEvenlyBinned;
    return from_zero >= 0 ? distance : -distance;
  };
  const float low = edge(bin - kScoreBins / 2);
  return {low, fminf(edge(bin + 1 - kScoreBins / 2), low + 0.5f)};
}

/// Of one head that chooses by shares.
struct HeadMerits {
  float offset;
  MeritRange range;
};

struct SelectRule {
  SelectParams params;

  KVSTORE_DEVICE bool bad_step() const { return bad_buckets(params.scoring); }

  KVSTORE_DEVICE bool bad_sequence(int64_t seq, Share share) const {
    const Paging& paging = params.paging;
    const KeyRange modes{0, static_cast<int64_t>(SelectMode::kReuse) + (params.reused ? 1 : 0)};
    for (int64_t token = paging.token_starts(seq) + int64_t{share.first}; token < paging.token_starts(seq + 1);
         token += share.step) {
      if (!modes.holds(static_cast<int64_t>(params.mode(token)))) return true;
    }
    return bad_scoring(params, seq, share) || bad_visible_blocks(params, seq, share);
  }
};

/// Work on some of a step's tokens, from `first_token` on. Workspaces are indexed from that one.
struct Selection {
  SelectParams params;
  Verdicts verdicts;
  int64_t first_token = 0;
  int64_t tokens = 0;
  int lists = 0;
  int list_heads = 0;
  int item_keys = 0;
  int64_t words = 0;               // of a set of keys
  int64_t items = 0;               // of a table's row
  uint32_t* sets = nullptr;        // [tokens, lists, 3, words]
  int32_t* rooms = nullptr;        // [tokens, lists]: keys left to retrieve
  uint32_t* turns = nullptr;       // [tokens, lists, items]: the first at which any head asks for the item
  SoftmaxState* masses = nullptr;  // [tokens, heads], if `weighs`: of the keys that were taken without a score
  // For keys:
  int spans = 0;                    // thread blocks that share a list
  float* origins = nullptr;         // [tokens, heads]
  uint16_t* bins = nullptr;         // [tokens, heads, items]
  uint32_t* bin_counts = nullptr;   // [tokens, heads, kScoreBins]
  uint32_t* turn_counts = nullptr;  // [tokens, lists, spans, kTurns]
  HeadMerits* merits = nullptr;     // [tokens, heads], if `pools_shares`
  float scale_factor = 1.0f;        // of the keys' scales
  // For blocks:
  int64_t most_ranked = 0;
  float* scores = nullptr;           // [tokens, heads, items]
  uint64_t* ranked = nullptr;        // [tokens, heads, 2, most_ranked]: `rank_key`s in order, and as they were found
  int32_t* ranked_counts = nullptr;  // [tokens, heads]

  KVSTORE_INLINE bool of_keys() const { return item_keys == 1; }
  /// One head's shares are in the order of its ranks.
  KVSTORE_INLINE bool pools_shares() const { return params.by_share() && list_heads > 1; }
  KVSTORE_INLINE bool weighs() const { return params.has_top_p() || pools_shares(); }
  KVSTORE_DEVICE int64_t list_row(int64_t token, int list) const { return (token - first_token) * lists + list; }
  KVSTORE_DEVICE int64_t head_row(int64_t token, int head) const {
    return (token - first_token) * params.q.heads() + head;
  }
};

namespace plain {
/// False, with nothing done, for a call that is not plain: see plain.h.
bool select(const SelectParams& params);
}  // namespace plain

void open_lists(const Selection& selection);
void start_heads(const Selection& selection);
void score_items(const Selection& selection);
void count_bins(const Selection& selection);
void find_merits(const Selection& selection);
void sift_keys(const Selection& selection);
void set_floors(const Selection& selection);
void rank_items(const Selection& selection);
void choose_keys(const Selection& selection);

/// Never 0. Higher scores, and among equals later items, have larger keys. Adding zero joins the two zeros.
KVSTORE_DEVICE uint64_t rank_key(float score, int64_t item) {
  const uint32_t bits = bits_of(score + 0.0f);
  return uint64_t{(bits >> 31) != 0 ? ~bits : bits | 0x80000000u} << 32 | static_cast<uint32_t>(item);
}
KVSTORE_DEVICE int64_t item_of(uint64_t key) { return static_cast<uint32_t>(key); }

/// One query, of a sequence that has passed its check.
struct Chooser {
  const Selection& selection;
  Sequence sequence;
  int64_t token;
  int64_t place;
  KeyRange released;
  int64_t limit;  // later keys are not looked at, so a choice is the same whenever it is made

  KVSTORE_DEVICE Chooser(const Selection& all, int64_t query)
      : selection(all),
        sequence(all.params.scoring, all.params.paging, sequence_of(all.params.paging, query)),
        token(query),
        place(sequence.query_place(query)),
        released(all.params.paging.released_keys(sequence.index)),
        limit(greater<int64_t>(sequence.keys_to_read(place, place).recent.end, 0)) {}

  KVSTORE_DEVICE int64_t key_at(int64_t index) const {
    return index < released.begin ? index : index + released.size();
  }
  KVSTORE_DEVICE int64_t index_of(int64_t key) const {
    return key <= released.begin ? key : greater(key - released.size(), released.begin);
  }

  /// The indices in use: whole blocks up to the limit.
  KVSTORE_DEVICE int64_t indices() const { return round_up(index_of(limit), selection.params.paging.block_size); }
  KVSTORE_DEVICE int64_t words() const { return indices() / kLanes; }
  KVSTORE_DEVICE StoredHead keys_of(int head) const {
    return {selection.params.k_pool, selection.params.paging, sequence.index, head / selection.params.group()};
  }
};

/// Where the budget ends, for one of the thread blocks that share a list of keys.
struct Cut {
  int last_turn = 0;  // of whose keys the earliest are left out
  int left_out = 0;   // of those, from here on
  int place = 0;      // in the list, of the next key
  int size = 0;       // of the list

  /// Writes the next keys. Each thread has bits for some from its `first_key` on: those of sooner turns, and those of
  /// the last one. All threads call it.
  KVSTORE_DEVICE void write(uint32_t sure, uint32_t tied, int64_t first_key, int32_t* list) {
    const RunningSum<int> both = running_sum(count_bits(sure) | count_bits(tied) << 16);
    const auto kept = [&](int counts) { return (counts & 0xffff) + greater((counts >> 16) - left_out, 0); };
    for (int ties = both.before >> 16; ties < left_out && tied != 0; ++ties) tied &= tied - 1;
    int at = place + kept(both.before);
    for (uint32_t left = sure | tied; left != 0; left &= left - 1)
      list[at++] = static_cast<int32_t>(first_key + lowest_bit(left));
    place += kept(both.total);
    left_out = greater(left_out - (both.total >> 16), 0);
  }
};

/// The query head of a row of the workspaces.
struct RowHead {
  int64_t token;
  int head;
  int list;
  int64_t room;

  KVSTORE_DEVICE RowHead(const Selection& selection, int64_t row)
      : token(selection.first_token + row / selection.params.q.heads()),
        head(static_cast<int>(row % selection.params.q.heads())),
        list(head / selection.list_heads),
        room(selection.rooms[selection.list_row(token, list)]) {}
};

/// One list's sets of indices. A key is *open* if it is allowed and not yet taken.
struct KeySets {
  uint32_t* allowed;
  uint32_t* taken;
  uint32_t* fixed;  // the sink and local tokens

  KVSTORE_DEVICE KeySets(const Selection& selection, int64_t token, int list)
      : allowed(selection.sets + 3 * selection.words * selection.list_row(token, list)),
        taken(allowed + selection.words),
        fixed(taken + selection.words) {}

  KVSTORE_DEVICE uint32_t open_word(int64_t word) const { return allowed[word] & ~taken[word]; }

  /// Of the `item`th run of `keys` indices: one, or whole words.
  KVSTORE_DEVICE int open_keys(int64_t item, int keys) const {
    if (keys == 1) return static_cast<int>(open_word(item >> 5) >> (item & 31)) & 1;
    int count = 0;
    for (int word = 0; word < keys / kLanes; ++word) count += count_bits(open_word(item * (keys / kLanes) + word));
    return count;
  }

  KVSTORE_DEVICE void take(int64_t item, int keys) const {
    if (keys == 1) return atomic_or(taken + (item >> 5), 1u << (item & 31));
    for (int64_t word = item * (keys / kLanes); word < (item + 1) * (keys / kLanes); ++word)
      taken[word] = allowed[word];
  }

  /// Takes `item_at(0)`, `item_at(1)` and so on, passing over negative ones, until one's open keys exceed the room.
  /// Returns the room left, which is negative after that. All threads call it.
  template <class ItemAt>
  KVSTORE_DEVICE int64_t take_in_order(int64_t count, int keys, int64_t room, ItemAt item_at) const {
    for (int64_t first = 0; first < count && room > 0; first += thread_count()) {
      const int64_t item = first + thread_index() < count ? item_at(first + thread_index()) : -1;
      const int cost = item >= 0 ? open_keys(item, keys) : 0;
      const RunningSum<int> spent = running_sum(cost);
      if (cost > 0 && spent.before + cost <= room) take(item, keys);
      room -= spent.total;
      sync_threads();
    }
    return room;
  }
};

}  // namespace kvstore::cuda

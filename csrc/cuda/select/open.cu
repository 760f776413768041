// Starts each list, in a thread block: the keys that it may hold, and those that it takes without a score.
#include "cuda/select/selection.h"

namespace kvstore::cuda {
namespace {

constexpr int kOpenThreads = 256;

class Opener {
 public:
  KVSTORE_DEVICE Opener(const Selection& selection, int64_t token, int list)
      : selection_(selection),
        params_(selection.params),
        query_(selection, token),
        sets_(selection, token, list),
        list_(list),
        turns_(selection.turns + selection.list_row(token, list) * selection.items) {}

  /// Returns how many keys are left to retrieve.
  KVSTORE_DEVICE int64_t run() const {
    const int64_t allowed = find_allowed();
    const int64_t budget = params_.budget_at(query_.place);
    int64_t room = take_fixed(budget);
    for (int64_t word = thread_index(); word < query_.words(); word += thread_count()) {
      sets_.fixed[word] = sets_.taken[word];
      if (allowed <= budget) sets_.taken[word] = sets_.allowed[word];
    }
    if (allowed <= budget) return 0;
    sync_threads();
    if (params_.mode(query_.token) == SelectMode::kReuse) {
      take_keys(params_.reused.size[2], room, [&](int64_t i) { return params_.reused(query_.token, list_, i); });
      return 0;
    }
    if (params_.preselect > 0 && params_.importance) room = preselect(room);
    const int64_t items = selection_.of_keys() ? 0 : query_.indices() / selection_.item_keys;
    for (int64_t item = thread_index(); item < items; item += thread_count()) turns_[item] = UINT32_MAX;
    return greater<int64_t>(room, 0);
  }

 private:
  /// Whether any of the list's heads sees the key.
  KVSTORE_DEVICE bool allows(const QueryRow& row, int64_t key) const {
    const Scoring& scoring = params_.scoring;
    if (key >= query_.limit || !row.sees(static_cast<int>(query_.sequence.key_place(key))) ||
        query_.sequence.tree_hides(query_.token, key)) {
      return false;
    }
    bool seen = !scoring.mask;
    for (int h = 0; h < lesser(selection_.list_heads, scoring.mask.heads()) && !seen; ++h)
      seen = scoring.mask_term(query_.token, list_ * selection_.list_heads + h, key) != -kInfinity;
    return seen;
  }

  /// Returns how many there are.
  KVSTORE_DEVICE int64_t find_allowed() const {
    const QueryRow row = QueryRow::of(query_.sequence, static_cast<int>(query_.token), 0);
    int64_t count = 0;
    const auto set = [&](int64_t word, uint32_t bits) {
      sets_.allowed[word] = bits;
      sets_.taken[word] = 0;
      count += count_bits(bits);
    };
    if (params_.scoring.mask || params_.scoring.tree_mask) {
      for (int64_t word = warp_index(); word < query_.words(); word += warp_count()) {
        const uint32_t bits = ballot(allows(row, query_.key_at(word * kLanes + lane_index())));
        if (lane_index() == 0) set(word, bits);
      }
    } else {
      for (int64_t word = thread_index(); word < query_.words(); word += thread_count()) {
        const auto first = static_cast<int>(query_.key_at(word * kLanes));
        set(word, row.sinks.bits(first) | row.recent.bits(first));
      }
    }
    return join_threads(count, [](int64_t a, int64_t b) { return a + b; });
  }

  template <class KeyAt>
  KVSTORE_DEVICE int64_t take_keys(int64_t count, int64_t room, KeyAt key_at) const {
    return sets_.take_in_order(count, 1, room, [&](int64_t i) {
      const int64_t key = key_at(i);
      return key >= 0 && key < query_.limit && !query_.released.holds(key) ? query_.index_of(key) : -1;
    });
  }

  /// The local tokens, the nearest first, and then the sink tokens.
  KVSTORE_DEVICE int64_t take_fixed(int64_t room) const {
    const KeyRange local{greater<int64_t>(query_.place - params_.local_tokens + 1, 0), query_.place + 1};
    const int64_t end = params_.scoring.tree_mask ? query_.sequence.length : local.end;
    room = take_keys(end - local.begin, room,
                     [&](int64_t i) { return local.holds(query_.sequence.key_place(end - 1 - i)) ? end - 1 - i : -1; });
    return take_keys(lesser(params_.sink_tokens, query_.limit), room, [](int64_t key) { return key; });
  }

  KVSTORE_DEVICE float importance_of_block(int64_t block) const {
    const int64_t first = query_.key_at(block * params_.paging.block_size);
    const int64_t end = lesser(lesser(first + params_.paging.block_size, query_.limit), params_.importance.size[1]);
    const int first_head = list_ * selection_.list_heads;
    float sum = 0.0f;
    for (int head = first_head; head < first_head + selection_.list_heads; head += params_.group()) {
      for (int64_t key = first; key < end; ++key)
        sum += params_.importance(query_.sequence.index, key, head / params_.group());
    }
    return sum;
  }

  /// Few blocks are preselected, so each is found by a search for the best that is left. Until the turns are needed,
  /// their memory holds each block's importance, which only one thread touches.
  KVSTORE_DEVICE int64_t preselect(int64_t room) const {
    const auto keys = static_cast<int>(params_.paging.block_size);
    const int64_t blocks = query_.indices() / keys;
    for (int64_t block = thread_index(); block < blocks; block += thread_count())
      turns_[block] = bits_of(sets_.open_keys(block, keys) > 0 ? importance_of_block(block) : 0.0f);
    uint64_t ceiling = UINT64_MAX;
    for (int64_t rank = 0; rank < params_.preselect; ++rank) {
      uint64_t best = 0;
      for (int64_t block = thread_index(); block < blocks; block += thread_count()) {
        const float importance = float_of(turns_[block]);
        if (importance > 0.0f && rank_key(importance, block) < ceiling)
          best = greater(best, rank_key(importance, block));
      }
      ceiling = join_threads(best, [](uint64_t a, uint64_t b) { return greater(a, b); });
      if (ceiling == 0) break;
      const int64_t left = sets_.take_in_order(1, keys, room, [&](int64_t) { return item_of(ceiling); });
      if (left < 0 || left == room) break;
      room = left;
    }
    return room;
  }

  const Selection& selection_;
  const SelectParams& params_;
  Chooser query_;
  KeySets sets_;
  int list_;
  uint32_t* turns_;
};

KVSTORE_DEVICE int64_t open_list(const Selection& selection, int64_t token, int list) {
  if (!selection.verdicts.step_passed()) return kRefused;
  const int64_t seq = sequence_of(selection.params.paging, token);
  if (seq < 0) return kSkipped;
  if (!selection.verdicts.passed(seq)) return kRefused;
  return selection.params.mode(token) == SelectMode::kSkip ? kSkipped : Opener(selection, token, list).run();
}

__global__ void __launch_bounds__(kOpenThreads) open_kernel(const __grid_constant__ Selection selection) {
  const int64_t room = open_list(selection, selection.first_token + grid_index() / selection.lists,
                                 static_cast<int>(grid_index() % selection.lists));
  if (thread_index() == 0) selection.rooms[grid_index()] = static_cast<int32_t>(room);
}

}  // namespace

void open_lists(const Selection& selection) {
  launch(open_kernel, selection.tokens * selection.lists, kOpenThreads, kExchangeBytes, selection);
}

}  // namespace kvstore::cuda

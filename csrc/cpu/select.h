// Chooses the keys that a sparse query reads: sink and local tokens, preselected blocks, then the best of each
// query head in turn. Pooling the heads' scores instead would let one head take the whole budget.
#pragma once

#include "cpu/attend.h"
#include "cpu/candidates.h"

namespace kvstore::cpu {
namespace {

/// One list of keys, for one token and the heads that share the list.
class Choice {
 public:
  Choice(const SelectParams& params, int64_t seq, int64_t token, int list)
      : params_(params),
        sequence_(params.scoring, params.paging, seq),
        token_(token),
        list_(list),
        heads_(params.q.heads() / static_cast<int>(params.chosen.size[1])),
        place_(sequence_.query_place(token)),
        readable_(sequence_.keys_to_read(place_, place_)),
        limit_(greater<int64_t>(readable_.recent.end, 0)),
        budget_(params.budget_at(place_)),
        allowed_(sequence_.length),
        taken_(sequence_.length) {}

  void run(int threads) {
    find_allowed();
    take_fixed();
    if (allowed_.size() <= budget_) {
      taken_ = allowed_;
    } else if (params_.mode(token_) == SelectMode::kReuse) {
      for (int64_t i = 0; i < params_.reused.size[2] && taken_.size() < budget_; ++i) {
        const int64_t key = params_.reused(token_, list_, i);
        if (key >= 0 && key < sequence_.length && allowed_.holds(key)) taken_.add(key);
      }
    } else {
      preselect();
      retrieve(threads);
    }
    if (params_.retrieved_only) {
      for (const int32_t key : fixed_) taken_.remove(key);
    }
    taken_.write(&params_.chosen(token_, list_, 0), params_.chosen.size[2]);
  }

 private:
  /// Keys that one task scans. Fewer share one KV head among more threads; more amortize the set-up.
  static constexpr int64_t kSpanKeys = 32768;

  bool by_blocks() const { return params_.summaries.selector != Selector::kSketch; }
  KeyRange block_keys(int64_t block) const {
    return {block * params_.paging.block_size, lesser((block + 1) * params_.paging.block_size, limit_)};
  }
  OpenKeys open() const { return {allowed_, taken_}; }

  /// The heads of this list are cut into parts that read one KV head each.
  int part_heads() const { return lesser(heads_, params_.group()); }
  int parts() const { return heads_ / part_heads(); }
  QueryBlock part(int64_t index) const {
    const int first_head = list_ * heads_ + static_cast<int>(index) * part_heads();
    return {sequence_.index, token_, 1, first_head / params_.group(), first_head, part_heads()};
  }

  /// A key is allowed if any of the heads sees it.
  void find_allowed() {
    const Scoring& scoring = params_.scoring;
    const VisibleKeys places = sequence_.visible_places(place_, place_);
    for (const KeyRange range : {readable_.sinks, readable_.recent}) {
      allowed_.add(range);
      const int64_t checked_from = scoring.mask ? 0 : scoring.tree_mask ? sequence_.first_new_key() : range.end;
      for (int64_t key = greater(range.begin, checked_from); key < range.end; ++key) {
        bool seen = !scoring.mask;
        for (int h = 0; h < lesser(heads_, scoring.mask.heads()) && !seen; ++h)
          seen = scoring.mask_term(token_, list_ * heads_ + h, key) != -kInfinity;
        if (!seen || sequence_.tree_hides(token_, key) || !places.holds(sequence_.key_place(key))) allowed_.remove(key);
      }
    }
  }

  /// Takes the sink and local tokens, the nearest first.
  void take_fixed() {
    const auto take = [&](int64_t key) {
      if (!allowed_.holds(key) || taken_.holds(key) || taken_.size() >= budget_) return;
      taken_.add(key);
      fixed_.push_back(static_cast<int32_t>(key));
    };
    const KeyRange local{greater<int64_t>(place_ - params_.local_tokens + 1, 0), place_ + 1};
    for (int64_t key = (params_.scoring.tree_mask ? sequence_.length : local.end) - 1; key >= local.begin; --key) {
      if (local.holds(sequence_.key_place(key))) take(key);
    }
    for (int64_t key = 0; key < lesser(params_.sink_tokens, limit_); ++key) take(key);
  }

  /// False if its open keys exceed the budget.
  bool take_block(int64_t block) {
    const KeyRange keys = block_keys(block);
    if (taken_.size() + open().count(keys) > budget_) return false;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (allowed_.holds(key)) taken_.add(key);
    }
    return true;
  }

  void preselect() {
    if (params_.preselect == 0 || !params_.importance) return;
    std::vector<Candidate> blocks;
    for (int64_t block = 0; block * params_.paging.block_size < lesser(limit_, params_.importance.size[1]); ++block) {
      const KeyRange keys = block_keys(block);
      float sum = 0.0f;
      for (int index = 0; index < parts(); ++index) {
        const int kv_head = part(index).kv_head;
        for (int64_t key = keys.begin; key < lesser(keys.end, params_.importance.size[1]); ++key)
          sum += params_.importance(sequence_.index, key, kv_head);
      }
      if (sum > 0.0f && open().count(keys) > 0) blocks.push_back({sum, static_cast<int32_t>(block)});
    }
    sort_candidates(blocks);
    for (int64_t rank = 0; rank < lesser<int64_t>(params_.preselect, std::ssize(blocks)); ++rank) {
      if (!take_block(blocks[blocks.size() - 1 - rank].item)) break;
    }
  }

  void retrieve(int threads) {
    const int64_t room = budget_ - taken_.size();
    if (room <= 0) return;
    // A head alone fills the room itself, and heads that share it rarely agree on more than this. Keeping too few
    // costs a second scan, and never changes the result.
    int64_t wanted = heads_ == 1 ? room * 3 / 2 : room * 3 / 4;
    const std::vector<SoftmaxState> covered =
        params_.top_p != 0.0f ? mass_of_taken() : std::vector<SoftmaxState>(heads_);
    const KeySet before = taken_;
    for (;; wanted = 4 * wanted + 1) {
      std::vector<float> thresholds(heads_, -kInfinity);
      if (take_turns(find_candidates(wanted, thresholds, threads), thresholds, covered)) return;
      taken_ = before;
    }
  }

  /// Each head's candidates, the best last.
  std::vector<Found> find_candidates(int64_t wanted, std::vector<float>& thresholds, int threads) const {
    const int64_t first = readable_.sinks.size() > 0 ? readable_.sinks.begin : readable_.recent.begin;
    const KeyRange all{first - first % kRunTokens, limit_};
    const int64_t spans = ceil_div(all.size(), kSpanKeys);
    std::vector<std::optional<KeyScan>> scans(by_blocks() ? 0 : parts());
    parallel_for(std::ssize(scans), threads, [&](int64_t index) {
      scans[index]
          .emplace(params_, part(index), open(), limit_)
          .estimate_thresholds(all, allowed_.size() - taken_.size(), wanted, &thresholds[index * part_heads()]);
    });
    std::vector<Found> found(spans * heads_);
    parallel_for(spans * parts(), threads, [&](int64_t task) {
      const int64_t index = task % parts();
      const KeyRange span =
          all.overlap({all.begin + task / parts() * kSpanKeys, all.begin + (task / parts() + 1) * kSpanKeys});
      Found* out = &found[task * part_heads()];
      if (by_blocks()) return scan_blocks(params_, part(index), open(), span, limit_, out);
      for (int h = 0; h < part_heads(); ++h) out[h].candidates.reserve(lesser(2 * wanted / spans, span.size()));
      scans[index]->scan(span, &thresholds[index * part_heads()], out);
    });
    parallel_for(heads_, threads, [&](int64_t head) {
      for (int64_t span = 1; span < spans; ++span) {
        const Found& more = found[span * heads_ + head];
        found[head].candidates.insert(found[head].candidates.end(), more.candidates.begin(), more.candidates.end());
        found[head].mass.merge(more.mass);
      }
      sort_candidates(found[head].candidates);
    });
    found.resize(heads_);
    return found;
  }

  /// False if a head ran out of candidates that its threshold had cut short.
  bool take_turns(const std::vector<Found>& found, const std::vector<float>& thresholds,
                  const std::vector<SoftmaxState>& covered) {
    const bool by_mass = params_.top_p != 0.0f && params_.top_p < 1.0f;
    const std::optional<KeySet> before = by_mass && by_blocks() ? std::optional(taken_) : std::nullopt;
    std::vector<SoftmaxState> totals = covered;
    std::vector<double> missing(heads_, 1.0);  // the mass that a head still wants
    for (int head = 0; head < heads_ && by_mass; ++head) {
      totals[head].merge(found[head].mass);
      missing[head] = params_.top_p * totals[head].sum - covered[head].sum * totals[head].weight_of(covered[head]);
    }
    for (size_t rank = 0;; ++rank) {
      bool any = false;
      for (int head = 0; head < heads_; ++head) {
        const std::vector<Candidate>& candidates = found[head].candidates;
        if (taken_.size() >= budget_) return true;
        if (missing[head] <= 0.0) continue;
        if (rank >= candidates.size() && thresholds[head] != -kInfinity) return false;
        if (rank >= candidates.size()) continue;
        const Candidate best = candidates[candidates.size() - 1 - rank];
        if (!by_blocks()) {
          taken_.add(best.item);
        } else if (!take_block(best.item)) {
          return true;
        }
        if (by_mass) {
          const int64_t count = before ? allowed_.count_without(*before, block_keys(best.item)) : 1;
          missing[head] -= static_cast<double>(count) * totals[head].weight_of({best.score, 1.0f});
        }
        any = true;
      }
      if (!any) return true;
    }
  }

  /// Exact, as sink tokens often hold most of the mass and are what summaries describe worst.
  std::vector<SoftmaxState> mass_of_taken() const {
    std::vector<int32_t> keys(taken_.size());
    taken_.write(keys.data(), taken_.size());
    std::vector<SoftmaxState> states;
    for (int index = 0; index < parts(); ++index) {
      const Queries queries(params_, part(index));
      Passes passes(queries);
      OnlineSoftmax softmax(queries.rows);
      for_scored_tiles(queries, {{}, keys.data(), 1, {0, taken_.size()}}, passes, false, nullptr,
                       [&](const Tile&, int, float* scores, Lookahead&) {
                         for (int row = 0; row < queries.rows; ++row)
                           softmax.fold(row, scores + row * kTile, nullptr, 0);
                       });
      for (int row = 0; row < queries.rows; ++row) states.push_back(softmax.state(row));
    }
    return states;
  }

  const SelectParams& params_;
  Sequence sequence_;
  int64_t token_;
  int list_;
  int heads_;
  int64_t place_;
  VisibleKeys readable_;
  int64_t limit_;  // later keys are not looked at, so a choice is the same whenever it is made
  int64_t budget_;
  KeySet allowed_;
  KeySet taken_;
  std::vector<int32_t> fixed_;  // the sink and local tokens
};

inline void select(const SelectParams& params) {
  const int64_t lists = params.chosen.size[1];
  const int64_t width = params.chosen.size[2];
  if (width == 0) return;
  std::vector<std::pair<int64_t, int64_t>> queries;  // sequence and token
  for (int64_t seq = 0, token = 0; token < params.q.tokens(); ++token) {
    while (seq < params.paging.batch() && token >= params.paging.token_starts(seq + 1)) ++seq;
    if (seq < params.paging.batch() && params.mode(token) != SelectMode::kSkip) {
      queries.emplace_back(seq, token);
    } else {
      std::fill_n(&params.chosen(token, 0, 0), lists * width, -1);
    }
  }
  // Threads share the choices if there are enough of them, and otherwise each choice's scan.
  const int64_t choices = std::ssize(queries) * lists;
  const int threads = thread_count();
  const bool enough = choices >= 4 * threads || choices % threads == 0;
  parallel_for(choices, enough ? threads : 1, [&](int64_t index) {
    const auto [seq, token] = queries[index / lists];
    Choice(params, seq, token, static_cast<int>(index % lists)).run(enough ? 1 : threads);
  });
}

}  // namespace
}  // namespace kvstore::cpu

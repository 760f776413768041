// Chooses the keys that a sparse query reads: sink and local tokens, preselected blocks, then those with the
// largest estimated share of any head's attention. Without `compensate` there are no shares, and heads take turns at
// their best: pooling their bare scores would let one head take the whole budget.
#pragma once

#include "cpu/attend/scored_tiles.h"
#include "cpu/attend/softmax.h"
#include "cpu/select/scans.h"
#include "cpu/select/shares.h"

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

  /// Takes all that needs no scores, and readies the scans if there is room for more.
  void prepare() {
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
      const int64_t room = budget_ - taken_.size();
      if (room > 0) make_scans(params_.scale_factor());
      // A head alone fills the room itself, and by shares any one may. Heads that take turns rarely agree on more than
      // this. Keeping too few costs a second scan.
      want(room * (heads_ == 1 ? 6 : params_.by_share() ? 5 : 3) / 4);
    }
  }

  /// Adds its scans to those that will be run together.
  void list_scans(Scans& scans) {
    first_scan_ = scans.size();
    for (const auto& scan : scans_) scans.push_back(scan.get());
  }

  /// The same for all of a token's lists.
  KeyRange scanned_keys() const {
    const int64_t first = readable_.sinks.size() > 0 ? readable_.sinks.begin : readable_.recent.begin;
    return {first - first % kRunTokens, limit_};
  }

  /// `found` is [spans, `scans`], from running them.
  void finish(const std::vector<Found>& found, size_t scans) {
    if (!scans_.empty()) {
      adopt(found, scans);
      retrieve();
      if (params_.floors) spread_skipped();
      shares_.clear();  // the next list can use their memory
    }
    if (params_.floors && list_ == 0) params_.floors.set_range(token_, params_.floored_keys(sequence_, place_));
    if (params_.retrieved_only) {
      for (const int32_t key : fixed_) taken_.remove(key);
    }
    taken_.write(&params_.chosen(token_, list_, 0), params_.chosen.size[2]);
  }

 private:
  bool by_mass() const { return params_.top_p != 0.0f && params_.top_p < 1.0f; }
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
    Candidates blocks;
    for (int64_t block = 0; block * params_.paging.block_size < lesser(limit_, params_.importance.size[1]); ++block) {
      const KeyRange keys = block_keys(block);
      float sum = 0.0f;
      for (int index = 0; index < parts(); ++index) {
        const int kv_head = part(index).kv_head;
        for (int64_t key = keys.begin; key < lesser(keys.end, params_.importance.size[1]); ++key)
          sum += params_.importance(sequence_.index, key, kv_head);
      }
      if (open().count(keys) == 0) continue;
      const int64_t entry = blocks.append(1);
      blocks.items()[entry] = static_cast<int32_t>(block);
      blocks.scores(0)[entry] = sum;
    }
    Ranking ranking({&blocks}, 0, 0.0f);
    for (int64_t rank = 0; rank < lesser(params_.preselect, ranking.size()); ++rank) {
      if (!take_block(ranking.at(rank).item)) break;
    }
  }

  void make_scans(float scale_factor) {
    scans_.clear();
    for (int index = 0; index < parts(); ++index)
      scans_.push_back(std::make_unique<Scan>(params_, part(index), open(), limit_, scale_factor));
  }

  void want(int64_t candidates) {
    wanted_ = candidates;
    const KeyRange sampled = scanned_keys().overlap({0, place_ + 1});  // the same in a tree as in a chain
    for (const auto& scan : scans_) scan->estimate_thresholds(sampled, allowed_.size() - taken_.size(), wanted_);
  }

  void adopt(const std::vector<Found>& found, size_t scans) {
    shares_.clear();
    found_.assign(scans_.size(), {});
    for (size_t index = 0; index < scans_.size(); ++index) {
      for (size_t at = first_scan_ + index; at < found.size(); at += scans) found_[index].push_back(&found[at]);
      if (params_.floors) shares_.emplace_back(*scans_[index], found_[index]);
    }
  }

  void scan_again() {
    Scans scans;
    list_scans(scans);
    run_scans(params_, sequence_.index, scans, scanned_keys(), 1, found_again_);
    adopt(found_again_, scans.size());
  }

  void retrieve() {
    const KeySet before = taken_;
    const bool weighs = by_mass() || (params_.by_share() && heads_ > 1);
    const std::vector<SoftmaxState> covered = weighs ? mass_of_taken() : std::vector<SoftmaxState>(heads_);
    while (!(params_.by_share() ? take_shares(covered) : take_turns(before, covered))) {
      taken_ = before;
      want(4 * wanted_ + 1);
      scan_again();
    }
  }

  /// `covered` is the mass of what was taken until now. False if a key that is no candidate could have been wanted.
  bool take_shares(std::vector<SoftmaxState> covered) {
    float least = -kInfinity;  // every key of more merit is a candidate
    for (int head = 0; head < heads_; ++head) {
      covered[head].merge(shares_[head / part_heads()].open_mass(head % part_heads()));
      if (!is_finite(covered[head].lse())) covered[head] = {0.0f, 1.0f};
      const float threshold = scans_[head / part_heads()]->threshold(head % part_heads());
      least = greater(least, threshold - covered[head].max - logf(covered[head].sum));
    }
    std::vector<Candidates> merits;
    std::vector<const Candidates*> all;
    merits.reserve(parts());
    for (int index = 0; index < parts(); ++index) {
      merits.push_back(shares_[index].best(covered.data() + index * part_heads(), least, budget_ - taken_.size()));
      all.push_back(&merits.back());
    }
    Ranking ranking(all, 0, least);
    for (int64_t done = 0; taken_.size() < budget_;) {  // several parts may have the same key
      const int64_t more = lesser(budget_ - taken_.size(), ranking.size() - done);
      if (more == 0) return least == -kInfinity;
      taken_.add(ranking.between(done, done + more));
      done += more;
    }
    return true;
  }

  /// `before` is what was taken until now, and `covered` its mass. False if a head ran out of candidates that its
  /// threshold had cut short.
  bool take_turns(const KeySet& before, const std::vector<SoftmaxState>& covered) {
    std::vector<Ranking> rankings;
    std::vector<SoftmaxState> totals = covered;
    std::vector<double> missing(heads_, 1.0);  // the mass that a head still wants
    for (int head = 0; head < heads_; ++head) {
      const int row = head % part_heads();
      std::vector<const Candidates*> spans;
      for (const Found* found : found_[head / part_heads()]) {
        spans.push_back(&found->candidates);
        if (by_mass()) totals[head].merge(found->masses[row]);
      }
      rankings.emplace_back(spans, row, scans_[head / part_heads()]->threshold(row));
      if (by_mass())
        missing[head] = params_.top_p * totals[head].sum - covered[head].sum * totals[head].weight_of(covered[head]);
    }
    for (int64_t rank = by_mass() || by_blocks() ? 0 : take_whole_turns(rankings);; ++rank) {
      bool any = false;
      for (int head = 0; head < heads_; ++head) {
        if (taken_.size() >= budget_) return true;
        if (missing[head] <= 0.0) continue;
        if (rank >= rankings[head].size()) {
          if (scans_[head / part_heads()]->is_cut_short(head % part_heads())) return false;
          continue;
        }
        const Candidate best = rankings[head].at(rank);
        if (!by_blocks()) {
          taken_.add(best.item);
        } else if (!take_block(best.item)) {
          return true;
        }
        if (by_mass()) {
          const int64_t count = by_blocks() ? allowed_.count_without(before, block_keys(best.item)) : 1;
          missing[head] -= static_cast<double>(count) * totals[head].weight_of({best.score, 1.0f});
        }
        any = true;
      }
      if (!any) return true;
    }
  }

  /// Takes many turns at once while they are sure to fit, which needs no order among them. Returns their number.
  int64_t take_whole_turns(std::vector<Ranking>& rankings) {
    constexpr int64_t kFewestTurns = 8;
    int64_t most = INT64_MAX;
    for (const Ranking& ranking : rankings) most = lesser(most, ranking.size());
    for (int64_t done = 0;;) {
      const int64_t turns = lesser((budget_ - taken_.size()) / heads_, most - done);
      if (turns < kFewestTurns) return done;
      for (Ranking& ranking : rankings) taken_.add(ranking.between(done, done + turns));
      done += turns;
    }
  }

  /// Sets the floors.
  void spread_skipped() {
    // A key that one KV head's scan passed over may have been taken for another's.
    if (parts() > 1 || !params_.by_share()) {
      make_scans(kLeastSquaresScale);
      want(wanted_);
      scan_again();
    }
    const KeyRange floored = params_.floored_keys(sequence_, place_);
    const int64_t count = taken_.count(floored);
    for (int index = 0; index < parts(); ++index) {
      const std::vector<SoftmaxState> skipped = shares_[index].mass_left(taken_);
      for (int row = 0; row < part_heads(); ++row) {
        const int head = part(index).first_head + row;
        params_.floors.spread(token_, head, skipped[row], count - hidden_from(head, floored));
      }
    }
  }

  /// How many of these keys were taken for other heads, and are masked for this one.
  int64_t hidden_from(int head, KeyRange keys) const {
    int64_t count = 0;
    for (int64_t key = keys.begin; key < keys.end && params_.scoring.mask.heads() > 1; ++key)
      count += taken_.holds(key) && Floors::hides(params_.scoring.mask_term(token_, head, key)) ? 1 : 0;
    return count;
  }

  /// Exact, as sink tokens often hold most of the mass and are what summaries describe worst.
  std::vector<SoftmaxState> mass_of_taken() const {
    std::vector<int32_t> keys(taken_.size());
    taken_.write(keys.data(), taken_.size());
    std::vector<SoftmaxState> states;
    for (int index = 0; index < parts(); ++index) {
      const Queries queries(params_, part(index));
      OnlineSoftmax softmax(queries.rows);
      ScoredTiles tiles(queries, KeySource::of_list(keys.data(), 1, taken_.size()), {});
      tiles.for_each([&] {
        for (int64_t row = tiles.band().begin; row < tiles.band().end; ++row)
          softmax.fold(row, tiles.scores(row), top_of_tile(tiles.scores(row)), nullptr, 0);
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
  std::vector<int32_t> fixed_;                    // the sink and local tokens
  std::vector<std::unique_ptr<Scan>> scans_;      // one for each part, or none
  int64_t wanted_ = 0;                            // candidates for each head
  size_t first_scan_ = 0;                         // among those that are run together
  std::vector<std::vector<const Found*>> found_;  // by part, then by span
  std::vector<Found> found_again_;
  std::vector<Shares> shares_;  // by part, under `compensate`
};

inline void choose_lists(const SelectParams& params, int64_t seq, int64_t token, KeyRange lists, int threads) {
  std::vector<std::optional<Choice>> choices(lists.size());
  parallel_for(lists.size(), threads, [&](int64_t index) {
    choices[index].emplace(params, seq, token, static_cast<int>(lists.begin + index)).prepare();
  });
  Scans scans;
  for (auto& choice : choices) choice->list_scans(scans);
  // Kept for the next call: the allocator would give it back to the system, and page faults cost as much as the scan.
  constexpr int64_t kMostKeptBytes = 16 << 20;
  thread_local std::vector<Found> kept;
  std::vector<Found> found = std::move(kept);
  if (!scans.empty()) run_scans(params, seq, scans, choices[0]->scanned_keys(), threads, found);
  parallel_for(std::ssize(choices), threads, [&](int64_t list) { choices[list]->finish(found, scans.size()); });
  int64_t bytes = 0;
  for (const Found& own : found) bytes += own.candidates.bytes();
  if (bytes <= kMostKeptBytes) kept = std::move(found);
}

inline void select(const SelectParams& params) {
  const int64_t lists = params.chosen.size[1];
  const int64_t width = params.chosen.size[2];
  for (int64_t token = 0; token < params.q.tokens() && params.floors; ++token) {
    std::fill_n(&params.floors.logits(token, 0), params.q.heads(), -kInfinity);
    params.floors.set_range(token, {});
  }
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
  // A thread does best with whole lists, whose candidates then stay in its cache. Where those cannot be dealt evenly,
  // threads share each query's keys.
  const int threads = thread_count();
  const int64_t count = std::ssize(queries);
  const int64_t parts = count >= 4 * int64_t{threads} ? 1 : threads / std::gcd(count, threads);
  const bool whole = lists % parts == 0;
  const int64_t each = whole ? lists / parts : lists;
  parallel_for(count * lists / each, whole ? threads : 1, [&](int64_t task) {
    const auto [seq, token] = queries[task * each / lists];
    const int64_t first = task * each % lists;
    choose_lists(params, seq, token, {first, first + each}, whole ? 1 : threads);
  });
}

}  // namespace
}  // namespace kvstore::cpu

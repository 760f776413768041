// What `compensate` needs of one scan's candidates: their shares of each head's attention, and the mass that is left.
#pragma once

#include "cpu/select/candidates.h"

namespace kvstore::cpu {
namespace {

class Shares {
 public:
  Shares(const Scan& scan, const std::vector<const Found*>& spans) : rows_(scan.rows()), passed_(rows_), open_(rows_) {
    for (const Found* found : spans) size_ += found->candidates.size();
    all_.clear(rows_);
    all_.reserve(size_ + kLanes);
    int32_t* items = all_.items();
    for (const Found* found : spans) items = std::copy_n(found->candidates.items(), found->candidates.size(), items);
    for (int row = 0; row < rows_; ++row) {
      int64_t units = 0;
      for (const Found* found : spans) units += found->passed[row];
      passed_[row] = {scan.threshold(row), static_cast<float>(units) * Found::kUnit};
      open_[row] = mass(row, join(spans, row), [](int64_t) { return splat(-1); });
    }
  }

  /// A row's estimated mass of all the keys that were open.
  SoftmaxState open_mass(int row) const { return open_[row]; }

  /// Of the candidates whose merit exceeds `least`, the best `count` and a few more, with that as their score. It is
  /// the logarithm of a key's largest share of the rows' `totals`.
  Candidates best(const SoftmaxState* totals, float least, int64_t count) const {
    Candidates best;
    best.reserve(size_ + kLanes);
    int32_t* items = best.items();
    float* merits = best.scores(0);
    std::vector<float> log_sums(rows_);  // added to a huge maximum, they would be lost to rounding
    for (int row = 0; row < rows_; ++row) log_sums[row] = logf(totals[row].sum);
    for (int64_t first = 0; first < size_; first += kLanes) {
      Vec merit = splat(-kInfinity);
      for (int row = 0; row < rows_; ++row)
        merit = larger(load(all_.scores(row) + first) - totals[row].max - log_sums[row], merit);
      store(merits + first, merit);
    }
    const Vec threshold = splat(greater(least, threshold_of(merits, size_, count)));
    int64_t kept = 0;
    for (int64_t first = 0; first < size_; first += kLanes) {
      const Vec merit = load(merits + first);
      const Packer above(lanes_above(merit, threshold));
      store(items + kept, above.pack(load(all_.items() + first)));
      store(merits + kept, as_floats(above.pack(as_words(merit))));
      kept += above.count;
    }
    best.append(kept);
    return best;
  }

  /// Each row's estimated mass of the keys that were open, and have not been `taken` since.
  std::vector<SoftmaxState> mass_left(const KeySet& taken) const {
    const Buffer<int32_t> flags(size_ + kLanes);
    const int32_t* items = all_.items();
    for (int64_t i = 0; i < size_; ++i) flags[i] = taken.half_word(items[i]);
    for (int64_t first = 0; first < size_; first += kLanes)
      store(&flags[first], load(&flags[first]) >> (load(items + first) & 31) & 1);
    const auto is_left = [&](int64_t first) { return load(&flags[first]) == 0; };
    std::vector<SoftmaxState> masses(rows_);
    for (int row = 0; row < rows_; ++row) masses[row] = mass(row, open_[row].max, is_left);
    return masses;
  }

 private:
  /// Lays the spans' scores end to end, with -infinity for NaN and after the last. Returns the largest.
  float join(const std::vector<const Found*>& spans, int row) const {
    Vec top = splat(greater(passed_[row].max, -FLT_MAX));
    float* out = all_.scores(row);
    for (const Found* found : spans) {
      const float* scores = found->candidates.scores(row);
      const int64_t size = found->candidates.size();
      for (int64_t first = 0; first < size; first += kLanes) {
        const Vec own = larger(load(scores + first), splat(-kInfinity));
        store(out + first, own);
        top = larger(lane_numbers() < static_cast<int32_t>(size - first) ? own : top, top);
      }
      out += size;
    }
    store(out, splat(-kInfinity));
    return largest_of(top);
  }

  /// That of the keys that are no candidates, and of the candidates in the lanes for which `counts(first)` is true.
  template <class Counts>
  SoftmaxState mass(int row, float max, const Counts& counts) const {
    const float* scores = all_.scores(row);
    Vec sum{};
    for (int64_t first = 0; first < size_; first += kLanes)
      sum += counts(first) ? rough_exponential(load(scores + first) - max) : Vec{};
    SoftmaxState all{max, sum_of(sum)};
    all.merge(passed_[row]);
    return all;
  }

  int rows_;
  int64_t size_ = 0;
  Candidates all_;
  std::vector<SoftmaxState> passed_;  // the keys that are no candidates, with the threshold as their maximum
  std::vector<SoftmaxState> open_;
};

}  // namespace
}  // namespace kvstore::cpu

// What `compensate` needs of one scan's candidates: their shares of each head's attention, and the mass that is left.
#pragma once

#include "cpu/select/candidates.h"

namespace kvstore::cpu {
namespace {

class Shares {
 public:
  /// `spans` are of a scan with that many `rows`.
  Shares(const std::vector<const Found*>& spans, int rows) : spans_(spans), rows_(rows), open_(rows) {
    for (const Found* found : spans) size_ += round_up<int64_t>(found->candidates.size(), kLanes);
    weights_ = Buffer<float>(rows * size_);
    for (int row = 0; row < rows; ++row) weigh(row);
  }

  /// A row's estimated mass of all the keys that were open.
  SoftmaxState open_mass(int row) const { return open_[row]; }

  /// The candidates whose merit exceeds `least`, with that as their score. It is the largest of a key's scores, each
  /// less its row's entry of `totals`.
  Candidates merits(const float* totals, float least) const {
    Candidates best;
    best.reserve(size_ + kLanes);
    int32_t* items = best.items();
    float* merits = best.scores(0);
    int64_t count = 0;
    for (const Found* found : spans_) {
      const Candidates& all = found->candidates;
      for (int64_t first = 0; first < all.size(); first += kLanes) {
        Vec merit = splat(-kInfinity);
        for (int row = 0; row < rows_; ++row) merit = larger(scores(all, row, first) - totals[row], merit);
        const Packer above(lanes_above(merit, splat(least)));
        store(items + count, above.pack(load(all.items() + first)));
        store(merits + count, as_floats(above.pack(as_words(merit))));
        count += above.count;
      }
    }
    best.append(count);
    return best;
  }

  /// Each row's estimated mass of the keys that were open, and have not been `taken` since.
  std::vector<SoftmaxState> mass_left(const KeySet& taken) const {
    const Buffer<float> is_left(size_);
    float* out = is_left.data();
    for (const Found* found : spans_) {
      const int32_t* items = found->candidates.items();
      const int64_t size = found->candidates.size();
      for (int64_t i = 0; i < size; ++i) out[i] = static_cast<float>(!taken.holds(items[i]));
      out = std::fill_n(out + size, -size & (kLanes - 1), 0.0f);
    }
    std::vector<SoftmaxState> masses;
    for (int row = 0; row < rows_; ++row)
      masses.push_back(with_passed(row, {open_[row].max, dot(weights(row), is_left.data(), static_cast<int>(size_))}));
    return masses;
  }

 private:
  float* weights(int row) const { return &weights_[row * size_]; }

  /// Those past the end, and NaN, become -infinity.
  KVSTORE_INLINE static Vec scores(const Candidates& all, int row, int64_t first) {
    const Vec own = larger(load(all.scores(row) + first), splat(-kInfinity));
    return lane_numbers() < static_cast<int32_t>(all.size() - first) ? own : splat(-kInfinity);
  }

  /// The keys that are no candidates share a row's threshold as their maximum.
  SoftmaxState with_passed(int row, SoftmaxState mass) const {
    SoftmaxState passed{spans_[0]->passed[row].max, 0.0f};
    for (const Found* found : spans_) passed.sum += found->passed[row].sum;
    mass.merge(passed);
    return mass;
  }

  void weigh(int row) {
    Vec top = splat(greater(spans_[0]->passed[row].max, -FLT_MAX));
    for (const Found* found : spans_) {
      for (int64_t first = 0; first < found->candidates.size(); first += kLanes)
        top = larger(scores(found->candidates, row, first), top);
    }
    const float max = largest_of(top);
    float* out = weights(row);
    Vec sum{};
    for (const Found* found : spans_) {
      for (int64_t first = 0; first < found->candidates.size(); first += kLanes, out += kLanes) {
        const Vec weights = rough_exponential(scores(found->candidates, row, first) - max);
        store(out, weights);
        sum += weights;
      }
    }
    open_[row] = with_passed(row, {max, sum_of(sum)});
  }

  const std::vector<const Found*>& spans_;
  int rows_;
  int64_t size_ = 0;       // of the candidates, with each span's padded to whole vectors
  Buffer<float> weights_;  // [rows, size], relative to the row's largest score
  std::vector<SoftmaxState> open_;
};

}  // namespace
}  // namespace kvstore::cpu

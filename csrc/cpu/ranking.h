// Candidates for retrieval, and the set that is chosen from them.
#pragma once

#include <cstdint>
#include <vector>

#include "core/paging.h"

namespace kvstore::cpu {

/// A key or a block, with its score.
struct Candidate {
  float score;
  int32_t item;
};

/// Sorts by rising score and keeps the order of equals, so the best is last. No score is NaN.
void sort_candidates(std::vector<Candidate>& candidates);

/// A set of one sequence's keys.
class KeySet {
 public:
  explicit KeySet(int64_t length) : words_(ceil_div<int64_t>(length, 64) + 1) {}

  int64_t size() const { return size_; }
  bool holds(int64_t key) const { return ((words_[key >> 6] >> (key & 63)) & 1) != 0; }
  /// The keys from `first`, a multiple of 64, on.
  uint64_t word(int64_t first) const { return words_[first >> 6]; }

  void add(int64_t key) {
    size_ += holds(key) ? 0 : 1;
    words_[key >> 6] |= uint64_t{1} << (key & 63);
  }
  void add(KeyRange keys);
  void remove(int64_t key);
  /// How many of `keys` are in this set and not in `other`.
  int64_t count_without(const KeySet& other, KeyRange keys) const;
  /// Writes the keys in ascending order and pads them with -1.
  void write(int32_t* out, int64_t width) const;

 private:
  std::vector<uint64_t> words_;
  int64_t size_ = 0;
};

}  // namespace kvstore::cpu

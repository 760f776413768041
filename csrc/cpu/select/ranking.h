// Candidates for retrieval, and the set that is chosen from them.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/paging.h"
#include "cpu/buffer.h"

namespace kvstore::cpu {

/// A key or a block, with its score.
struct Candidate {
  float score;
  int32_t item;
};

/// Items in rising order, each with a score for every one of some heads. There is room for whole vectors of them.
class Candidates {
 public:
  /// Keeps its memory if the rows are as many as before.
  void clear(int rows) {
    if (std::exchange(rows_, rows) != rows) capacity_ = 0;
    size_ = 0;
  }

  int64_t size() const { return size_; }
  int64_t bytes() const { return capacity_ * (rows_ + 1) * int64_t{sizeof(float)}; }
  int32_t* items() const { return items_.data(); }
  float* scores(int row) const { return scores_.data() + row * capacity_; }

  /// Returns the index of the first of `count` new entries, which the caller fills.
  int64_t append(int64_t count) {
    reserve(size_ + count);
    return std::exchange(size_, size_ + count);
  }

  /// Asks for the memory that the next entries will take.
  void prefetch_end() const {
    constexpr int64_t kLine = kLineBytes / sizeof(float);
    for (int64_t at = size_ + kLine; at < lesser(size_ + 4 * kLine, capacity_); at += kLine) {
      __builtin_prefetch(items() + at, 1);
      for (int row = 0; row < rows_; ++row) __builtin_prefetch(scores(row) + at, 1);
    }
  }

  void reserve(int64_t count) {
    if (count > capacity_) move_to(round_up<int64_t>(greater(count, 2 * capacity_), kLineBytes / sizeof(float)));
  }

 private:
  void move_to(int64_t capacity);

  int rows_ = 1;
  Buffer<int32_t> items_;
  Buffer<float> scores_;  // [rows, capacity]
  int64_t size_ = 0;
  int64_t capacity_ = 0;
};

/// Candidates from the best down, later items first among equals. A histogram puts them in buckets, and
/// only a bucket in which a rank is asked for is put in order. Ranks are asked for in rising order.
class Ranking {
 public:
  /// Of the items whose score in `row` exceeds `threshold`.
  Ranking(const std::vector<const Candidates*>& parts, int row, float threshold);

  int64_t size() const { return size_; }

  Candidate at(int64_t rank) {
    if (rank >= settled_) settle(rank);
    return candidates_[rank];
  }

  /// Those from rank `begin` to `end`, in any order. `begin` is 0, or the `end` of the call before.
  std::span<const Candidate> between(int64_t begin, int64_t end) {
    if (end > settled_) settle(end - 1);
    return {&candidates_[begin], static_cast<size_t>(end - begin)};
  }

 private:
  void settle(int64_t rank);

  int64_t size_ = 0;
  Buffer<Candidate> candidates_;  // in buckets of falling scores
  std::vector<int32_t> bucket_ends_;
  size_t next_bucket_ = 0;
  int64_t settled_ = 0;  // the end of the last bucket that was put in order
};

/// A set of one sequence's keys.
class KeySet {
 public:
  explicit KeySet(int64_t length) : words_(ceil_div<int64_t>(length, 64) + 1) {}

  int64_t size() const { return size_; }
  bool holds(int64_t key) const { return ((words_[key >> 6] >> (key & 63)) & 1) != 0; }
  /// The keys from `first`, a multiple of 64, on.
  uint64_t word(int64_t first) const { return words_[first >> 6]; }
  /// The 32 keys from a multiple of 32 on that include `key`.
  int32_t half_word(uint32_t key) const {
    return read_as<int32_t>(reinterpret_cast<const uint8_t*>(words_.data()) + sizeof(int32_t) * (key / 32));
  }

  void prefetch(int64_t key) const { __builtin_prefetch(&words_[lesser<int64_t>(key >> 6, std::ssize(words_) - 1)]); }

  void add(int64_t key) {
    size_ += holds(key) ? 0 : 1;
    words_[key >> 6] |= uint64_t{1} << (key & 63);
  }
  void add(KeyRange keys);
  void add(std::span<const Candidate> keys);
  void remove(int64_t key);
  int64_t count(KeyRange keys) const;
  /// How many of `keys` are in this set and not in `other`.
  int64_t count_without(const KeySet& other, KeyRange keys) const;
  /// Writes the keys in ascending order and pads them with -1.
  void write(int32_t* out, int64_t width) const;

 private:
  std::vector<uint64_t> words_;
  int64_t size_ = 0;
};

}  // namespace kvstore::cpu

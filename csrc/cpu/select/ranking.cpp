#include "cpu/select/ranking.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <numeric>

namespace kvstore::cpu {
namespace {

/// Calls `run(word, mask)` for the words that `keys` covers.
template <class Run>
void for_words(KeyRange keys, const Run& run) {
  for (int64_t key = keys.begin; key < keys.end;) {
    const int64_t count = lesser(keys.end - key, 64 - (key & 63));
    run(key >> 6, ~uint64_t{0} >> (64 - count) << (key & 63));
    key += count;
  }
}

}  // namespace

void Candidates::move_to(int64_t capacity) {
  Buffer<int32_t> items(capacity);
  Buffer<float> all(rows_ * capacity);
  std::copy_n(items_.data(), size_, items.data());
  for (int row = 0; row < rows_; ++row) std::copy_n(scores(row), size_, &all[row * capacity]);
  items_ = std::move(items);
  scores_ = std::move(all);
  capacity_ = capacity;
}

Ranking::Ranking(const std::vector<const Candidates*>& parts, int row, float threshold) {
  constexpr int64_t kMeanBucket = 8;  // fewer buckets make the histogram cheaper, and putting one in order dearer
  int64_t count = 0;
  for (const auto* part : parts) count += part->size();
  const Buffer<Candidate> found(count + 1);
  count = 0;
  for (const auto* part : parts) {
    const float* scores = part->scores(row);
    const int32_t* items = part->items();
    for (int64_t i = 0, size = part->size(); i < size; ++i) {
      found[count] = {scores[i], items[i]};
      count += scores[i] > threshold ? 1 : 0;
    }
  }
  float least = FLT_MAX;
  float most = -FLT_MAX;
  // A sample will do: what lies outside its range goes to the first or the last bucket.
  for (int64_t i = 0; i < count; i += 16) {
    least = lesser(least, found[i].score);
    most = greater(most, found[i].score);
  }
  const auto last = static_cast<int32_t>(lesser<int64_t>(count / kMeanBucket, UINT16_MAX));
  const float density = static_cast<float>(last) / (most - least);
  const Buffer<uint16_t> buckets(count);
  std::transform(found.data(), found.data() + count, buckets.data(), [=](Candidate candidate) {
    return static_cast<int32_t>(clamped((most - candidate.score) * density, 0.0f, static_cast<float>(last)));
  });
  size_ = count;
  candidates_ = Buffer<Candidate>(count);
  bucket_ends_.resize(last + 1);
  for (int64_t i = 0; i < count; ++i) ++bucket_ends_[buckets[i]];
  std::exclusive_scan(bucket_ends_.begin(), bucket_ends_.end(), bucket_ends_.begin(), 0);
  for (int64_t i = 0; i < count; ++i) candidates_[bucket_ends_[buckets[i]]++] = found[i];
}

void Ranking::settle(int64_t rank) {
  while (bucket_ends_[next_bucket_] <= rank) ++next_bucket_;
  settled_ = bucket_ends_[next_bucket_];
  std::sort(&candidates_[next_bucket_ == 0 ? 0 : bucket_ends_[next_bucket_ - 1]], candidates_.data() + settled_,
            [](Candidate a, Candidate b) { return a.score > b.score || (a.score == b.score && a.item > b.item); });
}

void KeySet::add(std::span<const Candidate> keys) {
  int64_t added = 0;
  for (const Candidate key : keys) {
    uint64_t& word = words_[key.item >> 6];
    added += static_cast<int64_t>(~word >> (key.item & 63) & 1);
    word |= uint64_t{1} << (key.item & 63);
  }
  size_ += added;
}

void KeySet::add(KeyRange keys) {
  for_words(keys, [this](int64_t word, uint64_t mask) {
    const uint64_t added = mask & ~words_[word];
    size_ += added == ~uint64_t{0} ? 64 : std::popcount(added);  // the baseline CPU counts bits slowly
    words_[word] |= mask;
  });
}

void KeySet::remove(int64_t key) {
  size_ -= holds(key) ? 1 : 0;
  words_[key >> 6] &= ~(uint64_t{1} << (key & 63));
}

int64_t KeySet::count(KeyRange keys) const {
  int64_t count = 0;
  for_words(keys, [&](int64_t word, uint64_t mask) { count += std::popcount(mask & words_[word]); });
  return count;
}

int64_t KeySet::count_without(const KeySet& other, KeyRange keys) const {
  int64_t count = 0;
  for_words(keys,
            [&](int64_t word, uint64_t mask) { count += std::popcount(mask & words_[word] & ~other.words_[word]); });
  return count;
}

void KeySet::write(int32_t* out, int64_t width) const {
  int32_t* const end = out + width;
  // A word rarely has more keys. Writing this many, whether or not they exist, spares a branch that is hard to predict.
  constexpr int kWrittenBlindly = 4;
  for (size_t word = 0; word < words_.size(); ++word) {
    const auto first = static_cast<int32_t>(word * 64);
    uint64_t bits = words_[word];
    if (bits == 0) continue;
    for (int i = 0; i < kWrittenBlindly && end - out > kWrittenBlindly; ++i) {
      *out = first + std::countr_zero(bits | uint64_t{1} << 63);
      out += bits != 0 ? 1 : 0;
      bits &= bits - 1;
    }
    for (; bits != 0 && out < end; bits &= bits - 1) *out++ = first + std::countr_zero(bits);
  }
  std::fill(out, end, -1);
}

}  // namespace kvstore::cpu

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
  Buffer<Candidate> larger(capacity);
  std::copy(begin(), end(), larger.data());
  memory_ = std::move(larger);
  capacity_ = capacity;
}

Ranking::Ranking(const std::vector<const Candidates*>& parts) {
  constexpr int64_t kMeanBucket = 8;  // fewer buckets make the histogram cheaper, and putting one in order dearer
  int64_t count = 0;
  float least = FLT_MAX;
  float most = -FLT_MAX;
  for (const auto* part : parts) {
    count += part->size();
    // A sample will do: what lies outside its range goes to the first or the last bucket.
    for (int64_t i = 0; i < part->size(); i += 16) {
      least = lesser(least, part->begin()[i].score);
      most = greater(most, part->begin()[i].score);
    }
  }
  const auto last = static_cast<int32_t>(lesser<int64_t>(count / kMeanBucket, UINT16_MAX));
  const float density = static_cast<float>(last) / (most - least);
  const Buffer<uint16_t> buckets(count);
  uint16_t* bucket = buckets.data();
  for (const auto* part : parts) {
    bucket = std::transform(part->begin(), part->end(), bucket, [=](Candidate candidate) {
      return static_cast<int32_t>(clamped((most - candidate.score) * density, 0.0f, static_cast<float>(last)));
    });
  }
  size_ = count;
  candidates_ = Buffer<Candidate>(count);
  bucket_ends_.resize(last + 1);
  for (int64_t i = 0; i < count; ++i) ++bucket_ends_[buckets[i]];
  std::exclusive_scan(bucket_ends_.begin(), bucket_ends_.end(), bucket_ends_.begin(), 0);
  bucket = buckets.data();
  for (const auto* part : parts) {
    for (const Candidate candidate : *part) candidates_[bucket_ends_[*bucket++]++] = candidate;
  }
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

#include "cpu/ranking.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace kvstore::cpu {
namespace {

constexpr int kDigitBits = 11;
constexpr size_t kFewestRadixSorted = 128;  // below this, clearing the counts costs more than comparing

/// Unsigned integers in the order of the floats. Adding zero joins the two zeros.
uint32_t ordered_bits(float score) {
  const uint32_t bits = bits_of(score + 0.0f);
  return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000u);
}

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

void sort_candidates(std::vector<Candidate>& candidates) {
  if (candidates.size() < kFewestRadixSorted) {
    std::stable_sort(candidates.begin(), candidates.end(), [](Candidate a, Candidate b) { return a.score < b.score; });
    return;
  }
  constexpr uint32_t kDigitMask = (1u << kDigitBits) - 1;
  std::array<std::array<uint32_t, kDigitMask + 1>, 3> starts{};
  for (const Candidate& candidate : candidates) {
    const uint32_t bits = ordered_bits(candidate.score);
    for (int digit = 0; digit < 3; ++digit) ++starts[digit][(bits >> (digit * kDigitBits)) & kDigitMask];
  }
  std::vector<Candidate> sorted(candidates.size());
  for (int digit = 0; digit < 3; ++digit) {
    uint32_t total = 0;
    for (uint32_t& start : starts[digit]) total += std::exchange(start, total);
    for (const Candidate& candidate : candidates) {
      sorted[starts[digit][(ordered_bits(candidate.score) >> (digit * kDigitBits)) & kDigitMask]++] = candidate;
    }
    candidates.swap(sorted);
  }
}

void KeySet::add(KeyRange keys) {
  for_words(keys, [this](int64_t word, uint64_t mask) {
    size_ += std::popcount(mask & ~words_[word]);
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
  for (size_t word = 0; word < words_.size(); ++word) {
    for (uint64_t bits = words_[word]; bits != 0 && out < end; bits &= bits - 1) {
      *out++ = static_cast<int32_t>(word * 64) + std::countr_zero(bits);
    }
  }
  std::fill(out, end, -1);
}

}  // namespace kvstore::cpu

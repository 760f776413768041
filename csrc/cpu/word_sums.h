// The sums of a matrix's rows and columns in one pass over its memory, by which a model's weights are fingerprinted.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/threads.h"

namespace kvstore::cpu {

/// Adds `kRows` rows to `columns`, and sets their own sums. Several at a time are as many streams from memory.
template <int kRows>
void add_rows(const uint32_t* __restrict words, int64_t width, uint32_t* __restrict columns, uint32_t* rows) {
  constexpr int64_t kLineWords = 16;
  using Quad = uint32_t __attribute__((vector_size(16), aligned(4), may_alias));
  Quad own[kRows] = {};
  int64_t column = 0;
  for (; column + kLineWords <= width; column += kLineWords) {
    for (int row = 0; row < kRows; ++row) __builtin_prefetch(words + (row + kRows) * width + column);
    for (int64_t at = column; at < column + kLineWords; at += 4) {
      Quad sum = *reinterpret_cast<const Quad*>(columns + at);
      for (int row = 0; row < kRows; ++row) {
        const Quad quad = *reinterpret_cast<const Quad*>(words + row * width + at);
        own[row] += quad;
        sum += quad;
      }
      *reinterpret_cast<Quad*>(columns + at) = sum;
    }
  }
  for (int row = 0; row < kRows; ++row) {
    rows[row] = own[row][0] + own[row][1] + own[row][2] + own[row][3];
    for (int64_t at = column; at < width; ++at) {
      rows[row] += words[row * width + at];
      columns[at] += words[row * width + at];
    }
  }
}

/// Returns the `width` sums of the columns, and then the `height` sums of the rows, all modulo 2^32.
inline std::vector<uint32_t> word_sums(const uint32_t* words, int64_t height, int64_t width, int threads) {
  constexpr int64_t kTaskRows = 128;
  constexpr int kStreams = 4;
  const int64_t tasks = (height + kTaskRows - 1) / kTaskRows;
  std::vector<uint32_t> sums(width + height);
  std::vector<uint32_t> parts(tasks * width);
  parallel_for(tasks, threads, [&](int64_t task) {
    const int64_t stop = std::min((task + 1) * kTaskRows, height);
    int64_t row = task * kTaskRows;
    for (; row + kStreams <= stop; row += kStreams)
      add_rows<kStreams>(words + row * width, width, &parts[task * width], &sums[width + row]);
    for (; row < stop; ++row) add_rows<1>(words + row * width, width, &parts[task * width], &sums[width + row]);
  });
  for (int64_t task = 0; task < tasks; ++task)
    for (int64_t column = 0; column < width; ++column) sums[column] += parts[task * width + column];
  return sums;
}

}  // namespace kvstore::cpu

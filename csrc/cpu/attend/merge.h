// Joins finished attention results over disjoint keys.
#pragma once

#include "cpu/simd/vectors.h"

namespace kvstore::cpu {
namespace {

inline void merge_row(const MergeParams& params, int64_t row) {
  const Rows& parts = params.parts;
  SoftmaxState state;
  for (int64_t part = 0; part < parts.tokens(); ++part) state.merge(SoftmaxState::of_lse(params.lses(part, row)));
  float totals[kMaxHeadDim];
  float values[kMaxHeadDim];
  std::fill_n(totals, parts.channels(), 0.0f);
  for (int64_t part = 0; part < parts.tokens(); ++part) {
    const SoftmaxState own = SoftmaxState::of_lse(params.lses(part, row));
    if (own.sum == 0.0f) continue;  // an empty part's output may be anything
    read_floats(parts.row(part, row), parts.dtype, parts.channel_bytes(), parts.channels(), values);
    add_scaled(state.weight_of(own) / state.sum, values, parts.channels(), totals);
  }
  write_floats(totals, parts.channels(), parts.dtype, element_bytes(parts.dtype), params.out.row(0, row));
  params.lse(row) = state.lse();
}

inline void merge(const MergeParams& params) {
  constexpr int64_t kTaskRows = 256;
  const int64_t rows = params.parts.heads();
  parallel_for(ceil_div(rows, kTaskRows), thread_count(), [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < lesser(rows, (task + 1) * kTaskRows); ++row) merge_row(params, row);
  });
}

}  // namespace
}  // namespace kvstore::cpu

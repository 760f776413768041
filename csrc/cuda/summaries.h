// Retrieval summaries, made by a thread block. They equal those of core/summaries.h.
#pragma once

#include "cuda/rows.h"

namespace kvstore::cuda {

constexpr int kSummaryThreads = 128;

/// A tile of keys, and two more rows for what is gathered from them.
constexpr int summary_scratch_bytes(int padded_channels) { return (kTile + 2) * float_stride(padded_channels) * 4; }

/// Sketches kHeaderTokens keys from `first` on. It starts and ends with a barrier.
KVSTORE_DEVICE void sketch_keys(const StoredHead& keys, int64_t first, float* scratch, uint8_t* sketch) {
  const SketchLayout layout{keys.pool.layout.padded_channels()};
  const int channels = layout.channels;
  const int stride = float_stride(channels);
  float* centre = scratch + kTile * stride;
  float* counted = centre + stride;  // 1 for each key that takes part in the centre
  sync_threads();
  decode_tile(keys, first + lane_index(), kHeaderTokens, Basis::kPlain, scratch);
  sync_threads();
  for (int c = thread_index(); c < channels; c += thread_count())
    centre[c] = spread_of(scratch + c, stride, first == 0 ? 1 : 0, kHeaderTokens);
  sync_threads();
  if (thread_index() == 0) store<int32_t>(sketch, has_wide_channels(centre, keys.pool.channels) ? 0 : kHeaderTokens);
  decode_tile(keys, first + lane_index(), kHeaderTokens, Basis::kRotated, scratch);
  for (int row = warp_index(); row < kHeaderTokens; row += warp_count()) {
    const bool finite = is_finite(largest_of_row(scratch + row * stride, channels));
    if (lane_index() == 0) counted[row] = finite && first + row != 0 ? 1.0f : 0.0f;
  }
  sync_threads();
  for (int c = thread_index(); c < channels; c += thread_count()) {
    float sum = 0.0f;
    float rows = 0.0f;
    for (int row = 0; row < kHeaderTokens; ++row) {
      if (counted[row] != 0.0f) sum += scratch[row * stride + c];
      rows += counted[row];
    }
    const uint16_t mean = to_f16(sum / greater(rows, 1.0f));
    store(sketch + kSummaryCountBytes + 2 * c, mean);
    centre[c] = widen_f16(mean);
  }
  sync_threads();
  // Eight lanes take a key, one for each bit of a byte of signs.
  const int bit = lane_index() % 8;
  for (int row = thread_index() / 8; row < kTile; row += thread_count() / 8) {
    float energy = 0.0f;
    float size = 0.0f;
    for (int c = bit; c < channels; c += 8) {
      const float x = scratch[row * stride + c] - centre[c];
      energy += x * x;
      size += magnitude(x);
      const uint32_t signs = ballot(x > 0.0f) >> (lane_index() - bit);
      if (bit == 0) sketch[layout.signs() + c / 8 * kHeaderTokens + row] = static_cast<uint8_t>(signs);
    }
    float all_energy = energy;
    float all_size = size;
    for (int other = 1; other < 8; ++other) {
      all_energy += shuffle(energy, lane_index() - bit + other);
      all_size += shuffle(size, lane_index() - bit + other);
    }
    if (bit == 0) store(sketch + layout.scales() + 2 * row, to_bf16(all_size == 0.0f ? 0.0f : all_energy / all_size));
  }
  sync_threads();
}

struct Anchors {
  const float* values;
  int stride;

  KVSTORE_DEVICE float operator()(int anchor, int channel) const { return values[anchor * stride + channel]; }
};

/// Lane `a` gets the key that is anchor `a`. The ranking is that of `next_important`.
KVSTORE_DEVICE int64_t important_keys(const Floats<3>& importance, const StoredHead& keys, KeyRange range, int count) {
  struct Ranked {
    float value;
    int index;

    KVSTORE_DEVICE bool below(Ranked other) const {
      return value < other.value || (value == other.value && index < other.index);
    }
  };
  const auto better = [](Ranked a, Ranked b) { return a.below(b) ? b : a; };
  Ranked previous{kInfinity, INT32_MAX};
  int own = 0;
  for (int anchor = 0; anchor < count; ++anchor) {
    Ranked best{-kInfinity, -1};
    for (int index = lane_index(); index < range.size(); index += kLanes) {
      const Ranked each{importance_of(importance, keys, range.begin + index), index};
      if (each.below(previous)) best = better(best, each);
    }
    best = join_lanes(best, better);
    if (best.index >= 0) previous = best;
    if (lane_index() == anchor && previous.index != INT32_MAX) own = previous.index;
  }
  return range.begin + own;
}

/// Makes in `scratch` the anchors of `range`, which starts a block. It starts and ends with a barrier.
KVSTORE_DEVICE Anchors anchor_keys(const Summaries& rule, const StoredHead& keys, KeyRange range,
                                   const Floats<3>& importance, float* scratch) {
  const int channels = keys.pool.layout.padded_channels();
  const int stride = float_stride(channels);
  const int lane = lane_index();
  sync_threads();
  if (rule.selector == Selector::kStrided || rule.selector == Selector::kImportant) {
    const int64_t key = rule.selector == Selector::kStrided ? range.begin + lane * range.size() / rule.anchors
                                                            : important_keys(importance, keys, range, rule.anchors);
    decode_tile(keys, lane < rule.anchors ? key : -1, rule.anchors, Basis::kPlain, scratch);
    sync_threads();
    return {scratch, stride};
  }
  float* lows = scratch + kTile * stride;  // or the sums
  float* highs = lows + stride;
  for (int64_t first = range.begin; first < range.end; first += kTile) {
    const auto rows = static_cast<int>(lesser<int64_t>(kTile, range.end - first));
    decode_tile(keys, lane < rows ? first + lane : -1, rows, Basis::kPlain, scratch);
    sync_threads();
    const bool starts = first == range.begin;
    for (int c = thread_index(); c < channels; c += thread_count()) {
      float low = starts ? scratch[c] : lows[c];
      float high = starts ? scratch[c] : highs[c];
      for (int row = starts ? 1 : 0; row < rows; ++row) {
        const float x = scratch[row * stride + c];
        low = rule.selector == Selector::kMean ? low + x : lesser(low, x);
        high = greater(high, x);
      }
      const bool divides = rule.selector == Selector::kMean && first + rows == range.end;
      lows[c] = divides ? low / static_cast<float>(range.size()) : low;
      highs[c] = high;
    }
    sync_threads();
  }
  return {rule.selector == Selector::kMax ? highs : lows, stride};
}

/// Null `values` unless the stored anchors cover just the keys of `range`.
KVSTORE_DEVICE Anchors stored_anchors(const Summaries& summaries, const StoredHead& keys, KeyRange range) {
  const uint8_t* summary = summaries.of(keys, range.begin);
  const bool current = load<int32_t>(summary) == range.size();
  return {current ? reinterpret_cast<const float*>(summary + kSummaryCountBytes) : nullptr,
          keys.pool.layout.padded_channels()};
}

/// As `refresh_summary`.
KVSTORE_DEVICE void renew_summary(const Summaries& summaries, const StoredHead& keys, int64_t first, float* scratch) {
  uint8_t* summary = summaries.of(keys, first);
  auto count =
      static_cast<int>(lesser(summaries.keys_each(keys.paging.block_size), keys.paging.lengths(keys.seq) - first));
  if (summaries.selector == Selector::kSketch && count == kHeaderTokens)
    return sketch_keys(keys, first, scratch, summary);
  if (summaries.selector == Selector::kSketch || summaries.selector == Selector::kImportant) {
    count = 0;
  } else {
    const int channels = keys.pool.layout.padded_channels();
    const Anchors made = anchor_keys(summaries, keys, {first, first + count}, {}, scratch);
    for (int item = thread_index(); item < summaries.anchors * channels; item += thread_count())
      store(summary + kSummaryCountBytes + 4 * item, made(item / channels, item % channels));
  }
  if (thread_index() == 0) store<int32_t>(summary, count);
}

}  // namespace kvstore::cuda

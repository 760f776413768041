// Retrieval summaries: their layout, and how they are made from stored keys.
//
// A summary starts with the number of keys it was made from. A reader that wants another number (after a
// truncation, through a shorter fork, or for an earlier query) goes back to the keys, so no summary is
// ever stale.
#pragma once

#include "core/row_codec.h"

namespace kvstore {

enum class Selector : uint8_t { kNone, kSketch, kMinMax, kMean, kMax, kStrided, kImportant };

constexpr int kSummaryCountBytes = 16;  // an int32, padded
constexpr int kMaxAnchors = 32;

/// After the count, a sketch holds an f16 centre, a bf16 scale for each of its kHeaderTokens keys, and the signs of
/// each key minus the centre, all rotated. Signs are bytes [channels / 8, kHeaderTokens].
struct SketchLayout {
  int channels;  // whole groups

  KVSTORE_INLINE constexpr int scales() const { return kSummaryCountBytes + 2 * channels; }
  KVSTORE_INLINE constexpr int signs() const { return scales() + 2 * kHeaderTokens; }
  KVSTORE_INLINE constexpr int bytes() const { return signs() + channels / 8 * kHeaderTokens; }
};

/// A key's scale makes its estimate unbiased, and so too spread out to sum exponentials of. Times 2 / pi it gives the
/// least-squares estimate, as rotated channels are close to normal. That one errs low, which loses no facts.
constexpr float kLeastSquaresScale = 0.63661977f;

/// A block selector keeps one summary for each block: the count, then float32 anchors [anchors, padded channels].
struct Summaries {
  View<uint8_t, 3> bytes;  // [blocks, kv_heads, bytes]
  Selector selector = Selector::kNone;
  int anchors = 0;

  KVSTORE_INLINE int64_t keys_each(int64_t block_size) const {
    return selector == Selector::kSketch ? kHeaderTokens : block_size;
  }

  KVSTORE_INLINE int bytes_each(int padded_channels) const {
    if (selector == Selector::kSketch) return SketchLayout{padded_channels}.bytes();
    return kSummaryCountBytes + 4 * anchors * padded_channels;
  }

  /// The summary that covers `key`.
  KVSTORE_INLINE uint8_t* of(const StoredHead& keys, int64_t key) const {
    const Slot slot = keys.paging.slot_of(keys.seq, key);
    const int64_t index = selector == Selector::kSketch ? slot.index / kHeaderTokens : 0;
    return &bytes(slot.block, keys.head, index * bytes_each(keys.pool.layout.padded_channels()));
  }
};

KVSTORE_INLINE constexpr int anchors_of(Selector selector, int requested) {
  if (selector == Selector::kStrided || selector == Selector::kImportant) return requested;
  return selector == Selector::kMinMax ? 2 : 1;
}

/// A sketch's error grows with the mean of the channels' variances, whichever channels the query looks at. Where that
/// is this many times their median, the sketch gets a count of 0, and its keys are scored exactly. About 2% of
/// SmolLM2's and Granite's sketches do.
constexpr float kMostVarianceRatio = 4.0f;

/// One channel's variance over the `rows` from `first_row` on, times their number.
KVSTORE_INLINE float spread_of(const float* channel, int stride, int first_row, int rows) {
  float sum = 0.0f;
  for (int row = first_row; row < rows; ++row) sum += channel[row * stride];
  const float mean = sum / static_cast<float>(rows - first_row);
  float spread = 0.0f;
  for (int row = first_row; row < rows; ++row)
    spread += (channel[row * stride] - mean) * (channel[row * stride] - mean);
  return spread;
}

KVSTORE_INLINE bool has_wide_channels(const float* spreads, int channels) {
  float total = 0.0f;
  for (int c = 0; c < channels; ++c) total += spreads[c];
  const float narrow = total / (kMostVarianceRatio * static_cast<float>(channels));
  int count = 0;
  for (int c = 0; c < channels; ++c) count += spreads[c] < narrow ? 1 : 0;
  return 2 * count > channels;
}

/// Sketches kHeaderTokens keys from `first` on. `scratch` holds as many padded keys.
KVSTORE_INLINE void make_sketch(const StoredHead& keys, int64_t first, float* scratch, uint8_t* sketch) {
  const SketchLayout layout{keys.pool.layout.padded_channels()};
  const int channels = layout.channels;
  float centre[kMaxHeadDim];
  int centred = 0;
  for (int i = 0; i < kHeaderTokens; ++i) decode_row(keys, first + i, scratch + i * channels);
  for (int c = 0; c < channels; ++c) centre[c] = spread_of(scratch + c, channels, first == 0 ? 1 : 0, kHeaderTokens);
  const bool is_usable = !has_wide_channels(centre, keys.pool.channels);
  for (int c = 0; c < channels; ++c) centre[c] = 0.0f;
  for (int i = 0; i < kHeaderTokens; ++i) {
    float* x = scratch + i * channels;
    if (is_rotated(keys.pool.format)) {
      decode_stored(keys, first + i, x);
    } else {
      rotate(x, channels);
    }
    if (first + i == 0 || !is_finite(largest_magnitude(x, channels))) continue;  // key 0 is unlike the others
    for (int c = 0; c < channels; ++c) centre[c] += x[c];
    ++centred;
  }
  for (int c = 0; c < channels; ++c) {
    const uint16_t stored = to_f16(centre[c] / static_cast<float>(greater(centred, 1)));
    write_as(sketch + kSummaryCountBytes + 2 * c, stored);
    centre[c] = from_f16(stored);
  }
  for (int at = layout.scales(); at < layout.bytes(); ++at) sketch[at] = 0;
  for (int i = 0; i < kHeaderTokens; ++i) {
    float energy[8] = {};
    float size[8] = {};
    for (int column = 0; column < channels / 8; ++column) {
      int signs = 0;
      KVSTORE_VECTORIZE
      for (int bit = 0; bit < 8; ++bit) {
        const float x = scratch[i * channels + 8 * column + bit] - centre[8 * column + bit];
        energy[bit] += x * x;
        size[bit] += magnitude(x);
        signs |= (x > 0.0f ? 1 : 0) << bit;
      }
      sketch[layout.signs() + column * kHeaderTokens + i] = static_cast<uint8_t>(signs);
    }
    for (int bit = 1; bit < 8; ++bit) {
      energy[0] += energy[bit];
      size[0] += size[bit];
    }
    // With this scale, signs times a query estimate the true product without bias.
    write_as(sketch + layout.scales() + 2 * i, to_bf16(size[0] == 0.0f ? 0.0f : energy[0] / size[0]));
  }
  write_as<int32_t>(sketch, is_usable ? kHeaderTokens : 0);
}

/// Importance [batch, keys, kv_heads] of one head's keys; keys beyond the tensor have none.
KVSTORE_INLINE float importance_of(const Floats<3>& importance, const StoredHead& keys, int64_t key) {
  return importance && key < importance.size[1] ? importance(keys.seq, key, keys.head) : 0.0f;
}

/// The key of `range` that ranks next after `previous` (-1: the best) by importance, later keys first among equals.
/// After the last, that one again.
KVSTORE_INLINE int64_t next_important(const Floats<3>& importance, const StoredHead& keys, KeyRange range,
                                      int64_t previous) {
  const float ceiling = previous < 0 ? kInfinity : importance_of(importance, keys, previous);
  int64_t best = previous < 0 ? range.begin : previous;
  float most = -kInfinity;
  for (int64_t key = range.begin; key < range.end; ++key) {
    const float value = importance_of(importance, keys, key);
    if (value >= most && (value < ceiling || previous < 0 || (value == ceiling && key < previous))) {
      most = value;
      best = key;
    }
  }
  return best;
}

/// Fills `anchors` [anchors, padded channels] from the keys of `range`, which starts a block.
KVSTORE_INLINE void make_anchors(const Summaries& rule, const StoredHead& keys, KeyRange range,
                                 const Floats<3>& importance, float* anchors) {
  const int channels = keys.pool.layout.padded_channels();
  if (rule.selector == Selector::kStrided || rule.selector == Selector::kImportant) {
    int64_t key = -1;
    for (int a = 0; a < rule.anchors; ++a) {
      key = rule.selector == Selector::kStrided ? range.begin + a * range.size() / rule.anchors
                                                : next_important(importance, keys, range, key);
      decode_row(keys, key, anchors + a * channels);
    }
    return;
  }
  float x[kMaxHeadDim];
  float* last = anchors + (rule.anchors - 1) * channels;
  for (int64_t key = range.begin; key < range.end; ++key) {
    decode_row(keys, key, x);
    if (key == range.begin) {
      for (int c = 0; c < channels; ++c) anchors[c] = last[c] = x[c];
    } else if (rule.selector == Selector::kMean) {
      for (int c = 0; c < channels; ++c) anchors[c] += x[c];
    } else {
      for (int c = 0; c < channels; ++c) last[c] = greater(last[c], x[c]);
      if (rule.selector != Selector::kMinMax) continue;
      for (int c = 0; c < channels; ++c) anchors[c] = lesser(anchors[c], x[c]);
    }
  }
  if (rule.selector != Selector::kMean) return;
  for (int c = 0; c < channels; ++c) anchors[c] /= static_cast<float>(range.size());
}

/// Brings the summary that starts at key `first` up to date, after a write into it. An unfinished sketch is not
/// made. `important` anchors are left to readers, as importance is not the block's.
KVSTORE_INLINE void refresh_summary(const Summaries& summaries, const StoredHead& keys, int64_t first, int64_t length,
                                    float* scratch) {
  uint8_t* summary = summaries.of(keys, first);
  const int64_t count = lesser(summaries.keys_each(keys.paging.block_size), length - first);
  if (summaries.selector == Selector::kSketch && count == kHeaderTokens) {
    make_sketch(keys, first, scratch, summary);
  } else if (summaries.selector == Selector::kSketch || summaries.selector == Selector::kImportant) {
    write_as<int32_t>(summary, 0);
  } else {
    make_anchors(summaries, keys, {first, first + count}, {}, reinterpret_cast<float*>(summary + kSummaryCountBytes));
    write_as(summary, static_cast<int32_t>(count));
  }
}

/// The anchors of `range`: the stored ones if they cover just those keys, or else made in `scratch`.
KVSTORE_INLINE const float* current_anchors(const Summaries& summaries, const StoredHead& keys, KeyRange range,
                                            const Floats<3>& importance, float* scratch) {
  const uint8_t* summary = summaries.of(keys, range.begin);
  if (read_as<int32_t>(summary) == range.size()) return reinterpret_cast<const float*>(summary + kSummaryCountBytes);
  make_anchors(summaries, keys, range, importance, scratch);
  return scratch;
}

}  // namespace kvstore

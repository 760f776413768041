// Adds a tile's values, weighted, to each row's totals.
#pragma once

#include "cpu/attend/decoded_tile.h"
#include "cpu/attend/packed_values.h"
#include "cpu/simd/pair_products.h"

namespace kvstore::cpu {
namespace {

/// Decode on float values: converts kVectors of each row in registers, for each whole set of them in `channels`.
/// The totals are in the order of `load_in_pairs`.
template <Format kFormat, int kRows, int kVectors>
__attribute__((noinline)) void add_rows(const uint8_t* const* values, int64_t count, KeyRange channels,
                                        const float* weights, float* totals, int64_t stride, Lookahead& ahead,
                                        float share) {
  constexpr int kWidth = kVectors * kLanes;
  constexpr int kKeys = greater(128 / kWidth, 1);  // for each step of the pacer
  auto pacer = ahead.pace<lines_for(kFormat, kKeys * kWidth)>(
      share, static_cast<int>(count / kKeys * (channels.size() / kWidth)));
  for (int64_t channel = channels.begin; channel < channels.end; channel += kWidth) {
    Vec sums[kRows * kVectors] = {};
    const auto add_key = [&](int64_t t) __attribute__((always_inline)) {
      add_outer_product<kRows, kVectors>([&](int r) { return splat(weights[r * kTile + t]); },
                                         [&](int v) { return load_in_pairs<kFormat>(values[t], channel, v); }, sums);
    };
    int64_t t = 0;
    for (; t + kKeys <= count; t += kKeys) {
      pacer.step();
      KVSTORE_UNROLL
      for (int key = 0; key < kKeys; ++key) add_key(t + key);
    }
    KVSTORE_PRAGMA(GCC unroll 1)
    for (; t < count; ++t) add_key(t);
    KVSTORE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      float* out = totals + i / kVectors * stride + channel + i % kVectors * kLanes;
      store(out, load(out) + sums[i]);
    }
  }
}

class ValueAdder {
 public:
  /// `channels`: the leading ones to add, in whole groups.
  ValueAdder(const AttendParams& params, int channels, int rows, bool precise)
      : pool_(params.v_pool), channels_(channels), rows_(rows) {
    const Format format = pool_.format;
    const bool may_round = !precise && !pool_.centred();
#ifdef KVSTORE_BF16_DOT
    // Quantized values lose far more than this rounding does; f16, f32 and centred keys would notice it. Below 8 bits,
    // only matrix registers beat the products of bytes.
    const bool gains = is_quantized(format) ? rows >= kFewestDecodedRows && (kHasMatrices || code_bits(format) == 8)
                                            : rows > kDecodeRows && format == Format::kBf16;
    bf16_pairs_ = gains && params.q.dtype == Dtype::kBf16 && may_round && !params.relative_values;
#endif
    if (is_quantized(format) && may_round && !bf16_pairs_) {
      packed_.emplace(pool_, channels);
    } else if (rows > kDecodeRows || !is_read_in_place(pool_)) {
      decoded_.emplace(pool_, channels);
    }
  }

  /// Whether the weights must be pairs of bf16.
  bool takes_pairs() const { return bf16_pairs_; }
  /// Whether they are rounded to integers.
  bool takes_integers() const { return packed_.has_value(); }

  /// Call before a tile's first `add`.
  void load_tile(const TileRows& stored, int count) {
    if (decoded_) decoded_->decode(stored, count);
#ifdef KVSTORE_BF16_DOT
    if (bf16_pairs_) pair_rows(decoded_->row(0), decoded_->stride(), count, channels_);
#endif
  }

  /// totals [rows, stride] += weights [rows, kTile] times the values. Fetches the next tile up to `share`, and may
  /// overwrite the weights.
  void add(const TileRows& stored, const KeyTile& keys, int rows, float* weights, float* totals, int64_t stride,
           Lookahead& ahead, float share) {
    if (packed_) return packed_->add(stored, keys, rows, weights, totals, stride, ahead);
    add_floats(stored, keys.count, rows, weights, totals, stride, ahead, share);
  }

  /// Call after the last `add`: puts the channels of `totals` in order.
  void finish(float* totals, int64_t stride) const {
    for (int row = 0; row < rows_ && packed_; ++row) packed_->finish(totals + row * stride);
    for (int row = 0; row < rows_ && !packed_ && !decoded_; ++row) {
      float* const end = totals + row * stride + channels_;
      for (float* pair = end - channels_; pair < end && pool_.format == Format::kBf16; pair += 2 * kLanes) {
        const Vec even = load(pair);
        const Vec odd = load(pair + kLanes);
        store(pair, shuffle<Words>(even, odd, [](int i) { return i % 2 * kLanes + i / 2; }));
        store(pair + kLanes, shuffle<Words>(even, odd, [](int i) { return i % 2 * kLanes + (kLanes + i) / 2; }));
      }
      if (overlap() > 0) std::fill(std::copy(end - kGroup + overlap(), end, end - kGroup), end, 0.0f);
    }
  }

 private:
  static constexpr int kRows = 4;

  /// Of the last group with the one before it, in rows that are read in place.
  int overlap() const { return greater(channels_ - pool_.channels, 0); }

  __attribute__((noinline)) void add_floats(const TileRows& stored, int count, int rows, const float* weights,
                                            float* totals, int64_t stride, Lookahead& ahead, float share) {
    if (!decoded_) return add_in_place(stored, count, rows, weights, totals, stride, ahead);
    const WordMatrix values{decoded_->row(0), decoded_->stride()};
#ifdef KVSTORE_BF16_DOT
    if (bf16_pairs_) {
      return multiply_pairs<true>({weights, kTile}, values, {0, rows}, channels_, round_up(count, 2 * kPairDepth) / 2,
                                  1.0f, totals, stride, ahead, share);
    }
#endif
    multiply_rows<FloatSum, true>({weights, kTile}, values, {0, rows}, channels_, count, 1.0f, totals, stride, ahead,
                                  share);
  }

  void add_in_place(const TileRows& stored, int count, int row_count, const float* weights, float* totals,
                    int64_t stride, Lookahead& ahead) const {
    float share = ahead.share_taken();
    const float part = (1.0f - share) / static_cast<float>(ceil_div(row_count, kRows) * channels_);
    with_format(pool_.format, [&](auto format) {
      constexpr Format kFormat = format.value;
      if constexpr (!is_quantized(kFormat)) {
        for_row_blocks<kRows>(0, row_count, [&](auto rows, int row) {
          int channel = 0;
          const auto add_while_whole = [&](auto vectors) {
            const int whole = (lesser(channels_, pool_.channels / kGroup * kGroup) - channel) /
                              (vectors.value * kLanes) * (vectors.value * kLanes);
            if (whole == 0) return;
            add_rows<kFormat, decltype(rows)::value, vectors.value>(
                stored.rows, count, {channel, channel + whole}, weights + row * kTile, totals + row * stride, stride,
                ahead, share += static_cast<float>(whole) * part);
            channel += whole;
          };
          // It takes eight sums to hide the latency of their additions.
          constexpr int kWidest = rows.value == 1 ? 8 : rows.value * 5 < kRegisters ? 4 : 2;
          if constexpr (kWidest > 4) add_while_whole(Constant<8>{});
          if constexpr (kWidest > 2) add_while_whole(Constant<4>{});
          if constexpr (kWidest == 2 || 4 * kLanes > kGroup) add_while_whole(Constant<2>{});
          if (overlap() == 0) return;
          add_rows<kFormat, decltype(rows)::value, lesser(kWidest, kGroup / kLanes)>(
              stored.rows, count, {pool_.channels - kGroup, pool_.channels}, weights + row * kTile,
              totals + row * stride + overlap(), stride, ahead, share += kGroup * part);
        });
      }
    });
  }

  const Pool& pool_;
  int channels_;
  int rows_;
  std::optional<DecodedTile> decoded_;
  std::optional<PackedAdder> packed_;
  bool bf16_pairs_ = false;
#ifdef KVSTORE_BF16_DOT
  [[maybe_unused]] MatrixLease lease_;
#endif
};

}  // namespace
}  // namespace kvstore::cpu

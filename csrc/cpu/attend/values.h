// Adds a tile's values, weighted, to each row's totals.
#pragma once

#include "cpu/attend/decoded_tile.h"
#include "cpu/attend/integer_values.h"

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
  ValueAdder(const AttendParams& params, int channels, int rows)
      : pool_(params.v_pool), channels_(channels), rows_(rows) {
    const Format format = pool_.format;
    if (rows > kDecodeRows || !is_read_in_place(pool_) || format == Format::kRot4Keys ||
        (is_quantized(format) && params.precise)) {
      decoded_.emplace(pool_, channels);
    } else if (is_quantized(format)) {
      integers_.emplace(pool_, channels);
    }
#ifdef KVSTORE_BF16_DOT
    // Quantized values lose far more than this rounding does; f16, f32 and centred keys would notice it.
    bf16_pairs_ = params.q.dtype == Dtype::kBf16 && !params.precise && rows > kDecodeRows && format >= Format::kBf16 &&
                  format != Format::kRot4Keys;
#endif
  }

  /// totals [rows, stride] += weights [rows, kTile] times the values, from `first_row` on. May overwrite the
  /// weights. Fetches the rest of the next tile.
  void add(const TileRows& stored, int count, int first_row, float* weights, float* totals, int64_t stride,
           Lookahead& ahead) {
    if (integers_)
      return integers_->add(stored, count, rows_ - first_row, weights + first_row * kTile, totals + first_row * stride,
                            stride, ahead);
    if (!decoded_) return add_in_place(stored, count, first_row, weights, totals, stride, ahead);
    decoded_->decode(stored, count);
#ifdef KVSTORE_BF16_DOT
    if (bf16_pairs_) {
      pair_up(count, first_row, weights);
      return multiply_rows<Bf16Sum, true>({weights, kTile}, {decoded_->row(0), 2 * decoded_->stride()},
                                          {first_row, rows_}, channels_, ceil_div(count, 2), 1.0f, totals, stride,
                                          ahead, 1.0f);
    }
#endif
    multiply_rows<FloatSum, true>({weights, kTile}, {decoded_->row(0), decoded_->stride()}, {first_row, rows_},
                                  channels_, count, 1.0f, totals, stride, ahead, 1.0f);
  }

  /// Call after the last `add`: puts the channels of `totals` in order.
  void finish(float* totals, int64_t stride) const {
    if (decoded_ || pool_.format != Format::kBf16) return;
    for (int row = 0; row < rows_; ++row) {
      for (float* pair = totals + row * stride; pair < totals + row * stride + channels_; pair += 2 * kLanes) {
        const Vec even = load(pair);
        const Vec odd = load(pair + kLanes);
        KVSTORE_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) pair[2 * lane] = even[lane], pair[2 * lane + 1] = odd[lane];
      }
    }
  }

 private:
  static constexpr int kRows = 4;

  void add_in_place(const TileRows& stored, int count, int first_row, const float* weights, float* totals,
                    int64_t stride, Lookahead& ahead) const {
    float share = ahead.share_taken();
    const float part = (1.0f - share) / static_cast<float>(ceil_div(rows_ - first_row, kRows) * channels_);
    with_format(pool_.format, [&](auto format) {
      constexpr Format kFormat = format.value;
      if constexpr (!is_quantized(kFormat)) {
        for_row_blocks<kRows>(first_row, rows_, [&](auto rows, int row) {
          int channel = 0;
          const auto add_while_whole = [&](auto vectors) {
            const int whole = (channels_ - channel) / (vectors.value * kLanes) * (vectors.value * kLanes);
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
        });
      }
    });
  }

#ifdef KVSTORE_BF16_DOT
  /// Has the nearest bf16 in its high half.
  KVSTORE_INLINE static Words rounded(Vec x) {
    return reinterpret_cast<Words>(reinterpret_cast<Unsigned>(x) + 0x8000u);
  }

  /// Packs neighbouring keys' weights into words in place, and each odd row of values into the even one before it.
  void pair_up(int count, int first_row, float* weights) const {
    for (float* row = weights + first_row * kTile; row < weights + rows_ * kTile; row += kTile) {
      for (int t = 0; t < kTile; t += 2 * kLanes)
        store(row + t / 2, as_floats(pack_bf16(load(row + t), load(row + t + kLanes))));
    }
    for (int t = 0; t < count; t += 2) {
      for (int c = 0; c < channels_; c += kLanes) {
        const Words odd = t + 1 < count ? rounded(load(decoded_->row(t + 1) + c)) & ~0xffff : Words{};
        store(decoded_->row(t) + c, as_floats(shift_down(rounded(load(decoded_->row(t) + c)), 16) | odd));
      }
    }
  }
#endif

  const Pool& pool_;
  int channels_;
  int rows_;
  std::optional<DecodedTile> decoded_;
  std::optional<IntegerAdder> integers_;
  [[maybe_unused]] bool bf16_pairs_ = false;
};

}  // namespace
}  // namespace kvstore::cpu

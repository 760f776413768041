// Adds a tile's values, weighted, to each row's totals.
#pragma once

#include "cpu/decoded_tile.h"
#include "cpu/integer_values.h"

namespace kvstore::cpu {
namespace {

/// Decode on float values: converts kPairs pairs of vectors of each row in registers, from `first_pair` on.
template <Format kFormat, int kRows, int kPairs>
__attribute__((noinline)) void add_unpacked(const TileCodec<kFormat> codec, int count, int first_pair,
                                            const float* weights, float* totals, int64_t stride, Lookahead& ahead,
                                            float share) {
  Pacer pacer = ahead.pace(share, count);
  const int64_t first_group = first_pair / kPairsPerGroup;
  const int64_t first_lane = kPairs >= kPairsPerGroup ? 0 : first_pair % kPairsPerGroup * kLanes;
  Vec sums[kRows][kPairs][2] = {};
  for (int64_t t = 0; t < count; ++t) {
    pacer.step();
    Vec values[kPairs][2];
    KVSTORE_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      codec.load_values(t, first_group + p / kPairsPerGroup, first_lane + p % kPairsPerGroup * kLanes, values[p]);
    }
    KVSTORE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec weight = splat(weights[r * kTile + t]);
      KVSTORE_UNROLL
      for (int p = 0; p < kPairs; ++p) {
        for (int half = 0; half < 2; ++half) sums[r][p][half] = fma(weight, values[p][half], sums[r][p][half]);
      }
    }
  }
  KVSTORE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    KVSTORE_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      float* out = totals + r * stride + pair_channel(first_pair + p);
      store(out, load(out) + sums[r][p][0]);
      store(out + kGroup / 2, load(out + kGroup / 2) + sums[r][p][1]);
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

 private:
  static constexpr int kRows = 4;
  static constexpr int kPairs = kRegisters / 16;

  void add_in_place(const TileRows& stored, int count, int first_row, const float* weights, float* totals,
                    int64_t stride, Lookahead& ahead) const {
    const int pairs = channels_ / (2 * kLanes);
    const float part = (1.0f - ahead.share_taken()) / static_cast<float>(ceil_div(rows_ - first_row, kRows) * pairs);
    float share = ahead.share_taken();
    with_format(pool_.format, [&](auto format) {
      constexpr Format kFormat = format.value;
      if constexpr (!is_quantized(kFormat)) {
        const TileCodec<kFormat> codec{stored.rows, pool_.layout, nullptr};
        for_row_blocks<kRows>(first_row, rows_, [&](auto rows, int row) {
          int pair = 0;
          for (; pair + kPairs <= pairs; pair += kPairs) {
            add_unpacked<kFormat, rows.value, kPairs>(codec, count, pair, weights + row * kTile, totals + row * stride,
                                                      stride, ahead, share += kPairs * part);
          }
          if constexpr (kPairs > kPairsPerGroup) {
            if (pair < pairs)
              add_unpacked<kFormat, rows.value, 1>(codec, count, pair, weights + row * kTile, totals + row * stride,
                                                   stride, ahead, share += part);
          }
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

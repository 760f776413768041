// Each channel's mean and variance over each tile of keys, from which sparse prefill estimates the tile's mass.
#pragma once

#include "cpu/attend/decoded_tile.h"
#include "cpu/attend/queries.h"
#include "cpu/simd/pair_products.h"

namespace kvstore::cpu {
namespace {

/// One sequence's moments, in *panels* of kTile tiles that are laid out for the matrix product: the means
/// [channels, kTile], then the variances. They are made anew in each call, so nothing stored can be stale.
class Moments {
 public:
  /// Tiles of a panel that lie outside `tiles` have zeros.
  Moments(const AttendParams& params, int64_t seq, KeyRange tiles)
      : params_(params),
        seq_(seq),
        tiles_(tiles),
        panels_(panels_of(tiles)),
        channels_(params.k_pool.layout.padded_channels()),
        values_(panel_count() * 2 * channels_ * kTile) {}

  static KeyRange panels_of(KeyRange tiles) { return {tiles.begin / kTile, ceil_div<int64_t>(tiles.end, kTile)}; }

  /// Over all KV heads.
  int64_t panel_count() const { return tiles_.size() > 0 ? panels_.size() * params_.k_pool.heads : 0; }

  /// For each panel of `panels`, fills `out(panel)` [rows, kTile] with q.mean + q^2.variance / 2 for the scaled
  /// queries.
  template <class Out>
  void estimate(const Queries& queries, KeyRange panels, const Out& out) const {
    const int depth = 2 * channels_;
    const Buffer<float> powers(int64_t{queries.rows} * depth);
    for (int64_t row = 0; row < queries.rows; ++row) {
      for (int c = 0; c < channels_; c += kLanes) {
        const Vec query = load(queries.row(row) + c) * params_.scoring.scale;
        store(&powers[row * depth + c], query);
        store(&powers[row * depth + channels_ + c], query * query * 0.5f);
      }
    }
    Lookahead idle;
    idle.seal();
    const auto multiply_panels = [&](const auto& multiply, const void* rows, int words) {
      for (int64_t index = panels.begin; index < panels.end; ++index) {
        multiply({rows, words}, {panel(queries.block.kv_head, index), kTile}, {0, queries.rows}, kTile, words, 1.0f,
                 out(index), kTile, idle, 0.0f);
      }
    };
#ifdef KVSTORE_BF16_DOT
    if (in_pairs()) {
      [[maybe_unused]] const MatrixLease lease;
      const Buffer<int32_t> pairs(int64_t{queries.rows} * channels_);
      write_pairs(powers.data(), queries.rows * depth, pairs.data());
      return multiply_panels(*multiply_pairs<false>, pairs.data(), channels_);
    }
#endif
    multiply_panels(multiply_rows<FloatSum, false>, powers.data(), depth);
  }

  /// Makes one of the `panel_count()` panels.
  void make_panel(int64_t number) const {
    const Pool& pool = params_.k_pool;
    const StoredHead stored{pool, params_.paging, seq_, static_cast<int>(number % pool.heads)};
    const int64_t index = panels_.begin + number / pool.heads;
    const KeyRange tiles = tiles_.overlap({index * kTile, (index + 1) * kTile});
    float* out = panel(stored.head, index);
    std::fill_n(out, 2 * channels_ * kTile, 0.0f);
    DecodedTile decoded(pool, channels_);
    TileRows rows[2];
    Lookahead ahead;
    const auto find = [&](int64_t tile) {
      KeyTile keys;
      keys.set_range(tile * kTile, kTile);
      ahead.finish();
      ahead.clear();
      rows[tile % 2].locate(stored, keys, false, ahead);
      ahead.seal();
    };
    find(tiles.begin);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      if (tile + 1 < tiles.end) find(tile + 1);
      decoded.decode(rows[tile % 2], kTile);
      // Rotated channels all have about the same variance, which would tell less.
      for (int t = 0; t < kTile && is_rotated(pool.format); ++t) unrotate(decoded.row(t), channels_);
      write_column(decoded, out + tile % kTile, ahead);
    }
#ifdef KVSTORE_BF16_DOT
    if (in_pairs()) pair_rows(out, kTile, 2 * channels_, kTile);
#endif
  }

 private:
  /// Where the CPU multiplies bf16, a model in bf16 gets moments that are rounded as its keys were.
  bool in_pairs() const { return params_.q.dtype == Dtype::kBf16 && !params_.precise; }

  float* panel(int kv_head, int64_t index) const {
    return &values_[(kv_head * panels_.size() + index - panels_.begin) * 2 * channels_ * kTile];
  }

  void write_column(const DecodedTile& keys, float* out, Lookahead& ahead) const {
    constexpr int kSums = 4;  // to hide the latency of their additions
    auto pacer = ahead.pace<4>(1.0f, 2 * kTile / kSums * (channels_ / kLanes));
    for (int c = 0; c < channels_; c += kLanes) {
      const auto mean_of = [&](const auto& add) {
        Vec sums[kSums] = {};
        for (int t = 0; t < kTile; t += kSums) {
          pacer.step();
          for (int i = 0; i < kSums; ++i) sums[i] = add(sums[i], load(keys.row(t + i) + c));
        }
        return ((sums[0] + sums[1]) + (sums[2] + sums[3])) * (1.0f / kTile);
      };
      const Vec mean = mean_of([&](Vec sum, Vec x) { return sum + x; });
      const Vec variance = mean_of([&](Vec sum, Vec x) { return fma(x - mean, x - mean, sum); });
      for (int lane = 0; lane < kLanes; ++lane) {
        out[(c + lane) * kTile] = mean[lane];
        out[(channels_ + c + lane) * kTile] = variance[lane];
      }
    }
  }

  const AttendParams& params_;
  int64_t seq_;
  KeyRange tiles_;
  KeyRange panels_;
  int channels_;
  Buffer<float> values_;  // [kv_heads, panels, 2 * channels, kTile]
};

}  // namespace
}  // namespace kvstore::cpu

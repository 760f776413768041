// Adds quantized values by products of integers. For each tile, row and group, the weights times the scales become
// unsigned bytes, which meet the signed levels of four keys at a time. Against 8-bit codes they have 16 bits.
#pragma once

#include "cpu/attend/packed_rows.h"

namespace kvstore::cpu {
namespace {

/// Weights are rounded up by these fractions of a step, not all by a half: many small ones beside a large one would
/// otherwise vanish together. Adding 2^15 leaves the whole part in a float's second byte.
alignas(kLineBytes) constexpr std::array<float, kTile> kDither = [] {
  std::array<float, kTile> dither{};
  for (int t = 0; t < kTile; ++t) dither[t] = 0x1p15f + (static_cast<float>((t * 39 + 32) % kTile) + 0.5f) / kTile;
  return dither;
}();

class PackedAdder {
 public:
  /// `channels`: the leading ones to add, in whole groups.
  PackedAdder(const Pool& pool, int channels)
      : layout_(pool.layout), packer_(pool), groups_(channels / kGroup), span_(span_for(groups_)) {
    with_format(pool.format, [&](auto format) {
      if constexpr (is_quantized(format.value))
        kernel_ =
            with_span(span_, [](auto span) { return &PackedAdder::add_tile<decltype(format)::value, span.value>; });
    });
  }

  /// totals [rows, stride] += weights [rows, kTile] times the values. Fetches the rest of the next tile.
  /// How a weight is rounded depends on its lane, so the keys first move up by the tile's `lead`, to the lanes that
  /// they have for queries that see more of it.
  void add(const TileRows& stored, const KeyTile& keys, int rows, float* weights, float* totals, int64_t stride,
           Lookahead& ahead) {
    const int lead = keys.lead();
    if (lead > 0) move_up(weights, rows, lead);
    Fetcher fetcher = ahead.take(Side::kValues, 1.0f);
    const PackedTile tile = packer_.pack(stored, keys.count, lead, fetcher);
    (this->*kernel_)(tile, rows, weights, totals, stride, fetcher);
  }

  /// Puts a row's channels in order. Until then, the groups of a span take turns at each four.
  void finish(float* totals) const {
    for (float* span = totals; span < totals + groups_ * kGroup && kQuads > 1 && span_ > 1; span += span_ * kGroup) {
      Four fours[kQuads * kQuadWords];
      memcpy(fours, span, span_ * kGroup * sizeof(float));
      for (int group = 0; group < span_; ++group) {
        for (int word = 0; word < kQuadWords; ++word)
          write_as(span + group * kGroup + 4 * word, fours[word * span_ + group]);
      }
    }
  }

 private:
  __attribute__((noinline)) static void move_up(float* weights, int rows, int lead) {
    for (float* row = weights; row < weights + rows * kTile; row += kTile) {
      std::copy_backward(row, row + kTile - lead, row + kTile);
      std::fill_n(row, lead, 0.0f);
    }
  }

  /// A span of groups of a whole tile, unpacked, in vectors of keys.
  template <Format kFormat, int kSpan>
  struct Span {
    using Rows = PackedRows<kFormat, kSpan, true>;
    static constexpr int kVectors = kTile / Rows::kKeys;
    static constexpr int kMiddle = middle_level(kFormat);
    static constexpr bool kTwoBytes = Rows::kBits == 8;  // of a weight
    /// Narrow sums cannot hold two products with 8-bit levels. Those are widened to pairs of keys.
    static constexpr bool kInPairs = kNarrowQuads && kTwoBytes;
    static constexpr bool kHasSigns = !is_rotated(kFormat) && !kTwoBytes;
    /// Rows that share each load of the levels.
    static constexpr int kRows = kNarrowQuads || kTwoBytes ? 1 : 2;

    /// What the weights that meet in one narrow sum may add up to.
    static constexpr int kRoom = INT16_MAX / kMiddle;
    /// The vectors that are added up before they are widened: as many as leave the largest weight nearly 8 bits.
    static constexpr int kChain = clamped<int>(std::bit_floor<unsigned>(kRoom / 400), 2, kVectors);
    /// Where even two leave it too few, the limit is on the sum of their weights, which are seldom all large.
    static constexpr bool kBySums = kNarrowQuads && !kInPairs && kRoom < 800;
    static constexpr int kLargest = kTwoBytes      ? INT16_MAX - 1
                                    : kBySums      ? kRoom - 5
                                    : kNarrowQuads ? lesser(kRoom / (2 * kChain), UINT8_MAX)
                                                   : UINT8_MAX;

    PackedTile tile;
    RowLayout layout;
    int64_t group;
    Words levels[kVectors][kInPairs ? 2 * kQuadWords : kQuadWords];  // for the rows after the first block
    Vec scales[kVectors];                                            // without their signs, which the levels get
    Words signs[kVectors];  // all bits set in the bytes of keys whose scale is negative
    Vec middles[kVectors];  // the value of the middle level, where there is a minimum
    Vec unknown;            // NaN where one of a group's scales is, which integers cannot carry

    KVSTORE_INLINE void read_scales(Fetcher& fetcher) {
      Vec nans{};
      tile.for_every<2 * Rows::kKeys>(kTile, layout.bytes, [&](int64_t pair, const uint8_t* row) KVSTORE_INLINED {
        fetcher.step<1>();
        KVSTORE_UNROLL
        for (int64_t i = 0; i < 2; ++i) {
          const int64_t v = 2 * pair + i;
          const Rows rows{row + i * Rows::kKeys * layout.bytes, layout, group};
          const Vec scale = rows.scales();
          scales[v] = kHasSigns ? absolute(scale) : scale;
          if constexpr (kHasSigns) signs[v] = spread_quads<0>(as_words(scale) >> 31);
          if constexpr (has_minimum(kFormat)) middles[v] = fma(scale, splat(float{kMiddle}), rows.minimums());
        }
        nans += scales[2 * pair] + scales[2 * pair + 1];
      });
      unknown = join_quads<kSpan>(nans * 0.0f, [](Vec a, Vec b) KVSTORE_INLINED { return a + b; });
    }

    KVSTORE_INLINE void unpack(int64_t v, const uint8_t* row, Words (&out)[kQuadWords]) const {
      Rows{row, layout, group}.template levels<kMiddle>(out, kHasSigns ? signs[v] : Words{});
    }

    KVSTORE_INLINE void unpack_all(Fetcher& fetcher) {
      tile.for_every<Rows::kKeys>(kTile, layout.bytes, [&](int64_t v, const uint8_t* row) KVSTORE_INLINED {
        fetcher.step<ceil_div(Rows::kHalfLines, 12)>();
        Words bytes[kQuadWords];
        unpack(v, row, bytes);
        KVSTORE_UNROLL
        for (int word = 0; word < kQuadWords; ++word) {
          if constexpr (kInPairs) {  // keys 0 and 2, and keys 1 and 3
            levels[v][word] = reinterpret_cast<Words>(reinterpret_cast<Shorts>(shift_up(bytes[word], 8)) >> 8);
            levels[v][kQuadWords + word] = reinterpret_cast<Words>(reinterpret_cast<Shorts>(bytes[word]) >> 8);
          } else {
            levels[v][word] = bytes[word];
          }
        }
      });
    }

    /// Of a tile's 64 numbers, one for each lane of vector `v`.
    KVSTORE_INLINE static Vec of_keys(const float* numbers, int v) {
      const float* at = numbers + v * Rows::kKeys;
      if constexpr (kSpan == 1) return load(at);
      if constexpr (kSpan == kQuads) return as_floats(load_table(reinterpret_cast<const uint8_t*>(at)));
      const Vec all = load(numbers + v / kSpan * kLanes);
      return v % 2 == 0
                 ? shuffle<Words>(all, all, [](int i) { return i / 4 / kSpan * 4 + i % 4; })
                 : shuffle<Words>(all, all, [](int i) { return (kLanes / 2 + i / 4 / kSpan * 4 + i % 4) % kLanes; });
    }

    /// One row's weights times the scales.
    struct Weights {
      Vec scaled[kVectors];
      Vec stretch;
      Vec unit;    // the value of one integer step
      Vec offset;  // the weighted sum of the middles

      KVSTORE_INLINE Words bytes(int v) const {
        return spread_quads<1>(as_words(fma(scaled[v], stretch, of_keys(kDither.data(), v))));
      }
      /// Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
      KVSTORE_INLINE Words steps(int v) const { return as_words(fma(scaled[v], stretch, splat(0x1.8p23f))); }
    };

    KVSTORE_INLINE void weigh(const float* weights, Weights& out) const {
      const Vec* own_scales = reloaded(scales);
      const Vec* own_middles = reloaded(middles);
      Vec top{};
      Vec offset{};
      KVSTORE_UNROLL
      for (int v = 0; v < kVectors; v += 2) {
        const Vec own[2] = {of_keys(weights, v), of_keys(weights, v + 1)};
        const Vec a = out.scaled[v] = own[0] * own_scales[v];
        const Vec b = out.scaled[v + 1] = own[1] * own_scales[v + 1];
        top = larger(kBySums ? (a + b) + swap_lanes<1>(a + b) : larger(a, b), top);
        if constexpr (has_minimum(kFormat))
          offset = fma(own[0], own_middles[v], fma(own[1], own_middles[v + 1], offset));
      }
      const Vec unit =
          join_quads<kSpan>(top, [](Vec a, Vec b) KVSTORE_INLINED { return larger(a, b); }) * (1.0f / kLargest);
      out.stretch = unit >= FLT_MIN ? 1.0f / unit : Vec{};
      out.unit = unit + unknown;
      if constexpr (has_minimum(kFormat))
        out.offset = join_quads<kSpan>(offset, [](Vec a, Vec b) KVSTORE_INLINED { return a + b; });
    }

    /// Fills `sums` with the products of each word of channels.
    template <bool kUnpacks, int kCount>
    KVSTORE_INLINE void multiply(const Weights* weights, Words (&sums)[kCount][kQuadWords], Fetcher& fetcher) {
      constexpr int kLines = ceil_div(Rows::kHalfLines, 12);
      if constexpr (kInPairs) {
        PairSum pairs[kQuadWords];
        KVSTORE_PRAGMA(GCC unroll 2)
        for (int v = 0; v < kVectors; ++v) {
          if (v % 2 == 0) fetcher.step<kLines>();
          const Words steps = weights->steps(v);
          const Words even = move_bytes(steps, [](int i) { return i % 4 / 2 * 8 + i % 2; });
          const Words odd = move_bytes(steps, [](int i) { return i % 4 / 2 * 8 + i % 2 + 4; });
          KVSTORE_UNROLL
          for (int word = 0; word < kQuadWords; ++word) {
            pairs[word].add(even, levels[v][word]);
            pairs[word].add(odd, levels[v][kQuadWords + word]);
          }
        }
        for (int word = 0; word < kQuadWords; ++word) sums[0][word] = pairs[word].total();
      } else if constexpr (kNarrowQuads) {
        KVSTORE_PRAGMA(GCC unroll 1)
        for (int first = 0; first < kVectors; first += kChain) {
          fetcher.step<ceil_div(kChain, 4)>();
          Words bytes[kChain];
          KVSTORE_UNROLL
          for (int i = 0; i < kChain; ++i) bytes[i] = weights->bytes(first + i);
          KVSTORE_UNROLL
          for (int word = 0; word < kQuadWords; ++word) {
            Words sum{};
            KVSTORE_UNROLL
            for (int i = 0; i < kChain; ++i) sum = add_quads(sum, bytes[i], levels[first + i][word]);
            sums[0][word] += widen_quads(sum);
          }
        }
      } else {
        Words highs[kQuadWords] = {};
        tile.for_every<Rows::kKeys>(kTile, layout.bytes, [&](int64_t v, const uint8_t* row) KVSTORE_INLINED {
          fetcher.step<kUnpacks ? ceil_div(Rows::kHalfLines, 12) : 1>();
          Words bytes[kCount];
          for (int r = 0; r < kCount; ++r)
            bytes[r] = kTwoBytes ? spread_quads<0>(weights[r].steps(v)) : weights[r].bytes(v);
          const Words high = spread_quads<1>(weights->steps(v));
          Words own[kQuadWords];
          if constexpr (kUnpacks) unpack(v, row, own);
          KVSTORE_UNROLL
          for (int word = 0; word < kQuadWords; ++word) {
            Words level = kUnpacks ? levels[v][word] = own[word] : levels[v][word];
            if (kCount > 1 || kTwoBytes) KVSTORE_PIN(level);
            for (int r = 0; r < kCount; ++r) sums[r][word] = add_quads(sums[r][word], bytes[r], level);
            if (kTwoBytes) highs[word] = add_quads(highs[word], high, level);
          }
        });
        for (int word = 0; word < kQuadWords && kTwoBytes; ++word) sums[0][word] += shift_up(highs[word], 8);
      }
    }

    template <int kCount, bool kUnpacks>
    KVSTORE_INLINE void add_rows(const Weights* weights, float* totals, int64_t stride, Fetcher& fetcher) {
      Words sums[kCount][kQuadWords] = {};
      multiply<kUnpacks>(weights, sums, fetcher);
      KVSTORE_UNROLL
      for (int r = 0; r < kCount; ++r) {
        KVSTORE_UNROLL
        for (int word = 0; word < kQuadWords; word += kQuads / kSpan) {
          float* at = totals + r * stride + 4 * kSpan * word;
          const Vec before = has_minimum(kFormat) ? load(at) + weights[r].offset : load(at);
          store(at, fma(to_floats(sum_runs<kQuads / kSpan, kSpan>(sums[r] + word)), weights[r].unit, before));
        }
      }
    }
  };

  template <Format kFormat, int kSpan>
  void add_tile(PackedTile tile, int rows, const float* weights, float* totals, int64_t stride, Fetcher fetcher) const {
    using Own = Span<kFormat, kSpan>;
    constexpr int kWeighedRows = 4;  // at a time, so that no product waits for a division
    Own span;
    span.tile = tile;
    span.layout = layout_;
    typename Own::Weights weighed[kWeighedRows];
    for (int64_t group = 0; group < groups_; group += kSpan) {
      span.group = group;
      span.read_scales(fetcher);
      if constexpr (kNarrowQuads) span.unpack_all(fetcher);
      for (int64_t first = 0; first < rows; first += kWeighedRows) {
        const int64_t count = lesser<int64_t>(rows - first, kWeighedRows);
        KVSTORE_PRAGMA(GCC unroll 1)
        for (int64_t r = 0; r < count; ++r) span.weigh(weights + (first + r) * kTile, weighed[r]);
        KVSTORE_PRAGMA(GCC unroll 1)
        for (int64_t r = 0; r < count; r += Own::kRows) {
          float* out = totals + (first + r) * stride + group * kGroup;
          with_constant<Own::kRows>(static_cast<int>(count - r), [&](auto block) KVSTORE_INLINED {
            if (!kNarrowQuads && first + r == 0)
              return span.template add_rows<block.value, true>(weighed, out, stride, fetcher);
            span.template add_rows<block.value, false>(weighed + r, out, stride, fetcher);
          });
        }
      }
    }
    fetcher.finish();
  }

  RowLayout layout_;
  TilePacker packer_;
  int groups_;
  int span_;
  void (PackedAdder::*kernel_)(PackedTile, int, const float*, float*, int64_t, Fetcher) const = nullptr;
};

}  // namespace
}  // namespace kvstore::cpu

// Matrix products in registers. The blocked one serves three kinds of 32-bit word.
#pragma once

#include "cpu/codecs.h"

namespace kvstore::cpu {
namespace {

/// Up to this many query rows are decode: rows are unpacked in registers, and again for each block of queries.
/// More are prefill, which decodes a tile once.
constexpr int kDecodeRows = 8;

/// A register block is kBlockRows by `kBlockVectors<Sum>` sums, which leaves room for the operands.
constexpr int kBlockRows = 6;
template <class Sum>
constexpr int kBlockVectors = kRegisters == 32 && sizeof(Sum) == sizeof(Vec) ? 4 : 2;

/// A word is one float32.
struct FloatSum {
  Vec sum{};

  KVSTORE_INLINE void add(Words a, Words b) { sum = fma(as_floats(a), as_floats(b), sum); }
};

/// sums [kRows, kColumns] += row(r) * column(c). The shorter side waits in registers while the longer one is read.
template <int kRows, int kColumns, class Row, class Column>
KVSTORE_INLINE void add_outer_product(const Row& row, const Column& column, Vec* sums) {
  constexpr bool kHoldsRows = kRows < kColumns;
  constexpr int kHeld = lesser(kRows, kColumns);
  Vec held[kHeld];
  KVSTORE_UNROLL
  for (int i = 0; i < kHeld; ++i) held[i] = in_register(kHoldsRows ? row(i) : column(i));
  KVSTORE_UNROLL
  for (int j = 0; j < kRows + kColumns - kHeld; ++j) {
    const Vec read = in_register(kHoldsRows ? column(j) : row(j));
    KVSTORE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      Vec& sum = sums[kHoldsRows ? i * kColumns + j : j * kColumns + i];
      sum = fma(held[i], read, sum);
    }
  }
}

/// For each of kCount f16 rows `centre(i)`, its products with up to four `queries` [kRows, channels]. It takes two
/// centres to hide the latency of the sums.
template <int kRows, size_t kCount, class Centre>
KVSTORE_INLINE std::array<Four, kCount> multiply_centres(const float* queries, int64_t channels, const Centre& centre) {
  Vec sums[kCount * 4] = {};
  for (int64_t group = 0; group < channels; group += kGroup) {
    KVSTORE_UNROLL
    for (int64_t c = group; c < group + kGroup; c += kLanes) {
      Vec values[kCount];
      KVSTORE_UNROLL
      for (size_t i = 0; i < kCount; ++i) values[i] = load_f16(centre(i) + 2 * c);
      KVSTORE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        Vec query = load(queries + r * channels + c);
        KVSTORE_PIN(query);
        KVSTORE_UNROLL
        for (size_t i = 0; i < kCount; ++i) sums[4 * i + r] = fma(query, values[i], sums[4 * i + r]);
      }
    }
  }
  std::array<Four, kCount> products;
  KVSTORE_UNROLL
  for (size_t i = 0; i < kCount; ++i)
    products[i] = sum_each(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
  return products;
}

/// A matrix of words, whatever they hold.
struct WordMatrix {
  const void* data;
  int64_t stride;  // in words

  KVSTORE_INLINE const uint8_t* at(int64_t row, int64_t column) const {
    return static_cast<const uint8_t*>(data) + 4 * (row * stride + column);
  }
  KVSTORE_INLINE WordMatrix from(int64_t row, int64_t column) const { return {at(row, column), stride}; }
};

/// sums += a [kRows, depth] times b [depth, kVectors * kLanes].
template <class Sum, int kRows, int kVectors>
KVSTORE_INLINE void multiply(WordMatrix a, WordMatrix b, int depth, Sum (&sums)[kRows][kVectors]) {
  KVSTORE_PRAGMA(GCC unroll 2)
  for (int step = 0; step < depth; ++step) {
    Words columns[kVectors];
    KVSTORE_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load_as<Words>(b.at(step, v * kLanes));
    KVSTORE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Words factor = splat(load_as<int32_t>(a.at(r, step)));
      KVSTORE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v].add(factor, columns[v]);
    }
  }
}

/// c = factor * a b, or c += a b, for one register block.
template <class Sum, int kRows, int kVectors, bool kAccumulate>
__attribute__((noinline)) void multiply_block(WordMatrix a, WordMatrix b, int depth, float factor, float* c,
                                              int64_t c_stride) {
  Sum sums[kRows][kVectors];
  multiply(a, b, depth, sums);
  KVSTORE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    KVSTORE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* out = c + r * c_stride + v * kLanes;
      store(out, kAccumulate ? load(out) + sums[r][v].sum : sums[r][v].sum * factor);
    }
  }
}

/// The same for `rows` of a and c, and `columns` in whole groups. Fetches the next tile up to `share`.
template <class Sum, bool kAccumulate>
void multiply_rows(WordMatrix a, WordMatrix b, KeyRange rows, int columns, int depth, float factor, float* c,
                   int64_t c_stride, Lookahead& ahead, float share) {
  constexpr int kWide = kBlockVectors<Sum>;
  const auto first = static_cast<int>(rows.begin);
  const auto end = static_cast<int>(rows.end);
  auto pacer = ahead.pace<4>(share, ceil_div(end - first, kBlockRows) * ceil_div(columns, kWide * kLanes));
  const auto run = [&](auto vectors, int column) {
    for_row_blocks<kBlockRows>(first, end, [&](auto count, int row) {
      pacer.step();
      multiply_block<Sum, count.value, vectors.value, kAccumulate>(a.from(row, 0), b.from(0, column), depth, factor,
                                                                   c + row * c_stride + column, c_stride);
    });
  };
  int column = 0;
  for (; column + kWide * kLanes <= columns; column += kWide * kLanes) run(Constant<kWide>{}, column);
  if constexpr (kAccumulate && kWide * kLanes > kGroup) {
    if (column < columns) run(Constant<kGroup / kLanes>{}, column);
  }
}

/// out [words, kTile] = the first `words` (a multiple of 4) of each of a tile's rows.
inline void transpose_rows(const uint8_t* const* rows, int words, int32_t* out) {
  for (int t = 0; t < kTile; t += kLanes) {
    for (int word = 0; word < words; word += 4) {
      Words columns[4];
      load_columns(reloaded(rows + t), 4 * word, columns);
      for (int i = 0; i < 4; ++i) store(out + (word + i) * kTile + t, columns[i]);
    }
  }
}

}  // namespace
}  // namespace kvstore::cpu

// Matrix products of pairs of bf16, where the CPU has them: in matrix registers, or else in vectors.
#pragma once

#include "cpu/simd/products.h"

#ifdef KVSTORE_BF16_DOT
namespace kvstore::cpu {
namespace {

#ifdef KVSTORE_AMX
constexpr bool kHasMatrices = true;
/// A product's depth is a multiple of this many words.
constexpr int kPairDepth = kMatrixSide;
/// Rows that go through all the stages of a tile together, so that their scores stay in the L1 cache.
constexpr int kBandRows = 2 * kMatrixSide;

/// c = a b, or c += a b, for 32 columns and one or two matrices of rows. Registers 0 to 3 hold c, 4 and 5 a, 6 and 7 b.
template <bool kTall, bool kAccumulate>
KVSTORE_INLINE void multiply_matrices(WordMatrix a, WordMatrix b, int depth, float* c, int64_t c_stride) {
  const auto for_sums = [&](const auto& run) __attribute__((always_inline)) {
    run(Constant<0>{}, c);
    run(Constant<1>{}, c + kMatrixSide);
    if constexpr (kTall) {
      run(Constant<2>{}, c + kMatrixSide * c_stride);
      run(Constant<3>{}, c + kMatrixSide * c_stride + kMatrixSide);
    }
  };
  if constexpr (kAccumulate) {
    for_sums([&](auto sum, float* at) { load_matrix<sum.value>(at, 4 * c_stride); });
  } else {
    for_sums([&](auto sum, float* /*at*/) { clear_matrix<sum.value>(); });
  }
  for (int step = 0; step < depth; step += kMatrixSide) {
    load_matrix<4>(a.at(0, step), 4 * a.stride);
    load_matrix<6>(b.at(step, 0), 4 * b.stride);
    add_matrix_product<0, 4, 6>();
    load_matrix<7>(b.at(step, kMatrixSide), 4 * b.stride);
    add_matrix_product<1, 4, 7>();
    if constexpr (kTall) {
      load_matrix<5>(a.at(kMatrixSide, step), 4 * a.stride);
      add_matrix_product<2, 5, 6>();
      add_matrix_product<3, 5, 7>();
    }
  }
  for_sums([&](auto sum, float* at) { store_matrix<sum.value>(at, 4 * c_stride); });
}

/// The shapes for a block of each number of rows.
constexpr auto kBlockShapes = [] {
  std::array<MatrixShapes, 2 * kMatrixSide + 1> all;
  for (int rows = 1; rows <= 2 * kMatrixSide; ++rows) {
    const int upper = lesser(rows, kMatrixSide);
    const int lower = greater(rows - kMatrixSide, 1);
    const int heights[] = {upper, upper, lower, lower, upper, lower, kMatrixSide, kMatrixSide};
    for (int i = 0; i < 8; ++i) {
      all[rows].rows[i] = static_cast<uint8_t>(heights[i]);
      all[rows].row_bytes[i] = 4 * kMatrixSide;
    }
  }
  return all;
}();

thread_local int64_t shaped_rows = 0;

/// Whoever calls `multiply_pairs` holds one. torch gives the registers other shapes, on the same threads.
struct MatrixLease {
  MatrixLease() = default;
  MatrixLease(const MatrixLease&) = delete;
  MatrixLease& operator=(const MatrixLease&) = delete;
  ~MatrixLease() {
    if (std::exchange(shaped_rows, 0) != 0) release_matrices();
  }
};

/// As `multiply_rows`.
template <bool kAccumulate>
void multiply_pairs(WordMatrix a, WordMatrix b, KeyRange rows, int columns, int depth, float factor, float* c,
                    int64_t c_stride, Lookahead& ahead, float share) {
  constexpr int64_t kSide = 2 * kMatrixSide;
  auto pacer = ahead.pace<kMostPacedLines>(share, static_cast<int>(ceil_div(rows.size(), kSide) * (columns / kSide)));
  for (int64_t row = rows.begin; row < rows.end; row += kSide) {
    const int64_t count = lesser(kSide, rows.end - row);
    if (std::exchange(shaped_rows, count) != count) shape_matrices(kBlockShapes[count]);
    float* out = c + row * c_stride;
    for (int column = 0; column < columns; column += kSide) {
      pacer.step();
      if (count > kMatrixSide) {
        multiply_matrices<true, kAccumulate>(a.from(row, 0), b.from(0, column), depth, out + column, c_stride);
      } else {
        multiply_matrices<false, kAccumulate>(a.from(row, 0), b.from(0, column), depth, out + column, c_stride);
      }
    }
    for (int64_t r = 0; r < count && factor != 1.0f; ++r, out += c_stride) {
      for (int column = 0; column < columns; column += kLanes) store(out + column, load(out + column) * factor);
    }
  }
}
#else
constexpr bool kHasMatrices = false;
constexpr int kPairDepth = 1;
constexpr int kBandRows = 8 * kBlockRows;
struct MatrixLease {};

/// A word is two bf16.
struct Bf16Sum {
  Vec sum{};

  KVSTORE_INLINE void add(Words a, Words b) { sum = add_bf16_pairs(sum, a, b); }
};

template <bool kAccumulate>
constexpr auto multiply_pairs = multiply_rows<Bf16Sum, kAccumulate>;
#endif

/// Writes `count` floats as pairs of bf16: rounded, or with `kRest` what that rounding leaves.
template <bool kRest = false>
KVSTORE_INLINE void write_pairs(const float* x, int count, int32_t* out) {
  for (int c = 0; c < count; c += 2 * kLanes) {
    Words pairs = pack_bf16(load(x + c), load(x + c + kLanes));
    if constexpr (kRest) {
      const auto* rounded = reinterpret_cast<const uint8_t*>(&pairs);
      pairs = pack_bf16(load(x + c) - load_bf16(rounded), load(x + c + kLanes) - load_bf16(rounded + 2 * kLanes));
    }
    store(out + c / 2, pairs);
  }
}

/// Makes a right-hand operand of float `rows` [count, columns]: row `r` gets rows `2r` and `2r + 1`.
inline void pair_rows(float* rows, int64_t stride, int count, int columns) {
  const auto rounded = [&](int row, int c) {  // has the nearest bf16 in its high half
    return row < count ? reinterpret_cast<Words>(load_as<Unsigned>(rows + row * stride + c) + 0x8000u) : Words{};
  };
  for (int row = 0; row < round_up(count, 2 * kPairDepth); row += 2) {
    for (int c = 0; c < columns; c += kLanes)
      store(rows + row / 2 * stride + c, as_floats(shift_down(rounded(row, c), 16) | (rounded(row + 1, c) & ~0xffff)));
  }
}

}  // namespace
}  // namespace kvstore::cpu
#endif

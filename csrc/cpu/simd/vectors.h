// Arithmetic on vectors, written once over the primitives of one header in simd/.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

using Bytes = uint8_t __attribute__((vector_size(sizeof(Words))));
using Halves = uint16_t __attribute__((vector_size(sizeof(Words))));
using Shorts = int16_t __attribute__((vector_size(sizeof(Words))));
using Unsigned = uint32_t __attribute__((vector_size(sizeof(Words))));

constexpr int kTileVectors = kTile / kLanes;

template <class T>
KVSTORE_INLINE T load_as(const void* at) {
  T x;
  __builtin_memcpy(&x, at, sizeof(x));
  return x;
}

KVSTORE_INLINE Vec load(const float* at) { return load_as<Vec>(at); }
KVSTORE_INLINE Words load(const int32_t* at) { return load_as<Words>(at); }

// Typed, unlike memcpy, so that the compiler need not reload every pointer and size after a store.
using LooseVec = float __attribute__((vector_size(sizeof(Vec)), aligned(4)));
using LooseWords = int32_t __attribute__((vector_size(sizeof(Vec)), aligned(4)));
KVSTORE_INLINE void store(float* at, Vec x) { *reinterpret_cast<LooseVec*>(at) = x; }
KVSTORE_INLINE void store(int32_t* at, Words x) { *reinterpret_cast<LooseWords*>(at) = x; }

KVSTORE_INLINE Vec splat(float x) { return x - Vec{}; }
KVSTORE_INLINE Words splat(int32_t x) { return x + Words{}; }
KVSTORE_INLINE Vec as_floats(Words x) { return reinterpret_cast<Vec>(x); }
KVSTORE_INLINE Words as_words(Vec x) { return reinterpret_cast<Words>(x); }
KVSTORE_INLINE Vec to_floats(Words x) { return __builtin_convertvector(x, Vec); }
KVSTORE_INLINE Words shift_down(Words x, int bits) {
  return reinterpret_cast<Words>(reinterpret_cast<Unsigned>(x) >> bits);
}
KVSTORE_INLINE Words shift_up(Words x, int bits) {
  return reinterpret_cast<Words>(reinterpret_cast<Unsigned>(x) << bits);
}
KVSTORE_INLINE Vec load_bf16(const uint8_t* at) { return as_floats(shift_up(load_halves(at), 16)); }
KVSTORE_INLINE Vec absolute(Vec x) { return as_floats(as_words(x) & INT32_MAX); }

/// With only sixteen registers, the compiler would load an operand again for each use.
template <class T>
KVSTORE_INLINE T in_register(T x) {
  if constexpr (kRegisters == 16) KVSTORE_PIN(x);
  return x;
}

/// `b` where either is NaN.
KVSTORE_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

KVSTORE_INLINE float sum_of(Vec x) { return sum_each(x, x, x, x)[0]; }

/// Each lane's largest among a tile of scores, NaN aside.
KVSTORE_INLINE Vec top_of_tile(const float* scores) {
  Vec top = splat(-kInfinity);
  for (int t = 0; t < kTile; t += kLanes) top = larger(load(scores + t), top);
  return top;
}

/// A bit for each key of a tile.
KVSTORE_INLINE uint64_t scores_above(const float* scores, float threshold) {
  uint64_t above = 0;
  KVSTORE_UNROLL
  for (int t = 0; t < kTile; t += kLanes) above |= uint64_t{lanes_above(load(scores + t), splat(threshold))} << t;
  return above;
}

KVSTORE_INLINE Words lane_numbers() {
  Words numbers;
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

/// No lane is NaN.
KVSTORE_INLINE float largest_of(Vec x) {
  Four top = {x[0], x[1], x[2], x[3]};
  for (int lane = 4; lane < kLanes; lane += 4) {
    const Four next{x[lane], x[lane + 1], x[lane + 2], x[lane + 3]};
    top = next > top ? next : top;
  }
  return greater(greater(top[0], top[1]), greater(top[2], top[3]));
}

/// exp(x) for x up to 88, within 2 ulp. NaN stays NaN. Below -64 it is exactly 0: such weights cannot matter, and
/// their products would be subnormal, which is slow.
KVSTORE_INLINE Vec exponential(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  const Vec rounded = fma(x, splat(1.44269504f), splat(kRounder));
  const Vec power = rounded - kRounder;
  const Vec rest = fma(power, splat(2.12194440e-4f), fma(power, splat(-0.693359375f), x));  // ln 2 in two parts
  Vec series = splat(1.0f / 720);
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, rest, splat(term));
  return x < -64.0f ? Vec{} : series * as_floats(shift_up(as_words(rounded), 23));
}

/// The same within 0.011%, which is a fortieth of bf16's rounding, in two thirds of the instructions.
KVSTORE_INLINE Vec rough_exponential(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127.0f;
  const Vec rounded = fma(x, splat(1.44269504f), splat(kRounder));
  const Vec rest = fma(x, splat(1.44269504f), kRounder - rounded);
  Vec series = splat(0.05500892f);
  for (const float term : {0.24221096f, 0.69328293f, 1.0f}) series = fma(series, rest, splat(term));
  return x < -64.0f ? Vec{} : series * as_floats(shift_up(as_words(rounded), 23));
}

KVSTORE_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec size = absolute(x);
  const Vec decay = exponential(size * -2.0f);
  const Vec far = as_floats(as_words((1.0f - decay) / (1.0f + decay)) | (as_words(x) & INT32_MIN));
  // Near zero that quotient cancels, so the series takes over.
  Vec series = splat(62.0f / 2835);
  for (const float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, x * x, splat(term));
  return size < 0.25f ? series * x : far;
}

/// `count` may be any number.
KVSTORE_INLINE float dot(const float* a, const float* b, int count) {
  Vec sum{};
  int c = 0;
  for (; c + kLanes <= count; c += kLanes) sum = fma(load(a + c), load(b + c), sum);
  float total = sum_of(sum);
  for (; c < count; ++c) total += a[c] * b[c];
  return total;
}

/// y += factor * x
KVSTORE_INLINE void add_scaled(float factor, const float* x, int count, float* y) {
  int c = 0;
  for (; c + kLanes <= count; c += kLanes) store(y + c, fma(splat(factor), load(x + c), load(y + c)));
  for (; c < count; ++c) y[c] += factor * x[c];
}

KVSTORE_INLINE void scale_by(float factor, int count, float* x) {
  for (int c = 0; c < count; ++c) x[c] *= factor;
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

/// Calls `run(Constant<count>)`, for a count from 1 to kMost.
template <int kMost, class Run>
KVSTORE_INLINE void with_constant(int count, const Run& run) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, run);
  }
  run(Constant<kMost>{});
}

/// Covers the rows from `begin` to `end` with as few calls of `run(Constant<count>, first)` as kMost allows, of
/// even sizes.
template <int kMost, class Run>
KVSTORE_INLINE void for_row_blocks(int begin, int end, const Run& run) {
  while (begin < end) {
    const int left = end - begin;
    const int count = left >= 2 * kMost ? kMost : left > kMost ? (left + 1) / 2 : left;
    with_constant<kMost>(count, [&](auto rows) { run(rows, begin); });
    begin += count;
  }
}

}  // namespace
}  // namespace kvstore::cpu

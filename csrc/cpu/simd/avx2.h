// Eight lanes on AVX2 with FMA and F16C. portable.h documents the primitives.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(32)));
using Words = int32_t __attribute__((vector_size(32)));

KVSTORE_INLINE __m256i raw(Words x) { return reinterpret_cast<__m256i>(x); }
KVSTORE_INLINE Words words(__m256i x) { return reinterpret_cast<Words>(x); }
KVSTORE_INLINE __m128i load_16(const uint8_t* at) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at)); }

KVSTORE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
KVSTORE_INLINE Words load_bytes(const uint8_t* at) {
  return words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at))));
}
KVSTORE_INLINE Words load_halves(const uint8_t* at) { return words(_mm256_cvtepu16_epi32(load_16(at))); }
KVSTORE_INLINE Vec load_f16(const uint8_t* at) { return _mm256_cvtph_ps(load_16(at)); }

KVSTORE_INLINE Vec low_f16(Words x) {
  const __m256i low = raw(x & 0xffff);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

KVSTORE_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words (&out)[4]) {
  __m256i in[4];
  for (int t = 0; t < 4; ++t) {
    in[t] =
        _mm256_inserti128_si256(_mm256_castsi128_si256(load_16(rows[t] + offset)), load_16(rows[t + 4] + offset), 1);
  }
  const __m256i low[2] = {_mm256_unpacklo_epi32(in[0], in[1]), _mm256_unpacklo_epi32(in[2], in[3])};
  const __m256i high[2] = {_mm256_unpackhi_epi32(in[0], in[1]), _mm256_unpackhi_epi32(in[2], in[3])};
  out[0] = words(_mm256_unpacklo_epi64(low[0], low[1]));
  out[1] = words(_mm256_unpackhi_epi64(low[0], low[1]));
  out[2] = words(_mm256_unpacklo_epi64(high[0], high[1]));
  out[3] = words(_mm256_unpackhi_epi64(high[0], high[1]));
}

template <int kRun>
KVSTORE_INLINE Words load_quads(const uint8_t* at, int64_t stride) {
  if (kRun == 2) return words(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)));
  return words(_mm256_inserti128_si256(_mm256_castsi128_si256(load_16(at)), load_16(at + stride), 1));
}

KVSTORE_INLINE Words load_table(const uint8_t* at) { return words(_mm256_broadcastsi128_si256(load_16(at))); }
KVSTORE_INLINE Words look_up(Words table, Words indices) {
  return words(_mm256_shuffle_epi8(raw(table), raw(indices)));
}
KVSTORE_INLINE Words look_up_nibbles(Words table, Words bytes) { return look_up(table, bytes & 0x0f0f0f0f); }

struct PairSum {
  Words sum{};

  KVSTORE_INLINE void add(Words a, Words b) {
    sum += words(_mm256_madd_epi16(raw(a), raw(b)));
    KVSTORE_PIN(sum);  // or the compiler reorders long sums until their terms spill
  }
  KVSTORE_INLINE Words total() const { return sum; }
};

constexpr bool kNarrowQuads = true;

KVSTORE_INLINE Words add_quads(Words sums, Words a, Words b) {
  sums = words(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(a), raw(b))));
  KVSTORE_PIN(sums);
  return sums;
}
KVSTORE_INLINE Words widen_quads(Words sums) { return words(_mm256_madd_epi16(raw(sums), _mm256_set1_epi16(1))); }

KVSTORE_INLINE void join_byte_sums(Words even, Words odd, Words (&out)[4]) {
  const __m256i low = _mm256_unpacklo_epi16(raw(even), raw(odd));
  const __m256i high = _mm256_unpackhi_epi16(raw(even), raw(odd));
  out[0] = words(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(low)));
  out[1] = words(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(high)));
  out[2] = words(_mm256_cvtepu16_epi32(_mm256_extracti128_si256(low, 1)));
  out[3] = words(_mm256_cvtepu16_epi32(_mm256_extracti128_si256(high, 1)));
}

KVSTORE_INLINE Four sum_each(Vec a, Vec b, Vec c, Vec d) {
  const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

KVSTORE_INLINE uint32_t lanes_above(Vec a, Vec b) {
  return static_cast<uint32_t>(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ)));
}

struct Packer {
  Words order;
  int count;

  KVSTORE_INLINE explicit Packer(uint32_t bits)
      : order(load_bytes(kSetBits.places[bits])), count(__builtin_popcount(bits)) {}
  KVSTORE_INLINE Words pack(Words x) const { return words(_mm256_permutevar8x32_epi32(raw(x), raw(order))); }
};

}  // namespace
}  // namespace kvstore::cpu

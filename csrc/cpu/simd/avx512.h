// Sixteen lanes on AVX-512 F, BW, DQ and VL; with KVSTORE_VNNI, KVSTORE_VBMI and KVSTORE_BF16_DOT, those extensions
// too. portable.h documents the primitives.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));
using Words = int32_t __attribute__((vector_size(64)));

KVSTORE_INLINE __m512i raw(Words x) { return reinterpret_cast<__m512i>(x); }
KVSTORE_INLINE Words words(__m512i x) { return reinterpret_cast<Words>(x); }
KVSTORE_INLINE __m128i load_16(const uint8_t* at) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at)); }
KVSTORE_INLINE __m256i load_32(const uint8_t* at) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at)); }

KVSTORE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
KVSTORE_INLINE Words load_bytes(const uint8_t* at) { return words(_mm512_cvtepu8_epi32(load_16(at))); }
KVSTORE_INLINE Words load_halves(const uint8_t* at) { return words(_mm512_cvtepu16_epi32(load_32(at))); }
KVSTORE_INLINE Vec load_f16(const uint8_t* at) { return _mm512_cvtph_ps(load_32(at)); }
KVSTORE_INLINE Vec low_f16(Words x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(raw(x))); }

KVSTORE_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words (&out)[4]) {
  __m512i in[4];
  for (int t = 0; t < 4; ++t) {
    in[t] = _mm512_castsi128_si512(load_16(rows[t] + offset));
    in[t] = _mm512_inserti32x4(in[t], load_16(rows[t + 4] + offset), 1);
    in[t] = _mm512_inserti32x4(in[t], load_16(rows[t + 8] + offset), 2);
    in[t] = _mm512_inserti32x4(in[t], load_16(rows[t + 12] + offset), 3);
  }
  const __m512i low[2] = {_mm512_unpacklo_epi32(in[0], in[1]), _mm512_unpacklo_epi32(in[2], in[3])};
  const __m512i high[2] = {_mm512_unpackhi_epi32(in[0], in[1]), _mm512_unpackhi_epi32(in[2], in[3])};
  out[0] = words(_mm512_unpacklo_epi64(low[0], low[1]));
  out[1] = words(_mm512_unpackhi_epi64(low[0], low[1]));
  out[2] = words(_mm512_unpacklo_epi64(high[0], high[1]));
  out[3] = words(_mm512_unpackhi_epi64(high[0], high[1]));
}

template <int kRun>
KVSTORE_INLINE Words load_quads(const uint8_t* at, int64_t stride) {
  if (kRun == 4) return words(_mm512_loadu_si512(at));
  if (kRun == 2) return words(_mm512_inserti64x4(_mm512_castsi256_si512(load_32(at)), load_32(at + stride), 1));
  __m512i x = _mm512_inserti32x4(_mm512_castsi128_si512(load_16(at)), load_16(at + stride), 1);
  x = _mm512_inserti32x4(x, load_16(at + 2 * stride), 2);
  return words(_mm512_inserti32x4(x, load_16(at + 3 * stride), 3));
}

KVSTORE_INLINE Words load_table(const uint8_t* at) { return words(_mm512_broadcast_i32x4(load_16(at))); }
KVSTORE_INLINE Words look_up(Words table, Words indices) {
  return words(_mm512_shuffle_epi8(raw(table), raw(indices)));
}
KVSTORE_INLINE Words look_up_nibbles(Words table, Words bytes) {
#ifdef KVSTORE_VBMI
  return words(_mm512_permutexvar_epi8(raw(bytes), raw(table)));
#else
  return look_up(table, bytes & 0x0f0f0f0f);
#endif
}

struct PairSum {
  Words sum{};

  KVSTORE_INLINE void add(Words a, Words b) {
#ifdef KVSTORE_VNNI
    sum = words(_mm512_dpwssd_epi32(raw(sum), raw(a), raw(b)));
#else
    sum += words(_mm512_madd_epi16(raw(a), raw(b)));
    KVSTORE_PIN(sum);  // or the compiler reorders long sums until their terms spill
#endif
  }
  KVSTORE_INLINE Words total() const { return sum; }
};

#ifdef KVSTORE_VNNI
constexpr bool kNarrowQuads = false;

KVSTORE_INLINE Words add_quads(Words sums, Words a, Words b) {
  return words(_mm512_dpbusd_epi32(raw(sums), raw(a), raw(b)));
}
KVSTORE_INLINE Words widen_quads(Words sums) { return sums; }
#else
constexpr bool kNarrowQuads = true;

KVSTORE_INLINE Words add_quads(Words sums, Words a, Words b) {
  sums = words(_mm512_add_epi16(raw(sums), _mm512_maddubs_epi16(raw(a), raw(b))));
  KVSTORE_PIN(sums);
  return sums;
}
KVSTORE_INLINE Words widen_quads(Words sums) { return words(_mm512_madd_epi16(raw(sums), _mm512_set1_epi16(1))); }
#endif

#ifdef KVSTORE_BF16_DOT
/// `sum` plus, per lane, the products of two pairs of bf16.
KVSTORE_INLINE Vec add_bf16_pairs(Vec sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}

/// `first` and then `second`, rounded to bf16.
KVSTORE_INLINE Words pack_bf16(Vec first, Vec second) {
  return reinterpret_cast<Words>(_mm512_cvtne2ps_pbh(second, first));
}
#endif

KVSTORE_INLINE void join_byte_sums(Words even, Words odd, Words (&out)[2]) {
  // Even sums end in the low half of `both` and odd sums in the high half.
  const __m512i both = _mm512_add_epi16(_mm512_shuffle_i64x2(raw(even), raw(odd), 0x44),
                                        _mm512_shuffle_i64x2(raw(even), raw(odd), 0xee));
  const Words first = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  out[0] = words(_mm512_maskz_permutexvar_epi16(0x55555555, raw(first), both));
  out[1] = words(_mm512_maskz_permutexvar_epi16(0x55555555, raw(first + 8), both));
}

KVSTORE_INLINE Four sum_each(Vec a, Vec b, Vec c, Vec d) {
  const __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  const __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  const __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  const __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
  return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

KVSTORE_INLINE uint32_t lanes_above(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

struct Packer {
  __mmask16 lanes;
  int count;

  KVSTORE_INLINE explicit Packer(uint32_t bits)
      : lanes(static_cast<__mmask16>(bits)), count(__builtin_popcount(bits)) {}
  KVSTORE_INLINE Words pack(Words x) const { return words(_mm512_maskz_compress_epi32(lanes, raw(x))); }
};

}  // namespace
}  // namespace kvstore::cpu

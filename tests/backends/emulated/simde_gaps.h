// The x86 intrinsics on any CPU: SIMDe's, and those that Debian 12's SIMDe lacks, after Intel's pseudocode.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

namespace simde_gaps {

template <class Lane, class Vector>
auto lanes(Vector x) {
  return std::bit_cast<std::array<Lane, sizeof(Vector) / sizeof(Lane)>>(x);
}

/// The vector whose lane `i` is `lane(i)`.
template <class Vector, class Lane, class Function>
Vector generate(Function lane) {
  std::array<Lane, sizeof(Vector) / sizeof(Lane)> result;
  for (size_t i = 0; i < result.size(); ++i) result[i] = static_cast<Lane>(lane(i));
  return std::bit_cast<Vector>(result);
}

template <class Vector, class To, class From, class Source>
Vector convert(Source x) {
  return generate<Vector, To>([from = lanes<From>(x)](size_t i) { return from[i]; });
}

inline float from_half(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  float size = std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : 1024 + fraction), exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

template <class Vector, class Source>
Vector cvtph_ps(Source x) {
  return generate<Vector, float>([halves = lanes<uint16_t>(x)](size_t i) { return from_half(halves[i]); });
}

inline __m256 extractf32x8_ps(__m512 x, int half) {
  return generate<__m256, float>([&](size_t i) { return lanes<float>(x)[8 * half + i]; });
}

inline __m512i shuffle_i64x2(__m512i a, __m512i b, int choice) {
  return generate<__m512i, int64_t>(
      [&](size_t i) { return lanes<int64_t>(i < 4 ? a : b)[2 * ((choice >> (i / 2 * 2)) & 3) + i % 2]; });
}

inline __m512bh cvtne2ps_pbh(__m512 high, __m512 low) {
  return generate<__m512bh, uint16_t>([&](size_t i) {
    const uint32_t bits = lanes<uint32_t>(i < 16 ? low : high)[i % 16];
    if ((bits & 0x7f800000u) == 0) return (bits >> 16) & 0x8000u;  // denormals become zero
    if ((bits & 0x7fffffffu) > 0x7f800000u) return (bits >> 16) | 0x40u;
    return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  });
}

}  // namespace simde_gaps

// Newer versions of SIMDe have some of these.
#ifndef _mm512_cvtepu8_epi16
#define _mm512_cvtepu8_epi16 simde_gaps::convert<__m512i, int16_t, uint8_t>
#endif
#ifndef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32 simde_gaps::convert<__m512i, int32_t, uint8_t>
#endif
#ifndef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32 simde_gaps::convert<__m512i, int32_t, uint16_t>
#endif
#ifndef _mm512_cvtepi32_epi16
#define _mm512_cvtepi32_epi16 simde_gaps::convert<__m256i, int16_t, int32_t>
#endif
#ifndef _mm512_cvtph_ps
#define _mm512_cvtph_ps simde_gaps::cvtph_ps<__m512>
#endif
#ifndef _mm512_extractf32x8_ps
#define _mm512_extractf32x8_ps simde_gaps::extractf32x8_ps
#endif
#ifndef _mm512_shuffle_i64x2
#define _mm512_shuffle_i64x2 simde_gaps::shuffle_i64x2
#endif
#ifndef _mm512_cvtne2ps_pbh
#define _mm512_cvtne2ps_pbh simde_gaps::cvtne2ps_pbh
#endif

// Debian 12's alias for this one has the masked form's parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

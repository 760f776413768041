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
#include <cstring>

using __mmask16 = simde__mmask16;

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

struct Matrix {
  int rows = 0;
  std::array<std::array<uint32_t, 16>, 16> words = {};
};
inline thread_local std::array<Matrix, 8> matrices;

}  // namespace simde_gaps

// What simd/amx.h has in assembly. Using a register without a shape faults, as it does on the CPU.
template <class Shapes>
void shape_matrices(const Shapes& shapes) {
  for (size_t i = 0; i < 8; ++i) simde_gaps::matrices[i] = {shapes.rows[i]};
}
inline void release_matrices() { simde_gaps::matrices = {}; }

template <int kMatrix>
void clear_matrix() {
  simde_gaps::matrices[kMatrix].words = {};
}

template <int kMatrix>
void load_matrix(const void* at, int64_t row_bytes) {
  auto& [rows, words] = simde_gaps::matrices[kMatrix];
  for (int row = 0; row < rows; ++row) std::memcpy(&words[row], static_cast<const char*>(at) + row * row_bytes, 64);
}

template <int kMatrix>
void store_matrix(void* at, int64_t row_bytes) {
  const auto& [rows, words] = simde_gaps::matrices[kMatrix];
  for (int row = 0; row < rows; ++row) std::memcpy(static_cast<char*>(at) + row * row_bytes, &words[row], 64);
}

template <int kSum, int kA, int kB>
void add_matrix_product() {
  auto& all = simde_gaps::matrices;
  if (all[kSum].rows != all[kA].rows || all[kB].rows != 16) __builtin_trap();
  const auto half = [](uint32_t word, int high) { return std::bit_cast<float>(word >> (16 * high) << 16); };
  for (int row = 0; row < all[kSum].rows; ++row) {
    for (int column = 0; column < 16; ++column) {
      auto sum = std::bit_cast<float>(all[kSum].words[row][column]);
      for (int i = 0; i < 32; ++i)
        sum += half(all[kA].words[row][i / 2], i % 2) * half(all[kB].words[i / 2][column], i % 2);
      all[kSum].words[row][column] = std::bit_cast<uint32_t>(sum);
    }
  }
}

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

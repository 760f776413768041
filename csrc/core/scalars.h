// Element types, and conversions between them that give the same bits on every host and device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define KVSTORE_INLINE __host__ __device__ __forceinline__
#define KVSTORE_VECTORIZE
#else
// Keeps a short loop from being unrolled before the vectorizer sees it.
#define KVSTORE_VECTORIZE _Pragma("GCC unroll 1")
#define KVSTORE_INLINE inline __attribute__((always_inline))
#endif
// For a lambda, which must take on the instruction set of its caller.
#define KVSTORE_INLINED __attribute__((always_inline))

namespace kvstore {

enum class Dtype : uint8_t { kF32, kF16, kBf16, kInt32, kUint8, kBool, kF64, kOther };

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNan = __builtin_nanf("");
constexpr float kLargestF16 = 65504.0f;
constexpr float kBeyondF16 = 65520.0f;  // the least that would round to infinity

KVSTORE_INLINE constexpr int element_bytes(Dtype dtype) {
  if (dtype == Dtype::kF32 || dtype == Dtype::kInt32) return 4;
  if (dtype == Dtype::kF16 || dtype == Dtype::kBf16) return 2;
  return dtype == Dtype::kF64 ? 8 : 1;
}

// std::min and its kin are not device functions.
template <class T>
KVSTORE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
KVSTORE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
/// NaN gives `low`.
template <class T>
KVSTORE_INLINE constexpr T clamped(T x, T low, T high) {
  return lesser(greater(low, x), high);
}
template <class T>
KVSTORE_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
KVSTORE_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

/// Reads and writes at any alignment.
template <class T>
KVSTORE_INLINE T read_as(const void* at) {
  T value;
  memcpy(&value, at, sizeof(T));
  return value;
}
template <class T>
KVSTORE_INLINE void write_as(void* at, T value) {
  memcpy(at, &value, sizeof(T));
}

KVSTORE_INLINE uint32_t bits_of(float x) { return read_as<uint32_t>(&x); }
KVSTORE_INLINE float float_of(uint32_t bits) { return read_as<float>(&bits); }
KVSTORE_INLINE float magnitude(float x) { return float_of(bits_of(x) & 0x7fffffffu); }
KVSTORE_INLINE bool is_finite(float x) { return (bits_of(x) & 0x7fffffffu) < 0x7f800000u; }

/// The largest magnitude among `count` values; not finite if any of them is not.
KVSTORE_INLINE float largest_magnitude(const float* x, int count) {
  uint32_t largest = 0;
  for (int c = 0; c < count; ++c) largest = greater(largest, bits_of(x[c]) & 0x7fffffffu);
  return float_of(largest);
}

// The conversions compute every case and then pick one, so that loops over them vectorize.

KVSTORE_INLINE float from_bf16(uint16_t x) { return float_of(uint32_t{x} << 16); }

/// Rounds to nearest even. A finite value stays finite.
KVSTORE_INLINE uint16_t to_bf16(float x) {
  const uint32_t size = bits_of(x) & 0x7fffffffu;
  const uint32_t rounded = lesser((size + 0x7fffu + ((size >> 16) & 1u)) >> 16, 0x7f7fu);
  // Infinity and NaN round to the largest finite value, and are steps above it. GCC would make a choice a branch.
  const uint32_t special =
      static_cast<uint32_t>(size >= 0x7f800000u) + (static_cast<uint32_t>(size > 0x7f800000u) << 6);
  return static_cast<uint16_t>((rounded + special) | ((bits_of(x) >> 16) & 0x8000u));
}

KVSTORE_INLINE float from_f16(uint16_t x) {
  const uint32_t size = x & 0x7fffu;
  const uint32_t rebiased = (size << 13) + (size >= 0x7c00u ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bits_of(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24f);
  return float_of((size < 0x400u ? subnormal : rebiased) | ((x & 0x8000u) << 16));
}

/// Rounds to nearest even. A finite value stays finite.
KVSTORE_INLINE uint16_t to_f16(float x) {
  const uint32_t size = bits_of(x) & 0x7fffffffu;
  const uint32_t normal = lesser((size - (112u << 23) + 0xfffu + ((size >> 13) & 1u)) >> 13, 0x7bffu);
  // The spacing of floats just above 0.5 is that of f16 subnormals, so the addition does the rounding.
  const uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
  const uint32_t special = size == 0x7f800000u ? 0x7c00u : 0x7e00u;
  const uint32_t finite = size < (113u << 23) ? subnormal : normal;
  return static_cast<uint16_t>((size < 0x7f800000u ? finite : special) | ((bits_of(x) >> 16) & 0x8000u));
}

KVSTORE_INLINE float read_float(const void* at, Dtype dtype) {
  if (dtype == Dtype::kF32) return read_as<float>(at);
  return dtype == Dtype::kF16 ? from_f16(read_as<uint16_t>(at)) : from_bf16(read_as<uint16_t>(at));
}

KVSTORE_INLINE void write_float(void* at, Dtype dtype, float x) {
  if (dtype == Dtype::kF32) {
    write_as(at, x);
  } else {
    write_as(at, dtype == Dtype::kF16 ? to_f16(x) : to_bf16(x));
  }
}

}  // namespace kvstore

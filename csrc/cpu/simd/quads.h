// Shuffles of quads and within them. A quad is four lanes: 16 bytes, the unit in which CPUs shuffle cheaply.
#pragma once

#include "cpu/simd/vectors.h"

namespace kvstore::cpu {
namespace {

constexpr int kQuads = kLanes / 4;  // in a vector

using Longs = int64_t __attribute__((vector_size(sizeof(Words))));

template <class Vector>
constexpr int kElements = sizeof(Vector) / sizeof(Vector{}[0]);

template <class Vector, class Place, int... kIndex>
KVSTORE_INLINE Vector shuffle_each(Vector a, Vector b, std::integer_sequence<int, kIndex...> /*indices*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Place{}(kIndex)...);
#else
  return __builtin_shuffle(a, b, Vector{Place{}(kIndex)...});
#endif
}

/// Element `i` is element `place(i)` of `a` followed by `b`, all taken as `Vector`.
template <class Vector, class T, class Place>
KVSTORE_INLINE T shuffle(T a, T b, Place /*place*/) {
  return reinterpret_cast<T>(shuffle_each<Vector, Place>(reinterpret_cast<Vector>(a), reinterpret_cast<Vector>(b),
                                                         std::make_integer_sequence<int, kElements<Vector>>{}));
}

/// Within each quad, the elements of one half of `a` and of `b` take turns.
template <class Vector, int kHalf>
KVSTORE_INLINE Words interleave(Words a, Words b) {
  return shuffle<Vector>(a, b, [](int i) {
    constexpr int kEach = kElements<Vector> / kQuads;
    return i % 2 * kElements<Vector> + i / kEach * kEach + kHalf * kEach / 2 + i % kEach / 2;
  });
}

/// Within each quad, `x[i]` gets the `i`th four bytes of all four: as they are, or with `kByBytes` byte by byte.
template <bool kByBytes>
KVSTORE_INLINE void transpose_quads(Words (&x)[4]) {
  using Single = std::conditional_t<kByBytes, Bytes, Words>;
  using Double = std::conditional_t<kByBytes, Halves, Longs>;
  const Words low[2] = {interleave<Single, 0>(x[0], x[1]), interleave<Single, 0>(x[2], x[3])};
  const Words high[2] = {interleave<Single, 1>(x[0], x[1]), interleave<Single, 1>(x[2], x[3])};
  x[0] = interleave<Double, 0>(low[0], low[1]);
  x[1] = interleave<Double, 1>(low[0], low[1]);
  x[2] = interleave<Double, 0>(high[0], high[1]);
  x[3] = interleave<Double, 1>(high[0], high[1]);
}

/// Of the runs of `kRun` quads in `a` followed by `b`, the even or the odd ones.
template <int kRun, int kParity, class T>
KVSTORE_INLINE T every_other(T a, T b) {
  return shuffle<Longs>(a, b, [](int i) { return (i / (2 * kRun) * 2 + kParity) * 2 * kRun + i % (2 * kRun); });
}

/// Takes `kCount` vectors as one list of runs of `kRun` quads, and adds up every `kCount` neighbouring runs.
template <int kCount, int kRun, class T>
KVSTORE_INLINE T sum_runs(const T* x) {
  if constexpr (kCount == 1) {
    return x[0];
  } else {
    const T a = sum_runs<kCount / 2, kRun>(x);
    const T b = sum_runs<kCount / 2, kRun>(x + kCount / 2);
    return every_other<kRun, 0>(a, b) + every_other<kRun, 1>(a, b);
  }
}

/// Each lane changes places with the one whose index differs in `kBit`.
template <int kBit>
KVSTORE_INLINE Vec swap_lanes(Vec x) {
  return shuffle<Words>(x, x, [](int i) { return i ^ kBit; });
}

/// Gives each lane the `join` of all the lanes of its quad, and of the quads a multiple of `kRun` away.
template <int kRun, class Join>
KVSTORE_INLINE Vec join_quads(Vec x, const Join& join) {
  x = join(x, swap_lanes<1>(x));
  x = join(x, swap_lanes<2>(x));
  if constexpr (kRun == 1 && kQuads > 1) x = join(x, swap_lanes<4>(x));
  if constexpr (kRun <= 2 && kQuads > 2) x = join(x, swap_lanes<8>(x));
  return x;
}

/// Byte `i` of each quad becomes its byte `place(i)`.
template <class Place>
KVSTORE_INLINE Words move_bytes(Words x, Place /*place*/) {
  return shuffle<Bytes>(x, x, [](int i) { return i / 16 * 16 + Place{}(i % 16); });
}

/// Each lane gets byte `kByte` of all four lanes of its quad.
template <int kByte>
KVSTORE_INLINE Words spread_quads(Words x) {
  return move_bytes(x, [](int i) { return i % 4 * 4 + kByte; });
}

}  // namespace
}  // namespace kvstore::cpu

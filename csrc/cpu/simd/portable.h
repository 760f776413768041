// Four lanes in the compiler's generic vectors, for any CPU. This header also documents the primitives that
// every other one in this folder supplies.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));

/// a * b + c, fused where the CPU can.
KVSTORE_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

// Loads of one element a lane, at any alignment.
KVSTORE_INLINE Words load_bytes(const uint8_t* at) { return Words{at[0], at[1], at[2], at[3]}; }
KVSTORE_INLINE Words load_halves(const uint8_t* at) {
  return Words{read_as<uint16_t>(at), read_as<uint16_t>(at + 2), read_as<uint16_t>(at + 4), read_as<uint16_t>(at + 6)};
}

/// The f16 in the low half of each lane.
KVSTORE_INLINE Vec low_f16(Words x) {
  const Words size = x & 0x7fff;
  const Words rebiased = (size << 13) + (112 << 23) + ((size >= 0x7c00) & (112 << 23));
  const auto subnormal = reinterpret_cast<Words>(__builtin_convertvector(size, Vec) * 0x1p-24f);
  return reinterpret_cast<Vec>((size < 0x400 ? subnormal : rebiased) | (((x & 0x8000) != 0) & INT32_MIN));
}

KVSTORE_INLINE Vec load_f16(const uint8_t* at) { return low_f16(load_halves(at)); }

/// Transposes: lane `t` of `out[i]` is word `i` of the 16 bytes at `rows[t] + offset`.
KVSTORE_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words (&out)[4]) {
  for (int i = 0; i < 4; ++i) {
    for (int t = 0; t < kLanes; ++t) out[i][t] = read_as<int32_t>(rows[t] + offset + 4 * i);
  }
}

/// Fills a vector with runs of `kRun` times 16 bytes that start `stride` apart.
template <int kRun>
KVSTORE_INLINE Words load_quads(const uint8_t* at, int64_t /*stride*/) {
  return read_as<Words>(at);
}

/// 16 bytes, repeated to fill a vector.
KVSTORE_INLINE Words load_table(const uint8_t* at) { return read_as<Words>(at); }

/// Replaces each byte of `indices` below 16 by that byte of the 16 table bytes at the same place, and 0x80 by 0.
KVSTORE_INLINE Words look_up(Words table, Words indices) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  const auto from = reinterpret_cast<Bytes>(table);
  auto bytes = reinterpret_cast<Bytes>(indices);
  for (int i = 0; i < 16; ++i) bytes[i] = bytes[i] < 16 ? from[bytes[i]] : 0;
  return reinterpret_cast<Words>(bytes);
}

/// The same for the low four bits of each byte, in a table from `load_table`.
KVSTORE_INLINE Words look_up_nibbles(Words table, Words bytes) { return look_up(table, bytes & 0x0f0f0f0f); }

/// Per lane, a running sum of products of pairs of int16.
struct PairSum {
  Words sum{};

  KVSTORE_INLINE void add(Words a, Words b) {
    using Shorts = int16_t __attribute__((vector_size(16)));
    const auto x = reinterpret_cast<Shorts>(a);
    const auto y = reinterpret_cast<Shorts>(b);
    for (int i = 0; i < kLanes; ++i) sum[i] += x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1];
  }
  KVSTORE_INLINE Words total() const { return sum; }
};

/// Whether `add_quads` keeps two sums of 16 bits in a lane, each for two neighbouring bytes, and not one of 32. They
/// wrap around, but two neighbouring products alone must stay within int16.
constexpr bool kNarrowQuads = true;

/// `sums` plus the products of unsigned bytes `a` with signed bytes `b`.
KVSTORE_INLINE Words add_quads(Words sums, Words a, Words b) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  using Wrapping = uint16_t __attribute__((vector_size(16)));
  const auto x = reinterpret_cast<Wrapping>(a);
  const auto odd = reinterpret_cast<Wrapping>(reinterpret_cast<Shorts>(b) >> 8);
  const auto even = reinterpret_cast<Wrapping>(reinterpret_cast<Shorts>(reinterpret_cast<Wrapping>(b) << 8) >> 8);
  return reinterpret_cast<Words>(reinterpret_cast<Wrapping>(sums) + (x & 0xff) * even + (x >> 8) * odd);
}

/// Each lane's whole sum, as int32.
KVSTORE_INLINE Words widen_quads(Words sums) { return (sums >> 16) + (((sums & 0xffff) ^ 0x8000) - 0x8000); }

/// `even` and `odd` hold 16-bit sums for the even and the odd bytes of a vector. Puts them in order, a lane each.
/// In a vector of more than 32 bytes, bytes that lie 32 apart are added together.
KVSTORE_INLINE void join_byte_sums(Words even, Words odd, Words (&out)[4]) {
  for (int i = 0; i < 4; ++i) out[i] = Words{even[i] & 0xffff, odd[i] & 0xffff, even[i] >> 16, odd[i] >> 16};
}

/// The sum of each vector's lanes.
KVSTORE_INLINE Four sum_each(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = Vec{a[0], b[0], a[1], b[1]} + Vec{a[2], b[2], a[3], b[3]};
  const Vec cd = Vec{c[0], d[0], c[1], d[1]} + Vec{c[2], d[2], c[3], d[3]};
  return Four{ab[0], ab[1], cd[0], cd[1]} + Four{ab[2], ab[3], cd[2], cd[3]};
}

/// Bit `i` is set where lane `i` of `a` is greater than that of `b`.
KVSTORE_INLINE uint32_t lanes_above(Vec a, Vec b) {
  const Words bits = (a > b) & Words{1, 2, 4, 8};
  return static_cast<uint32_t>(bits[0] | bits[1] | bits[2] | bits[3]);
}

/// Moves the `count` lanes that have a bit to the front, in order. The others hold anything.
struct Packer {
  const uint8_t* order;
  int count;

  KVSTORE_INLINE explicit Packer(uint32_t bits) : order(kSetBits.places[bits]), count(__builtin_popcount(bits)) {}
  KVSTORE_INLINE Words pack(Words x) const { return Words{x[order[0]], x[order[1]], x[order[2]], x[order[3]]}; }
};

}  // namespace
}  // namespace kvstore::cpu

// Four lanes on 64-bit Arm. portable.h documents the primitives.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(16)));
using Words = int32_t __attribute__((vector_size(16)));

KVSTORE_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

KVSTORE_INLINE Words load_bytes(const uint8_t* at) {
  const uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(read_as<uint32_t>(at)));
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}
KVSTORE_INLINE Words load_halves(const uint8_t* at) {
  return vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(at))));
}
KVSTORE_INLINE Vec load_f16(const uint8_t* at) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(at))); }
KVSTORE_INLINE Vec low_f16(Words x) { return vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(x))); }

KVSTORE_INLINE void load_columns(const uint8_t* const* rows, int64_t offset, Words (&out)[4]) {
  int32x4_t in[4];
  for (int t = 0; t < 4; ++t) in[t] = vreinterpretq_s32_u8(vld1q_u8(rows[t] + offset));
  const int32x4_t low[2] = {vzip1q_s32(in[0], in[2]), vzip1q_s32(in[1], in[3])};
  const int32x4_t high[2] = {vzip2q_s32(in[0], in[2]), vzip2q_s32(in[1], in[3])};
  out[0] = vzip1q_s32(low[0], low[1]);
  out[1] = vzip2q_s32(low[0], low[1]);
  out[2] = vzip1q_s32(high[0], high[1]);
  out[3] = vzip2q_s32(high[0], high[1]);
}

template <int kRun>
KVSTORE_INLINE Words load_quads(const uint8_t* at, int64_t /*stride*/) {
  return vreinterpretq_s32_u8(vld1q_u8(at));
}

KVSTORE_INLINE Words load_table(const uint8_t* at) { return vreinterpretq_s32_u8(vld1q_u8(at)); }
KVSTORE_INLINE Words look_up(Words table, Words indices) {
  return vreinterpretq_s32_u8(vqtbl1q_u8(vreinterpretq_u8_s32(table), vreinterpretq_u8_s32(indices)));
}
KVSTORE_INLINE Words look_up_nibbles(Words table, Words bytes) { return look_up(table, bytes & 0x0f0f0f0f); }

/// The two products of a pair stay apart until the total is taken.
struct PairSum {
  int32x4_t low{};
  int32x4_t high{};

  KVSTORE_INLINE void add(Words a, Words b) {
    const int16x8_t x = vreinterpretq_s16_s32(a);
    const int16x8_t y = vreinterpretq_s16_s32(b);
    low = vmlal_s16(low, vget_low_s16(x), vget_low_s16(y));
    high = vmlal_high_s16(high, x, y);
  }
  KVSTORE_INLINE Words total() const { return vpaddq_s32(low, high); }
};

constexpr bool kNarrowQuads = true;

KVSTORE_INLINE Words add_quads(Words sums, Words a, Words b) {
  const uint16x8_t x = vreinterpretq_u16_s32(a);
  const int16x8_t y = vreinterpretq_s16_s32(b);
  const int16x8_t even =
      vmlaq_s16(vreinterpretq_s16_s32(sums), vreinterpretq_s16_u16(x & 0xff), vshrq_n_s16(vshlq_n_s16(y, 8), 8));
  return vreinterpretq_s32_s16(vmlaq_s16(even, vreinterpretq_s16_u16(x >> 8), vshrq_n_s16(y, 8)));
}
KVSTORE_INLINE Words widen_quads(Words sums) { return vpaddlq_s16(vreinterpretq_s16_s32(sums)); }

KVSTORE_INLINE void join_byte_sums(Words even, Words odd, Words (&out)[4]) {
  const int16x8_t low = vzip1q_s16(vreinterpretq_s16_s32(even), vreinterpretq_s16_s32(odd));
  const int16x8_t high = vzip2q_s16(vreinterpretq_s16_s32(even), vreinterpretq_s16_s32(odd));
  out[0] = vmovl_s16(vget_low_s16(low));
  out[1] = vmovl_high_s16(low);
  out[2] = vmovl_s16(vget_low_s16(high));
  out[3] = vmovl_high_s16(high);
}

KVSTORE_INLINE Four sum_each(Vec a, Vec b, Vec c, Vec d) { return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)); }

KVSTORE_INLINE uint32_t lanes_above(Vec a, Vec b) {
  return static_cast<uint32_t>(vaddvq_s32((a > b) & Words{1, 2, 4, 8}));
}

struct Packer {
  Words order;
  int count;

  KVSTORE_INLINE explicit Packer(uint32_t bits)
      : order(load_bytes(kSetBits.places[bits]) * 0x04040404 + 0x03020100), count(__builtin_popcount(bits)) {}
  KVSTORE_INLINE Words pack(Words x) const { return look_up(x, order); }
};

}  // namespace
}  // namespace kvstore::cpu

// Stands in for csrc/cuda/device.h, which says what each function does. Threads are fibers: see ../machine.h.
#pragma once

#include <bit>
#include <cmath>

#include "cuda/backend.h"
#include "machine.h"
#include "ops/require.h"

#define KVSTORE_DEVICE inline
#define KVSTORE_COLD inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace kvstore::cuda {

inline int thread_index() { return simt::position.thread; }
inline int thread_count() { return simt::position.threads; }
inline int64_t grid_index() { return simt::position.grid_index; }
inline uint32_t opaque_zero() { return 0; }
inline uint8_t* shared_memory() { return simt::position.shared; }

inline void sync_threads() { simt::barrier(false); }
inline bool any_thread(bool vote) { return simt::barrier(vote); }
inline void sync_warp() { simt::meet(simt::sync_warp, nullptr); }

inline uint32_t ballot(bool vote) {
  uint32_t word = vote ? 1 : 0;
  simt::meet(simt::ballot, &word);
  return word;
}

inline uint32_t shuffle_word(uint32_t word, int lane) {
  simt::Shuffle operands{word, lane, 0};
  simt::meet(simt::shuffle, &operands);
  return operands.result;
}

// Fibers change only where they meet, so these are atomic as they stand.
inline uint32_t atomic_add(uint32_t* at, uint32_t value) { return (*at += value) - value; }
inline void atomic_min(uint32_t* at, uint32_t value) { *at = lesser(*at, value); }
inline void atomic_or(uint32_t* at, uint32_t value) { *at |= value; }

inline int count_bits(uint32_t word) { return std::popcount(word); }

inline int lowest_bit(uint32_t word) {
  simt::require(word != 0, "lowest_bit of 0");
  return std::countr_zero(word);
}

inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t source = uint64_t{high} << 32 | low;
  uint32_t bytes = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> (4 * i);
    const uint32_t byte = (source >> (8 * (nibble & 7))) & 0xff;
    bytes |= ((nibble & 8) == 0 ? byte : (byte >> 7) * 0xff) << (8 * i);
  }
  return bytes;
}

inline float fast_exp2(float x) { return x < -126.0f ? 0.0f : std::exp2(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }
inline float widen_f16(uint16_t bits) { return simt::widen<Dtype::kF16>(bits); }

template <Dtype kType>
uint32_t pack_pair(float low, float high) {
  return simt::narrow<kType>(low) | simt::narrow<kType>(high) << 16;
}

inline uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t pair) { return double{simt::widen<Dtype::kBf16>(pair >> shift)}; };
    return static_cast<float>(of(a) * of(b) + of(c));
  };
  return pack_pair<Dtype::kBf16>(half(0), half(16));
}

template <Dtype kType>
uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return pack_pair<kType>(simt::widen<kType>(a) - simt::widen<kType>(b),
                          simt::widen<kType>(a >> 16) - simt::widen<kType>(b >> 16));
}

template <Dtype kType>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simt::Product operands{c, a, {b0, b1}};
  simt::meet(simt::multiply_add<kType>, &operands);
}

inline void multiply_add_bytes(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simt::ByteProduct operands{c, a, {b0, b1}};
  simt::meet(simt::multiply_add_bytes, &operands);
}

inline uint32_t transpose_pairs(uint32_t pair) {
  simt::meet(simt::transpose_pairs, &pair);
  return pair;
}

template <bool kTransposed>
void load_matrices(uint32_t (&pairs)[4], const void* row) {
  simt::Matrices operands{pairs, static_cast<const uint8_t*>(row)};
  simt::meet(simt::load_matrices<kTransposed>, &operands);
}

template <int kBytes>
void copy_async(void* to, const void* from, bool present) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  simt::start_copy(to, from, kBytes, present);
}

/// It reads, so that AddressSanitizer checks the address.
inline void prefetch(const void* at) { static_cast<void>(*static_cast<const volatile uint8_t*>(at)); }

inline void commit_copies() { simt::commit_copies(); }

template <int kLeft>
void wait_for_groups() {
  simt::finish_copies(kLeft);
}

inline void wait_for_copies() {
  commit_copies();
  wait_for_groups<0>();
}

inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() { simt::note_wait(); }

template <class Arguments>
int occupancy(void (*)(Arguments), int /*threads*/, int shared_bytes) {
  return lesser(Context::current().shared_bytes / shared_bytes, 3);
}

template <class Arguments>
void start_kernel(void (*kernel)(Arguments), uint32_t grid, int threads, int shared_bytes, Arguments arguments,
                  Start start) {
  simt::note_kernel(reinterpret_cast<intptr_t>(kernel), grid);
  simt::run_grid([&] { kernel(arguments); }, grid, threads, shared_bytes, start == Start::kEarly);
}

}  // namespace kvstore::cuda

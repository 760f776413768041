// A GPU on the host. Thread blocks run one at a time in a shuffled order. Their threads are fibers, which run until
// they meet at a barrier or a warp's collective and are then resumed in a shuffled order.
//
// Shared memory starts as NaN, and an asynchronous copy's target is NaN until its thread waits. A deadlock, lanes in
// different collectives or a misaligned address end the process with a message.
#pragma once

#include <functional>

#include "core/scalars.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace kvstore::simt {

constexpr int kLanes = 32;

struct Position {
  int thread = 0;
  int threads = 0;
  int64_t grid_index = 0;
  uint8_t* shared = nullptr;
};

/// Of the running fiber.
inline Position position;

[[noreturn]] void fail(const char* what);
inline void require(bool condition, const char* what) {
  if (!condition) fail(what);
}

void seed(uint64_t value);
void run_grid(const std::function<void()>& kernel, uint32_t grid, int threads, int shared_bytes, bool early);
/// Each thread of an early kernel must.
void note_wait();
/// How many kernels have run.
int64_t launches();
/// Adds a line to the file that SIMT_KERNEL_LOG names: the kernel's address, less this function's, and its grid.
void note_kernel(intptr_t address, uint32_t grid);

/// Returns whether any thread voted.
bool barrier(bool vote);

/// Runs once for a warp, with each lane's operands.
using Collective = void (*)(void* const* operands);
void meet(Collective collective, void* operands);

void start_copy(void* to, const void* from, int bytes, bool present);
void commit_copies();
/// All but those of the latest groups.
void finish_copies(int groups_left);
void require_shared(const void* at, int bytes);

// The collectives, in instructions.cpp.

struct Shuffle {
  uint32_t word;
  int lane;
  uint32_t result;
};

struct Product {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

struct ByteProduct {
  int* c;
  const uint32_t* a;
  uint32_t b[2];
};

struct Matrices {
  uint32_t* pairs;
  const uint8_t* row;
};

void sync_warp(void* const* operands);
void ballot(void* const* operands);
void shuffle(void* const* operands);
template <Dtype kType>
void multiply_add(void* const* operands);
void multiply_add_bytes(void* const* operands);
void transpose_pairs(void* const* operands);
template <bool kTransposed>
void load_matrices(void* const* operands);

/// The lower half of `bits`.
template <Dtype kType>
float widen(uint32_t bits) {
  const auto half = static_cast<uint16_t>(bits);
#ifdef __F16C__
  if constexpr (kType == Dtype::kF16) return _cvtsh_ss(half);
#endif
  return kType == Dtype::kF16 ? from_f16(half) : from_bf16(half);
}

/// Unlike the conversions of core/, a GPU's overflow to infinity.
template <Dtype kType>
uint32_t narrow(float x) {
#ifdef __F16C__
  if constexpr (kType == Dtype::kF16) return _cvtss_sh(x, 0);
#endif
  if (magnitude(x) >= (kType == Dtype::kF16 ? 65520.0f : 0x1.ffp127f)) x *= kInfinity;
  return kType == Dtype::kF16 ? to_f16(x) : to_bf16(x);
}

}  // namespace kvstore::simt

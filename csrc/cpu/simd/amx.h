// Intel's matrix registers: eight, each of up to 16 rows of 16 words.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

constexpr int kMatrixSide = 16;

/// As the instruction that sets them reads them.
struct MatrixShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// GCC's intrinsics are macros that neither take a template's argument nor declare the memory that they touch.
#ifndef KVSTORE_EMULATED
KVSTORE_INLINE void shape_matrices(const MatrixShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
KVSTORE_INLINE void release_matrices() { asm volatile("tilerelease"); }

template <int kMatrix>
KVSTORE_INLINE void clear_matrix() {
  asm volatile("tilezero %%tmm%c0" : : "n"(kMatrix));
}

template <int kMatrix>
KVSTORE_INLINE void load_matrix(const void* at, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(at), "r"(row_bytes), "n"(kMatrix) : "memory");
}

template <int kMatrix>
KVSTORE_INLINE void store_matrix(void* at, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(at), "r"(row_bytes), "n"(kMatrix) : "memory");
}

/// kSum += kA times kB, whose words are pairs of bf16.
template <int kSum, int kA, int kB>
KVSTORE_INLINE void add_matrix_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "n"(kSum), "n"(kA), "n"(kB));
}
#endif

}  // namespace
}  // namespace kvstore::cpu

// The warp-wide instructions, with the fragment layouts that the PTX manual gives for them.
#include "machine.h"

namespace kvstore::simt {
namespace {

template <class T>
T& of_lane(void* const* operands, int lane) {
  return *static_cast<T*>(operands[lane]);
}

}  // namespace

void sync_warp(void* const* /*operands*/) {}

void ballot(void* const* operands) {
  uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= of_lane<uint32_t>(operands, lane) << lane;
  for (int lane = 0; lane < kLanes; ++lane) of_lane<uint32_t>(operands, lane) = votes;
}

void shuffle(void* const* operands) {
  for (int lane = 0; lane < kLanes; ++lane) {
    auto& own = of_lane<Shuffle>(operands, lane);
    require(own.lane >= 0 && own.lane < kLanes, "a shuffle from a lane that does not exist");
    own.result = of_lane<Shuffle>(operands, own.lane).word;
  }
}

/// mma.m16n8k16. Element `i` of a fragment is half `i % 2` of its register `i / 2`.
template <Dtype kType>
void multiply_add(void* const* operands) {
  using Row = float __attribute__((vector_size(32)));
  float a[16][16];
  Row b[16];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = of_lane<Product>(operands, lane);
    const int group = lane >> 2;
    const int in_group = lane % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = widen<kType>(own.a[i / 2] >> (i % 2 * 16));
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = widen<kType>(own.b[i / 2] >> (i % 2 * 16));
  }
  Row c[16] = {};
  for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 16
    for (int row = 0; row < 16; ++row) c[row] += a[row][k] * b[k];
  }
  for (int lane = 0; lane < kLanes; ++lane) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      of_lane<Product>(operands, lane).c[i] += c[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
  }
}
template void multiply_add<Dtype::kF16>(void* const*);
template void multiply_add<Dtype::kBf16>(void* const*);

/// mma.m16n8k32 for u8 and s8. Element `i` of a fragment is byte `i % 4` of its register `i / 4`.
void multiply_add_bytes(void* const* operands) {
  int16_t a[16][32];
  int16_t b[8][32];
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto& own = of_lane<ByteProduct>(operands, lane);
    const int group = lane >> 2;
    const int in_group = lane % 4;
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      const int row = i < 4 || (i >= 8 && i < 12) ? group : group + 8;
      a[row][in_group * 4 + (i & 3) + (i >= 8 ? 16 : 0)] = static_cast<uint8_t>(own.a[i / 4] >> (i % 4 * 8));
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i)
      b[group][in_group * 4 + (i & 3) + (i >= 4 ? 16 : 0)] = static_cast<int8_t>(own.b[i / 4] >> (i % 4 * 8));
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[(lane >> 2) + (i < 2 ? 0 : 8)][k] * b[lane % 4 * 2 + (i & 1)][k];
      of_lane<ByteProduct>(operands, lane).c[i] += sum;
    }
  }
}

/// movmatrix.m8n8.trans. Each four lanes give one row of the matrix, and get one of its columns.
void transpose_pairs(void* const* operands) {
  uint16_t matrix[8][8];
  for (int lane = 0; lane < kLanes; ++lane) memcpy(&matrix[lane / 4][lane % 4 * 2], operands[lane], 4);
  for (int lane = 0; lane < kLanes; ++lane)
    of_lane<uint32_t>(operands, lane) = matrix[lane % 4 * 2][lane / 4] | uint32_t{matrix[lane % 4 * 2 + 1][lane / 4]}
                                                                             << 16;
}

/// ldmatrix.m8n8.x4. Each four lanes get one row of each matrix, or of its transpose.
template <bool kTransposed>
void load_matrices(void* const* operands) {
  uint16_t matrices[4][8][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    require_shared(of_lane<Matrices>(operands, lane).row, 16);
    memcpy(matrices[lane / 8][lane % 8], of_lane<Matrices>(operands, lane).row, 16);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int index = 0; index < 4; ++index) {
      const auto element = [&](int column) -> uint32_t {
        return kTransposed ? matrices[index][column][lane / 4] : matrices[index][lane / 4][column];
      };
      of_lane<Matrices>(operands, lane).pairs[index] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}
template void load_matrices<false>(void* const*);
template void load_matrices<true>(void* const*);

}  // namespace kvstore::simt

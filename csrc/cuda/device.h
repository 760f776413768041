// Everything that only a GPU has: thread indices, barriers, warp collectives, PTX and launches.
// tests/backends/simt/cuda/device.h stands in for this header on the host, so keep logic out of it.
//
// Grids and thread blocks have one dimension, a thread block is whole warps, and all 32 lanes join each collective.
#pragma once

#include <cuda_runtime.h>

#include "cuda/backend.h"
#include "ops/require.h"

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "kvstore's kernels need compute capability 8.0 or higher"
#endif

#define KVSTORE_DEVICE __device__ __forceinline__
/// For long code that is called from several places, or that should stay out of a hot loop.
#define KVSTORE_COLD inline __device__ __noinline__

namespace kvstore::cuda {

KVSTORE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
KVSTORE_DEVICE int thread_count() { return static_cast<int>(blockDim.x); }
KVSTORE_DEVICE int64_t grid_index() { return blockIdx.x; }

/// A 0 that the compiler does not know. A constant plus this stays in a register, and is not made anew for each use.
KVSTORE_DEVICE uint32_t opaque_zero() { return threadIdx.y; }

KVSTORE_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(16) uint8_t dynamic_shared[];
  return dynamic_shared;
}

KVSTORE_DEVICE void sync_threads() { __syncthreads(); }
/// A barrier too.
KVSTORE_DEVICE bool any_thread(bool vote) { return __syncthreads_or(vote ? 1 : 0) != 0; }
KVSTORE_DEVICE void sync_warp() { __syncwarp(); }
KVSTORE_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(0xffffffffu, vote ? 1 : 0); }
KVSTORE_DEVICE uint32_t shuffle_word(uint32_t word, int lane) { return __shfl_sync(0xffffffffu, word, lane); }

KVSTORE_DEVICE uint32_t atomic_add(uint32_t* at, uint32_t value) { return atomicAdd(at, value); }
KVSTORE_DEVICE void atomic_min(uint32_t* at, uint32_t value) { atomicMin(at, value); }
KVSTORE_DEVICE void atomic_or(uint32_t* at, uint32_t value) { atomicOr(at, value); }

KVSTORE_DEVICE int count_bits(uint32_t word) { return __popc(word); }
/// `word` is not 0.
KVSTORE_DEVICE int lowest_bit(uint32_t word) { return __ffs(static_cast<int>(word)) - 1; }

/// Byte `i` of the result is the byte of {high, low} that the low three bits of the selector's nibble `i` name.
/// Where the nibble's top bit is set, it is that byte's top bit eight times instead.
KVSTORE_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

KVSTORE_DEVICE float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

KVSTORE_DEVICE float fast_reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

KVSTORE_DEVICE float widen_f16(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

/// Rounds two floats to a pair of 16-bit ones. The instruction takes the upper half first.
template <Dtype kType>
KVSTORE_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kType == Dtype::kF16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// `a * b + c` in each half, in bf16, rounded once. Subnormal numbers count.
KVSTORE_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

/// `a - b` in each half. Before compute capability 9.0, bf16 has a multiply-add and no subtraction.
template <Dtype kType>
KVSTORE_DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  if constexpr (kType == Dtype::kF16) {
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  } else {
    constexpr uint32_t kMinusOnes = 0xbf80bf80u;
    pair = multiply_add_pairs(b, kMinusOnes, a);
  }
  return pair;
}

/// C [16, 8] += A [16, 16] B [16, 8], by a warp. With `g = lane / 4` and `t = lane % 4`, a lane holds
///   a[0] = A[g][2t, 2t + 1]   a[1] = A[g + 8][2t, 2t + 1]   a[2], a[3]: the same, 8 columns on
///   b0 = B[2t, 2t + 1][g]     b1 = B[2t + 8, 2t + 9][g]
///   c[0], c[1] = C[g][2t, 2t + 1]   c[2], c[3] = C[g + 8][2t, 2t + 1]
/// The first of a pair is its lower half.
template <Dtype kType>
KVSTORE_DEVICE void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == Dtype::kF16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

/// C [16, 8] += A [16, 32] B [32, 8], for unsigned bytes A and signed bytes B. C is laid out as above, and a lane holds
///   a[0] = A[g][4t .. 4t + 3]   a[1] = A[g + 8][4t .. 4t + 3]   a[2], a[3]: the same, 16 columns on
///   b0 = B[4t .. 4t + 3][g]     b1: the same, 16 rows on
KVSTORE_DEVICE void multiply_add_bytes(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// A lane gives M[g][2t, 2t + 1] of an 8 by 8 matrix of 16-bit elements, and gets M[2t, 2t + 1][g].
KVSTORE_DEVICE uint32_t transpose_pairs(uint32_t pair) {
  uint32_t turned;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(turned) : "r"(pair));
  return turned;
}

KVSTORE_DEVICE uint32_t shared_address(const void* at) { return static_cast<uint32_t>(__cvta_generic_to_shared(at)); }

/// Reads four 8 by 8 matrices of 16-bit elements from shared memory. Lane `8i + r` gives the address of row `r` of
/// matrix `i`, and gets M[g][2t, 2t + 1] in `pairs[i]`, or M[2t, 2t + 1][g] when transposed.
template <bool kTransposed>
KVSTORE_DEVICE void load_matrices(uint32_t (&pairs)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

/// Starts a copy of 4, 8 or 16 aligned bytes from global to shared memory. Unless `present`, it reads nothing and
/// writes zeros.
template <int kBytes>
KVSTORE_DEVICE void copy_async(void* to, const void* from, bool present) {
  const uint32_t read_bytes = present ? kBytes : 0;
  const uint64_t source = __cvta_generic_to_global(from);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(source), "r"(read_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(shared_address(to)), "l"(source), "n"(kBytes), "r"(read_bytes)
                 : "memory");
  }
}

/// Starts bringing a line of global memory to the L2 cache.
KVSTORE_DEVICE void prefetch(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(at)));
}

/// Waits for this thread's copies. Other threads see them after a barrier.
KVSTORE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Makes a group of this thread's copies since the last one.
KVSTORE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's latest `kLeft` groups.
template <int kLeft>
KVSTORE_DEVICE void wait_for_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kLeft) : "memory");
}

// See Start. Before compute capability 9.0, every kernel starts in turn.
KVSTORE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
KVSTORE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline void require_success(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or torch's next call would report it again
  ops::fail<std::runtime_error>("a kvstore kernel could not start: ", cudaGetErrorString(status));
}

/// Above 48 KiB a kernel must opt in. Every call asks for the same limit, so that threads do not undo one another.
inline void allow_shared_bytes(const void* kernel, int shared_bytes) {
  if (shared_bytes <= 48 * 1024) return;
  require_success(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Context::current().shared_bytes));
}

/// How many thread blocks of a kernel one multiprocessor runs at a time.
template <class Arguments>
int occupancy(void (*kernel)(Arguments), int threads, int shared_bytes) {
  if (shared_bytes > Context::current().shared_bytes) return 0;
  const auto* entry = reinterpret_cast<const void*>(kernel);
  allow_shared_bytes(entry, shared_bytes);
  int resident = 0;
  require_success(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, entry, threads, shared_bytes));
  return resident;
}

template <class Arguments>
void start_kernel(void (*kernel)(Arguments), uint32_t grid, int threads, int shared_bytes, Arguments arguments,
                  Start start) {
  const auto* entry = reinterpret_cast<const void*>(kernel);
  allow_shared_bytes(entry, shared_bytes);
  // Code for an older GPU, compiled for this one as it was loaded, has no wait in it.
  cudaFuncAttributes compiled{};
  if (start == Start::kEarly) require_success(cudaFuncGetAttributes(&compiled, entry));
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(grid),
                                  dim3(threads),
                                  static_cast<size_t>(shared_bytes),
                                  static_cast<cudaStream_t>(Context::current().stream),
                                  &early,
                                  compiled.ptxVersion >= 90 ? 1u : 0u};
  void* pointers[] = {&arguments};
  require_success(cudaLaunchKernelExC(&config, entry, pointers));
}

}  // namespace kvstore::cuda

// Everything that kernels share between instruction sets.
//
// A variant includes this header before it switches to its own instruction set, and declares all that follows in
// an unnamed namespace. So every function that the linker may merge is built for the baseline CPU. Kernel headers
// must therefore take all system and core headers from here.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cfloat>
#include <cmath>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/params.h"
#include "core/softmax_state.h"
#include "cpu/attend/plan.h"
#include "cpu/buffer.h"
#include "cpu/pages.h"
#include "cpu/select/ranking.h"
#include "cpu/simd/set_bits.h"
#include "cpu/threads.h"
#include "cpu/warnings.h"

#define KVSTORE_PRAGMA(text) _Pragma(#text)
#define KVSTORE_UNROLL KVSTORE_PRAGMA(GCC unroll 16)

// Makes the compiler have a vector in a register at this point, and not move its arithmetic past it.
#if defined(__x86_64__) && !defined(KVSTORE_EMULATED)
#define KVSTORE_PIN(vector) asm("" : "+v"(vector))
#else
#define KVSTORE_PIN(vector) static_cast<void>(vector)
#endif

#if defined(KVSTORE_EMULATED)  // the includer supplies the intrinsics
#define KVSTORE_TARGET_BEGIN(features)
#define KVSTORE_TARGET_END
#elif defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__x86_64__) && defined(__clang__)
#include <immintrin.h>
#define KVSTORE_TARGET_BEGIN(features) \
  KVSTORE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define KVSTORE_TARGET_END KVSTORE_PRAGMA(clang attribute pop)
#elif defined(__x86_64__)
#include <immintrin.h>
#define KVSTORE_TARGET_BEGIN(features) KVSTORE_PRAGMA(GCC push_options) KVSTORE_PRAGMA(GCC target(features))
#define KVSTORE_TARGET_END KVSTORE_PRAGMA(GCC pop_options)
#endif

namespace kvstore::cpu {

using Four = float __attribute__((vector_size(16)));

}  // namespace kvstore::cpu

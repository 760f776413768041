// A SIMDe runner holds one variant, renamed to `emulated_kernels`. It runs on any CPU, so it answers for them all.
#include "cpu/backend.h"

namespace kvstore::cpu {

const Kernels& emulated_kernels();

const Kernels& portable_kernels() { return emulated_kernels(); }
const Kernels& avx2_kernels() { return emulated_kernels(); }
const Kernels& avx512_kernels() { return emulated_kernels(); }
const Kernels& avx512_vnni_kernels() { return emulated_kernels(); }
const Kernels& avx512_bf16_kernels() { return emulated_kernels(); }
const Kernels& neon_kernels() { return emulated_kernels(); }

}  // namespace kvstore::cpu

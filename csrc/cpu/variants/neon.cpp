#if defined(__aarch64__)
#include "cpu/backend.h"
#include "cpu/baseline.h"

#include "cpu/simd/neon.h"
// The kernels are written over that header.
#include "cpu/kernels.h"

const kvstore::Kernels& kvstore::cpu::neon_kernels() { return kKernels; }
#endif

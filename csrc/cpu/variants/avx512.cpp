#if defined(__x86_64__) || defined(KVSTORE_EMULATED)
#include "cpu/backend.h"
#include "cpu/baseline.h"

KVSTORE_TARGET_BEGIN("avx2,fma,f16c,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl")
#include "cpu/simd/avx512.h"
// The kernels are written over that header.
#include "cpu/kernels.h"
KVSTORE_TARGET_END

const kvstore::Kernels& kvstore::cpu::avx512_kernels() { return kKernels; }
#endif

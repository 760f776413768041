#if defined(__x86_64__) || defined(KVSTORE_EMULATED)
#define KVSTORE_VNNI 1
#define KVSTORE_VBMI 1
#define KVSTORE_BF16_DOT 1
#include "cpu/backend.h"
#include "cpu/baseline.h"

KVSTORE_TARGET_BEGIN(
    "avx2,fma,f16c,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16")
#include "cpu/simd/avx512.h"
// The kernels are written over that header.
#include "cpu/kernels.h"
KVSTORE_TARGET_END

const kvstore::Kernels& kvstore::cpu::avx512_bf16_kernels() { return kKernels; }
#endif

#include "cpu/backend.h"

#if defined(KVSTORE_BUILDS_AMX) || defined(KVSTORE_EMULATED)
#define KVSTORE_VNNI 1
#define KVSTORE_VBMI 1
#define KVSTORE_BF16_DOT 1
#define KVSTORE_AMX 1
#include "cpu/baseline.h"

KVSTORE_TARGET_BEGIN(
    "avx2,fma,f16c,bmi,bmi2,popcnt,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16")
#include "cpu/simd/amx.h"
#include "cpu/simd/avx512.h"
// The kernels are written over those headers.
#include "cpu/kernels.h"
KVSTORE_TARGET_END

const kvstore::Kernels& kvstore::cpu::avx512_amx_kernels() { return kKernels; }
#endif

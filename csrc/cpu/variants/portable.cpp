#include "cpu/backend.h"
#include "cpu/baseline.h"

#include "cpu/simd/portable.h"
// The kernels are written over that header.
#include "cpu/kernels.h"

const kvstore::Kernels& kvstore::cpu::portable_kernels() { return kKernels; }

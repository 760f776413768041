// A runner holds one variant, renamed to `only_kernels`, which answers for whichever the dispatcher picks.
#include "cpu/backend.h"

namespace kvstore::cpu {

const Kernels& only_kernels();

const Kernels& portable_kernels() { return only_kernels(); }
const Kernels& avx2_kernels() { return only_kernels(); }
const Kernels& avx512_kernels() { return only_kernels(); }
const Kernels& avx512_vnni_kernels() { return only_kernels(); }
const Kernels& avx512_bf16_kernels() { return only_kernels(); }
const Kernels& avx512_amx_kernels() { return only_kernels(); }
const Kernels& neon_kernels() { return only_kernels(); }

}  // namespace kvstore::cpu

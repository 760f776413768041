// Head size 512, in any formats. Its totals leave registers for eight rows.
#include "cuda/lean/kernel.h"

namespace kvstore::cuda::lean {

Kernel kernel_for_512() { return kernel_of<512, 2>(); }

}  // namespace kvstore::cuda::lean

// Head size 64, in any formats.
#include "cuda/lean/kernel.h"

namespace kvstore::cuda::lean {

Kernel kernel_for_64(int rows) { return rows <= 2 * kSetRows ? kernel_of<64, 2>() : kernel_of<64, 4>(); }

}  // namespace kvstore::cuda::lean

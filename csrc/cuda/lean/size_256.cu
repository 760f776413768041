// Head size 256, in any formats.
#include "cuda/lean/kernel.h"

namespace kvstore::cuda::lean {

Kernel kernel_for_256(int rows) { return rows <= 2 * kSetRows ? kernel_of<256, 2>() : kernel_of<256, 4>(); }

}  // namespace kvstore::cuda::lean

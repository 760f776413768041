// Head size 128, in any formats.
#include "cuda/lean/kernel.h"

namespace kvstore::cuda::lean {

Kernel kernel_for_128(int rows) { return rows <= 2 * kSetRows ? kernel_of<128, 2>() : kernel_of<128, 4>(); }

}  // namespace kvstore::cuda::lean

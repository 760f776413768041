// The commonest shape of sparse decode: lists of keys in 16 bits.
#include "cuda/lean/kernel.h"

namespace kvstore::cuda::lean {

Kernel list_kernel(Format format) {
  return format == Format::kF16 ? kernel_of<128, 1, ListedHalves<Format::kF16>>()
                                : kernel_of<128, 1, ListedHalves<Format::kBf16>>();
}

}  // namespace kvstore::cuda::lean

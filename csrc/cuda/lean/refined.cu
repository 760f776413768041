// The commonest shape under `refine`, with a loop of its own for each format.
#include "cuda/lean/kernel.h"

namespace kvstore::cuda::lean {

Kernel refined_kernel(Format format) {
  return with_format(format, [](auto tag) {
    constexpr Format kFormat = decltype(tag)::value;
    if constexpr (is_quantized(kFormat)) {
      return kernel_of<128, 1, Refined<kFormat>, Originals>();
    } else {
      return kernel_for_128(kSetRows);
    }
  });
}

}  // namespace kvstore::cuda::lean

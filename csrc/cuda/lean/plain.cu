// The commonest shape, with a loop of its own for each format.
#include "cuda/lean/kernel.h"

namespace kvstore::cuda::lean {

Kernel plain_kernel(Format format) {
  return with_format(format, [](auto tag) {
    constexpr Format kFormat = decltype(tag)::value;
    if constexpr (is_quantized(kFormat)) {
      return kernel_of<128, 1, FewFormats<kFormat>, FewFormats<Format::kBf16, Format::kF16>>();
    } else if constexpr (kFormat == Format::kF32) {
      return kernel_for_128(kSetRows);
    } else {
      return kernel_of<128, 1, FewFormats<kFormat>>();
    }
  });
}

}  // namespace kvstore::cuda::lean

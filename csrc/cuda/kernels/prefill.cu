// Many rows: 32 a warp halve the reading and unpacking of a tile. Floats alone leave the compiler more registers.
#include "cuda/tensor_math.h"

namespace kvstore::cuda {

AttendKernel prefill_kernel(bool quantized) {
  return quantized ? kernel_of<TensorMath<2, 4>>() : kernel_of<TensorMath<2, 4, false>>();
}

}  // namespace kvstore::cuda

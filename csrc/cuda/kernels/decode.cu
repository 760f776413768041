// Few rows, and values of up to 128 channels.
#include "cuda/tensor_math.h"

namespace kvstore::cuda {

AttendKernel decode_kernel() { return kernel_of<TensorMath<1, 4>>(); }

}  // namespace kvstore::cuda

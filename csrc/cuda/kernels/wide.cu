// Values of more than 128 channels, whose totals leave registers for 16 rows a warp, in decode and prefill.
#include "cuda/tensor_math.h"

namespace kvstore::cuda {

AttendKernel wide_kernel() { return kernel_of<TensorMath<1, 8>>(); }

}  // namespace kvstore::cuda

// Float32 arithmetic, in decode and prefill.
#include "cuda/float_math.h"

namespace kvstore::cuda {

AttendKernel float_kernel() { return kernel_of<FloatMath>(); }

}  // namespace kvstore::cuda

// Implements torch.ops.kvstore on CUDA: on the arguments' device, in its current stream, with torch's allocator.
#define USE_CUDA  // declares the stable ABI's CUDA functions

#include <cuda_runtime_api.h>

#include "bindings/torch_call.h"
#include "cuda/backend.h"

namespace kvstore::bindings {
namespace {

class DeviceGuard {
 public:
  explicit DeviceGuard(int32_t device) {
    ops::require<std::runtime_error>(aoti_torch_create_cuda_guard(device, &guard_) == AOTI_TORCH_SUCCESS,
                                     "could not switch to cuda:", device);
  }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() { aoti_torch_delete_cuda_guard(guard_); }

 private:
  CUDAGuardHandle guard_ = nullptr;
};

class TorchContext final : public cuda::Context {
 public:
  explicit TorchContext(int32_t device) : device_(device), guard_(device) {
    ops::require<std::runtime_error>(aoti_torch_get_current_cuda_stream(device, &stream) == AOTI_TORCH_SUCCESS,
                                     "could not find the current stream of cuda:", device);
    processors = attribute(cudaDevAttrMultiProcessorCount);
    shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  }

  /// Freed when the call returns. The allocator hands it only to later work in the same stream.
  void* allocate(int64_t bytes) override {
    const int64_t size = greater<int64_t>(bytes, 1);
    const int64_t stride = 1;
    AtenTensorHandle handle = nullptr;
    const AOTITorchError status = aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(),
                                                           aoti_torch_device_type_cuda(), device_, &handle);
    ops::require<std::runtime_error>(status == AOTI_TORCH_SUCCESS, "CUDA out of memory: a kvstore kernel needs ", size,
                                     " bytes of workspace on cuda:", device_);
    return workspaces_.emplace_back(handle).data_ptr();
  }

 private:
  int attribute(cudaDeviceAttr name) const {
    int value = 0;
    const cudaError_t status = cudaDeviceGetAttribute(&value, name, device_);
    ops::require<std::runtime_error>(status == cudaSuccess, "could not query cuda:", device_, ": ",
                                     cudaGetErrorString(status));
    return value;
  }

  int32_t device_;
  DeviceGuard guard_;
  std::vector<torch::stable::Tensor> workspaces_;
};

struct Cuda {
  static void run(const ops::Operator& op, TorchCall& call) {
    TorchContext context(call.device_index());
    op.run(call, cuda::kKernels);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvstore, CUDA, library) { implement_operators<Cuda>(library); }

}  // namespace kvstore::bindings

// Runs an operator from torch's boxed arguments, through the stable ABI alone.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "ops/call.h"
#include "ops/require.h"

namespace kvstore::bindings {

class TorchCall final : public ops::Call {
 public:
  /// Takes ownership of everything on the stack before anything can throw.
  TorchCall(const ops::Operator& op, const StableIValue* stack) : Call(op.parameters), op_(op) {
    tensors_.reserve(op.parameters.size());
    for (size_t i = 0; i < op.parameters.size(); ++i) {
      switch (op.parameters[i].kind) {
        case ops::Kind::kTensor:
          take<torch::stable::Tensor>(i, stack[i]);
          break;
        case ops::Kind::kInt:
          take<int64_t>(i, stack[i]);
          break;
        case ops::Kind::kFloat:
          take<double>(i, stack[i]);
          break;
        case ops::Kind::kBool:
          take<bool>(i, stack[i]);
          break;
        case ops::Kind::kString:
          take<std::string>(i, stack[i]);
          break;
      }
    }
    for (const auto& [index, tensor] : tensors_) describe(index, tensor.get());
  }

  int32_t device_index() const { return device_.second; }

  uint8_t* allocate(Dtype dtype, std::span<const int64_t> shape) override {
    int64_t strides[ops::kMaxDims];
    int64_t stride = 1;
    for (size_t dim = shape.size(); dim-- > 0;) {
      strides[dim] = stride;
      ops::require(!__builtin_mul_overflow(stride, greater<int64_t>(shape[dim], 1), &stride),
                   "the result is too large");
    }
    AtenTensorHandle handle = nullptr;
    check(aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides, torch_dtypes()[static_cast<size_t>(dtype)],
                                   device_.first, device_.second, &handle),
          "out of memory: a kvstore operator has no room for its result");
    return static_cast<uint8_t*>(results_.emplace_back(handle).data_ptr());
  }

  void return_results(StableIValue* stack) const {
    for (size_t i = 0; i < results_.size(); ++i) stack[i] = torch::stable::detail::from(results_[i]);
  }

 private:
  static void check(AOTITorchError status, const char* message) {
    ops::require<std::runtime_error>(status == AOTI_TORCH_SUCCESS, message);
  }

  /// In the order of Dtype.
  static const std::array<int32_t, 7>& torch_dtypes() {
    static const std::array<int32_t, 7> codes = {
        aoti_torch_dtype_float32(), aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(), aoti_torch_dtype_int32(),
        aoti_torch_dtype_uint8(),   aoti_torch_dtype_bool(),    aoti_torch_dtype_float64()};
    return codes;
  }

  template <class T>
  void take(size_t index, StableIValue boxed) {
    using torch::stable::detail::to;
    std::optional<T> value =
        op_.parameters[index].optional ? to<std::optional<T>>(boxed) : std::optional<T>(to<T>(boxed));
    if (!value) return;
    if constexpr (std::is_same_v<T, torch::stable::Tensor>) {
      tensors_.emplace_back(index, std::move(*value));
    } else {
      values[index] = std::move(*value);
    }
  }

  void describe(size_t index, AtenTensorHandle handle) {
    const std::string& name = op_.parameters[index].name;
    bool defined = false;
    aoti_torch_is_defined(handle, &defined);
    ops::require(defined, name, " is None, but must be a tensor");
    ops::Tensor tensor;
    int64_t* sizes = nullptr;
    int64_t* strides = nullptr;
    void* data = nullptr;
    int32_t dtype = 0;
    std::pair<int32_t, int32_t> device;
    const AOTITorchError status = aoti_torch_get_dim(handle, &tensor.dims) | aoti_torch_get_sizes(handle, &sizes) |
                                  aoti_torch_get_strides(handle, &strides) | aoti_torch_get_data_ptr(handle, &data) |
                                  aoti_torch_get_dtype(handle, &dtype) |
                                  aoti_torch_get_device_type(handle, &device.first) |
                                  aoti_torch_get_device_index(handle, &device.second);
    ops::require(status == AOTI_TORCH_SUCCESS, name, " must be a dense tensor");
    if (index == tensors_.front().first) device_ = device;
    ops::require(device == device_, name, " is not on the device of ", op_.parameters[tensors_.front().first].name);
    tensor.data = static_cast<uint8_t*>(data);
    tensor.dtype =
        static_cast<Dtype>(std::find(torch_dtypes().begin(), torch_dtypes().end(), dtype) - torch_dtypes().begin());
    for (int64_t dim = 0; dim < lesser<int64_t>(tensor.dims, ops::kMaxDims); ++dim) {
      tensor.size[dim] = sizes[dim];
      tensor.stride[dim] = strides[dim];
    }
    values[index] = tensor;
  }

  const ops::Operator& op_;
  std::vector<std::pair<size_t, torch::stable::Tensor>> tensors_;  // with their places among the arguments
  std::vector<torch::stable::Tensor> results_;
  std::pair<int32_t, int32_t> device_;  // type and index
};

/// `Device::run(op, call)` runs an operator with that device's kernels.
template <class Device, size_t kIndex>
void boxed_operator(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
  const ops::Operator& op = ops::operators()[kIndex];
  try {
    TorchCall call(op, stack);
    Device::run(op, call);
    call.return_results(stack);
  } catch (const std::invalid_argument& error) {
    // Newer torch makes a RuntimeError of this. The mark lets kvstore/native/operators.py tell it from others.
    throw std::invalid_argument(std::string("kvstore: ") + error.what());
  }
}

template <class Device, class Library>
void implement_operators(Library& library) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (library.impl(ops::operators()[kIndex].name.c_str(), &boxed_operator<Device, kIndex>), ...);
  }(std::make_index_sequence<ops::kOperatorCount>());
}

}  // namespace kvstore::bindings

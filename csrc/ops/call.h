// One operator call, free of torch: named arguments in, tensors out.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "core/params.h"

namespace kvstore::ops {

constexpr int kMaxDims = 4;

struct Tensor {
  uint8_t* data = nullptr;
  Dtype dtype = Dtype::kOther;
  int64_t dims = 0;  // may exceed kMaxDims, which no operator accepts
  int64_t size[kMaxDims] = {};
  int64_t stride[kMaxDims] = {};  // in elements
};

using Value = std::variant<std::monostate, Tensor, int64_t, double, bool, std::string>;

enum class Kind : uint8_t { kTensor, kInt, kFloat, kBool, kString };

struct Parameter {
  std::string name;
  Kind kind;
  bool optional;
  Value fallback;  // the default, where the schema has one
};

/// Whoever makes a call fills `values` and supplies the memory for its results.
class Call {
 public:
  explicit Call(std::span<const Parameter> parameters) : values(parameters.size()), parameters_(parameters) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  /// Allocates the next result: contiguous, uninitialized, on the arguments' device.
  virtual uint8_t* allocate(Dtype dtype, std::span<const int64_t> shape) = 0;

  /// Null for None.
  template <class T>
  const T* find(std::string_view name) const {
    return std::get_if<T>(&values[index_of(name)]);
  }

  template <class T>
  const T& get(std::string_view name) const {
    return std::get<T>(values[index_of(name)]);
  }

  size_t index_of(std::string_view name) const;

  std::vector<Value> values;  // one for each parameter

 private:
  std::span<const Parameter> parameters_;
  mutable size_t last_found_ = 0;  // arguments are read nearly in order
};

struct Operator {
  Operator(std::string_view op_name, const std::string& signature, void (*function)(Call&, const Kernels&));

  std::string name;
  std::string schema;  // in torch's syntax
  std::vector<Parameter> parameters;
  /// Checks the arguments, allocates the results and runs the kernel. Throws std::invalid_argument, or
  /// std::out_of_range for a position.
  void (*run)(Call&, const Kernels&);
};

constexpr size_t kOperatorCount = 14;
std::span<const Operator, kOperatorCount> operators();

}  // namespace kvstore::ops

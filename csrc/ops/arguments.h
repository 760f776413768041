// From a call's arguments to the checked views and structs that kernels take.
#pragma once

#include <array>

#include "ops/call.h"
#include "ops/require.h"

namespace kvstore::ops {

constexpr int64_t kLongestSequence = 0x7fffffff;

/// What one dimension of a tensor must be.
struct Extent {
  const char* name;
  int64_t size = -1;  // -1: any
  bool broadcasts = false;
};

/// The tensor called `name`, with its shape checked; null for None.
const Tensor* shaped_tensor(const Call& call, const char* name, std::span<const Extent> shape);
void require_dtype(const Tensor& tensor, const char* name, Dtype dtype);

template <class T, int kDims>
View<T, kDims> view_of(const Tensor& tensor, int64_t stride_unit = 1) {
  View<T, kDims> view{reinterpret_cast<T*>(tensor.data), {}, {}, true};
  for (int dim = 0; dim < kDims; ++dim) {
    view.size[dim] = tensor.size[dim];
    view.stride[dim] = tensor.size[dim] == 1 ? 0 : tensor.stride[dim] * stride_unit;
  }
  return view;
}

template <class T, int kDims>
View<T, kDims> read_view(const Call& call, const char* name, Dtype dtype, const Extent (&shape)[kDims]) {
  const Tensor* tensor = shaped_tensor(call, name, shape);
  if (tensor == nullptr) return {};
  require_dtype(*tensor, name, dtype);
  return view_of<T, kDims>(*tensor);
}

template <int kDims>
Ints<kDims> read_ints(const Call& call, const char* name, const Extent (&shape)[kDims]) {
  return read_view<const int32_t>(call, name, Dtype::kInt32, shape);
}

template <int kDims>
Floats<kDims> read_float32(const Call& call, const char* name, const Extent (&shape)[kDims]) {
  return read_view<const float>(call, name, Dtype::kF32, shape);
}

/// A tensor of any float type, or also of bool.
Rows read_rows(const Call& call, const char* name, const Extent (&shape)[3], bool allow_bool = false);

/// Allocates the call's next result.
template <int kDims>
Tensor new_tensor(Call& call, Dtype dtype, const int64_t (&shape)[kDims]) {
  Tensor tensor{call.allocate(dtype, shape), dtype, kDims};
  int64_t stride = 1;
  for (int dim = kDims - 1; dim >= 0; --dim) {
    tensor.size[dim] = shape[dim];
    tensor.stride[dim] = stride;
    stride *= shape[dim];
  }
  return tensor;
}

Rows rows_of(const Tensor& tensor);
int64_t read_int(const Call& call, const char* name, int64_t least, int64_t most);
/// A number up to `most` for which 0 means none, so that no other value may become 0.
float read_limit(const Call& call, const char* name, double most);

constexpr auto kFormats = [] {
  std::array<Format, static_cast<size_t>(Format::kCount)> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Format>(i);
  return all;
}();

std::string_view name_of(Dtype dtype);
std::string_view name_of(Format format);
Format parse_format(std::string_view name, Side side);
/// With no name, summaries are absent.
Summaries parse_selector(std::string_view name, int64_t anchors);

/// Bytes of one head of one block.
int64_t summary_bytes(const Summaries& summaries, int channels, int64_t block_size);

/// `channels` is 0 where only a float pool's shape can tell it.
Pool read_pool(const Call& call, Side side, int64_t channels);
void require_same_blocks(const Pool& keys, const Pool& values);
Paging read_paging(const Call& call, const Pool& pool, bool with_tokens);
Ints<2> read_exact_bounds(const Call& call, const Paging& paging);
/// Those of the tokens that `paging` finds in `keys` and `values`. A latent cache has no `values`.
/// Originals hold `paging` to the blocks that they have too.
Copies read_copies(const Call& call, Paging& paging, const Pool& keys, const Pool* values);
Summaries read_summaries(const Call& call, const Pool& keys);

/// Reads `q`, the key pool, the step and the options that decide scores.
void read_queries(const Call& call, QueryParams& params);
/// A Shaw table [distances, 1 or heads, channels].
Floats<3> read_relative_table(const Call& call, const char* name, int heads, int channels);

}  // namespace kvstore::ops

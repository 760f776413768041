// Tensors as kernels see them: a pointer, sizes and strides.
#pragma once

#include "core/scalars.h"

namespace kvstore {

/// A tensor of `T`. A dimension of size 1 has stride 0, so that it broadcasts.
template <class T, int kDims>
struct View {
  T* data = nullptr;
  int64_t size[kDims] = {};
  int64_t stride[kDims] = {};  // in elements
  bool given = false;          // an empty tensor is given, though its pointer may be null

  KVSTORE_INLINE explicit operator bool() const { return given; }

  template <class... Index>
  KVSTORE_INLINE T& operator()(Index... index) const {
    static_assert(sizeof...(Index) == kDims);
    int64_t offset = 0;
    int dim = 0;
    ((offset += static_cast<int64_t>(index) * stride[dim++]), ...);
    return data[offset];
  }
};

template <int kDims>
using Ints = View<const int32_t, kDims>;
template <int kDims>
using Floats = View<const float, kDims>;

/// A tensor [tokens, heads, channels] whose element type is known at run time.
struct Rows {
  View<uint8_t, 3> bytes;  // strides in bytes
  Dtype dtype = Dtype::kF32;

  KVSTORE_INLINE explicit operator bool() const { return bytes.given; }
  KVSTORE_INLINE int64_t tokens() const { return bytes.size[0]; }
  KVSTORE_INLINE int heads() const { return static_cast<int>(bytes.size[1]); }
  KVSTORE_INLINE int channels() const { return static_cast<int>(bytes.size[2]); }
  KVSTORE_INLINE uint8_t* row(int64_t token, int64_t head) const { return &bytes(token, head, 0); }
  KVSTORE_INLINE int64_t channel_bytes() const { return bytes.stride[2]; }
};

}  // namespace kvstore

// The formats that store each value as a float.
#pragma once

#include "core/formats/format.h"

namespace kvstore {

template <Dtype kDtype>
struct Plain {
  static constexpr Facts kFacts{8 * element_bytes(kDtype), kDtype};

  KVSTORE_INLINE static bool holds(const float* x) {
    return kDtype != Dtype::kF16 || largest_magnitude(x, kGroup) < kBeyondF16;
  }
};

template <>
struct Traits<Format::kF32> : Plain<Dtype::kF32> {
  static constexpr const char* kName = "f32";
};

template <>
struct Traits<Format::kF16> : Plain<Dtype::kF16> {
  static constexpr const char* kName = "f16";
};

template <>
struct Traits<Format::kBf16> : Plain<Dtype::kBf16> {
  static constexpr const char* kName = "bf16";
};

}  // namespace kvstore

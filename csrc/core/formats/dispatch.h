// From a format that is known at run time to its traits, and what follows from them.
#pragma once

#include "core/formats/floats.h"
#include "core/formats/ggml.h"
#include "core/formats/rotated.h"

namespace kvstore {

template <Format kFormat>
struct FormatTag : Traits<kFormat> {
  static constexpr Format value = kFormat;
};

/// Returns `run(FormatTag<format>)`. It covers every format, so one without traits or without a kernel does not build.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // the host also passes functions that only it can run
#endif
template <int kFirst = 0, class Run>
KVSTORE_INLINE constexpr auto with_format(Format format, const Run& run) {
  if constexpr (kFirst + 1 < static_cast<int>(Format::kCount)) {
    if (format != static_cast<Format>(kFirst)) return with_format<kFirst + 1>(format, run);
  }
  return run(FormatTag<static_cast<Format>(kFirst)>{});
}

KVSTORE_INLINE constexpr Facts facts_of(Format format) {
  return with_format(format, [](auto tag) KVSTORE_INLINED {
    constexpr Facts kFacts = decltype(tag)::kFacts;
    return kFacts;
  });
}

KVSTORE_INLINE constexpr bool is_quantized(Format format) { return facts_of(format).quantized; }
KVSTORE_INLINE constexpr bool is_rotated(Format format) { return facts_of(format).rotated; }
KVSTORE_INLINE constexpr bool has_minimum(Format format) { return facts_of(format).has_minimum; }
KVSTORE_INLINE constexpr Dtype dtype_of(Format format) { return facts_of(format).dtype; }
KVSTORE_INLINE constexpr int code_bits(Format format) { return facts_of(format).bits; }
KVSTORE_INLINE constexpr int zero_level(Format format) { return facts_of(format).zero_level; }

enum class Side : uint8_t { kKeys, kValues };

KVSTORE_INLINE constexpr RowLayout row_layout(Format format, int channels, Side side) {
  const Facts facts = facts_of(format);
  RowLayout row;
  row.groups = ceil_div(channels, kGroup);
  if (!facts.quantized) {
    row.bytes = channels * element_bytes(facts.dtype);
    return row;
  }
  const int all_codes = row.groups * code_bytes(facts.bits);
  row.fifth_bits = row.groups * (facts.has_minimum ? 4 : 2);
  row.codes = greater(row.fifth_bits + (facts.bits == 5 ? 4 * row.groups : 0), 16 - all_codes);
  row.bytes = row.codes + all_codes;
  // Two f16 vectors: the centre, and the sequence's first key.
  row.header_bytes = facts.rotated && side == Side::kKeys ? 4 * row.padded_channels() : 0;
  return row;
}

/// Whether `format` would clip a finite one of the whole groups in `x`.
KVSTORE_INLINE bool saturates(Format format, const float* x, int channels) {
  if (largest_magnitude(x, channels) < kBeyondF16) return false;
  return with_format(format, [&](auto tag) KVSTORE_INLINED {
    for (const float* group = x; group < x + channels; group += kGroup) {
      if (is_finite(largest_magnitude(group, kGroup)) && !tag.holds(group)) return true;
    }
    return false;
  });
}

/// One group of a row in a quantized format.
KVSTORE_INLINE void encode_group(Format format, const float* x, const RowLayout& layout, int group, uint8_t* row) {
  with_format(format, [&](auto tag) KVSTORE_INLINED {
    if constexpr (is_quantized(decltype(tag)::value)) tag.encode(x, layout, group, row);
  });
}

KVSTORE_INLINE void decode_group(Format format, const uint8_t* row, const RowLayout& layout, int group, float* x) {
  with_format(format, [&](auto tag) KVSTORE_INLINED {
    constexpr Facts kFacts = facts_of(decltype(tag)::value);
    if constexpr (kFacts.quantized) {
      int32_t codes[kGroup];
      unpack_codes<kFacts.bits>(row, layout, group, codes);
      const float scale = read_float(row + 2 * group, kFacts.dtype);
      for (int c = 0; c < kGroup; ++c) x[c] = scale * static_cast<float>(tag.level(codes[c]) - kFacts.zero_level);
      if constexpr (kFacts.has_minimum) {
        const float minimum = read_float(row + 2 * (layout.groups + group), kFacts.dtype);
        for (int c = 0; c < kGroup; ++c) x[c] += minimum;
      }
    }
  });
}

}  // namespace kvstore

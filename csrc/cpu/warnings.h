// What the kernels tell the user without failing.
#pragma once

#include <string>

#include "core/formats/dispatch.h"

namespace kvstore::cpu {

/// For the thread that called the kernel. The host program defines it.
void warn(const std::string& message);

inline void warn_of_clipping(const std::string& what, Format format) {
  warn("kvstore: some " + what + " lie beyond the range of " + with_format(format, [](auto tag) { return tag.kName; }) +
       " and were clipped. bf16 holds them");
}

}  // namespace kvstore::cpu

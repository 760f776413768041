// The CPU back end: picks a variant of the kernels at run time.
#pragma once

#include <string>
#include <vector>

#include "core/params.h"

// A compiler that has this header comes with an assembler that knows the instructions.
#if defined(__x86_64__) && defined(__linux__) && (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#define KVSTORE_BUILDS_AMX 1
#endif

namespace kvstore::cpu {

// One for each file in variants/. Only those of the architecture being built are defined.
const Kernels& portable_kernels();
const Kernels& avx2_kernels();
const Kernels& avx512_kernels();
const Kernels& avx512_vnni_kernels();
const Kernels& avx512_bf16_kernels();
const Kernels& avx512_amx_kernels();
const Kernels& neon_kernels();

/// The variants that this CPU runs, the fastest last. That one is in use until another is asked for.
std::vector<std::string> runnable_variants();
std::string current_variant();
void use_variant(const std::string& name);

/// The current variant's kernels, behind the checks of contents.h.
const Kernels& checked_kernels();

}  // namespace kvstore::cpu

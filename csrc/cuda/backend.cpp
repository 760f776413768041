#include "cuda/backend.h"

#include "ops/require.h"

namespace kvstore::cuda {
namespace {

thread_local Context* current_context = nullptr;

}  // namespace

Context::Context() : outer_(current_context) { current_context = this; }
Context::~Context() { current_context = outer_; }
Context& Context::current() { return *current_context; }

void require_aligned(const Pool& pool, const char* name) {
  const auto offsets = reinterpret_cast<intptr_t>(pool.data) | pool.block_bytes | pool.head_bytes;
  ops::require(!is_quantized(pool.format) || offsets % 16 == 0, name,
               " is quantized, so on CUDA its address and strides must be multiples of 16 bytes");
}

}  // namespace kvstore::cuda

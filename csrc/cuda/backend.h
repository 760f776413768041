// The CUDA kernels, as the rest of the library sees them.
#pragma once

#include "core/params.h"

namespace kvstore::cuda {

/// Where one call's kernels run. It is the thread's current context for as long as it lives.
class Context {
 public:
  Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context();

  static Context& current();

  /// Uninitialized device memory, aligned to 16 bytes, for the kernels that this call launches.
  virtual void* allocate(int64_t bytes) = 0;

  void* stream = nullptr;
  int processors = 0;
  int shared_bytes = 0;  // the most that one thread block may have

 private:
  Context* outer_;
};

/// An early kernel is set up while the one before it still runs, and must call `wait_for_previous_kernel` first.
enum class Start : uint8_t { kInTurn, kEarly };

template <class T>
T* workspace(int64_t count) {
  return static_cast<T*>(Context::current().allocate(count * static_cast<int64_t>(sizeof(T))));
}

/// Quantized pools are copied 16 bytes at a time.
void require_aligned(const Pool& pool, const char* name);

// Each queues its kernels and returns. They check the contents of tensors themselves: see checks.h.
void update(const UpdateParams& params);
void get(const GetParams& params);
void attend(const AttendParams& params);
void mass(const MassParams& params);
void select(const SelectParams& params);
void anchors(const AnchorParams& params);
void merge(const MergeParams& params);
void summarize(const SummarizeParams& params);
void count(const CountParams& params);

namespace lean {
/// False, with nothing done, for a call that is left to the general kernel.
bool attend(const AttendParams& params);
}  // namespace lean

constexpr Kernels kKernels{update, get, attend, mass, select, anchors, merge, summarize, nullptr, count};

}  // namespace kvstore::cuda

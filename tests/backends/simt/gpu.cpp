// Puts the simulated GPU behind ../emulated/runner.cpp, in place of the CPU back end.
//
// SIMT_SEED orders the threads. SIMT_PROCESSORS and SIMT_SHARED_BYTES describe the GPU. A call fails if it
// launches more kernels than SIMT_MOST_LAUNCHES.
#include <cstdlib>
#include <string>
#include <vector>

#include "cpu/backend.h"
#include "cpu/threads.h"
#include "cuda/backend.h"
#include "machine.h"
#include "ops/require.h"

namespace kvstore {
namespace {

int setting(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

class SimulatedContext final : public cuda::Context {
 public:
  SimulatedContext() {
    processors = setting("SIMT_PROCESSORS", 3);
    shared_bytes = setting("SIMT_SHARED_BYTES", 163 * 1024);
  }

  /// All ones is NaN in every float type, which shows up a read of what was never written.
  void* allocate(int64_t bytes) override { return workspaces_.emplace_back(bytes, 0xff).data(); }

 private:
  std::vector<std::vector<uint8_t>> workspaces_;
};

template <auto kKernel, class Params>
void simulate(const Params& params) {
  SimulatedContext context;
  const int64_t before = simt::launches();
  kKernel(params);
  const int64_t launches = simt::launches() - before;
  ops::require(launches <= setting("SIMT_MOST_LAUNCHES", INT32_MAX), "the call took ", launches, " launches");
}

}  // namespace

void cpu::set_thread_count(int /*threads*/) { simt::seed(setting("SIMT_SEED", 1)); }

const Kernels& cpu::checked_kernels() {
  static constexpr Kernels kSimulated{simulate<cuda::update>, simulate<cuda::get>,       simulate<cuda::attend>,
                                      simulate<cuda::mass>,   simulate<cuda::select>,    simulate<cuda::anchors>,
                                      simulate<cuda::merge>,  simulate<cuda::summarize>, nullptr,
                                      simulate<cuda::count>};
  return kSimulated;
}

}  // namespace kvstore

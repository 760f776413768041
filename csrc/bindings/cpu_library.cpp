// Defines torch.ops.kvstore and implements it on the CPU.
#include <torch/csrc/stable/ops.h>

#include "bindings/torch_call.h"
#include "cpu/backend.h"
#include "cpu/threads.h"
#include "cpu/warnings.h"

// torch's own threads, so that the library needs no OpenMP, and cannot bring a second runtime that would fight for
// cores.
void kvstore::cpu::run_team(int threads, const std::function<void()>& work) {
  torch::stable::parallel_for(0, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) { work(); });
}

void kvstore::cpu::warn(const std::string& message) { aoti_torch_warn(__func__, __FILE__, __LINE__, message.c_str()); }

namespace kvstore::bindings {
namespace {

struct Cpu {
  static void run(const ops::Operator& op, TorchCall& call) {
    cpu::set_thread_count(static_cast<int>(torch::stable::get_num_threads()));
    op.run(call, cpu::checked_kernels());
  }
};

}  // namespace

STABLE_TORCH_LIBRARY(kvstore, library) {
  for (const ops::Operator& op : ops::operators()) library.def(op.schema.c_str());
}

STABLE_TORCH_LIBRARY_IMPL(kvstore, CPU, library) { implement_operators<Cpu>(library); }

}  // namespace kvstore::bindings

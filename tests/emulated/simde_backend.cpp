// Stands in for cpu/backend.cpp in a runner that holds one variant, built on SIMDe, whatever this CPU can do.
#include "cpu/backend.h"
#include "cpu/contents.h"

namespace kvstore::cpu {
namespace {

template <auto kKernel, class Params>
void check_and_run(const Params& params) {
  check_contents(params);
  (VARIANT_KERNELS().*kKernel)(params);
}

}  // namespace

std::string current_variant() { return VARIANT_NAME; }

void use_variant(const std::string& /*name*/) {}

const Kernels& checked_kernels() {
  static constexpr Kernels kChecked{check_and_run<&Kernels::update>, check_and_run<&Kernels::get>,
                                    check_and_run<&Kernels::attend>, check_and_run<&Kernels::mass>,
                                    check_and_run<&Kernels::select>, check_and_run<&Kernels::anchors>,
                                    check_and_run<&Kernels::merge>};
  return kChecked;
}

}  // namespace kvstore::cpu

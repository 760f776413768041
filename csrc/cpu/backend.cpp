#include "cpu/backend.h"

#include <atomic>

#include "cpu/contents.h"
#include "ops/require.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef KVSTORE_BUILDS_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kvstore::cpu {
namespace {

struct Variant {
  const char* name;
  const Kernels& (*kernels)();
};

#ifdef KVSTORE_BUILDS_AMX
/// Linux lets a process use the matrix registers only once it has asked for them.
bool gets_amx() {
  constexpr unsigned kTilesOfBf16 = 1u << 22 | 1u << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned registers[4] = {};
  return __get_cpuid_count(7, 0, &registers[0], &registers[1], &registers[2], &registers[3]) != 0 &&
         (registers[3] & kTilesOfBf16) == kTilesOfBf16 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<Variant> find_variants() {
  std::vector<Variant> found = {{"portable", portable_kernels}};
#ifdef __x86_64__
  __builtin_cpu_init();
  unsigned registers[4] = {};
  const bool f16c =
      __get_cpuid(1, &registers[0], &registers[1], &registers[2], &registers[3]) != 0 && (registers[2] & bit_F16C) != 0;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2"))
    return found;
  found.push_back({"avx2", avx2_kernels});
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return found;
  found.push_back({"avx512", avx512_kernels});
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  found.push_back({"avx512_vnni", avx512_vnni_kernels});
  if (!__builtin_cpu_supports("avx512bf16") || !__builtin_cpu_supports("avx512vbmi")) return found;
  found.push_back({"avx512_bf16", avx512_bf16_kernels});
#ifdef KVSTORE_BUILDS_AMX
  if (gets_amx()) found.push_back({"avx512_amx", avx512_amx_kernels});
#endif
#elif defined(__aarch64__)
  found.push_back({"neon", neon_kernels});
#endif
  return found;
}

const std::vector<Variant>& variants() {
  static const std::vector<Variant> all = find_variants();
  return all;
}

std::atomic<const Variant*>& current() {
  static std::atomic<const Variant*> variant = &variants().back();
  return variant;
}

template <auto kKernel, class Params>
void check_and_run(const Params& params) {
  check_contents(params);
  (current().load()->kernels().*kKernel)(params);
}

void check_and_update(const UpdateParams& params) {
  check_and_run<&Kernels::update>(params);
  if (params.has_copies()) current().load()->kernels().update(params.of_copies());
}

void count(const CountParams& params) {
  int64_t keys = 0;
  for (int64_t list = 0; list < params.lists(); ++list) keys += params.keys_in(list);
  params.add(keys);
}

}  // namespace

std::vector<std::string> runnable_variants() {
  std::vector<std::string> names;
  for (const Variant& variant : variants()) names.emplace_back(variant.name);
  return names;
}

std::string current_variant() { return current().load()->name; }

void use_variant(const std::string& name) {
  std::string names;
  for (const Variant& variant : variants()) {
    if (name == variant.name) return current().store(&variant);
    names += std::string(names.empty() ? "" : ", ") + variant.name;
  }
  ops::fail("the CPU back end is '", name, "', but this CPU runs only ", names);
}

const Kernels& checked_kernels() {
  static constexpr Kernels kChecked{check_and_update,
                                    check_and_run<&Kernels::get>,
                                    check_and_run<&Kernels::attend>,
                                    check_and_run<&Kernels::mass>,
                                    check_and_run<&Kernels::select>,
                                    check_and_run<&Kernels::anchors>,
                                    check_and_run<&Kernels::merge>,
                                    check_and_run<&Kernels::summarize>,
                                    check_and_run<&Kernels::linear>,
                                    count};
  return kChecked;
}

}  // namespace kvstore::cpu

// A stack that code can be left on and resumed from.
#pragma once

#include <cstdint>
#include <memory>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace kvstore::simt {

class Fiber {
 public:
  /// The caller's own stack.
  Fiber() = default;

  /// `entry` never returns. Each `skew` starts at another offset, or all stacks would share a few sets of the cache.
  Fiber(void (*entry)(), int skew) : stack_(new uint8_t[kStackBytes]) {
    const size_t bytes = kStackBytes - skew % 61 * 576;
#ifdef __x86_64__
    auto* top = reinterpret_cast<void**>(stack_.get() + bytes);
    top[-1] = nullptr;  // in place of a return address
    top[-2] = reinterpret_cast<void*>(entry);
    pointer_ = top - 3;
#else
    getcontext(&context_);
    context_.uc_stack = {stack_.get(), 0, bytes};
    makecontext(&context_, entry, 0);
#endif
  }

  /// Leaves this fiber, which is running, for `next`.
  __attribute__((noinline)) void switch_to(Fiber& next) {
#ifdef __x86_64__
    // swapcontext makes a system call, which would be most of the simulation's time. This steps over the red zone.
    void** from = &pointer_;
    void** to = &next.pointer_;
    asm volatile(
        "sub $128, %%rsp; lea 1f(%%rip), %%rax; push %%rax; push %%rbp; mov %%rsp, (%0);"
        "mov (%1), %%rsp; pop %%rbp; pop %%rax; jmp *%%rax; 1: add $128, %%rsp"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "memory", "cc");
#else
    swapcontext(&context_, &next.context_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 192 * 1024;

  std::unique_ptr<uint8_t[]> stack_;
#ifdef __x86_64__
  void* pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace kvstore::simt

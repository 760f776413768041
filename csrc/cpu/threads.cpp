#include "cpu/threads.h"

#include <pthread.h>

#include <atomic>
#include <exception>

namespace kvstore::cpu {
namespace {

thread_local int requested_threads = 1;

// GNU OpenMP hangs in a forked child once the parent has used it.
bool forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void set_thread_count(int threads) { requested_threads = threads; }

int thread_count() { return forked ? 1 : requested_threads; }

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t), const void* context) {
  if (threads <= 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) run(context, task);
    return;
  }
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  run_team(threads, [&] {
    for (int64_t task = next++; task < tasks; task = next++) {
      try {
        run(context, task);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace kvstore::cpu

// Work shared among the host program's threads.
#pragma once

#include <cstdint>
#include <functional>

namespace kvstore::cpu {

/// For the calling thread's later kernels.
void set_thread_count(int threads);
int thread_count();

/// Calls `work` on up to `threads` threads at once, and waits for them. The host program defines it.
void run_team(int threads, const std::function<void()>& work);

void run_tasks(int64_t tasks, int threads, void (*run)(const void*, int64_t), const void* context);

/// Calls `run(task)` for each task, handing them out in order as threads become free. Rethrows a task's exception.
template <class Run>
void parallel_for(int64_t tasks, int threads, const Run& run) {
  run_tasks(tasks, threads, [](const void* context, int64_t task) { (*static_cast<const Run*>(context))(task); }, &run);
}

}  // namespace kvstore::cpu

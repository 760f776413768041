#include "machine.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <utility>
#include <vector>

#include "fiber.h"

namespace kvstore::simt {
namespace {

constexpr int kMostThreads = 1024;
/// A warp gives way to another after one collective in this many, and otherwise runs on to its next barrier.
constexpr uint32_t kCollectivesPerTurn = 64;

struct Copy {
  void* to;
  const void* from;  // null: zeros
  int bytes;
  int64_t group;
};

struct Thread {
  std::unique_ptr<Fiber> fiber;
  std::vector<Copy> copies;
  int64_t groups = 0;  // that it has committed
  bool must_wait = false;
};

/// Its lanes run one after another, in an order drawn each time that they are released.
struct Warp {
  int ran = 0;
  uint32_t stride = 1;
  uint32_t offset = 0;
  uint32_t mixer = 0;
  int met = 0;
  int at_barrier = 0;
  int exited = 0;
  Collective collective = nullptr;
  void* operands[kLanes] = {};
};

uint64_t random_state = 1;
Fiber host;
Thread threads[kMostThreads];
Warp warps[kMostThreads / kLanes];
std::vector<int> runnable;  // warps, but for the one that is running
std::vector<int> waiting;   // at the barrier
bool votes = false;
bool last_votes = false;
const std::function<void()>* running_kernel = nullptr;
int shared_size = 0;
bool started_early = false;
int64_t launch_count = 0;

uint32_t draw() {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return static_cast<uint32_t>(random_state >> 33);
}

Warp& own_warp() { return warps[position.thread / kLanes]; }

void release(int index) {
  Warp& warp = warps[index];
  const uint32_t bits = draw();
  warp.ran = warp.met = warp.at_barrier = warp.exited = 0;
  warp.stride = bits | 1;
  warp.offset = bits >> 5;
  warp.mixer = bits >> 10;
}

/// Returns -1 when all have exited.
int pick_warp() {
  if (runnable.empty()) {
    last_votes = std::exchange(votes, false);
    runnable.swap(waiting);
  }
  if (runnable.empty()) return -1;
  std::swap(runnable[draw() % runnable.size()], runnable.back());
  const int index = runnable.back();
  runnable.pop_back();
  release(index);
  return index;
}

/// All the warp's lanes have stopped. Returns the warp to run next.
__attribute__((noinline)) int settle(int index) {
  Warp& warp = warps[index];
  if (warp.met == kLanes) {
    warp.collective(warp.operands);
    if (draw() % kCollectivesPerTurn != 0) {
      release(index);
      return index;
    }
    runnable.push_back(index);
  } else if (warp.at_barrier == kLanes) {
    waiting.push_back(index);
  } else {
    require(warp.exited == kLanes, "deadlock: only some of a warp's lanes reached a collective or a barrier");
  }
  return pick_warp();
}

void resume(Fiber& from, int index) {
  if (index < 0) return from.switch_to(host);
  Warp& warp = warps[index];
  position.thread = index * kLanes + static_cast<int>(((warp.ran++ * warp.stride + warp.offset) ^ warp.mixer) % kLanes);
  from.switch_to(*threads[position.thread].fiber);
}

void stop() {
  const int index = position.thread / kLanes;
  resume(*threads[position.thread].fiber, warps[index].ran < kLanes ? index : settle(index));
}

[[noreturn]] void run_threads() {
  while (true) {
    threads[position.thread].must_wait = started_early;
    (*running_kernel)();
    require(!threads[position.thread].must_wait, "a thread of an early kernel never waited for the one before");
    require(threads[position.thread].copies.empty(), "a thread exited without waiting for its copies");
    ++own_warp().exited;
    stop();
  }
}

}  // namespace

void fail(const char* what) {
  std::fprintf(stderr, "simulated GPU, thread %d of thread block %ld: %s\n", position.thread,
               static_cast<long>(position.grid_index), what);
  std::_Exit(3);
}

void seed(uint64_t value) { random_state = value; }

void note_wait() { threads[position.thread].must_wait = false; }
int64_t launches() { return launch_count; }

void run_grid(const std::function<void()>& kernel, uint32_t grid, int thread_count, int shared_bytes, bool early) {
  started_early = early;
  ++launch_count;
  require(thread_count > 0 && thread_count <= kMostThreads && thread_count % kLanes == 0, "a bad number of threads");
  for (int index = 0; index < thread_count; ++index) {
    if (!threads[index].fiber) threads[index].fiber = std::make_unique<Fiber>(run_threads, index);
  }
  std::vector<uint32_t> order(grid);
  std::iota(order.begin(), order.end(), 0);
  for (uint32_t left = grid; left > 1; --left) std::swap(order[left - 1], order[draw() % left]);
  std::vector<uint8_t> shared(shared_bytes);
  running_kernel = &kernel;
  shared_size = shared_bytes;
  for (const uint32_t index : order) {
    std::fill(shared.begin(), shared.end(), 0xff);
    position = {0, thread_count, index, shared.data()};
    for (int warp = 0; warp < thread_count / kLanes; ++warp) runnable.push_back(warp);
    resume(host, pick_warp());
  }
}

void note_kernel(intptr_t address, uint32_t grid) {
  if (const char* log = std::getenv("SIMT_KERNEL_LOG"))
    std::ofstream(log, std::ios::app) << address - reinterpret_cast<intptr_t>(note_kernel) << ' ' << grid << '\n';
}

bool barrier(bool vote) {
  votes |= vote;
  ++own_warp().at_barrier;
  stop();
  return last_votes;
}

void meet(Collective collective, void* operands) {
  Warp& warp = own_warp();
  require(warp.met++ == 0 || warp.collective == collective, "a warp's lanes are in different collectives");
  warp.collective = collective;
  warp.operands[position.thread % kLanes] = operands;
  stop();
}

void require_shared(const void* at, int bytes) {
  const auto offset = static_cast<const uint8_t*>(at) - position.shared;
  require(offset >= 0 && offset + bytes <= shared_size, "an address outside shared memory");
  require(offset % bytes == 0, "a misaligned address in shared memory");
}

void start_copy(void* to, const void* from, int bytes, bool present) {
  require_shared(to, bytes);
  require(from != nullptr && reinterpret_cast<uintptr_t>(from) % bytes == 0, "a copy from a misaligned address");
  memset(to, 0xff, bytes);
  Thread& thread = threads[position.thread];
  thread.copies.push_back({to, present ? from : nullptr, bytes, thread.groups});
}

void commit_copies() { ++threads[position.thread].groups; }

void finish_copies(int groups_left) {
  Thread& thread = threads[position.thread];
  const auto is_due = [&](const Copy& copy) { return copy.group < thread.groups - groups_left; };
  for (const Copy& copy : thread.copies) {
    if (!is_due(copy)) break;
    if (copy.from != nullptr) {
      memcpy(copy.to, copy.from, copy.bytes);
    } else {
      memset(copy.to, 0, copy.bytes);
    }
  }
  std::erase_if(thread.copies, is_due);
}

}  // namespace kvstore::simt

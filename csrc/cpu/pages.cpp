#include "cpu/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace kvstore::cpu {
namespace {

size_t page_bytes() {
  static const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

}  // namespace

void Pages::add(const uint8_t* start, int64_t bytes) {
  const uint8_t* page = start - reinterpret_cast<uintptr_t>(start) % page_bytes();
  for (; page < start + bytes; page += page_bytes()) pages_.push_back(page);
}

void Pages::fetch() {
  std::sort(pages_.begin(), pages_.end());
  for (auto page = pages_.begin(); page != pages_.end();) {
    const uint8_t* const start = *page;
    const uint8_t* end = start;
    for (; page != pages_.end() && *page <= end; ++page) end = *page + page_bytes();
    posix_madvise(const_cast<uint8_t*>(start), end - start, POSIX_MADV_WILLNEED);
  }
}

}  // namespace kvstore::cpu

// Asks the system for many pages of a mapped file at once. A fault would wait for each in turn.
#pragma once

#include <cstdint>
#include <vector>

namespace kvstore::cpu {

class Pages {
 public:
  void add(const uint8_t* start, int64_t bytes);
  /// Starts reading them, and does not wait.
  void fetch();

 private:
  std::vector<const uint8_t*> pages_;
};

}  // namespace kvstore::cpu

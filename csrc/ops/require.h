// Argument errors, with messages that are only built when they are needed.
#pragma once

#include <sstream>
#include <stdexcept>

namespace kvstore::ops {

template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <class Error = std::invalid_argument, class... Parts>
inline void require(bool condition, const Parts&... parts) {
  if (!condition) fail<Error>(parts...);
}

}  // namespace kvstore::ops

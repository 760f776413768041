// A table for instruction sets that cannot pack a vector's lanes by a mask.
#pragma once

#include <cstdint>

namespace kvstore::cpu {

/// For each byte, the places of its set bits, and then zeros.
struct SetBits {
  uint8_t places[256][8];
};

inline constexpr SetBits kSetBits = [] {
  SetBits table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 0, count = 0; bit < 8; ++bit) {
      if ((byte >> bit & 1) != 0) table.places[byte][count++] = static_cast<uint8_t>(bit);
    }
  }
  return table;
}();

}  // namespace kvstore::cpu

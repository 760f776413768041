// Scratch memory.
#pragma once

#include <cstdint>
#include <memory>

namespace kvstore::cpu {

constexpr int kLineBytes = 64;

/// An uninitialized array that starts on a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  // Aligned by hand: the allocator's aligned path is several times slower, which a short decode step notices.
  explicit Buffer(int64_t count) : memory_(count > 0 ? new uint8_t[count * sizeof(T) + kLineBytes] : nullptr) {
    data_ = reinterpret_cast<T*>(memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLineBytes);
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  std::unique_ptr<uint8_t[]> memory_;
  T* data_ = nullptr;
};

}  // namespace kvstore::cpu

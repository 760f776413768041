// Runs operator calls that arrive on standard input, without torch. remote.py is the other end.
//
// Everything on the wire is an 8-byte number, or a count of bytes followed by those bytes. A request is an operator's
// name and then each argument, tagged with its alternative of ops::Value. A reply is an error's kind and message,
// the results, and the tensors written in place.
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "cpu/backend.h"
#include "cpu/threads.h"
#include "cpu/warnings.h"
#include "ops/call.h"

namespace kvstore {
namespace {

// Each tensor has an allocation of exactly its own size, so that AddressSanitizer sees the first byte past it.
using Bytes = std::vector<uint8_t>;

void receive(void* to, size_t size) {
  if (size > 0 && std::fread(to, 1, size, stdin) != size) std::exit(0);
}

template <class T = int64_t>
T receive_number() {
  T number{};
  receive(&number, sizeof number);
  return number;
}

template <class Container>
Container receive_bytes() {
  Container bytes(receive_number(), 0);
  receive(bytes.data(), bytes.size());
  return bytes;
}

void send_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

template <class Container>
void send_bytes(const Container& bytes) {
  send_number(std::ssize(bytes));
  if (!bytes.empty()) std::fwrite(bytes.data(), 1, bytes.size(), stdout);
}

class RemoteCall final : public ops::Call {
 public:
  explicit RemoteCall(const ops::Operator& op) : Call(op.parameters) {
    for (ops::Value& value : values) value = receive_value();
  }

  uint8_t* allocate(Dtype dtype, std::span<const int64_t> shape) override {
    int64_t size = element_bytes(dtype);
    for (const int64_t extent : shape) size *= extent;
    // All ones is NaN in every float type, which shows up any result left unwritten.
    results_.push_back({dtype, {shape.begin(), shape.end()}, Bytes(size, 0xff)});
    return results_.back().bytes.data();
  }

  void send_tensors() const {
    send_number(std::ssize(results_));
    for (const Result& result : results_) {
      send_number(static_cast<int64_t>(result.dtype));
      send_number(std::ssize(result.shape));
      for (const int64_t extent : result.shape) send_number(extent);
      send_bytes(result.bytes);
    }
    for (const Bytes& bytes : written_) send_bytes(bytes);
  }

 private:
  struct Result {
    Dtype dtype;
    std::vector<int64_t> shape;
    Bytes bytes;
  };

  ops::Tensor receive_tensor() {
    ops::Tensor tensor;
    tensor.dtype = static_cast<Dtype>(receive_number());
    tensor.dims = receive_number();
    receive(tensor.size, sizeof tensor.size);
    receive(tensor.stride, sizeof tensor.stride);
    std::vector<Bytes>& owner = receive_number() != 0 ? written_ : read_;
    tensor.data = owner.emplace_back(receive_bytes<Bytes>()).data();
    return tensor;
  }

  ops::Value receive_value() {
    switch (receive_number()) {
      case 1:
        return receive_tensor();
      case 2:
        return receive_number();
      case 3:
        return receive_number<double>();
      case 4:
        return receive_number() != 0;
      case 5:
        return receive_bytes<std::string>();
      default:
        return {};
    }
  }

  std::vector<Bytes> read_, written_;
  std::vector<Result> results_;
};

/// Returns the kind of error, as a Python exception's name, and its message.
std::pair<std::string, std::string> run(const ops::Operator& op, RemoteCall& call) {
  try {
    op.run(call, cpu::checked_kernels());
    return {};
  } catch (const std::invalid_argument& error) {
    return {"ValueError", error.what()};
  } catch (const std::out_of_range& error) {
    return {"IndexError", error.what()};
  } catch (const std::exception& error) {
    return {"RuntimeError", error.what()};
  }
}

void serve_one_call() {
  const auto name = receive_bytes<std::string>();
  for (const ops::Operator& op : ops::operators()) {
    if (op.name != name) continue;
    RemoteCall call(op);
    const auto [kind, message] = run(op, call);
    send_bytes(kind);
    send_bytes(message);
    call.send_tensors();
    return;
  }
  throw std::invalid_argument("no operator is named " + name);
}

}  // namespace
}  // namespace kvstore

void kvstore::cpu::run_team([[maybe_unused]] int threads, const std::function<void()>& work) {
#pragma omp parallel num_threads(threads)
  work();
}

void kvstore::cpu::warn(const std::string& message) { std::fprintf(stderr, "%s\n", message.c_str()); }

int main() {  // NOLINT(bugprone-exception-escape): a crash is how a test learns of it
  kvstore::cpu::set_thread_count(2);
  while (std::fflush(stdout) == 0) kvstore::serve_one_call();
}

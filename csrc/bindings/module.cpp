// kvstore._C: the calls that take no tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/backend.h"
#include "cpu/word_sums.h"
#include "ops/arguments.h"

PYBIND11_MODULE(_C, module) {
  using namespace kvstore;
  module.def("variants", &cpu::runnable_variants);
  module.def("variant", &cpu::current_variant);
  module.def("use_variant", &cpu::use_variant);
  module.def("formats", [] {
    std::vector<std::tuple<std::string_view, int, std::string_view>> table;
    table.reserve(std::size(ops::kFormats));
    for (const Format format : ops::kFormats)
      table.emplace_back(ops::name_of(format), code_bits(format),
                         is_quantized(format) ? "uint8" : ops::name_of(dtype_of(format)));
    return table;
  });
  module.def("row_layout", [](const std::string& format, bool keys, int channels) {
    const Side side = keys ? Side::kKeys : Side::kValues;
    const RowLayout layout = row_layout(ops::parse_format(format, side), channels, side);
    std::vector<std::tuple<std::string_view, std::string_view, int, int, bool>> header;
    if (const int half = layout.header_bytes / 2; half > 0)
      header = {{"centres", "float16", 0, half, false}, {"first_key", "float16", half, half, true}};
    return std::tuple(layout.bytes, layout.header_bytes, header);
  });
  module.def("summary_bytes", [](const std::string& selector, int anchors, int channels, int block_size) {
    return ops::summary_bytes(ops::parse_selector(selector, anchors), channels, block_size);
  });
  module.def("word_sums", [](const pybind11::buffer& matrix, int threads) {
    const pybind11::buffer_info words = matrix.request();
    if (words.ndim != 2 || words.itemsize != 4 || words.strides[1] != 4 || words.strides[0] != 4 * words.shape[1])
      throw std::invalid_argument("word_sums takes a contiguous matrix of 32-bit words");
    const auto sums = cpu::word_sums(static_cast<const uint32_t*>(words.ptr), words.shape[0], words.shape[1], threads);
    return pybind11::bytes(reinterpret_cast<const char*>(sums.data()), sums.size() * sizeof(uint32_t));
  });
  module.attr("GROUP_CHANNELS") = kGroup;
  module.attr("HEADER_TOKENS") = kHeaderTokens;
  module.attr("LARGEST_HEAD_DIM") = kMaxHeadDim;
  module.attr("RUN_TOKENS") = kRunTokens;
  module.attr("PREFILL_TILE") = kPrefillTile;
  module.attr("SUMMARY_COUNT_BYTES") = kSummaryCountBytes;
}

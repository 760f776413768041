// kvstore._C: the calls that take no tensors.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/backend.h"
#include "ops/arguments.h"

PYBIND11_MODULE(_C, module) {
  using namespace kvstore;
  module.def("variants", &cpu::runnable_variants);
  module.def("variant", &cpu::current_variant);
  module.def("use_variant", &cpu::use_variant);
  module.def("quantized_layout", [](const std::string& format, bool keys, int channels) {
    const RowLayout layout =
        row_layout(ops::parse_format(format, keys ? ops::Side::kKeys : ops::Side::kValues), channels);
    return std::pair(layout.bytes, layout.header_bytes);
  });
  module.def("summary_bytes", [](const std::string& selector, int anchors, int channels, int block_size) {
    return ops::summary_bytes(ops::parse_selector(selector, anchors), channels, block_size);
  });
  module.attr("PREFILL_TILE") = kPrefillTile;
  module.attr("SUMMARY_COUNT_BYTES") = kSummaryCountBytes;
}

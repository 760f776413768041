#include "ops/call.h"

#include <stdexcept>

namespace kvstore::ops {
namespace {

Value parse_default(Kind kind, const std::string& text) {
  if (text.empty() || text == "None") return {};
  if (kind == Kind::kBool) return text == "True";
  if (kind == Kind::kFloat) return std::stod(text);
  if (kind == Kind::kString) return text.substr(1, text.size() - 2);
  return int64_t{std::stoi(text)};
}

/// Reads a declaration such as `Tensor(a!)? pool=None`.
Parameter parse_parameter(std::string_view text) {
  const size_t space = text.find(' ');
  const std::string_view type = text.substr(0, space);
  const std::string_view rest = text.substr(space + 1);
  Kind kind = Kind::kInt;
  if (type.starts_with("Tensor")) kind = Kind::kTensor;
  if (type.starts_with("float")) kind = Kind::kFloat;
  if (type.starts_with("bool")) kind = Kind::kBool;
  if (type.starts_with("str")) kind = Kind::kString;
  const std::string_view name = rest.substr(0, rest.find('='));
  const std::string fallback(rest.substr(name.size() + (name.size() < rest.size() ? 1 : 0)));
  return {std::string(name), kind, type.ends_with('?'), parse_default(kind, fallback)};
}

}  // namespace

Operator::Operator(std::string_view op_name, const std::string& signature, void (*function)(Call&, const Kernels&))
    : name(op_name), schema(name + signature), run(function) {
  std::string_view list = std::string_view(signature).substr(1, signature.rfind(") ->") - 1);
  while (true) {
    const size_t comma = list.find(", ");
    parameters.push_back(parse_parameter(list.substr(0, comma)));
    if (comma == std::string_view::npos) break;
    list.remove_prefix(comma + 2);
  }
}

size_t Call::index_of(std::string_view name) const {
  for (size_t tried = 0; tried < parameters_.size(); ++tried) {
    if (parameters_[last_found_].name == name) return last_found_;
    if (++last_found_ == parameters_.size()) last_found_ = 0;
  }
  throw std::logic_error("no parameter is named " + std::string(name));
}

}  // namespace kvstore::ops

#include "ops/arguments.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>

namespace kvstore::ops {
namespace {

constexpr std::array<std::string_view, 8> kDtypeNames = {"float32", "float16", "bfloat16", "int32",
                                                         "uint8",   "bool",    "float64",  "of another type"};
constexpr std::array<std::string_view, 7> kSelectorNames = {"",    "sketch",  "minmax",   "mean",
                                                            "max", "strided", "important"};
constexpr int64_t kMostHeads = 1 << 16;
/// A smaller limit has the same effect, but might round to 0 or have no inverse in float32.
constexpr double kLeastLimit = 1e-20;

std::optional<Format> format_of(Dtype dtype) {
  for (const Format format : kFormats) {
    if (!is_quantized(format) && dtype_of(format) == dtype) return format;
  }
  return {};
}
bool is_float(Dtype dtype) { return format_of(dtype).has_value(); }

[[noreturn]] void fail_shape(const Tensor& tensor, const char* name, std::span<const Extent> shape) {
  std::ostringstream found;
  std::ostringstream wanted;
  for (int64_t dim = 0; dim < tensor.dims; ++dim) {
    found << (dim > 0 ? ", " : "") << (dim < kMaxDims ? std::to_string(tensor.size[dim]) : "...");
  }
  for (const Extent& extent : shape) {
    wanted << (&extent == shape.data() ? "" : ", ") << (extent.broadcasts ? "1 or " : "") << extent.name;
    if (extent.size >= 0) wanted << " = " << extent.size;
  }
  fail(name, " has shape [", found.str(), "], but must be [", wanted.str(), "]");
}

template <class T, int kDims>
void require_contiguous_rows(const View<T, kDims>& view, const char* name) {
  require(view.size[kDims - 1] <= 1 || view.stride[kDims - 1] == 1, name, " has stride ", view.stride[kDims - 1],
          " in its last dimension, which must be contiguous");
}

void require_head_dim(int64_t channels, const char* name) {
  require(channels >= 1 && channels <= kMaxHeadDim, name, " has head size ", channels, ", but it must be from 1 to ",
          kMaxHeadDim);
}

void read_visibility(const Call& call, QueryParams& params) {
  Scoring& scoring = params.scoring;
  const Extent tokens{"tokens", params.q.tokens()};
  const int64_t lookahead = read_int(call, "lookahead", -1, kLongestSequence);
  scoring.lookahead = call.get<bool>("causal") ? 0 : lookahead;
  scoring.window = read_int(call, "window", 0, kLongestSequence);
  scoring.sink_tokens = read_int(call, "sink_tokens", 0, kLongestSequence);
  scoring.first_keys = read_ints(call, "first_keys", {{"batch", params.paging.batch()}});
  scoring.mask = read_rows(
      call, "mask", {{"tokens", tokens.size, true}, {"heads", params.q.heads(), true}, {"longest sequence"}}, true);
  scoring.tree_mask = read_view<const uint8_t>(call, "tree_mask", Dtype::kBool, {tokens, {"largest step"}});
  require(!(scoring.tree_mask && scoring.first_keys), "tree_mask cannot be combined with first_keys");
}

void read_modifiers(const Call& call, QueryParams& params) {
  Scoring& scoring = params.scoring;
  const int heads = params.q.heads();
  const int channels = params.q.channels();
  const auto* scale = call.find<double>("scale");
  scoring.scale = static_cast<float>(scale != nullptr ? *scale : 1.0 / std::sqrt(channels));
  require(is_finite(scoring.scale), "scale is ", scale != nullptr ? *scale : 0.0, ", but must be finite in float32");
  scoring.softcap = read_limit(call, "softcap", std::numeric_limits<float>::max());
  scoring.alibi_slopes = read_float32(call, "alibi_slopes", {{"batch", params.paging.batch(), true}, {"heads", heads}});

  scoring.relative_buckets = read_ints(call, "relative_buckets", {{"distances"}});
  scoring.relative_table = read_float32(call, "relative_table", {{"buckets"}, {"heads", heads}});
  require(scoring.relative_buckets.given == scoring.relative_table.given,
          "relative_buckets and relative_table go together");
  require(!scoring.relative_buckets || scoring.relative_buckets.size[0] > 0, "relative_buckets is empty");
  scoring.relative_keys = read_relative_table(call, "relative_keys", heads, channels);

  scoring.rope_cos = read_float32(call, "rope_cos", {{"positions"}, {"rotary_dim / 2"}});
  const int64_t pairs = scoring.rope_cos.size[1];
  require(scoring.rope_cos.given == (call.find<Tensor>("rope_sin") != nullptr), "rope_cos and rope_sin go together");
  scoring.rope_sin =
      read_float32(call, "rope_sin", {{"positions", scoring.rope_cos.size[0]}, {"rotary_dim / 2", pairs}});
  require(pairs <= channels / 2, "rope_cos has ", pairs, " columns, but head size ", channels, " has only ",
          channels / 2, " pairs of channels");
  require_contiguous_rows(scoring.rope_cos, "rope_cos");
  require_contiguous_rows(scoring.rope_sin, "rope_sin");
  scoring.rope_interleaved = call.get<bool>("rope_interleaved");

  scoring.q_positions = read_ints(call, "q_positions", {{"tokens", params.q.tokens()}});
  scoring.k_positions = read_ints(call, "k_positions", {{"batch", params.paging.batch()}, {"longest sequence"}});
}

Pool read_pool_as(const Call& call, const char* name, Format format, Side side, int64_t channels) {
  const auto* tensor = call.find<Tensor>(name);
  Pool pool;
  pool.data = tensor->data;
  pool.format = format;
  if (is_quantized(pool.format)) {
    const auto bytes = read_view<uint8_t>(call, name, Dtype::kUint8, {{"blocks"}, {"kv_heads"}, {"bytes"}});
    require_contiguous_rows(bytes, name);
    require(channels != 0, name, " is quantized, so its head size must be given");
    require_head_dim(channels, name);
    pool.channels = static_cast<int>(channels);
    const RowLayout layout = row_layout(format, pool.channels, side);
    const int64_t unit = kHeaderTokens * layout.bytes + layout.header_bytes;
    require(bytes.size[2] % unit == 0, name, " has ", bytes.size[2], " bytes a head, but ", name_of(format),
            " at head size ", channels, " needs a multiple of ", unit);
    pool.block_size = bytes.size[2] / unit * kHeaderTokens;
    pool.heads = static_cast<int>(bytes.size[1]);
    pool.block_bytes = bytes.stride[0];
    pool.head_bytes = bytes.stride[1];
    pool.slot_bytes = layout.bytes;
  } else {
    shaped_tensor(call, name,
                  std::array<Extent, 4>{
                      {{"blocks"}, {"block_size"}, {"kv_heads"}, {"head size", channels == 0 ? -1 : channels}}});
    require_dtype(*tensor, name, dtype_of(pool.format));
    require_head_dim(tensor->size[3], name);
    const auto bytes = view_of<uint8_t, 4>(*tensor, element_bytes(tensor->dtype));
    pool.channels = static_cast<int>(bytes.size[3]);
    pool.block_size = bytes.size[1];
    pool.heads = static_cast<int>(bytes.size[2]);
    pool.block_bytes = bytes.stride[0];
    pool.slot_bytes = bytes.stride[1];
    pool.head_bytes = bytes.stride[2];
    pool.channel_bytes = bytes.stride[3];
  }
  pool.blocks = tensor->size[0];
  pool.layout = row_layout(format, pool.channels, side);
  require(pool.heads >= 1 && pool.heads <= kMostHeads, name, " has ", pool.heads, " heads, but must have from 1 to ",
          kMostHeads);
  require(pool.block_size >= 1, name, " has no slots in a block");
  return pool;
}

/// The copies of the tokens in `main`.
Pool read_copy_pool(const Call& call, const char* name, const Pool& main, Side side) {
  const auto* tensor = call.find<Tensor>(name);
  require(tensor != nullptr, name, " is None, but is needed");
  const std::optional<Format> format = format_of(tensor->dtype);
  if (!format) fail(name, " is ", name_of(tensor->dtype), ", but must be float32, float16 or bfloat16");
  const Pool pool = read_pool_as(call, name, *format, side, main.channels);
  require(pool.heads == main.heads, name, " has ", pool.heads, " heads, but the main pool has ", main.heads);
  return pool;
}

void fit_to(const Pool& pool, Paging& paging) {
  const auto block_size = static_cast<uint64_t>(pool.block_size);
  paging.block_size = pool.block_size;
  paging.block_shift = std::has_single_bit(block_size) ? std::countr_zero(block_size) : -1;
  paging.pool_blocks = pool.blocks;
}

}  // namespace

const Tensor* shaped_tensor(const Call& call, const char* name, std::span<const Extent> shape) {
  const auto* tensor = call.find<Tensor>(name);
  if (tensor == nullptr) return nullptr;
  if (tensor->dims != std::ssize(shape)) fail_shape(*tensor, name, shape);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const int64_t size = tensor->size[dim];
    const bool fits = shape[dim].size < 0 || size == shape[dim].size || (shape[dim].broadcasts && size == 1);
    if (!fits) fail_shape(*tensor, name, shape);
    require(size <= kLongestSequence, name, " has a dimension of ", size, ", but the limit is ", kLongestSequence);
  }
  return tensor;
}

void require_dtype(const Tensor& tensor, const char* name, Dtype dtype) {
  require(tensor.dtype == dtype, name, " is ", name_of(tensor.dtype), ", but must be ", name_of(dtype));
}

Rows rows_of(const Tensor& tensor) { return {view_of<uint8_t, 3>(tensor, element_bytes(tensor.dtype)), tensor.dtype}; }

Rows read_rows(const Call& call, const char* name, const Extent (&shape)[3], bool allow_bool) {
  const Tensor* tensor = shaped_tensor(call, name, shape);
  if (tensor == nullptr) return {};
  require(is_float(tensor->dtype) || (allow_bool && tensor->dtype == Dtype::kBool), name, " is ",
          name_of(tensor->dtype), ", but must be ", allow_bool ? "bool, " : "", "float32, float16 or bfloat16");
  return rows_of(*tensor);
}

int64_t read_int(const Call& call, const char* name, int64_t least, int64_t most) {
  const int64_t value = call.get<int64_t>(name);
  require(value >= least && value <= most, name, " is ", value, ", but must be from ", least, " to ", most);
  return value;
}

float read_limit(const Call& call, const char* name, double most) {
  const double value = call.get<double>(name);
  require(value >= 0 && value <= most, name, " is ", value, ", but must be from 0 (none) to ", most);
  return value == 0 ? 0.0f : static_cast<float>(std::max(value, kLeastLimit));
}

std::string_view name_of(Dtype dtype) { return kDtypeNames[static_cast<size_t>(dtype)]; }

std::string_view name_of(Format format) {
  return with_format(format, [](auto tag) { return tag.kName; });
}

Format parse_format(std::string_view name, Side side) {
  for (const Format format : kFormats) {
    if (name == name_of(format)) return format;
  }
  std::string names;
  for (const Format format : kFormats) names.append(names.empty() ? "" : ", ").append(name_of(format));
  fail(side == Side::kKeys ? "k_format" : "v_format", " is '", name, "', but must be one of ", names);
}

Summaries parse_selector(std::string_view name, int64_t anchors) {
  const auto* found = std::find(kSelectorNames.begin(), kSelectorNames.end(), name);
  require(found != kSelectorNames.end(), "selector is '", name,
          "', but must be sketch, minmax, mean, max, strided or important");
  require(anchors >= 1 && anchors <= kMaxAnchors, "anchors is ", anchors, ", but must be from 1 to ", kMaxAnchors);
  const auto selector = static_cast<Selector>(found - kSelectorNames.begin());
  return {{}, selector, anchors_of(selector, static_cast<int>(anchors))};
}

int64_t summary_bytes(const Summaries& summaries, int channels, int64_t block_size) {
  return block_size / summaries.keys_each(block_size) * summaries.bytes_each(round_up(channels, kGroup));
}

Pool read_pool(const Call& call, Side side, int64_t channels) {
  const char* name = side == Side::kKeys ? "k_pool" : "v_pool";
  const char* format_name = side == Side::kKeys ? "k_format" : "v_format";
  const auto* tensor = call.find<Tensor>(name);
  require(tensor != nullptr, name, " is None, but is needed");
  const auto& format = call.get<std::string>(format_name);
  const std::optional<Format> found = format.empty() ? format_of(tensor->dtype) : parse_format(format, side);
  if (!found) fail(name, " is ", name_of(tensor->dtype), ", so ", format_name, " must name a quantized format");
  return read_pool_as(call, name, *found, side, channels);
}

void require_same_blocks(const Pool& keys, const Pool& values) {
  require(keys.blocks == values.blocks && keys.block_size == values.block_size && keys.heads == values.heads,
          "k_pool has ", keys.blocks, " blocks of ", keys.block_size, " slots and ", keys.heads,
          " heads, but v_pool has ", values.blocks, " of ", values.block_size, " and ", values.heads);
}

Paging read_paging(const Call& call, const Pool& pool, bool with_tokens) {
  Paging paging;
  paging.table = read_ints(call, "block_table", {{"batch"}, {"blocks"}});
  const int64_t batch = paging.table.size[0];
  paging.lengths = read_ints(call, "cache_seqlens", {{"batch", batch}});
  if (with_tokens) paging.token_starts = read_ints(call, "cu_seqlens_q", {{"batch + 1", batch + 1}});
  paging.released = read_ints(call, "released_blocks", {{"batch", batch}});
  paging.sink_blocks = read_int(call, "sink_blocks", 0, kLongestSequence);
  fit_to(pool, paging);
  return paging;
}

Ints<2> read_exact_bounds(const Call& call, const Paging& paging) {
  return read_ints(call, "exact_bounds", {{"batch", paging.batch()}, {"bounds", 3}});
}

Copies read_copies(const Call& call, Paging& paging, const Pool& keys, const Pool* values) {
  Copies copies{paging, read_copy_pool(call, "exact_k_pool", keys, Side::kKeys), {}};
  copies.v_pool = values != nullptr ? read_copy_pool(call, "exact_v_pool", *values, Side::kValues) : copies.k_pool;
  require(copies.k_pool.blocks == copies.v_pool.blocks && copies.k_pool.block_size == copies.v_pool.block_size,
          "exact_k_pool and exact_v_pool must have as many blocks, of one size");
  copies.are_originals = call.find<Tensor>("exact_table") == nullptr;
  if (copies.are_originals) {
    require(copies.k_pool.block_size == keys.block_size,
            "without exact_table, exact_k_pool must have the main pools' block size of ", keys.block_size);
    copies.paging.pool_blocks = paging.pool_blocks = lesser(paging.pool_blocks, copies.k_pool.blocks);
    return copies;
  }
  const Ints<2> bounds = read_exact_bounds(call, paging);
  copies.paging.table = read_ints(call, "exact_table", {{"batch", paging.batch()}, {"blocks"}});
  require(bounds.given, "exact_table needs exact_bounds");
  copies.paging.released = {paging.batch() > 0 ? &bounds(0, 2) : nullptr, {paging.batch()}, {bounds.stride[0]}, true};
  copies.paging.sink_blocks = 1;
  fit_to(copies.k_pool, copies.paging);
  return copies;
}

Summaries read_summaries(const Call& call, const Pool& keys) {
  Summaries summaries = parse_selector(call.get<std::string>("selector"), call.get<int64_t>("anchors"));
  require((call.find<Tensor>("summaries") != nullptr) == (summaries.selector != Selector::kNone),
          "summaries and selector go together");
  if (summaries.selector == Selector::kNone) return summaries;
  require(keys.block_size >= kHeaderTokens && kRunTokens % keys.block_size == 0, "the block size is ", keys.block_size,
          ", but retrieval needs 32, 64, 128 or 256");
  summaries.bytes = read_view<uint8_t>(call, "summaries", Dtype::kUint8,
                                       {{"blocks", keys.blocks},
                                        {"kv_heads", keys.heads},
                                        {"bytes", summary_bytes(summaries, keys.channels, keys.block_size)}});
  require_contiguous_rows(summaries.bytes, "summaries");
  const auto offsets =
      reinterpret_cast<intptr_t>(summaries.bytes.data) | summaries.bytes.stride[0] | summaries.bytes.stride[1];
  require(offsets % 4 == 0, "summaries must be aligned to 4 bytes");
  return summaries;
}

Floats<3> read_relative_table(const Call& call, const char* name, int heads, int channels) {
  const auto table = read_float32(call, name, {{"distances"}, {"heads", heads, true}, {"head size", channels}});
  require(!table || table.size[0] > 0, name, " is empty");
  require_contiguous_rows(table, name);
  return table;
}

void read_queries(const Call& call, QueryParams& params) {
  params.q = read_rows(call, "q", {{"tokens"}, {"heads"}, {"head_dim"}});
  require_head_dim(params.q.channels(), "q");
  params.k_pool = read_pool(call, Side::kKeys, params.q.channels());
  const int heads = params.q.heads();
  require(heads >= 1 && heads <= kMostHeads && heads % params.k_pool.heads == 0, "q has ", heads,
          " heads, but must have a multiple of the ", params.k_pool.heads, " KV heads, up to ", kMostHeads);
  params.paging = read_paging(call, params.k_pool, true);
  read_visibility(call, params);
  read_modifiers(call, params);
}

}  // namespace kvstore::ops

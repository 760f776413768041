// The operators: schemas, and the step from arguments to a kernel. docs/api.md explains the arguments.
#include <algorithm>
#include <bit>

#include "ops/arguments.h"

namespace kvstore::ops {
namespace {

/// The slots in a row of the block table. A result's size is held to it, so that a wrong one allocates nothing.
int64_t capacity(const Paging& paging) { return lesser(paging.table.size[1] * paging.block_size, kLongestSequence); }

bool is_contiguous(const View<float, 3>& view) {
  const int64_t strides[3] = {view.size[1] * view.size[2], view.size[2], 1};
  bool packed = true;
  for (int dim = 0; dim < 3; ++dim) packed &= view.size[dim] == 1 || view.stride[dim] == strides[dim];
  return packed || view.size[0] == 0 || strides[0] == 0;
}

void update(Call& call, const Kernels& kernels) {
  UpdateParams params;
  params.k = read_rows(call, "k", {{"tokens"}, {"kv_heads"}, {"head_dim"}});
  params.v = read_rows(call, "v", {{"tokens", params.k ? params.k.tokens() : -1}, {"kv_heads"}, {"v_head_dim"}});
  require(params.k || params.v, "k and v are both None");
  const auto pool_for = [&](const Rows& rows, Side side, const char* name, const char* pool_name) {
    require(rows || call.find<Tensor>(pool_name) == nullptr, name, " is None, but ", pool_name, " is given");
    if (!rows) return Pool{};
    require(rows.channels() > 0, name, " has no channels");
    const Pool pool = read_pool(call, side, rows.channels());
    require(rows.heads() == pool.heads, name, " has ", rows.heads(), " heads, but ", pool_name, " has ", pool.heads);
    return pool;
  };
  params.k_pool = pool_for(params.k, Side::kKeys, "k", "k_pool");
  params.v_pool = pool_for(params.v, Side::kValues, "v", "v_pool");
  if (params.k && params.v) require_same_blocks(params.k_pool, params.v_pool);
  params.paging = read_paging(call, params.k ? params.k_pool : params.v_pool, true);
  require(params.k || call.find<Tensor>("summaries") == nullptr, "summaries are made from k, which is None");
  params.summaries = read_summaries(call, params.k_pool);
  params.starts = read_ints(call, "starts", {{"batch", params.paging.batch()}});
  params.check_history = call.get<bool>("check_history");
  params.centres = {params.starts.given, call.get<bool>("holds_first_key")};
  if (call.find<Tensor>("exact_k_pool") != nullptr) {
    require(params.k.bytes.given, "exact_k_pool is given, but k is None");
    params.copies = read_copies(call, params.paging, params.k_pool, params.v ? &params.v_pool : nullptr);
  }
  kernels.update(params);
}

void get(Call& call, const Kernels& kernels) {
  GetParams params;
  params.k_pool = read_pool(call, Side::kKeys, read_int(call, "head_dim", 0, kMaxHeadDim));
  if (call.find<Tensor>("v_pool") != nullptr) {
    params.v_pool = read_pool(call, Side::kValues, read_int(call, "v_head_dim", 0, kMaxHeadDim));
    require_same_blocks(params.k_pool, params.v_pool);
  }
  params.paging = read_paging(call, params.k_pool, false);
  params.seq = read_int(call, "sequence", 0, params.paging.batch() - 1);
  params.keys.begin = read_int(call, "start", 0, kLongestSequence);
  params.keys.end = read_int(call, "stop", params.keys.begin, kLongestSequence);

  require<std::out_of_range>(params.keys.size() <= capacity(params.paging), "start and stop span ", params.keys.size(),
                             " tokens, but block_table holds ", capacity(params.paging));
  const auto result = [&](const Pool& pool) {
    return view_of<float, 3>(new_tensor(call, Dtype::kF32, {params.keys.size(), params.k_pool.heads, pool.channels}));
  };
  params.k = result(params.k_pool);
  params.v = result(params.v_pool);
  kernels.get(params);
}

void require_lists(const QueryParams& params, int64_t lists, const char* subject) {
  require(lists == 1 || lists == params.k_pool.heads || lists == params.q.heads(), subject, lists,
          " lists a query, but there must be 1, kv_heads = ", params.k_pool.heads, " or heads = ", params.q.heads());
}

/// Reads all that `attend` takes but its lists of keys, and allocates its results.
AttendParams read_attention(Call& call) {
  AttendParams params;
  read_queries(call, params);
  const int64_t tokens = params.q.tokens();
  const int heads = params.q.heads();
  int channels = 0;
  if (call.find<Tensor>("v_pool") != nullptr) {
    params.v_pool = read_pool(call, Side::kValues, read_int(call, "v_head_dim", 0, kMaxHeadDim));
    require_same_blocks(params.k_pool, params.v_pool);
    channels = params.v_pool.channels;
  } else {
    params.v_pool = params.k_pool;
    params.latent = true;
    channels = static_cast<int>(read_int(call, "v_head_dim", 1, params.k_pool.channels));
  }
  params.relative_values = read_relative_table(call, "relative_values", heads, channels);
  params.sink_logits = read_float32(call, "sink_logits", {{"heads", heads}});
  params.use_visible = read_ints(call, "use_visible", {{"batch", params.paging.batch()}});
  params.scoring.query_first_keys = read_ints(call, "query_first_keys", {{"tokens", tokens}});
  require(!(params.scoring.tree_mask && params.scoring.query_first_keys),
          "tree_mask cannot be combined with query_first_keys");
  if (const Ints<1> exact = read_ints(call, "exact_tokens", {{"tokens", tokens, true}})) {
    params.copies = read_copies(call, params.paging, params.k_pool, params.latent ? nullptr : &params.v_pool);
    params.scoring.exact = {exact, read_exact_bounds(call, params.paging)};
    require(params.scoring.exact.bounds.given, "exact_tokens needs exact_bounds");
  }
  params.refine = read_limit(call, "refine", 1);
  params.fetch_originals = call.get<bool>("fetch_originals");
  require(params.refine == 0.0f || params.copies.are_originals,
          "refine needs the originals: exact_k_pool, exact_bounds and exact_tokens, with no exact_table");
  params.precise = call.get<bool>("precise") || params.scoring.rope_cos;
  params.out = rows_of(new_tensor(call, params.q.dtype, {tokens, heads, channels}));
  params.lse = view_of<float, 2>(new_tensor(call, Dtype::kF32, {tokens, heads}));
  return params;
}

void read_lists(const Call& call, AttendParams& params) {
  params.visible = read_ints(call, "visible", {{"tokens", params.q.tokens()}, {"lists"}, {"keys"}});
  if (params.visible) require_lists(params, params.visible.size[1], "visible has ");
  require(params.visible || !params.use_visible, "use_visible is given without visible");
  const int64_t tokens = params.q.tokens();
  params.floors = {read_view<float>(call, "floors", Dtype::kF32, {{"tokens", tokens}, {"heads", params.q.heads()}}),
                   read_view<int32_t>(call, "floored_keys", Dtype::kInt32, {{"tokens", tokens}, {"bounds", 2}})};
  require(params.floors.logits.given == params.floors.keys.given, "floors and floored_keys must be given together");
  require(params.visible || !params.floors, "floors is given without visible");
}

void attend(Call& call, const Kernels& kernels) {
  AttendParams params = read_attention(call);
  read_lists(call, params);
  kernels.attend(params);
}

void require_no_rope(const QueryParams& params) {
  require(!params.scoring.rope_cos, "rope cannot be combined with retrieval, whose summaries are of unrotated keys");
}

/// `attend` with sparse prefill. It also returns how many tiles were skipped, and the first `width` of them.
void prefill(Call& call, const Kernels& kernels) {
  AttendParams params = read_attention(call);
  read_lists(call, params);
  require_no_rope(params);
  PrefillRule& rule = params.prefill;
  rule.ends = read_ints(call, "prefill_ends", {{"batch", params.paging.batch()}});
  rule.mass = read_limit(call, "prefill_mass", 1);
  rule.sink_tokens = read_int(call, "keep_sink", 0, kLongestSequence);
  rule.local_tokens = read_int(call, "keep_local", 0, kLongestSequence);
  const int64_t tiles = params.q.tokens() / kPrefillTile;
  const int64_t width = read_int(call, "width", 0, capacity(params.paging) / kPrefillTile);
  rule.skipped_counts = view_of<int32_t, 2>(new_tensor(call, Dtype::kInt32, {tiles, params.k_pool.heads}));
  rule.skipped = view_of<int32_t, 3>(new_tensor(call, Dtype::kInt32, {tiles, params.k_pool.heads, width}));
  kernels.attend(params);
}

/// The caller brings the result: with released blocks no argument bounds a sequence's length, and so its size.
void mass(Call& call, const Kernels& kernels) {
  MassParams params;
  read_queries(call, params);
  params.lse = read_float32(call, "lse", {{"tokens", params.q.tokens()}, {"heads", params.q.heads()}});
  params.precise = call.get<bool>("precise") || params.scoring.rope_cos;
  params.mass = read_view<float>(call, "mass", Dtype::kF32,
                                 {{"batch", params.paging.batch()}, {"heads", params.q.heads()}, {"longest"}});
  require(is_contiguous(params.mass), "mass must be contiguous");
  kernels.mass(params);
}

Floats<3> read_importance(const Call& call, const Paging& paging, const Pool& keys) {
  return read_float32(call, "importance", {{"batch", paging.batch()}, {"keys"}, {"kv_heads", keys.heads}});
}

/// Reads what `select` and `_retrieve` share, and allocates the lists.
SelectParams read_selection(Call& call) {
  SelectParams params;
  read_queries(call, params);
  require_no_rope(params);
  params.summaries = read_summaries(call, params.k_pool);
  const int64_t tokens = params.q.tokens();
  const int64_t lists = call.get<int64_t>("lists");
  require_lists(params, lists, "lists asks for ");
  params.sink_tokens = read_int(call, "keep_sink", 0, kLongestSequence);
  params.local_tokens = read_int(call, "keep_local", 0, kLongestSequence);
  params.budget =
      read_int(call, "budget", greater<int64_t>(1, params.sink_tokens + params.local_tokens), kLongestSequence);
  params.budget_share = call.get<double>("budget_share");
  require(params.budget_share >= 0 && params.budget_share <= 1, "budget_share is ", params.budget_share,
          ", but must be from 0 to 1");
  params.top_p = read_limit(call, "top_p", 1);
  params.preselect = read_int(call, "preselect", 0, kLongestSequence);
  params.importance = read_importance(call, params.paging, params.k_pool);
  params.modes = read_ints(call, "modes", {{"tokens", tokens}});
  params.reused = read_ints(call, "reused", {{"tokens", tokens}, {"lists", lists}, {"keys"}});

  const int64_t width = read_int(call, "width", 0, capacity(params.paging));
  params.chosen = view_of<int32_t, 3>(new_tensor(call, Dtype::kInt32, {tokens, lists, width}));
  return params;
}

void select(Call& call, const Kernels& kernels) {
  SelectParams params = read_selection(call);
  params.retrieved_only = call.get<bool>("retrieved_only");
  kernels.select(params);
}

/// Allocates the floors, which have no tokens without `compensate`.
void read_floors(Call& call, SelectParams& params) {
  const bool wanted = call.get<bool>("compensate");
  require(!wanted || (params.summaries.selector == Selector::kSketch && !params.reused),
          "compensate needs the sketch selector's estimates, and reused lists have none");
  const int64_t tokens = wanted ? params.q.tokens() : 0;
  const Floors floors{view_of<float, 2>(new_tensor(call, Dtype::kF32, {tokens, params.q.heads()})),
                      view_of<int32_t, 2>(new_tensor(call, Dtype::kInt32, {tokens, 2}))};
  if (wanted) params.floors = floors;
}

/// `select`, which also returns the floors.
void choose(Call& call, const Kernels& kernels) {
  SelectParams params = read_selection(call);
  read_floors(call, params);
  kernels.select(params);
}

/// `_choose`, then `attend` over what it chose. It returns the results of `attend`, and then its own.
void retrieve(Call& call, const Kernels& kernels) {
  AttendParams attention = read_attention(call);
  SelectParams selection = read_selection(call);
  read_floors(call, selection);
  attention.floors = selection.floors;
  attention.visible = std::bit_cast<Ints<3>>(selection.chosen);
  attention.own_lists = true;
  kernels.select(selection);
  kernels.attend(attention);
}

void count(Call& call, const Kernels& kernels) {
  CountParams params;
  params.counts = read_view<double>(call, "counts", Dtype::kF64, {{"counts"}});
  params.chosen = read_ints(call, "chosen", {{"tokens"}, {"lists"}, {"width"}});
  params.dense_keys = read_view<const double>(call, "dense_keys", Dtype::kF64, {{"sums", 1}});
  require(params.counts.size[0] >= 2 && params.chosen.size[1] > 0, "counts needs two entries, and chosen a list");
  kernels.count(params);
}

void anchors(Call& call, const Kernels& kernels) {
  AnchorParams params;
  params.k_pool = read_pool(call, Side::kKeys, read_int(call, "head_dim", 0, kMaxHeadDim));
  params.paging = read_paging(call, params.k_pool, false);
  require(params.paging.batch() == 1 && !params.paging.released,
          "anchors are read from one sequence with no released blocks");
  params.summaries = read_summaries(call, params.k_pool);
  require(params.summaries.selector != Selector::kSketch, "the sketch selector has no anchors");
  params.importance = read_importance(call, params.paging, params.k_pool);
  params.anchors = view_of<float, 4>(
      new_tensor(call, Dtype::kF32,
                 {params.paging.table.size[1], params.summaries.anchors, params.k_pool.heads, params.k_pool.channels}));
  kernels.anchors(params);
}

void summarize(Call& call, const Kernels& kernels) {
  SummarizeParams params;
  params.k_pool = read_pool(call, Side::kKeys, read_int(call, "head_dim", 0, kMaxHeadDim));
  params.paging = read_paging(call, params.k_pool, false);
  params.summaries = read_summaries(call, params.k_pool);
  kernels.summarize(params);
}

void merge(Call& call, const Kernels& kernels) {
  MergeParams params;
  params.parts = read_rows(call, "outs", {{"parts"}, {"rows"}, {"v_head_dim"}});
  const int64_t rows = params.parts.heads();
  const int channels = params.parts.channels();
  require(channels >= 1 && channels <= kMaxHeadDim, "outs has head size ", channels, ", but it must be from 1 to ",
          kMaxHeadDim);
  params.lses = read_float32(call, "lses", {{"parts", params.parts.tokens()}, {"rows", rows}});
  const Tensor out = new_tensor(call, params.parts.dtype, {rows, channels});
  params.out = rows_of({out.data, out.dtype, 3, {1, rows, channels}, {0, channels, 1}});
  params.lse = view_of<float, 1>(new_tensor(call, Dtype::kF32, {rows}));
  kernels.merge(params);
}

void linear(Call& call, const Kernels& kernels) {
  constexpr int64_t kMostTokens = 1024;  // far past where a blocked product is faster
  require(kernels.linear != nullptr, "_linear runs on the CPU alone");
  // A model's [rows, slots, inputs] is taken as it is: two views would cost more than a small layer does.
  auto& x = std::get<Tensor>(call.values[call.index_of("x")]);
  const Tensor given = x;
  if (given.dims == 3) {
    require(x.size[0] == 1 || x.size[1] == 1 || x.stride[0] == x.size[1] * x.stride[1], "x must be contiguous");
    x = {x.data, x.dtype, 2, {x.size[0] * x.size[1], x.size[2]}, {x.stride[x.size[1] == 1 ? 0 : 1], x.stride[2]}};
  }
  LinearParams params;
  params.x = read_view<const uint16_t>(call, "x", Dtype::kBf16, {{"tokens"}, {"inputs"}});
  const int64_t tokens = params.x.size[0];
  const int64_t inputs = params.x.size[1];
  params.weight = read_view<const uint16_t>(call, "weight", Dtype::kBf16, {{"outputs"}, {"inputs", inputs}});
  const int64_t outputs = params.weight.size[0];
  params.bias = read_view<const uint16_t>(call, "bias", Dtype::kBf16, {{"outputs", outputs}});
  require(tokens >= 1 && tokens <= kMostTokens, "x has ", tokens, " tokens, but must have from 1 to ", kMostTokens);
  require(inputs % kGroup == 0 && params.x.stride[1] == 1 && params.weight.stride[1] == 1,
          "the rows of x and weight must be contiguous, and a multiple of ", kGroup, " long");
  const Tensor out = given.dims == 3 ? new_tensor(call, Dtype::kBf16, {given.size[0], given.size[1], outputs})
                                     : new_tensor(call, Dtype::kBf16, {tokens, outputs});
  params.out = view_of<uint16_t, 2>({out.data, out.dtype, 2, {tokens, outputs}, {outputs, 1}});
  kernels.linear(params);
}

/// Runs one operator as a part of another, whose arguments it takes by name. The rest keep their defaults.
class Part {
 public:
  Part(std::string_view name, std::string_view whole) : op_(named(name)) {
    const std::vector<Parameter>& given = named(whole).parameters;
    for (const Parameter& parameter : op_.parameters) {
      const auto found =
          std::find_if(given.begin(), given.end(), [&](const Parameter& own) { return own.name == parameter.name; });
      sources_.push_back(found == given.end() ? -1 : found - given.begin());
    }
  }

  /// Each result gets a dimension of 1 after its first.
  void run(Call& whole, const Kernels& kernels) const {
    OneSlot call(op_, whole);
    for (size_t i = 0; i < sources_.size(); ++i)
      call.values[i] = sources_[i] < 0 ? op_.parameters[i].fallback : whole.values[sources_[i]];
    op_.run(call, kernels);
  }

 private:
  static const Operator& named(std::string_view name) {
    return *std::find_if(operators().begin(), operators().end(), [&](const Operator& op) { return op.name == name; });
  }

  struct OneSlot final : Call {
    OneSlot(const Operator& op, Call& outer) : Call(op.parameters), whole(outer) {}
    uint8_t* allocate(Dtype dtype, std::span<const int64_t> shape) override {
      const int64_t wider[] = {shape[0], 1, shape[1], shape.back()};
      return whole.allocate(dtype, {wider, shape.size() + 1});
    }
    Call& whole;
  };

  const Operator& op_;
  std::vector<int64_t> sources_;
};

/// `update` and `attend` for one token of each sequence, on tensors as a model has them. Between a model's matrix
/// products the CPU's caches are cold, and each call through torch then costs more than a short sequence's attention.
void decode(Call& call, const Kernels& kernels) {
  static const Part stores("update", "_decode");
  static const Part attends("attend", "_decode");
  for (const char* name : {"q", "k", "v"}) {
    const std::array<Extent, 4> shape = {{{"batch"}, {"heads"}, {"slots", 1}, {"head size"}}};
    if (shaped_tensor(call, name, shape) == nullptr) continue;
    auto& tensor = std::get<Tensor>(call.values[call.index_of(name)]);
    tensor.dims = 3;
    tensor.size[2] = tensor.size[3];
    tensor.stride[2] = tensor.stride[3];
  }
  stores.run(call, kernels);
  attends.run(call, kernels);
}

}  // namespace

std::span<const Operator, kOperatorCount> operators() {
  static const std::string step = "Tensor block_table, Tensor cache_seqlens, Tensor cu_seqlens_q, ";
  static const std::string k_format = "str k_format='', ";
  static const std::string formats = k_format + "str v_format='', ";
  static const std::string released = "Tensor? released_blocks=None, int sink_blocks=0";
  static const std::string scoring =
      released +
      ", SymInt lookahead=-1, bool causal=True, SymInt window=0, int sink_tokens=0, Tensor? first_keys=None, "
      "Tensor? mask=None, Tensor? tree_mask=None, float? scale=None, float softcap=0.0, Tensor? alibi_slopes=None, "
      "Tensor? relative_buckets=None, Tensor? relative_table=None, Tensor? relative_keys=None, "
      "Tensor? rope_cos=None, Tensor? rope_sin=None, bool rope_interleaved=False, Tensor? q_positions=None, "
      "Tensor? k_positions=None, ";
  static const std::string pools = "Tensor q, Tensor k_pool, Tensor? v_pool, " + step + formats + "int v_head_dim=0, " +
                                   scoring + "Tensor? relative_values=None, Tensor? sink_logits=None, ";
  static const std::string copy_table = "Tensor? exact_table=None, Tensor? exact_bounds=None";
  static const std::string written_copies =
      "Tensor(d!)? exact_k_pool=None, Tensor(e!)? exact_v_pool=None, " + copy_table;
  static const std::string exact_reads = ", Tensor? exact_tokens=None, float refine=0.0, bool fetch_originals=False";
  static const std::string reading =
      "Tensor? use_visible=None, bool precise=False, Tensor? query_first_keys=None, Tensor? exact_k_pool=None, "
      "Tensor? exact_v_pool=None, " +
      copy_table + exact_reads;
  static const std::string attention =
      pools + "Tensor? visible=None, " + reading + ", Tensor? floors=None, Tensor? floored_keys=None";
  static const std::string choice =
      "int anchors=4, int keep_sink=64, int keep_local=256, float budget_share=0.0, float top_p=0.0, int preselect=0, ";
  static const std::string memory = "Tensor? importance=None, Tensor? modes=None, Tensor? reused=None";
  static const std::string selection = "Tensor q, Tensor k_pool, Tensor summaries, " + step +
                                       "str selector, int lists, int budget, SymInt width, " + k_format + choice +
                                       scoring + memory;
  static const std::array<Operator, kOperatorCount> all = {{
      {"update",
       "(Tensor(a!)? k_pool, Tensor(b!)? v_pool, Tensor? k, Tensor? v, " + step + formats + released +
           ", Tensor(c!)? summaries=None, str selector='', int anchors=4, Tensor? starts=None, "
           "bool check_history=False, bool holds_first_key=True, " +
           written_copies + ") -> ()",
       update},
      {"get",
       "(Tensor k_pool, Tensor? v_pool, Tensor block_table, Tensor cache_seqlens, int sequence, SymInt start, "
       "SymInt stop, " +
           formats + "int head_dim=0, int v_head_dim=0, " + released + ") -> (Tensor, Tensor)",
       get},
      {"attend", "(" + attention + ") -> (Tensor, Tensor)", attend},
      {"select", "(" + selection + ", bool retrieved_only=False) -> Tensor", select},
      {"_choose", "(" + selection + ", bool compensate=True) -> (Tensor, Tensor, Tensor)", choose},
      {"_prefill",
       "(Tensor prefill_ends, float prefill_mass, int keep_sink, int keep_local, SymInt width, " + attention +
           ") -> (Tensor, Tensor, Tensor, Tensor)",
       prefill},
      {"_retrieve",
       "(Tensor summaries, str selector, int lists, int budget, SymInt width, " + pools + choice + memory + ", " +
           reading + ", bool compensate=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
       retrieve},
      {"_count", "(Tensor(a!) counts, Tensor chosen, Tensor dense_keys) -> ()", count},
      {"merge", "(Tensor outs, Tensor lses) -> (Tensor, Tensor)", merge},
      {"_linear", "(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", linear},
      {"_mass",
       "(Tensor(a!) mass, Tensor q, Tensor k_pool, Tensor lse, " + step + k_format + scoring +
           "bool precise=False) -> ()",
       mass},
      {"_anchors",
       "(Tensor k_pool, Tensor summaries, Tensor block_table, Tensor cache_seqlens, str selector, int anchors, "
       "str k_format, int head_dim, Tensor? importance=None, " +
           released + ") -> Tensor",
       anchors},
      {"_summarize",
       "(Tensor k_pool, Tensor(a!) summaries, Tensor block_table, Tensor cache_seqlens, str selector, int anchors, str "
       "k_format, int head_dim, " +
           released + ") -> ()",
       summarize},
      {"_decode",
       "(Tensor q, Tensor k, Tensor? v, Tensor(a!) k_pool, Tensor(b!)? v_pool, " + step +
           "str k_format, str v_format, int v_head_dim, float scale, " + released +
           ", int window=0, Tensor(c!)? summaries=None, str selector='', int anchors=4, " + written_copies +
           exact_reads + ") -> (Tensor, Tensor)",
       decode},
  }};
  return all;
}

}  // namespace kvstore::ops

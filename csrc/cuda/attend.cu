// Attention from end to end: check and count the work, run the two kinds of job, finish the rows. Exact copies cut
// the keys into two parts, which each go that way and are then merged.
#include "cuda/attend_checks.h"
#include "cuda/float_math.h"

namespace kvstore::cuda {
namespace {

constexpr int kFinishWarps = 4;
constexpr int kCountThreads = 128;
/// More rows share each tile. Fewer leave room for a second thread block.
constexpr int64_t kMostJobRows = 128;
/// Below this many tiles, a run of a job with that many rows saves less than its partial results cost.
constexpr int64_t kFewestRunTiles = 8;

/// One thread block lays the tiles of the split jobs end to end.
__global__ void __launch_bounds__(kCountThreads) count_kernel(const __grid_constant__ AttendLaunch launch) {
  const Paging& paging = launch.params.paging;
  const Splits& splits = launch.splits;
  const auto tiles_of = [&](int64_t seq) -> int64_t {
    if (seq >= paging.batch() || !launch.verdicts.passed(seq) || paging.new_tokens(seq) == 0) return 0;
    const Jobs jobs(launch.params, splits.shape, seq);
    return jobs.splits_keys() ? jobs.count() * jobs.tiles_each() : 0;
  };
  int64_t counted = 0;
  for (int64_t first = 0; first < paging.batch(); first += thread_count()) {
    const int64_t seq = first + thread_index();
    const auto tiles = running_sum(tiles_of(seq));
    if (seq < paging.batch()) splits.first_tiles[seq] = counted + tiles.before;
    counted += tiles.total;
  }
  if (thread_index() == 0) splits.first_tiles[paging.batch()] = counted;
}

/// What is left to do for one row of the output, by a warp.
class RowFinisher {
 public:
  KVSTORE_DEVICE RowFinisher(const AttendLaunch& launch, int64_t token, int head)
      : launch_(launch),
        params_(launch.params),
        token_(token),
        head_(head),
        rotated_(launch.rotated_totals == nullptr
                     ? nullptr
                     : launch.rotated_totals + (token * params_.q.heads() + head) * launch.stored_channels),
        totals_(shared_at<float>(0) + warp_index() * launch.stored_channels) {}

  KVSTORE_DEVICE void fill(float value, float lse) const {
    for (int c = lane_index(); c < launch_.stored_channels; c += kLanes) totals_[c] = value;
    write(0, launch_.stored_channels);
    if (lane_index() == 0) params_.lse(token_, head_) = lse;
  }

  KVSTORE_DEVICE void finish(int64_t seq) const {
    const JobShape shape = launch_.splits.shape;
    const Jobs jobs(params_, shape, seq);
    for (int slice = 0; slice < shape.slices; ++slice) {
      const int begin = slice * shape.slice_channels;
      const int end = lesser(begin + shape.slice_channels, launch_.stored_channels);
      if (jobs.splits_keys() ? merge_splits(jobs, slice, begin, end) : merge_cuts(slice, begin, end)) {
        if (rotated_ == nullptr) write(begin, end);
      } else if (rotated_ != nullptr) {
        for (int c = begin + lane_index(); c < end; c += kLanes) totals_[c] = rotated_[c];
      }
    }
    if (rotated_ == nullptr) return;
    unrotate_row(totals_, launch_.stored_channels);
    write(0, launch_.stored_channels);
  }

 private:
  KVSTORE_DEVICE void write(int begin, int end) const {
    const Rows& out = params_.out;
    for (int c = begin + lane_index(); c < lesser(end, out.channels()); c += kLanes)
      store_float(out.row(token_, head_) + c * element_bytes(out.dtype), out.dtype, totals_[c]);
  }

  /// False if one worker had the whole job, and so has finished it.
  KVSTORE_DEVICE bool merge_splits(const Jobs& jobs, int slice, int begin, int end) const {
    const Splits& splits = launch_.splits;
    const Jobs::Place place = jobs.place_of(token_, head_);
    const int64_t each = splits.worker_tiles(params_.paging.batch());
    const int64_t tiles = jobs.tiles_each();
    const int64_t start = splits.first_tiles[jobs.sequence.index] + (place.first_job + slice) * tiles;
    const int64_t first = start / each;
    const int64_t last = (start + tiles - 1) / each;
    if (first == last) return false;
    merge(splits.partials, first, last, slice, begin, end,
          [&](int64_t worker) { return splits.first_partial_row(worker, start > worker * each) + place.row; });
    return true;
  }

  /// Likewise.
  KVSTORE_DEVICE bool merge_cuts(int slice, int begin, int end) const {
    if (launch_.cuts.count == 1) return false;
    merge(launch_.cuts.partials, 0, launch_.cuts.count - 1, slice, begin, end, [&](int64_t run) {
      return Cuts::partial_row(params_, launch_.splits.shape, static_cast<int>(run), slice, token_, head_);
    });
    return true;
  }

  /// Joins the partial results in the rows from `row_of(first)` to `row_of(last)`.
  template <class RowOf>
  KVSTORE_DEVICE void merge(const Partials& partials, int64_t first, int64_t last, int slice, int begin, int end,
                            RowOf row_of) const {
    const int row_floats = launch_.splits.shape.slice_channels;
    SoftmaxState state;
    for (int64_t worker = first + lane_index(); worker <= last; worker += kLanes)
      state.merge(partials.states[row_of(worker)]);
    state = join_lanes(state, [](SoftmaxState a, SoftmaxState b) { return merged(a, b); });
    const float factor = finish_row(params_, token_, head_, state, slice == 0 && lane_index() == 0);
    sync_warp();
    for (int base = 0; base < end - begin; base += 4 * kLanes) {
      const int channel = lesser(base + 4 * lane_index(), end - begin - 4);  // spare lanes repeat the last four
      FourFloats total{};
      for (int64_t batch = first; batch <= last; batch += kLanes) {
        const float own = state.weight_of(partials.states[row_of(lesser(batch + lane_index(), last))]);
        const auto count = static_cast<int>(lesser<int64_t>(kLanes, last + 1 - batch));
#pragma unroll 4
        for (int i = 0; i < count; ++i) {
          const float weight = shuffle(own, i);
          const auto part = load<FourFloats>(partials.totals + row_of(batch + i) * row_floats + channel);
#pragma unroll
          for (int c = 0; c < 4; ++c) total.x[c] = fmaf(weight, part.x[c], total.x[c]);
        }
      }
      for (int c = 0; c < 4 && channel == base + 4 * lane_index(); ++c)
        totals_[begin + channel + c] = total.x[c] * factor;
    }
    sync_warp();
  }

  const AttendLaunch& launch_;
  const AttendParams& params_;
  int64_t token_;
  int head_;
  const float* rotated_;
  float* totals_;
};

/// The warps that share a token's heads. A long prefill has few, as most of them only find that nothing is left to do.
KVSTORE_INLINE int finishers_of_token(const Rows& q) {
  constexpr int64_t kEnoughWarps = 4096;
  return static_cast<int>(clamped<int64_t>(kEnoughWarps / q.tokens(), 1, q.heads()));
}

__global__ void __launch_bounds__(kFinishWarps* kLanes, 2) finish_kernel(const __grid_constant__ AttendLaunch launch) {
  const AttendParams& params = launch.params;
  const int finishers = finishers_of_token(params.q);
  const int64_t index = grid_index() * kFinishWarps + warp_index();
  const int64_t token = index / finishers;
  if (token >= params.q.tokens()) return;
  const int64_t seq = launch.verdicts.step_passed() ? sequence_of(params.paging, token) : -1;
  const bool refused = seq < 0 ? !launch.verdicts.step_passed() : !launch.verdicts.passed(seq);
  const bool ran = seq >= 0 && !refused;
  const bool all_have_work = launch.rotated_totals != nullptr || launch.cuts.count > 1;
  if (ran && !all_have_work && !Jobs(params, launch.splits.shape, seq).splits_keys()) return;
  for (auto head = static_cast<int>(index % finishers); head < params.q.heads(); head += finishers) {
    const RowFinisher row(launch, token, head);
    if (ran) {
      row.finish(seq);
    } else {
      row.fill(refused ? kNan : 0.0f, refused ? kNan : -kInfinity);
    }
  }
}

bool needs_float32(const AttendParams& params) {
  return params.precise || params.scoring.relative_keys || params.relative_values ||
         params.k_pool.format == Format::kF32 || params.v_pool.format == Format::kF32;
}

void lay_out_queries(const AttendParams& params, int rows, SharedBytes& bytes, SharedLayout& layout) {
  const Format format = params.k_pool.format;
  const Rows& q = params.q;
  const int channels = params.k_pool.layout.padded_channels();
  const bool quantized = is_quantized(format);
  layout.operands = {quantized ? Dtype::kF16 : dtype_of(format),
                     quantized ? ChannelOrder::kQuads : ChannelOrder::kNatural, is_rotated(format)};
  // With offset keys, one rounded term would lose the small differences between large scores.
  const bool one_term = !is_rotated(format) && (q.dtype == Dtype::kBf16 || q.dtype == layout.operands.type);
  layout.queries = bytes.take(rows * operand_stride(channels));
  layout.low_queries = one_term ? 0 : bytes.take(rows * operand_stride(channels));
  const RowCopy as_is(reinterpret_cast<intptr_t>(q.bytes.data) | q.bytes.stride[0] | q.bytes.stride[1], 2,
                      q.channel_bytes(), 2 * q.channels(), 2 * channels, operand_stride(channels));
  if (!quantized && q.dtype == layout.operands.type && as_is.unit == 16) layout.q = as_is;
}

int lay_out_tensors(const AttendLaunch& launch, int warps, SharedLayout& layout) {
  const AttendParams& params = launch.params;
  const auto copy = [](const Pool& pool, int channels) {
    return is_quantized(pool.format) ? RowCopy::of_quantized(pool)
                                     : RowCopy::of_floats(pool, 2 * channels, operand_stride(channels));
  };
  const int channels = params.k_pool.layout.padded_channels();
  layout.k = copy(params.k_pool, channels);
  layout.v = params.latent ? layout.k : copy(params.v_pool, launch.shape.slice_channels);
  layout.centre = RowCopy(0, 2, 2, 2 * channels, 2 * channels, operand_stride(channels));
  const int centres = !params.k_pool.centred() ? 0 : params.visible && launch.split ? kTile : 2;
  SharedBytes stage;
  stage.take(kTile * layout.k.stride);
  layout.values = stage.take(params.latent ? 0 : kTile * layout.v.stride);
  layout.centres = stage.take(centres * layout.centre.stride);
  layout.stage_bytes = stage.total;

  SharedBytes bytes;
  bytes.take(sizeof(Task));
  layout.query_rows = bytes.take(launch.shape.rows * sizeof(QueryRow));
  layout.row_results = bytes.take(launch.shape.rows * sizeof(RowResult));
  layout.exchange = bytes.take(warps * 16 * kExchangeStride * sizeof(float));
  lay_out_queries(params, launch.shape.rows, bytes, layout);
  // Before the first tile, each warp converts its queries there.
  layout.stages = bytes.take(greater(layout.stage_count * stage.total, warps * channels * 4));
  return bytes.total;
}

struct Plan {
  AttendLaunch launch;
  AttendKernel kernel;
  int warps = 1;
  int shared_bytes = 0;
};

/// Thread blocks take `wanted_rows` if shared memory allows, with one stage if it must be.
Plan plan_jobs(const AttendLaunch& common, bool float32, bool split, int64_t wanted_rows) {
  const AttendParams& params = common.params;
  wanted_rows = lesser(wanted_rows, kMostJobRows);
  AttendKernel kernel = float32 ? float_kernel() : decode_kernel();
  if (!float32 && common.stored_channels > kernel.slice_channels) {
    kernel = wide_kernel();
  } else if (!float32 && !split) {
    kernel = prefill_kernel(is_quantized(params.k_pool.format) || is_quantized(params.v_pool.format));
  }
  Plan plan{common, kernel};
  plan.launch.split = split;
  // In float32, warps without rows still help to decode.
  const int fewest = float32 ? 4 : 1;
  plan.warps = static_cast<int>(clamped<int64_t>(ceil_div<int64_t>(wanted_rows, kernel.warp_rows), fewest, kMostWarps));
  for (;; plan.warps = (plan.warps + 1) / 2) {
    plan.launch.shape = {plan.warps * kernel.warp_rows, ceil_div(common.stored_channels, kernel.slice_channels),
                         lesser(common.stored_channels, kernel.slice_channels)};
    for (int stages = float32 ? 1 : 2; stages > 0; --stages) {
      SharedLayout& layout = plan.launch.shared;
      layout.stage_count = stages;
      plan.shared_bytes = float32 ? lay_out_floats(params.k_pool, &params.v_pool, plan.warps, layout)
                                  : lay_out_tensors(plan.launch, plan.warps, layout);
      if (plan.shared_bytes <= Context::current().shared_bytes || plan.warps * stages == 1) return plan;
    }
  }
}

/// The thread blocks that the GPU holds at once.
int slots_of(const Plan& plan) {
  return greater(occupancy(plan.kernel.entry, plan.warps * kLanes, plan.shared_bytes), 1) *
         Context::current().processors;
}

Partials partials_for(int64_t rows, JobShape shape) {
  return {workspace<SoftmaxState>(rows), workspace<float>(rows * shape.slice_channels)};
}

/// As many workers as the GPU holds at once, unless the tensors' shapes show that there is too little to share.
Splits plan_splits(const Plan& plan) {
  const AttendParams& params = plan.launch.params;
  const JobShape shape = plan.launch.shape;
  const int64_t keys = greater(params.paging.table.size[1] * params.paging.block_size, params.visible.size[2]);
  const int64_t tiles_each = keys / kTile + 1;
  const double most_tiles =
      static_cast<double>(params.q.tokens()) * params.q.heads() * shape.slices * static_cast<double>(tiles_each);
  const auto workers = static_cast<int>(lesser<double>(slots_of(plan), most_tiles / kFewestWorkerTiles + 1));
  return {shape, workers, workspace<int64_t>(params.paging.batch() + 1),
          partials_for(int64_t{2} * workers * shape.rows, shape)};
}

/// As many runs as fill the GPU once. A few queries after a long cache would otherwise leave most of it idle.
Cuts plan_cuts(const Plan& plan) {
  const AttendParams& params = plan.launch.params;
  const JobShape shape = plan.launch.shape;
  const int64_t streams = int64_t{params.k_pool.heads} * shape.slices;
  const int64_t rows = params.q.tokens() * params.group();
  const int64_t capacity = params.paging.table.size[1] * params.paging.block_size;
  const int64_t keys = params.scoring.window > 0 ? lesser(capacity, params.scoring.window) : capacity;
  const int64_t count =
      lesser(slots_of(plan) / (streams * ceil_div<int64_t>(rows, shape.rows)), keys / kTile / kFewestRunTiles);
  return count < 2 ? Cuts{} : Cuts{static_cast<int>(count), partials_for(count * streams * rows, shape)};
}

/// Attention over the keys of one kind of pool.
void attend_part(const AttendParams& params, const Verdicts& verdicts) {
  const int64_t tokens = params.q.tokens();
  const int64_t batch = params.paging.batch();
  AttendLaunch common;
  common.params = params;
  common.verdicts = verdicts;
  const bool rotated = is_rotated(params.v_pool.format);
  const int plain_channels = round_up(params.out.channels(), kGroup);
  common.stored_channels =
      rotated ? rotated_prefix(params.v_pool.layout.padded_channels(), params.out.channels()) : plain_channels;
  const auto fits = [&](bool split) {
    return plan_jobs(common, false, split, 1).shared_bytes <= Context::current().shared_bytes;
  };
  // Float32 stages keys and values in turn, and few queries, so it has room at any head size.
  const bool float32 = needs_float32(params) || !fits(true) || !fits(false);
  if (float32) common.stored_channels = plain_channels;
  if (rotated && !float32) common.rotated_totals = workspace<float>(tokens * params.q.heads() * common.stored_channels);

  // The host cannot see the counts. Their mean tells plain decoding from a few speculated tokens for each sequence.
  const int64_t mean_rows = greater<int64_t>(tokens / greater<int64_t>(batch, 1), 1) * params.group();
  Plan split =
      plan_jobs(common, float32, true, params.visible || mean_rows > kMostSplitRows ? params.group() : mean_rows);
  common.splits = split.launch.splits = plan_splits(split);
  launch(count_kernel, 1, kCountThreads, kExchangeBytes, common);
  launch(split.kernel.entry, common.splits.workers, split.warps * kLanes, split.shared_bytes, split.launch);

  const bool all_listed = params.visible && !params.use_visible;
  if (batch > 0 && tokens > 1 && tokens * params.group() > kMostSplitRows && !all_listed) {
    Plan prefill = plan_jobs(common, float32, false, kMostJobRows);
    const JobShape shape = prefill.launch.shape;
    common.cuts = prefill.launch.cuts = plan_cuts(prefill);
    const int64_t jobs = first_query_block(tokens, batch, params.group(), shape) * params.k_pool.heads * shape.slices;
    launch(prefill.kernel.entry, jobs * common.cuts.count, prefill.warps * kLanes, prefill.shared_bytes,
           prefill.launch);
  }
  launch(finish_kernel, ceil_div<int64_t>(tokens * finishers_of_token(params.q), kFinishWarps), kFinishWarps * kLanes,
         kFinishWarps * common.stored_channels * 4, common);
}

/// Attention over the exact copies and over the other keys, in float32, to be merged.
class Parts {
 public:
  Parts(const AttendParams& params, const Verdicts& verdicts) : verdicts_(verdicts) {
    const int64_t rows = params.q.tokens() * params.q.heads();
    const int64_t channels = params.out.channels();
    auto* outs = reinterpret_cast<uint8_t*>(workspace<float>(kCount * rows * channels));
    lses_ = workspace<float>(kCount * rows);
    all_.parts = {{outs, {kCount, rows, channels}, {4 * rows * channels, 4 * channels, 4}, true}, Dtype::kF32};
    all_.lses = {lses_, {0, rows}, {rows, 1}, true};
    const int item_bytes = element_bytes(params.out.dtype);
    all_.out = {{params.out.bytes.data, {1, rows, channels}, {0, item_bytes * channels, item_bytes}, true},
                params.out.dtype};
    all_.lse = {params.lse.data, {rows}, {1}, true};
  }

  /// Sink logits go into the last part.
  void add(AttendParams params) {
    const int64_t index = all_.lses.size[0]++;
    const int64_t row_bytes = all_.parts.bytes.stride[1];
    params.out.dtype = Dtype::kF32;
    params.out.bytes.data = all_.parts.row(index, 0);
    params.out.bytes.stride[0] = row_bytes * params.q.heads();
    params.out.bytes.stride[1] = row_bytes;
    params.lse.data = lses_ + index * all_.lses.size[1];
    if (index + 1 < all_.parts.tokens()) params.sink_logits = {};
    attend_part(params, verdicts_);
  }

  const MergeParams& all() const { return all_; }

 private:
  static constexpr int64_t kCount = 2;

  Verdicts verdicts_;
  float* lses_;
  MergeParams all_;
};

}  // namespace

void attend(const AttendParams& params) {
  ops::require(!params.prefill.ends, "sparse prefill has no CUDA kernel: on a GPU, dense attention is faster");
  require_aligned(params.k_pool, "k_pool");
  require_aligned(params.v_pool, "v_pool");
  const int64_t tokens = params.q.tokens();
  if (tokens == 0 || lean::attend(params)) return;
  if (params.refine > 0.0f) return attend(params.on_originals());  // only the lean kernel finds heavy keys
  const Verdicts verdicts = check_step(AttendRule{params}, tokens, params.visible ? kListCheckBytes : 0);
  if (!params.scoring.exact.tokens) return attend_part(params, verdicts);
  Parts parts(params, verdicts);
  parts.add(params.on_copies());
  parts.add(params);
  merge(parts.all());
}

}  // namespace kvstore::cuda

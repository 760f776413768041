// Attention from end to end: check and count the work, run the two kinds of job, finish the rows.
#include "cuda/float_math.h"
#include "cuda/list_checks.h"

namespace kvstore::cuda {
namespace {

constexpr int kFinishWarps = 4;

struct AttendRule {
  AttendParams params;
  Splits splits;

  /// This thread block also counts the tiles, which saves a launch.
  KVSTORE_DEVICE bool bad_step() const {
    const Paging& paging = params.paging;
    int64_t counted = 0;
    for (int64_t first = 0; first < paging.batch(); first += thread_count()) {
      const int64_t seq = first + thread_index();
      const auto tiles = running_sum(seq < paging.batch() ? split_tiles(seq) : int64_t{0});
      if (seq < paging.batch()) splits.first_tiles[seq] = counted + tiles.before;
      counted += tiles.total;
    }
    if (thread_index() == 0) splits.first_tiles[paging.batch()] = counted;
    return bad_buckets(params.scoring);
  }

  KVSTORE_DEVICE int64_t split_tiles(int64_t seq) const {
    const Paging& paging = params.paging;
    if (bad_token_range(paging, seq, params.q.tokens()) || bad_length(paging, seq) || paging.new_tokens(seq) == 0)
      return 0;
    const Jobs jobs(params, splits.shape, seq);
    return jobs.splits_keys() ? jobs.count() * jobs.tiles_each() : 0;
  }

  KVSTORE_DEVICE bool bad_sequence(int64_t seq, Share share) const {
    if (!params.reads_list(seq)) return bad_scoring(params, seq, share) || bad_visible_blocks(params, seq, share);
    const bool bad_keys = bad_lists(params, seq, share.first / kCheckThreads);
    return bad_keys || bad_scoring(params, seq, share) || bad_kept_blocks(params.paging, seq, share);
  }
};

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
      if (jobs.splits_keys() && merge_parts(jobs, slice, begin, end)) {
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
  KVSTORE_DEVICE bool merge_parts(const Jobs& jobs, int slice, int begin, int end) const {
    const Splits& splits = launch_.splits;
    const Jobs::Place place = jobs.place_of(token_, head_);
    const int64_t each = splits.worker_tiles(params_.paging.batch());
    const int64_t tiles = jobs.tiles_each();
    const int64_t start = splits.first_tiles[jobs.sequence.index] + (place.first_job + slice) * tiles;
    const int64_t first = start / each;
    const int64_t last = (start + tiles - 1) / each;
    if (first == last) return false;
    const auto row_of = [&](int64_t worker) {
      return splits.first_partial_row(worker, start > worker * each) + place.row;
    };
    SoftmaxState state;
    for (int64_t worker = first + lane_index(); worker <= last; worker += kLanes)
      state.merge(splits.states[row_of(worker)]);
    state = join_lanes(state, [](SoftmaxState a, SoftmaxState b) { return merged(a, b); });
    const float factor = finish_row(params_, token_, head_, state, slice == 0 && lane_index() == 0);
    sync_warp();
    for (int base = 0; base < end - begin; base += 4 * kLanes) {
      const int channel = lesser(base + 4 * lane_index(), end - begin - 4);  // spare lanes repeat the last four
      FourFloats total{};
      for (int64_t batch = first; batch <= last; batch += kLanes) {
        const float own = state.weight_of(splits.states[row_of(lesser(batch + lane_index(), last))]);
        const auto count = static_cast<int>(lesser<int64_t>(kLanes, last + 1 - batch));
#pragma unroll 4
        for (int i = 0; i < count; ++i) {
          const float weight = shuffle(own, i);
          const auto part = load<FourFloats>(splits.totals + row_of(batch + i) * splits.shape.slice_channels + channel);
#pragma unroll
          for (int c = 0; c < 4; ++c) total.x[c] = fmaf(weight, part.x[c], total.x[c]);
        }
      }
      for (int c = 0; c < 4 && channel == base + 4 * lane_index(); ++c)
        totals_[begin + channel + c] = total.x[c] * factor;
    }
    sync_warp();
    return true;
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
  if (ran && launch.rotated_totals == nullptr && !Jobs(params, launch.splits.shape, seq).splits_keys()) return;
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
Plan plan_jobs(const AttendLaunch& common, bool split, int64_t wanted_rows) {
  const AttendParams& params = common.params;
  const bool float32 = needs_float32(params);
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

/// As many workers as the GPU holds at once, unless the tensors' shapes show that there is too little to share.
Splits plan_splits(const Plan& plan) {
  const AttendParams& params = plan.launch.params;
  const JobShape shape = plan.launch.shape;
  const int resident = greater(occupancy(plan.kernel.entry, plan.warps * kLanes, plan.shared_bytes), 1);
  const int64_t keys = greater(params.paging.table.size[1] * params.paging.block_size, params.visible.size[2]);
  const int64_t tiles_each = keys / kTile + 1;
  const double most_tiles =
      static_cast<double>(params.q.tokens()) * params.q.heads() * shape.slices * static_cast<double>(tiles_each);
  const auto workers =
      static_cast<int>(lesser<double>(resident * Context::current().processors, most_tiles / kFewestWorkerTiles + 1));
  const int64_t rows = int64_t{2} * workers * shape.rows;
  return {shape, workers, workspace<int64_t>(params.paging.batch() + 1), workspace<SoftmaxState>(rows),
          workspace<float>(rows * shape.slice_channels)};
}

}  // namespace

void attend(const AttendParams& params) {
  constexpr int kPrefillRows = 128;  // more share each tile; fewer leave room for a second thread block
  ops::require(!params.prefill.ends, "prefill_mass has no CUDA kernel");
  ops::require(!params.scoring.exact.tokens, "exact_tokens has no CUDA kernel");
  require_aligned(params.k_pool, "k_pool");
  require_aligned(params.v_pool, "v_pool");
  const int64_t tokens = params.q.tokens();
  const int64_t batch = params.paging.batch();
  if (tokens == 0) return;
  AttendLaunch common;
  common.params = params;
  common.stored_channels = round_up(params.out.channels(), kGroup);
  if (is_rotated(params.v_pool.format) && !needs_float32(params)) {
    common.stored_channels = rotated_prefix(params.v_pool.layout.padded_channels(), params.out.channels());
    common.rotated_totals = workspace<float>(tokens * params.q.heads() * common.stored_channels);
  }
  // The host cannot see the counts. Their mean tells plain decoding from a few speculated tokens for each sequence.
  const int64_t mean_rows = greater<int64_t>(tokens / greater<int64_t>(batch, 1), 1) * params.group();
  Plan split = plan_jobs(common, true, params.visible || mean_rows > kMostSplitRows ? params.group() : mean_rows);
  common.splits = split.launch.splits = plan_splits(split);
  common.verdicts = split.launch.verdicts =
      check_step(AttendRule{params, common.splits}, tokens, params.visible ? kListCheckBytes : 0);
  launch(split.kernel.entry, common.splits.workers, split.warps * kLanes, split.shared_bytes, split.launch);

  const bool all_listed = params.visible && !params.use_visible;
  if (batch > 0 && tokens > 1 && tokens * params.group() > kMostSplitRows && !all_listed) {
    const Plan whole = plan_jobs(common, false, kPrefillRows);
    const JobShape shape = whole.launch.shape;
    launch(whole.kernel.entry,
           first_query_block(tokens, batch, params.group(), shape) * params.k_pool.heads * shape.slices,
           whole.warps * kLanes, whole.shared_bytes, whole.launch);
  }
  launch(finish_kernel, ceil_div<int64_t>(tokens * finishers_of_token(params.q), kFinishWarps), kFinishWarps * kLanes,
         kFinishWarps * common.stored_channels * 4, common);
}

}  // namespace kvstore::cuda

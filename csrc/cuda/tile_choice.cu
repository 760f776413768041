// Sparse prefill: which tiles of keys a tile of queries reads, by the rule of cpu/attend/tile_choice.h.
//
// A tile's log-mass is a product of the query's powers, q and q^2 / 2, with the tile's moments, its means and
// variances. Both go to the tensor cores as two bf16 terms, which keep 16 bits.
#include "cuda/passes.h"
#include "cuda/products.h"

namespace kvstore::cuda {
namespace {

constexpr int kChoiceThreads = 128;
constexpr int kWeighedRows = 16;  // of a warp at a time
constexpr int kWeighedTiles = 32;

/// Four of a tile's moments, as one lane's B fragments.
struct alignas(16) MomentTerms {
  uint16_t high[4];
  uint16_t low[4];
};

struct ChoiceLaunch {
  AttendParams params;
  Verdicts verdicts;
  TileChoice choice;
  Floats<2> lses;
  KeySpan* measured = nullptr;     // [batch]: the tiles that have moments
  MomentTerms* moments = nullptr;  // [batch, kv_heads, width, 2 * channels / 4]
  float* weights = nullptr;        // [thread blocks, warps, width]
  int64_t workers = 0;

  KVSTORE_INLINE int depth() const { return 2 * params.k_pool.layout.padded_channels(); }
  KVSTORE_INLINE int64_t jobs() const { return params.q.tokens() / kPrefillTile * params.k_pool.heads; }
};

/// A whole tile of queries of a sequence that has passed its check, and a KV head.
struct Job {
  int64_t seq = -1;  // -1: no such tile has this number
  int64_t token = 0;
  int64_t place = 0;
  int kv_head = 0;

  KVSTORE_DEVICE Job(const ChoiceLaunch& launch, int64_t index) {
    const Paging& paging = launch.params.paging;
    kv_head = static_cast<int>(index % launch.params.k_pool.heads);
    // A tile that starts within these 64 tokens holds the last of them.
    const int64_t last = (index / launch.params.k_pool.heads + 1) * kPrefillTile - 1;
    const int64_t own = launch.verdicts.step_passed() ? sequence_of(paging, last) : -1;
    if (own < 0 || !launch.verdicts.passed(own)) return;
    const int64_t end = paging.token_starts(own + 1);
    const int64_t last_place = paging.lengths(own) - (end - last);
    token = last - last_place % kPrefillTile;
    place = last_place - last_place % kPrefillTile;
    if (last_place >= 0 && token >= paging.token_starts(own) && token + kPrefillTile <= end) seq = own;
  }
};

/// The estimate knows nothing of single keys, so a tile in which a mask hides or weighs some is fixed. By a warp.
KVSTORE_DEVICE bool is_masked(const AttendParams& params, const Job& job, int tile) {
  const Scoring& scoring = params.scoring;
  if (!scoring.mask) return false;
  const int heads = scoring.mask.heads() == 1 ? 1 : params.group();
  const int rows = (scoring.mask.tokens() == 1 ? 1 : kPrefillTile) * heads;
  bool masked = false;
  for (int i = lane_index(); i < rows * kPrefillTile && !masked; i += kLanes) {
    const int row = i / kPrefillTile;
    masked = scoring.mask_term(job.token + row / heads, job.kv_head * params.group() + row % heads,
                               int64_t{tile} * kPrefillTile + i % kPrefillTile) != 0.0f;
  }
  return ballot(masked) != 0;
}

/// A thread block for each job.
__global__ void __launch_bounds__(kChoiceThreads) open_kernel(const __grid_constant__ ChoiceLaunch launch) {
  const AttendParams& params = launch.params;
  const Job job(launch, grid_index());
  KeySpan tiles;
  if (job.seq >= 0 && params.prefill.applies(job.seq) && !params.reads_list(job.seq))
    tiles = KeySpan::of(params.prefill.skippable_tiles({params.scoring, params.paging, job.seq}, job.place));
  if (thread_index() == 0 && job.kv_head == 0) launch.choice.skippable[grid_index() / params.k_pool.heads] = tiles;
  Fate* fates = launch.choice.fates + grid_index() * launch.choice.width;
  for (int tile = tiles.begin + warp_index(); tile < tiles.end; tile += warp_count()) {
    const bool masked = is_masked(params, job, tile);
    if (lane_index() == 0) fates[tile - tiles.begin] = masked ? Fate::kFixed : Fate::kOpen;
  }
}

/// A thread block for each sequence finds the tiles that any of its queries may skip.
__global__ void __launch_bounds__(kChoiceThreads) span_kernel(const __grid_constant__ ChoiceLaunch launch) {
  const Paging& paging = launch.params.paging;
  const int64_t seq = grid_index();
  const auto hull = [](KeySpan a, KeySpan b) {
    return a.end == 0 ? b : b.end == 0 ? a : KeySpan{lesser(a.begin, b.begin), greater(a.end, b.end)};
  };
  KeySpan tiles;
  if (launch.verdicts.passed(seq)) {
    const int64_t end = paging.token_starts(seq + 1) / kPrefillTile;
    for (int64_t index = paging.token_starts(seq) / kPrefillTile + thread_index(); index < end; index += thread_count())
      tiles = hull(tiles, launch.choice.skippable[index]);
  }
  tiles = join_threads(tiles, hull);
  if (thread_index() == 0) launch.measured[seq] = tiles;
}

KVSTORE_DEVICE void split_terms(float x, uint16_t& high, uint16_t& low) {
  high = to_bf16(x);
  low = to_bf16(x - from_bf16(high));
}

/// A thread block for each tile of keys of each head.
__global__ void __launch_bounds__(kChoiceThreads) moment_kernel(const __grid_constant__ ChoiceLaunch launch) {
  const AttendParams& params = launch.params;
  const int64_t stream = grid_index() / launch.choice.width;
  const StoredHead keys{params.k_pool, params.paging, stream / params.k_pool.heads,
                        static_cast<int>(stream % params.k_pool.heads)};
  const int64_t tile = launch.measured[keys.seq].begin + grid_index() % launch.choice.width;
  if (tile >= launch.measured[keys.seq].end) return;
  const int channels = launch.depth() / 2;
  const int stride = float_stride(channels);
  float* rows = shared_at<float>(0);
  float* means = rows + kTile * stride;  // of the tile's first half
  float* spreads = means + stride;
  const auto put = [&](int index, float x) {
    MomentTerms& terms = launch.moments[grid_index() * (channels / 2) + index / 16 * 4 + index % 8 / 2];
    const int at = index % 16 / 8 * 2 + index % 2;
    split_terms(x, terms.high[at], terms.low[at]);
  };
  static_assert(kPrefillTile == 2 * kTile);
  for (int half = 0; half < 2; ++half) {
    decode_tile(keys, tile * kPrefillTile + half * kTile + lane_index(), kTile, Basis::kPlain, rows);
    sync_threads();
    for (int c = thread_index(); c < channels; c += thread_count()) {
      float mean = 0.0f;
      for (int row = 0; row < kTile; ++row) mean += rows[row * stride + c] * (1.0f / kTile);
      const float spread = spread_of(rows + c, stride, 0, kTile);
      if (half == 0) {
        means[c] = mean;
        spreads[c] = spread;
      } else {
        const float apart = 0.5f * (mean - means[c]);
        put(c, means[c] + apart);
        put(channels + c, (spread + spreads[c]) * (1.0f / kPrefillTile) + apart * apart);
      }
    }
    sync_threads();
  }
}

class Weigher {
 public:
  KVSTORE_DEVICE Weigher(const ChoiceLaunch& launch, const Job& job, int64_t index)
      : launch_(launch),
        params_(launch.params),
        job_(job),
        sequence_(params_.scoring, params_.paging, job.seq),
        tiles_(launch.choice.skippable[index / params_.k_pool.heads]),
        count_(tiles_.end - tiles_.begin),
        fates_(launch.choice.fates + index * launch.choice.width),
        weights_(launch.weights + grid_index() * warp_count() * launch.choice.width) {}

  /// Leaves the lightest tiles open while they hold less than `1 - mass`. All threads call it.
  KVSTORE_DEVICE void choose() const {
    const int rows = kPrefillTile * params_.group();
    float* own = weights_ + warp_index() * launch_.choice.width;
    for (int i = lane_index(); i < count_; i += kLanes) own[i] = 0.0f;
    for (int first = warp_index() * kWeighedRows; first < rows; first += warp_count() * kWeighedRows) weigh(first, own);
    sync_threads();
    for (int i = thread_index(); i < count_; i += thread_count()) {
      for (int warp = 1; warp < warp_count(); ++warp) weights_[i] += weights_[warp * launch_.choice.width + i];
      if (fates_[i] == Fate::kOpen && !is_finite(weights_[i])) fates_[i] = Fate::kChosen;  // NaN shows as when dense
    }
    const uint64_t cut = find_cut((1.0f - params_.prefill.mass) * static_cast<float>(rows));
    for (int i = thread_index(); i < count_; i += thread_count()) {
      if (fates_[i] == Fate::kOpen && order_of(i) >= cut) fates_[i] = Fate::kChosen;
    }
  }

  /// Writes the tiles that stayed open, and returns how many there are. All threads call it.
  KVSTORE_DEVICE int report(int32_t* skipped) const {
    int count = 0;
    for (int first = 0; first < count_; first += thread_count()) {
      const int i = first + thread_index();
      const bool open = i < count_ && fates_[i] == Fate::kOpen;
      const RunningSum<int> sum = running_sum(open ? 1 : 0);
      if (open && count + sum.before < params_.prefill.skipped.size[2]) skipped[count + sum.before] = tiles_.begin + i;
      count += sum.total;
    }
    return count;
  }

 private:
  KVSTORE_DEVICE int64_t token_of(int row) const { return job_.token + row / params_.group(); }
  KVSTORE_DEVICE int head_of(int row) const { return job_.kv_head * params_.group() + row % params_.group(); }
  KVSTORE_DEVICE int stride() const { return operand_stride(launch_.depth()); }
  /// The high terms of a warp's rows, then the low ones.
  KVSTORE_DEVICE uint8_t* powers() const {
    return shared_at(kExchangeBytes + warp_index() * 2 * kWeighedRows * stride());
  }

  /// Lighter tiles, and among equals earlier ones, come first.
  KVSTORE_DEVICE uint64_t order_of(int i) const { return uint64_t{bits_of(weights_[i])} * count_ + i; }

  /// The largest order below which the open tiles weigh less than `room`, a bit at a time.
  KVSTORE_DEVICE uint64_t find_cut(float room) const {
    uint64_t bit = uint64_t{1} << 30;
    for (int left = count_ - 1; left > 0; left /= 2) bit *= 2;
    uint64_t cut = 0;
    for (; bit != 0; bit /= 2) {
      float below = 0.0f;
      for (int i = thread_index(); i < count_; i += thread_count())
        below += fates_[i] == Fate::kOpen && order_of(i) < (cut | bit) ? weights_[i] : 0.0f;
      if (join_threads(below, [](float a, float b) { return a + b; }) < room) cut |= bit;
    }
    return cut;
  }

  KVSTORE_DEVICE void stage_powers(int first_row) const {
    const int channels = launch_.depth() / 2;
    sync_warp();
    for (int row = 0; row < kWeighedRows; ++row) {
      const uint8_t* source = params_.q.row(token_of(first_row + row), head_of(first_row + row));
      auto* high = reinterpret_cast<uint16_t*>(powers() + row * stride());
      uint16_t* low = high + kWeighedRows * stride() / 2;
      for (int c = lane_index(); c < channels; c += kLanes) {
        const float x = channel_of(params_.q, source, c) * params_.scoring.scale;
        split_terms(x, high[c], low[c]);
        split_terms(0.5f * x * x, high[channels + c], low[channels + c]);
      }
    }
    sync_warp();
  }

  /// The log-mass of the mean key of the tiles from the `first`th on, with the biases of its middle one.
  KVSTORE_DEVICE void estimate(const QueryRow (&rows)[2], int first, float (&out)[kWeighedTiles / 8][4]) const {
    const int steps = launch_.depth() / 16;
    const int64_t of_first = (job_.seq * params_.k_pool.heads + job_.kv_head) * launch_.choice.width + tiles_.begin -
                             launch_.measured[job_.seq].begin;
    const uint8_t* own = powers() + (lane_index() & 15) * stride() + 16 * (lane_index() >> 4);
    for (int step = 0; step < steps; ++step) {
      uint32_t high[4];
      uint32_t low[4];
      load_matrices<false>(high, own + 32 * step);
      load_matrices<false>(low, own + 32 * step + kWeighedRows * stride());
#pragma unroll
      for (int n = 0; n < kWeighedTiles / 8; ++n) {
        const int64_t tile = of_first + lesser(first + 8 * n + fragment_row(), count_ - 1);
        const auto b = load<Words<4>>(launch_.moments + (tile * steps + step) * 4 + fragment_pair());
        multiply_add<Dtype::kBf16>(out[n], low, b.x[0], b.x[1]);
        multiply_add<Dtype::kBf16>(out[n], high, b.x[2], b.x[3]);
        multiply_add<Dtype::kBf16>(out[n], high, b.x[0], b.x[1]);
      }
    }
    const bool modifies = modifies_scores(params_.scoring);
#pragma unroll
    for (int e = 0; e < kWeighedTiles / 2; ++e) {
      float& x = out[e / 4][e % 4];
      const int i = first + tile_of(e);
      if (i >= count_ || fates_[i] != Fate::kOpen) {
        x = -kInfinity;
      } else if (modifies) {
        x = modified(params_, sequence_, rows[e % 4 / 2], (tiles_.begin + i) * kPrefillTile + kPrefillTile / 2, x);
      }
    }
  }

  /// Of a lane's `e`th estimate.
  KVSTORE_DEVICE static int tile_of(int e) { return e / 4 * 8 + 2 * fragment_pair() + e % 2; }

  /// Adds the shares of kWeighedRows rows to `weights`. Estimates are made twice, which spares keeping them.
  KVSTORE_DEVICE void weigh(int first_row, float* weights) const {
    stage_powers(first_row);
    QueryRow rows[2];
    SoftmaxState mass[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 8 * half + fragment_row();
      rows[half] = QueryRow::of(sequence_, static_cast<int>(token_of(row)), head_of(row));
      for (int part = 0; part < launch_.lses.size[0] && fragment_pair() == 0; ++part) {
        const float lse = launch_.lses(part, token_of(row) * params_.q.heads() + head_of(row));
        mass[half].merge(SoftmaxState::of_lse(lse - logf(kPrefillTile)));
      }
    }
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      for (int first = 0; first < count_; first += kWeighedTiles) {
        float estimates[kWeighedTiles / 8][4] = {};
        estimate(rows, first, estimates);
#pragma unroll
        for (int e = 0; e < kWeighedTiles / 2; ++e) {
          if (pass == 0) mass[e % 4 / 2].merge({estimates[e / 4][e % 4], 1.0f});
          if (pass == 0 || e % 4 >= 2) continue;
          float share = mass[0].weight_of({estimates[e / 4][e % 4], 1.0f}) / mass[0].sum +
                        mass[1].weight_of({estimates[e / 4][e % 4 + 2], 1.0f}) / mass[1].sum;
          share = join_rows(share, [](float a, float b) { return a + b; });
          if (fragment_row() == 0 && first + tile_of(e) < count_) weights[first + tile_of(e)] += share;
        }
      }
      for (int half = 0; half < 2 && pass == 0; ++half)
        mass[half] = join_lanes<4>(mass[half], [](SoftmaxState a, SoftmaxState b) { return merged(a, b); });
    }
  }

  const ChoiceLaunch& launch_;
  const AttendParams& params_;
  const Job& job_;
  Sequence sequence_;
  KeySpan tiles_;
  int count_;
  Fate* fates_;
  float* weights_;
};

/// Thread blocks take jobs in turn, the latest and largest first.
__global__ void __launch_bounds__(kChoiceThreads) choice_kernel(const __grid_constant__ ChoiceLaunch launch) {
  const PrefillRule& rule = launch.params.prefill;
  const int64_t width = rule.skipped.size[2];
  for (int64_t index = launch.jobs() - 1 - grid_index(); index >= 0; index -= launch.workers) {
    int count = 0;
    if (launch.choice.skippable[index / launch.params.k_pool.heads].end > 0) {
      const Job job(launch, index);
      const Weigher weigher(launch, job, index);
      weigher.choose();
      count = weigher.report(rule.skipped.data + index * width);
    }
    for (int64_t i = count + thread_index(); i < width; i += thread_count()) rule.skipped.data[index * width + i] = -1;
    if (thread_index() == 0) rule.skipped_counts.data[index] = count;
  }
}

}  // namespace

TileChoice open_tiles(const AttendParams& params, const Verdicts& verdicts) {
  ChoiceLaunch open{params, verdicts, {}, {}};
  TileChoice& choice = open.choice;
  choice.width = params.paging.table.size[1] * params.paging.block_size / kPrefillTile;
  choice.skippable = workspace<KeySpan>(params.q.tokens() / kPrefillTile);
  choice.fates = workspace<Fate>(open.jobs() * choice.width);
  launch(open_kernel, open.jobs(), kChoiceThreads, 0, open);
  return choice;
}

void choose_tiles(const AttendParams& params, const Verdicts& verdicts, const TileChoice& choice, Floats<2> lses) {
  ChoiceLaunch all{params, verdicts, choice, lses};
  const int64_t tiles = params.paging.batch() * params.k_pool.heads * choice.width;
  const int warp_bytes = 2 * kWeighedRows * operand_stride(all.depth());
  const int warps =
      clamped((Context::current().shared_bytes - kExchangeBytes) / warp_bytes, 1, kChoiceThreads / kLanes);
  const int shared_bytes = kExchangeBytes + warps * warp_bytes;
  const int resident = greater(occupancy(choice_kernel, warps * kLanes, shared_bytes), 1);
  all.workers = lesser<int64_t>(all.jobs(), resident * Context::current().processors);
  all.measured = workspace<KeySpan>(params.paging.batch());
  all.moments = workspace<MomentTerms>(tiles * all.depth() / 4);
  all.weights = workspace<float>(all.workers * warps * choice.width);
  launch(span_kernel, params.paging.batch(), kChoiceThreads, kExchangeBytes, all);
  launch(moment_kernel, tiles, kChoiceThreads, (kTile + 2) * float_stride(all.depth() / 2) * 4, all);
  launch(choice_kernel, all.workers, warps * kLanes, shared_bytes, all);
}

}  // namespace kvstore::cuda

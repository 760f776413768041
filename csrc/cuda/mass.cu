// Sums each key's attention weight over a sequence's queries, in float32 and in a fixed order.
#include "cuda/float_math.h"

namespace kvstore::cuda {
namespace {

/// Keys of a thread block. More amortize staging the queries; fewer share a short sequence among more of the GPU.
constexpr int kSpanKeys = 256;

struct MassRule {
  MassParams params;

  KVSTORE_DEVICE bool bad_step() const { return bad_buckets(params.scoring); }
  KVSTORE_DEVICE bool bad_sequence(int64_t seq, Share share) const {
    return params.paging.lengths(seq) > params.mass.size[2] || bad_scoring(params, seq, share) ||
           bad_visible_blocks(params, seq, share);
  }
};

struct MassLaunch {
  MassParams params;
  Verdicts verdicts;
  SharedLayout shared;
};

/// A head's warp and a key's lane are the only thread that ever touches their sum.
KVSTORE_DEVICE void add_mass(const MassLaunch& launch, const QueryBlock& block, const VisibleKeys& keys,
                             KeyRange span) {
  const MassParams& params = launch.params;
  const FloatScorer scorer(params, launch.shared, block);
  for (int64_t first = span.begin; first < span.end; first += kTile) {
    const int key = keys.holds(first + lane_index()) ? static_cast<int>(first) + lane_index() : -1;
    if (!any_thread(key >= 0)) continue;
    scorer.score(scorer.place(key));
    sync_threads();
    const float* scores = shared_at<float>(launch.shared.exchange) + lane_index();
    for (int h = warp_index(); h < block.heads && key >= 0; h += warp_count()) {
      float sum = 0.0f;
      for (int row = (h - block.skipped + block.heads) % block.heads; row < block.rows; row += block.heads) {
        const float lse = params.lse(block.token(row), block.first_head + h);
        if (lse != -kInfinity) sum += expf(scores[row * kTile] - lse);
      }
      params.mass(block.seq, block.first_head + h, key) += sum;
    }
  }
}

__global__ void __launch_bounds__(kMostWarps* kLanes) mass_kernel(const __grid_constant__ MassLaunch launch) {
  const MassParams& params = launch.params;
  const int group = params.group();
  const int64_t spans = ceil_div<int64_t>(params.mass.size[2], kSpanKeys);
  const int64_t first = grid_index() % spans * kSpanKeys;
  const KeyRange span{first, lesser(first + kSpanKeys, params.mass.size[2])};
  const auto kv_head = static_cast<int>(grid_index() / spans % params.k_pool.heads);
  const auto seq = static_cast<int>(grid_index() / spans / params.k_pool.heads);
  const bool passed = launch.verdicts.passed(seq);
  for (int h = warp_index(); h < group; h += warp_count()) {
    for (int64_t key = span.begin + lane_index(); key < span.end; key += kLanes)
      params.mass(seq, kv_head * group + h, key) = passed ? 0.0f : kNan;
  }
  if (!passed) return;
  const Sequence sequence(params.scoring, params.paging, seq);
  const VisibleKeys keys = sequence.keys_to_read(sequence.first_new_key(), sequence.length - 1);
  if (keys.sinks.overlap(span).size() + keys.recent.overlap(span).size() == 0) return;
  const int64_t rows = sequence.new_tokens * group;
  const int each = warp_count() * kFloatRows;
  for (int64_t row = 0; row < rows; row += each) {
    const QueryBlock block{seq,
                           kv_head,
                           static_cast<int>(sequence.first_token + row / group),
                           kv_head * group,
                           group,
                           static_cast<int>(row % group),
                           static_cast<int>(lesser<int64_t>(each, rows - row))};
    add_mass(launch, block, keys, span);
  }
}

}  // namespace

void mass(const MassParams& params) {
  require_aligned(params.k_pool, "k_pool");
  MassLaunch mass{params, check_step(MassRule{params}, params.q.tokens()), {}};
  int warps = kMostWarps;
  while (lay_out_floats(params.k_pool, nullptr, warps, mass.shared) > Context::current().shared_bytes && warps > 1)
    warps /= 2;
  const int64_t spans = ceil_div<int64_t>(params.mass.size[2], kSpanKeys);
  launch(mass_kernel, params.paging.batch() * params.k_pool.heads * spans, warps * kLanes,
         lay_out_floats(params.k_pool, nullptr, warps, mass.shared), mass);
}

}  // namespace kvstore::cuda

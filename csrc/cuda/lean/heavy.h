// `refine`: a worker hides its heavy keys from the main pools' tiles, and then reads their originals as a list.
//
// A warp has too few tiles to know what the others hold. So a worker starts with the scores of a few *probes*, tiles
// from all over the sequence. The first and the latest count as they are. The lightest of the others stands for each
// tile between, which errs low, and so toward more heavy keys. Masses are kept as logarithms, like scores.
#pragma once

#include "cuda/lean/scores.h"
#include "cuda/passes.h"

namespace kvstore::cuda::lean {

/// Once a warp's list is half full, the mass of that half counts this much more for each further key. So keys that
/// merely keep coming leave room for far heavier ones.
constexpr float kCrowding = 0.75f;

/// By value, for the functions that stay out of the loop.
template <int kSets>
struct RoughTile {
  Scores<kSets> scores;
  SoftmaxState light[kSets];  // this lane's part of what the warp has folded in
};

KVSTORE_DEVICE HeavyKeys& heavy_keys(const Part& part) { return *shared_at<HeavyKeys>(part.heavy_keys); }

/// At least one is finite.
KVSTORE_DEVICE float log_of_sum(float a, float b) {
  return fmaxf(a, b) + logf(1.0f + fast_exp2(-magnitude(a - b) * kLog2E));
}

KVSTORE_DEVICE float log_of_lanes(SoftmaxState own) {
  const float mass = own.max + logf(join_rows(own.sum, [](float a, float b) { return a + b; }));
  return is_finite(mass) ? mass : kNoScore;
}

/// Leaves each row's mass in a probe, whether the row reads those keys from the main pools or not.
template <int kSets>
KVSTORE_COLD void weigh_probe(const Part& part, int probe, int first_key, RoughTile<kSets> tile) {
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    const int row = kSetRows * set + fragment_pair();
    const uint32_t seen = own_keys(board().rules[row].seen_bits(first_key));
    float* own = tile.scores[set];
    SoftmaxState state{kNoScore, 0.0f};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((seen & (1u << (16 * (i / 2) + i % 2))) == 0) own[i] = -kInfinity;
      state.max = fmaxf(state.max, own[i]);
    }
    state.max = join_rows(state.max, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int i = 0; i < 4; ++i) state.sum += fast_exp2((own[i] - state.max) * kLog2E);
    const float mass = log_of_lanes(state);
    if (fragment_row() == 0) heavy_keys(part).probes[probe][row] = mass;
  }
}

/// Starts this warp's list, once every probe has been weighed. All threads call it.
KVSTORE_COLD void start_heavy_list(const Launch& launch, const Part& part) {
  HeavyKeys& heavy = heavy_keys(part);
  HeavyKeys::OfWarp& own = heavy.warps[warp_index()];
  own.keys[lane_index()] = -1;
  sync_threads();
  if (const int row = lane_index(); row < launch.rows) {
    const int tiles = board().task.seen().tiles();
    float mass = heavy.probes[kEndProbes][row];
    for (int probe = kEndProbes + 1; probe < kProbes; ++probe) mass = fminf(mass, heavy.probes[probe][row]);
    mass = tiles > kEndProbes ? mass + logf(static_cast<float>(tiles - kEndProbes)) : kNoScore;
    for (int probe = 0; probe < lesser(tiles, int{kEndProbes}); ++probe)
      mass = log_of_sum(mass, heavy.probes[probe][row]);
    own.probed[row] = row < board().task.queries.rows ? mass : -kNoScore;
    own.listed[row] = kNoScore;
    own.bars[row] = own.probed[row] + launch.log_share;
  }
  sync_warp();
}

/// Whether any key of the tile may be heavy.
template <int kSets>
KVSTORE_DEVICE bool passes_a_bar(const Part& part, const Scores<kSets>& scores) {
  const float* bars = heavy_keys(part).warps[warp_index()].bars + fragment_pair();
  bool passes = false;
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    const float* own = scores[set];
    passes |= fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3])) > bars[kSetRows * set];
  }
  return ballot(passes) != 0;
}

/// Puts the tile's heavy keys on the warp's list, the heaviest first. Returns them, a bit for each key of the tile.
template <int kSets>
KVSTORE_COLD uint32_t list_heavy_keys(const Launch& launch, const Part& part, int first_key, RoughTile<kSets> tile) {
  HeavyKeys::OfWarp& own = heavy_keys(part).warps[warp_index()];
  int count = count_bits(ballot(own.keys[lane_index()] >= 0));
  float light[kSets];
  float listed[kSets];
  float bars[kSets];
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    const int row = kSetRows * set + fragment_pair();
    // The worker's warps take tiles in turn, so each of them has met about as much.
    light[set] = log_of_sum(own.probed[row], log_of_lanes(tile.light[set]) + logf(static_cast<float>(part.warps)));
    listed[set] = own.listed[row];
  }
  sync_warp();
  uint32_t taken = 0;
#pragma unroll 1
  for (;; ++count) {
    const float crowding = kCrowding * static_cast<float>(greater(count - kLanes / 2, 0));
    float excess = 0.0f;
    int best = 0;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      bars[set] = count == kLanes ? kInfinity : launch.log_share + log_of_sum(light[set], listed[set] + crowding);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = 16 * (i / 2) + 2 * fragment_row() + i % 2;
        if (const float over = tile.scores[set][i] - bars[set]; over > excess && ((taken >> key) & 1) == 0) {
          excess = over;
          best = key;
        }
      }
    }
    const float most = largest_of_lanes(excess);
    if (most == 0.0f) break;
    const int key = shuffle(best, lowest_bit(ballot(excess == most)));
    taken |= 1u << key;
    if (lane_index() == 0) own.keys[count] = first_key + key;
    if (count >= kLanes / 2) continue;
#pragma unroll
    for (int set = 0; set < kSets; ++set) {
      const float* four = tile.scores[set];
      const float score = key < 16 ? (key % 2 == 0 ? four[0] : four[1]) : (key % 2 == 0 ? four[2] : four[3]);
      listed[set] = log_of_sum(listed[set], shuffle(score, 4 * (key % 16 / 2) + fragment_pair()));
    }
  }
#pragma unroll
  for (int set = 0; set < kSets; ++set) {
    if (fragment_row() != 0) continue;
    own.listed[kSetRows * set + fragment_pair()] = listed[set];
    own.bars[kSetRows * set + fragment_pair()] = bars[set];
  }
  sync_warp();
  return taken;
}

/// Joins the warps' lists, and makes that the task's keys. Its results go to the same rows. All threads call it.
KVSTORE_COLD void post_heavy_task(const Part& part) {
  HeavyKeys& heavy = heavy_keys(part);
  int before = 0;
  int total = 0;
  for (int warp = 0; warp < warp_count(); ++warp) {
    if (warp == warp_index()) before = total;
    total += count_bits(ballot(heavy.warps[warp].keys[lane_index()] >= 0));
  }
  if (const int key = heavy.warps[warp_index()].keys[lane_index()]; key >= 0) heavy.joined[before + lane_index()] = key;
  if (thread_index() == 0) {
    Task& task = board().task;
    const KeySpan all{0, INT32_MAX};
    if (total == 0) heavy.joined[0] = -1;
    task.keys = {{}, {0, greater(total, 1)}, heavy.joined, 1, {}, all};
    task.first_tile = 0;
    task.end_tile = ceil_div(total, int{kTile});
    task.recent = all;
    task.clear = {};
  }
  sync_threads();
}

/// As `settle_edge`, for a tile of that list. A key that is heavy for one of a job's tokens may be hidden from another.
KVSTORE_COLD uint32_t settle_heavy(int sets, int tile) {
  const int key = board().task.keys.key(tile);
  uint32_t seen = 0;
  for (int row = 0; row < kSetRows * sets; ++row) {
    const RowRule& rule = board().rules[row];
    const uint32_t bits = ballot(rule.main.holds(key) && (rule.sinks.holds(key) || rule.recent.holds(key)));
    if (row % kSetRows == fragment_pair()) seen |= own_keys(bits) << (2 * (row / kSetRows));
  }
  return seen;
}

}  // namespace kvstore::cuda::lean

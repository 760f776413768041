// A plain step's selection in four launches: start, scan, rank and gather; `compensate` adds a fifth. Each starts in
// turn: on an H100, starting them early was up to a quarter slower.
#include "cuda/select/plain.h"

namespace kvstore::cuda::plain {
namespace {

/// A turn is a byte. The first is that of the keys which are taken without a score.
constexpr int kPlainTurns = 256;
constexpr uint32_t kNever = kPlainTurns - 1;
constexpr int kOwnBins = kHeads * kBins / kThreads;
constexpr int kOwnKeys = 16;  // of a thread that writes the list, at a time

/// Safe for a sequence that fails its check.
KVSTORE_DEVICE Query query_of(const SelectParams& params, int64_t token) {
  const Paging& paging = params.paging;
  const int64_t seq = sequence_of(paging, token);
  if (seq < 0 || params.mode(token) == SelectMode::kSkip) return {static_cast<int>(seq), 0, 1, {}};
  const int64_t limit = greater<int64_t>(paging.lengths(seq) - (paging.token_starts(seq + 1) - token) + 1, 0);
  const int64_t budget = params.budget_at(limit - 1);
  const int64_t local = lesser(params.local_tokens, budget);
  const KeyRange open{lesser(params.sink_tokens, budget - local), limit - local};
  return {static_cast<int>(seq), static_cast<int>(limit), static_cast<int>(budget),
          limit > budget ? KeySpan::of(open) : KeySpan{}};
}

/// A thread block for each job clears its counts. The others check the step.
__global__ void __launch_bounds__(kThreads) start_kernel(const __grid_constant__ Launch launch) {
  const SelectParams& params = launch.rule.params;
  const auto job = static_cast<int>(grid_index());
  if (job >= launch.jobs()) return check_item(launch.rule, params.q.tokens(), launch.verdicts, job - launch.jobs(), 1);
  for (int i = 4 * thread_index(); i < kHeads * kBins; i += 4 * kThreads)
    store(launch.bin_counts + int64_t{job} * kHeads * kBins + i, Words<4>{});
  if (job < launch.tokens && thread_index() == 0) launch.queries[job] = query_of(params, launch.first_token + job);
}

/// The turns at which a head asks for the keys of a bin. They are spread by position, later keys first, or a head with
/// many equal scores would take the whole budget in one turn.
struct alignas(4) BinTurns {
  uint16_t first;
  uint16_t width;

  /// `later` is the share of the open keys that follow this one, in 65,536ths.
  KVSTORE_DEVICE uint32_t of(uint32_t later) const {
    return greater<uint32_t>(first, lesser(first + (width * later >> 16), kNever - 1));
  }
};

struct RankMemory {
  uint8_t exchange[kExchangeBytes];
  uint32_t counts[kPlainTurns];
  BinTurns turns[kHeads * kBins];
  SoftmaxState masses[2][kThreads / kLanes];  // each warp's part of its head's: of taken keys, and of open ones
};

KVSTORE_DEVICE BinEdges edges_of(int bin) {
  const auto edge = [](int at) {
    const int ordered = clamped(at << 5, 0x0400, 0xfbff);  // the finite numbers
    return widen_f16(static_cast<uint16_t>(ordered >= 0x8000 ? ordered ^ 0x8000 : ~ordered));
  };
  return {edge(bin), edge(bin + 1)};
}

/// Returns the `merit_offset` of this thread's head, whose bins from `first_bin` on have these counts. All threads call
/// it.
KVSTORE_DEVICE float weigh_head(const Launch& launch, const Split& split, int first_bin,
                                const Words<4> (&counts)[kOwnBins / 4]) {
  constexpr int kHeadThreads = kThreads / kHeads;
  const int head = thread_index() / kHeadThreads;
  const int64_t row = split.job * kHeads + head;
  const float origin = launch.origins[row];
  SoftmaxState own[2];
  for (int i = thread_index() % kHeadThreads; i < split.query.taken(); i += kHeadThreads)
    own[0].merge({launch.taken_scores[row * launch.most_taken + i], 1.0f});
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) {
    if (counts[i / 4].x[i % 4] != 0) own[1].max = edges_of(first_bin + i).mass(1).max;
  }
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) {
    const SoftmaxState mass = edges_of(first_bin + i).mass(counts[i / 4].x[i % 4]);
    if (mass.sum != 0.0f) own[1].sum = fmaf(mass.sum, fast_exp2((mass.max - own[1].max) * kLog2E), own[1].sum);
  }
  auto& masses = shared_at<RankMemory>(0)->masses;
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    const float max = largest_of_lanes(own[kind].max);
    const float sum = sum_of_lanes(own[kind].sum * SoftmaxState{max, 0.0f}.weight_of(own[kind]));
    if (lane_index() == 0) masses[kind][warp_index()] = {max, sum};
    own[kind] = {};
  }
  sync_threads();
#pragma unroll
  for (int warp = 0; warp < kHeadThreads / kLanes; ++warp) {
    for (int kind = 0; kind < 2; ++kind) own[kind].merge(masses[kind][head * kHeadThreads / kLanes + warp]);
  }
  return merit_offset(own[0], own[1], origin);
}

/// All threads call it.
KVSTORE_DEVICE void rank_bins(const Launch& launch, const Split& split, BinTurns* turns) {
  const uint32_t* bin_counts = launch.bin_counts + split.job * kHeads * kBins;
  const int room = split.query.room();
  Words<4> own[kOwnBins / 4];
  int held = 0;
#pragma unroll
  for (int i = 0; i < kOwnBins / 4; ++i) {
    own[i] = load<Words<4>>(bin_counts + kOwnBins * thread_index() + 4 * i);
    for (const uint32_t count : own[i].x) held += static_cast<int>(count);
  }
  const RunningSum<int64_t> sum = running_sum<int64_t>(held);
  const int head = kOwnBins * thread_index() / kBins;
  auto better = static_cast<int>(sum.total / kHeads * (head + 1) - sum.before);  // every head counted the same keys
  const float turns_a_rank = (kNever - 1.0f) / static_cast<float>(greater(room, 1));
  const int first_bin = kOwnBins * thread_index() % kBins;
  const bool by_merit = launch.rule.params.floors && launch.rule.params.group() > 1;
  float offset = 0.0f;
  MeritRange range;
  if (by_merit) {
    offset = weigh_head(launch, split, first_bin, own);
    int above = better;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
      above -= static_cast<int>(own[i / 4].x[i % 4]);
      range.note(edges_of(first_bin + i), offset, above, own[i / 4].x[i % 4], room, kHeads);
    }
    range = join_threads(range, [](MeritRange a, MeritRange b) { return MeritRange::join(a, b); });
  }
#pragma unroll
  for (int i = 0; i < kOwnBins; ++i) {
    const uint32_t count = own[i / 4].x[i % 4];
    better -= static_cast<int>(count);
    float first = 1.0f + static_cast<float>(better) * turns_a_rank;
    float width = static_cast<float>(count) * turns_a_rank;
    if (by_merit) {
      const BinEdges edges = edges_of(first_bin + i);
      first = fmaxf(range.turn_of(edges.high + offset, kNever - 1), 1.0f);
      width = fmaxf(range.turn_of(edges.low + offset, kNever - 1) - first, 0.0f);
    }
    first = better < room ? fminf(first, kNever - 1) : kNever;
    width = fminf(width, UINT16_MAX);
    turns[kOwnBins * thread_index() + i] = {static_cast<uint16_t>(first), static_cast<uint16_t>(width)};
  }
}

__global__ void __launch_bounds__(kThreads) rank_kernel(const __grid_constant__ Launch launch) {
  const Split split(launch);
  const KeySpan open = split.query.open;
  const bool has_scores = split.has_scores();
  auto& memory = *shared_at<RankMemory>(0);
  if (thread_index() < kPlainTurns) memory.counts[thread_index()] = 0;
  if (has_scores) rank_bins(launch, split, memory.turns);
  sync_threads();
  const float share_a_key = UINT16_MAX / static_cast<float>(greater(open.end, 1));
  const int64_t row = split.job * launch.quads;
#pragma unroll 4
  for (int quad = kTile / 4 * split.begin + thread_index(); quad < kTile / 4 * split.end; quad += kThreads) {
    Words<4> bins[2] = {};
    for (int i = 0; i < 2 && has_scores; ++i) bins[i] = load<Words<4>>(launch.bins + (row + quad) * kHeads + 2 * i);
    const auto later = static_cast<uint32_t>(static_cast<float>(greater(open.end - 4 * quad, 0)) * share_a_key);
    uint32_t turns = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t turn = kNever;
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        const uint32_t bin = (bins[head / 2].x[head % 2 * 2 + j / 2] >> (16 * (j % 2))) & 0xffff;
        turn = lesser(turn, load<BinTurns>(memory.turns + head * kBins + bin).of(later));
      }
      const int key = 4 * quad + j;
      turn = key >= split.query.limit ? kNever : open.holds(key) ? turn : 0;
      if (turn != kNever) atomic_add(memory.counts + turn, 1);
      turns |= turn << (8 * j);
    }
    launch.turns[row + quad] = turns;
  }
  sync_threads();
  if (thread_index() < kPlainTurns)
    launch.turn_counts[(split.job * launch.splits + split.index) * kPlainTurns + thread_index()] =
        memory.counts[thread_index()];
}

/// All threads call it, the first ones each for a turn.
KVSTORE_DEVICE Cut find_cut(const Launch& launch, const Split& split) {
  const uint32_t* counts = launch.turn_counts + split.job * launch.splits * kPlainTurns + thread_index();
  int count = 0;
  int earlier = 0;
#pragma unroll 8
  for (int other = 0; other < (thread_index() < kPlainTurns ? launch.splits : 0); ++other) {
    const auto each = static_cast<int>(counts[other * kPlainTurns]);
    count += each;
    earlier += other < split.index ? each : 0;
  }
  const int64_t before = running_sum(int64_t{earlier} << 32 | count).before;
  const auto sooner = static_cast<int>(before);
  const auto place = static_cast<int>(before >> 32);
  const int budget = split.query.budget;
  Cut& cut = *shared_at<Cut>(kExchangeBytes);
  if (sooner < budget && sooner + count >= budget) {
    const int excess = sooner + count - budget;
    cut = {thread_index(), greater(excess - earlier, 0), place + greater(earlier - excess, 0), budget};
  } else if (sooner < budget && thread_index() == kNever) {
    cut = {kNever, 0, place, sooner};
  }
  sync_threads();
  return cut;
}

__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ Launch launch) {
  const Split split(launch);
  const View<int32_t, 3>& chosen = launch.rule.params.chosen;
  int32_t* out = &chosen(launch.first_token + split.token, split.kv_head, 0);
  Cut cut = split.refused ? Cut{} : find_cut(launch, split);
  const int end = kTile / kOwnKeys * split.end;
  for (int base = kTile / kOwnKeys * split.begin; base < end; base += kThreads) {
    const int index = base + thread_index();
    uint32_t sure = 0;
    uint32_t tied = 0;
    if (index < end) {
      const auto turns = load<Words<4>>(launch.turns + split.job * launch.quads + 4 * index);
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const auto turn = static_cast<int>((turns.x[i / 4] >> (8 * (i % 4))) & 0xff);
        sure |= turn < cut.last_turn ? 1u << i : 0;
        tied |= turn == cut.last_turn && turn != kNever ? 1u << i : 0;
      }
    }
    cut.write(sure, tied, int64_t{kOwnKeys} * index, out);
  }
  for (int64_t at = cut.size + split.index * kThreads + thread_index(); at < chosen.size[2];
       at += launch.splits * kThreads)
    out[at] = split.refused ? kRefused : -1;
}

/// A thread block for each query head.
__global__ void __launch_bounds__(kThreads) floor_kernel(const __grid_constant__ Launch launch) {
  const SelectParams& params = launch.rule.params;
  const int head = static_cast<int>(grid_index()) % params.q.heads();
  const int index = static_cast<int>(grid_index()) / params.q.heads();
  const int64_t token = launch.first_token + index;
  const Query query = launch.queries[index];
  const KeySpan open = query.seq >= 0 && launch.verdicts.passed(query.seq) ? query.open : KeySpan{};
  if (thread_index() == 0 && head == 0) params.floors.set_range(token, {open.begin, open.end});
  if (thread_index() == 0 && open.end == 0) params.floors.spread(token, head, {}, 0);
  if (open.end == 0) return;
  const int kv_head = head / params.group();
  const int64_t job = int64_t{index} * params.k_pool.heads + kv_head;
  const int64_t row = job * kHeads + head % params.group();
  const Words<2>* bins = launch.bins + job * launch.quads * kHeads + head % params.group();
  const auto bin_of_key = [&](int key) {
    return open.holds(key) ? reinterpret_cast<const uint16_t*>(bins + key / 4 * kHeads)[key % 4] : -1;
  };
  spread_skipped<kBins, kThreads>(
      params, token, head, &params.chosen(token, kv_head, 0), launch.bin_counts + row * kBins, launch.origins[row],
      [](int bin) { return edges_of(bin); }, bin_of_key, [&](int key) { return open.holds(key); });
}

bool covers(const SelectParams& params) {
  const Scoring& scoring = params.scoring;
  const View<uint8_t, 3>& sketches = params.summaries.bytes;
  const bool has_option = modifies_scores(scoring) || scoring.lookahead != 0 || scoring.window > 0 ||
                          scoring.first_keys || params.paging.released || params.has_top_p() || params.reused ||
                          params.retrieved_only || (params.preselect > 0 && params.importance);
  const auto offsets = reinterpret_cast<intptr_t>(sketches.data) | sketches.stride[0] | sketches.stride[1];
  const int64_t span_bytes = sketches.size[0] * sketches.stride[0] + sketches.size[1] * sketches.stride[1];
  return !has_option && params.summaries.selector == Selector::kSketch && params.k_pool.channels == kChannels &&
         params.group() <= kHeads && params.chosen.size[1] == params.k_pool.heads && offsets % 16 == 0 &&
         span_bytes / 16 < INT32_MAX && params.paging.table.size[1] * params.paging.block_size < INT32_MAX / 2;
}

}  // namespace

bool select(const SelectParams& params) {
  if (!covers(params)) return false;
  const int64_t tokens = params.q.tokens();
  const int64_t batch = params.paging.batch();
  const int kv_heads = params.k_pool.heads;
  Launch all{{params}, {workspace<uint64_t>(batch + 1), batch}};
  all.quads = params.paging.table.size[1] * params.paging.block_size / 4;
  const int64_t job_bytes = all.quads * (8 * kHeads + 4) + 4 * kHeads * kBins;
  const int64_t each = clamped<int64_t>(kSelectWorkspaceBytes / (kv_heads * job_bytes), 1, tokens);
  const int64_t jobs = each * kv_heads;
  const int64_t most_splits = lesser(ceil_div<int64_t>(4 * all.quads, kRunTiles * kTile), kMostSpans);
  all.splits = static_cast<int>(clamped<int64_t>(Context::current().processors / jobs, 1, most_splits));
  all.queries = workspace<Query>(each);
  all.bins = workspace<Words<2>>(jobs * all.quads * kHeads);
  all.bin_counts = workspace<uint32_t>(jobs * kHeads * kBins);
  all.turns = workspace<uint32_t>(jobs * all.quads);
  all.turn_counts = workspace<uint32_t>(jobs * all.splits * kPlainTurns);
  if (params.floors) {
    all.most_taken = lesser(params.sink_tokens + params.local_tokens, params.chosen.size[2]);
    all.origins = workspace<float>(jobs * kHeads);
    all.taken_scores = workspace<float>(jobs * kHeads * all.most_taken);
  }
  for (; all.first_token < tokens; all.first_token += each) {
    all.tokens = static_cast<int>(lesser(each, tokens - all.first_token));
    launch(start_kernel, all.jobs() + (all.first_token == 0 ? batch + 1 : 0), kThreads, kExchangeBytes, all);
    scan(all);
    launch(rank_kernel, all.jobs() * all.splits, kThreads, sizeof(RankMemory), all);
    launch(gather_kernel, all.jobs() * all.splits, kThreads, kExchangeBytes + sizeof(Cut), all);
    if (params.floors)
      launch(floor_kernel, int64_t{all.tokens} * params.q.heads(), kThreads, kExchangeBytes + 4 * kBins, all);
  }
  return true;
}

}  // namespace kvstore::cuda::plain

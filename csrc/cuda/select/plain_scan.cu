// Scores a plain step's sketches. Lane `4g + t` serves head `t`, and keys `4g` to `4g + 3` of each tile.
#include "cuda/select/plain.h"

namespace kvstore::cuda::plain {
namespace {

constexpr int kScalesAt = SketchLayout{kChannels}.scales();
constexpr int kSignsAt = SketchLayout{kChannels}.signs();
constexpr float kLargestWhole = 127 * 256;
constexpr float kLowestHalf = -65504.0f;

struct ScanMemory {
  uint32_t counts[kHeads][kBins + 8];  // the padding keeps equal bins of two heads in different banks
  float wholes[kHeads][kChannels];     // rotated queries, as whole numbers below 2^15
  FourFloats exact[kChannels];         // queries times the scale, in the basis that keys are stored in
  float steps[kHeads];                 // from products with `wholes` to scores
  float origins[kHeads];               // such a product
};

KVSTORE_DEVICE ScanMemory& memory() { return *shared_at<ScanMemory>(0); }

/// Two scores' bins, which rise with them and are finest near 0. NaN gets the lowest.
KVSTORE_DEVICE uint32_t bins_of(float low, float high) {
  const uint32_t pair = pack_pair<Dtype::kF16>(fmaxf(low, kLowestHalf), fmaxf(high, kLowestHalf));
  return ((pair ^ (permute(pair, 0, 0xbb99) | 0x80008000u)) >> 5) & 0x07ff07ffu;
}

/// Where a tile's sketch lies, in units of 16 bytes, so that lanes can exchange it in one word.
KVSTORE_DEVICE uint32_t place_of(const SelectParams& params, const Split& split, int tile) {
  const int shift = params.paging.block_shift - 5;
  const auto block = static_cast<uint32_t>(params.paging.table(split.query.seq, tile >> shift));
  const int64_t* strides = params.summaries.bytes.stride;
  return block * static_cast<uint32_t>(strides[0] >> 4) + split.kv_head * static_cast<uint32_t>(strides[1] >> 4) +
         (tile & ((1 << shift) - 1)) * (kSketchBytes / 16);
}

KVSTORE_DEVICE const uint8_t* sketch_at(const SelectParams& params, uint32_t place) {
  return params.summaries.bytes.data + 16 * uint64_t{place};
}

/// By a warp. Scores are counted from that of the middle tile's centre, which removes large offsets.
KVSTORE_DEVICE void stage_head(const Launch& launch, const Split& split, int head) {
  const SelectParams& params = launch.rule.params;
  const uint8_t* source =
      params.q.row(launch.first_token + split.token, split.kv_head * params.group() + lesser(head, params.group() - 1));
  const uint8_t* centre =
      sketch_at(params, place_of(params, split, split.query.limit / kTile / 2)) + kSummaryCountBytes;
  float* x = memory().wholes[head];
  float centres[kChannels / kLanes];
  float unrotated[kChannels / kLanes];
#pragma unroll
  for (int i = 0; i < kChannels / kLanes; ++i) {
    const int c = i * kLanes + lane_index();
    centres[i] = widen_f16(load<uint16_t>(centre + 2 * c));
    x[c] = unrotated[i] = channel_of(params.q, source, c);
  }
  rotate_row(x, kChannels);
  const float step = greater(largest_of_row(x, kChannels), 1e-30f) / kLargestWhole;
  float origin = 0.0f;
#pragma unroll
  for (int i = 0; i < kChannels / kLanes; ++i) {
    const int c = i * kLanes + lane_index();
    memory().exact[c].x[head] = (is_rotated(params.k_pool.format) ? x[c] : unrotated[i]) * params.scoring.scale;
    x[c] = rintf(fminf(fmaxf(x[c] / step, -kLargestWhole), kLargestWhole));
    origin = fmaf(x[c], centres[i], origin);
  }
  origin = sum_of_lanes(origin);
  if (lane_index() != 0) return;
  memory().steps[head] = step * params.scoring.scale;
  memory().origins[head] = is_finite(origin) && split.query.limit >= kTile ? origin : 0.0f;
}

/// The small side of the products. Column `2t` is head `t`'s high term, and the next its low one.
struct Operands {
  uint32_t for_signs[8] = {};
  uint32_t for_centres[16];
  float total = 0.0f;  // of head `t`'s channels, as the signs meet them
  float twice;         // it and `total` are times the factor of the keys' scales

  KVSTORE_DEVICE explicit Operands(float scale_factor) : twice(2.0f * scale_factor) {
    const int t = fragment_pair();
    const float* row = memory().wholes[fragment_row() / 2];
    const auto term = [](float whole) {
      const auto x = static_cast<int>(whole);
      const int high = (x + 128) >> 8;
      return fragment_row() % 2 == 0 ? high : x - 256 * high;
    };
    // A sign stays in its place in its byte, worth 2^bit, and the query's channel is divided by as much.
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int bit = i % 8;
      const float x = rintf(row[8 * (4 * (i / 8) + t) + bit] * (1.0f / static_cast<float>(1 << bit)));
      for_signs[bit] |= (term(x) & 0xffu) << (8 * (i / 8));
      total = fmaf(x, static_cast<float>(1 << bit), total);
    }
    total = scale_factor * shuffle(sum_of_lanes<4>(total), 8 * t);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* pair = row + 32 * (i / 4) + 8 * t + 2 * (i % 4);
      for_centres[i] = pack_pair<Dtype::kF16>(static_cast<float>(term(pair[0])), static_cast<float>(term(pair[1])));
    }
  }

  /// Adds the products with the centres of a run's sketches `g` and `g + 8`.
  KVSTORE_DEVICE void score_centres(const uint8_t* upper, const uint8_t* lower, float (&products)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = kSummaryCountBytes + 64 * i + 16 * fragment_pair();
      const auto a = load<Words<4>>(upper + at);
      const auto b = load<Words<4>>(lower + at);
      const uint32_t* own = for_centres + 4 * i;
      multiply_add<Dtype::kF16>(products, {a.x[0], b.x[0], a.x[1], b.x[1]}, own[0], own[1]);
      multiply_add<Dtype::kF16>(products, {a.x[2], b.x[2], a.x[3], b.x[3]}, own[2], own[3]);
    }
  }

  /// The bins of keys `4g + 2m` and the next, whose `scales` are a pair.
  KVSTORE_DEVICE uint32_t score_signs(const uint32_t (&signs)[4], int m, uint32_t scales, float centre,
                                      float step) const {
    const uint32_t selector = m == 0 ? 0x5140 : 0x7362;
    const uint32_t low = permute(signs[0], signs[1], selector);
    const uint32_t high = permute(signs[2], signs[3], selector);
    const uint32_t x = permute(low, high, 0x5410);
    const uint32_t y = permute(low, high, 0x7632);
    int c[4] = {};
#pragma unroll
    for (int bit = 0; bit < 8; bit += 2) {
      const uint32_t mask = 0x01010101u << bit;
      multiply_add_bytes(c, {x & mask, y & mask, x & (2 * mask), y & (2 * mask)}, for_signs[bit], for_signs[bit + 1]);
    }
    const auto score = [&](int j, uint32_t scale) {
      const auto of_set_bits = static_cast<float>(256 * c[2 * j] + c[2 * j + 1]);
      return step * fmaf(float_of(scale), fmaf(twice, of_set_bits, -total), centre);
    };
    return bins_of(score(0, scales << 16), score(1, scales & 0xffff0000u));
  }
};

/// For a tile without a usable sketch, by a warp: each lane scores one key exactly.
KVSTORE_COLD void score_keys(const SelectParams& params, int seq, int kv_head, KeySpan open, int tile, Words<2>* bins) {
  const int key = tile * kTile + lane_index();
  const StoredHead keys{params.k_pool, params.paging, seq, kv_head};
  const int nearest = clamped(key, open.begin, open.end - 1);
  const StoredRow row{keys.row(nearest), keys.pool.centred() ? keys.centre(nearest) : nullptr};
  FourFloats scores{};
#pragma unroll 8
  for (int c = 0; c < kChannels; ++c) {
    const float x = stored_channel(params.k_pool, row, c);
    const FourFloats queries = memory().exact[c];
    for (int head = 0; head < kHeads; ++head) scores.x[head] = fmaf(queries.x[head], x, scores.x[head]);
  }
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    const auto bin = static_cast<uint16_t>(bins_of(scores.x[head] - memory().steps[head] * memory().origins[head], 0));
    reinterpret_cast<uint16_t*>(bins + key / 4 * kHeads + head)[key % 4] = bin;
    if (open.holds(key)) atomic_add(&memory().counts[head][bin], 1);
  }
}

/// Scores the tiles from `first` on, by a warp. Lanes `i` and `i + 16` have the `place` of the `i`th one's sketch.
KVSTORE_DEVICE void scan_run(const Launch& launch, const Split& split, const Operands& operands, int first,
                             uint32_t place) {
  const SelectParams& params = launch.rule.params;
  const int g = fragment_row();
  const int t = fragment_pair();
  const KeySpan open = split.query.open;
  Words<2>* bins = launch.bins + split.job * launch.quads * kHeads;
  const uint8_t* upper = sketch_at(params, shuffle(place, g));
  const uint8_t* lower = sketch_at(params, shuffle(place, g + 8));
#pragma unroll
  for (int line = 2; line < 6; ++line)
    prefetch((t % 2 == 0 ? lower : upper) + lesser(128 * line + 256 * (t / 2), kSketchBytes - 4));
  const auto count = load<int32_t>(sketch_at(params, place));
  float centres[4] = {};
  operands.score_centres(upper, lower, centres);

  const int own_tile = first + lane_index();
  const bool in_run = lane_index() < kRunTiles && own_tile < split.end;
  const bool usable = count == kTile && own_tile < split.query.limit / kTile;
  const uint32_t unusable = ballot(in_run && !usable && open.bits(own_tile * kTile) != 0);
  const uint32_t scored = ballot(in_run) & ~unusable;
  const float step = memory().steps[t];
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const float own_centre =
        (half == 0 ? fmaf(256.0f, centres[0], centres[1]) : fmaf(256.0f, centres[2], centres[3])) - memory().origins[t];
    uint32_t signs[8][4];
    Words<2> scales[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint8_t* sketch = sketch_at(params, shuffle(place, 8 * half + i));
      scales[i] = load<Words<2>>(sketch + kScalesAt + 8 * g);
#pragma unroll
      for (int j = 0; j < 4; ++j) signs[i][j] = load<uint32_t>(sketch + kSignsAt + 128 * j + 32 * t + 4 * g);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int tile = first + 8 * half + i;
      const float centre = shuffle(own_centre, 4 * i + t);
      const Words<2> four{{operands.score_signs(signs[i], 0, scales[i].x[0], centre, step),
                           operands.score_signs(signs[i], 1, scales[i].x[1], centre, step)}};
      if (((scored >> (8 * half + i)) & 1) == 0) continue;
      bins[int64_t{tile} * kLanes + lane_index()] = four;
      const uint32_t past_begin = tile * kTile + 4 * g - open.begin;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (past_begin + j < static_cast<uint32_t>(open.end - open.begin))
          atomic_add(&memory().counts[t][(four.x[j / 2] >> (16 * (j % 2))) & 0xffff], 1);
      }
    }
  }
  for (uint32_t left = unusable; left != 0; left &= left - 1)
    score_keys(params, split.query.seq, split.kv_head, open, first + lowest_bit(left), bins);
}

/// The keys that are taken without a score are dealt to all the warps of a job. This one has every `step`th.
struct TakenKeys {
  const Launch& launch;
  const Split& split;

  KVSTORE_DEVICE int first() const { return warp_index() * launch.splits + split.index; }
  KVSTORE_DEVICE int step() const { return kThreads / kLanes * launch.splits; }

  KVSTORE_DEVICE StoredRow row(int index) const {
    const SelectParams& params = launch.rule.params;
    const KeySpan open = split.query.open;
    const int key = index >= split.query.taken() ? -1 : index < open.begin ? index : index - open.begin + open.end;
    return locate({params.k_pool, params.paging, split.query.seq, split.kv_head}, key);
  }

  /// So that they arrive during the scan.
  KVSTORE_DEVICE void fetch() const {
    const uint8_t* bytes = row(first() + lane_index() * step()).bytes;
    for (int at = 0; at < launch.rule.params.k_pool.layout.bytes && bytes != nullptr; at += 128) prefetch(bytes + at);
  }

  KVSTORE_DEVICE void score() const {
    const Pool& pool = launch.rule.params.k_pool;
    StoredRow own;
    for (int index = first(), lane = 0; index < split.query.taken(); index += step(), lane = (lane + 1) % kLanes) {
      if (lane == 0) own = row(index + lane_index() * step());
      const StoredRow key{shuffle(own.bytes, lane), shuffle(own.centre, lane)};
      FourFloats sums{};
#pragma unroll
      for (int c = lane_index(); c < kChannels; c += kLanes) {
        const float x = stored_channel(pool, key, c);
        const FourFloats queries = memory().exact[c];
        for (int head = 0; head < kHeads; ++head) sums.x[head] = fmaf(queries.x[head], x, sums.x[head]);
      }
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        const float score = sum_of_lanes(sums.x[head]);
        if (lane_index() == 0) launch.taken_scores[(split.job * kHeads + head) * launch.most_taken + index] = score;
      }
    }
  }
};

__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ Launch launch) {
  const Split split(launch);
  if (split.refused || split.query.open.end == 0) return;
  const auto place_from = [&](int first) {
    return place_of(launch.rule.params, split, lesser(first + lane_index() % kRunTiles, split.end - 1));
  };
  int first = split.begin + kRunTiles * warp_index();
  uint32_t place = place_from(first);
  if (launch.rule.params.floors) TakenKeys{launch, split}.fetch();
  if (warp_index() < kHeads) stage_head(launch, split, warp_index());
  for (int i = thread_index(); i < kHeads * kBins; i += kThreads) memory().counts[i / kBins][i % kBins] = 0;
  sync_threads();

  const Operands operands(launch.rule.params.scale_factor());
  while (first < split.end) {
    scan_run(launch, split, operands, first, place);
    first += kRunTiles * kThreads / kLanes;
    place = place_from(first);
  }
  if (launch.rule.params.floors) {
    TakenKeys{launch, split}.score();
    if (const int head = thread_index(); head < kHeads && split.index == 0)
      launch.origins[split.job * kHeads + head] = memory().steps[head] * memory().origins[head];
  }
  sync_threads();  // the keys are counted
  for (int i = thread_index(); i < kHeads * kBins; i += kThreads) {
    const uint32_t count = memory().counts[i / kBins][i % kBins];
    if (count != 0) atomic_add(launch.bin_counts + split.job * kHeads * kBins + i, count);
  }
}

}  // namespace

void scan(const Launch& all) { launch(scan_kernel, all.jobs() * all.splits, kThreads, sizeof(ScanMemory), all); }

}  // namespace kvstore::cuda::plain

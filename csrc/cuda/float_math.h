// Attention in float32, for `precise`, `rope`, `relative_kv` and the f32 format. The thread block decodes each tile
// once. A warp then has four rows, and a lane a key of the scores or a channel of each group of the values.
#pragma once

#include "cuda/attention.h"

namespace kvstore::cuda {

constexpr int kFloatRows = 4;

/// Keys and values take turns in one stage. `v_pool` may be null.
inline int lay_out_floats(const Pool& k_pool, const Pool* v_pool, int warps, SharedLayout& layout) {
  const auto copy = [](const Pool& pool) {
    const int channels = pool.layout.padded_channels();
    return pool.format == Format::kF32 ? RowCopy::of_floats(pool, 4 * channels, 4 * float_stride(channels)) : RowCopy();
  };
  int widest = k_pool.layout.padded_channels();
  layout.k = copy(k_pool);
  SharedBytes bytes;
  bytes.take(sizeof(Task));
  layout.query_rows = bytes.take(warps * kFloatRows * sizeof(QueryRow));
  layout.exchange = bytes.take(warps * kFloatRows * kTile * sizeof(float));
  layout.queries = bytes.take(warps * kFloatRows * widest * sizeof(float));
  if (v_pool != nullptr) {
    widest = greater(widest, v_pool->layout.padded_channels());
    layout.v = copy(*v_pool);
  }
  layout.stages = bytes.take(kTile * float_stride(widest) * sizeof(float));
  return bytes.total;
}

class FloatScorer {
 public:
  /// A barrier must follow.
  KVSTORE_DEVICE FloatScorer(const QueryParams& params, const SharedLayout& shared, const QueryBlock& block)
      : params_(params), shared_(shared), block_(block), sequence_(params.scoring, params.paging, block.seq) {
    const int first = warp_index() * kFloatRows;
    if (lane_index() < rows())
      query_rows()[lane_index()] =
          QueryRow::of(sequence_, block.token(first + lane_index()), block.head(first + lane_index()));
    sync_warp();
#pragma unroll 1
    for (int row = 0; row < kFloatRows; ++row) {
      const uint8_t* source = row < rows() ? params.q.row(query_rows()[row].token, query_rows()[row].head) : nullptr;
      for (int c = lane_index(); c < channels(); c += kLanes)
        query(row)[c] = row < rows() ? channel_of(params.q, source, c) : 0.0f;
      sync_warp();
      if (params.scoring.rope_cos && row < rows()) turn(query_rows()[row].position, query(row));
    }
  }

  /// This warp's.
  KVSTORE_DEVICE int rows() const { return lesser(block_.rows - warp_index() * kFloatRows, int{kFloatRows}); }
  KVSTORE_DEVICE QueryRow* query_rows() const {
    return shared_at<QueryRow>(shared_.query_rows) + warp_index() * kFloatRows;
  }
  /// [kFloatRows, kTile]
  KVSTORE_DEVICE float* scores() const {
    return shared_at<float>(shared_.exchange) + warp_index() * kFloatRows * kTile;
  }
  KVSTORE_DEVICE float* tile() const { return shared_at<float>(shared_.stages); }
  KVSTORE_DEVICE PlacedKey place(int key) const { return PlacedKey::of(sequence_, key); }

  /// Fills the tile, which no thread may still be reading, and ends with a barrier.
  KVSTORE_DEVICE void decode(const Pool& pool, const RowCopy& copy, int key) const {
    const StoredHead stored{pool, params_.paging, block_.seq, block_.kv_head};
    if (copy.unit != 0) {
      copy_rows(copy, locate(stored, key).bytes, pool.data, 0, kTile, {warp_index(), warp_count()},
                shared_at(shared_.stages));
      wait_for_copies();
    } else {
      decode_tile(stored, key, kTile, Basis::kPlain, tile());
    }
    sync_threads();
  }

  /// Leaves the finished scores of this lane's key in its column of `scores()`. All threads call it.
  KVSTORE_DEVICE void score(PlacedKey key) const {
    const Scoring& scoring = params_.scoring;
    decode(params_.k_pool, shared_.k, key.key);
    if (scoring.rope_cos) {
      for (int row = warp_index(); row < kTile; row += warp_count()) {
        const int position = shuffle(key.key >= 0 ? key.position : -1, row);
        if (position >= 0) turn(position, tile() + row * float_stride(channels()));
      }
      sync_threads();
    }
    if (rows() <= 0) return;
    multiply();
#pragma unroll 1
    for (int row = 0; row < rows(); ++row) {
      float& score = scores()[row * kTile + lane_index()];
      if (scoring.relative_keys)
        score += relative_product(scoring, query_rows()[row], key, [&](int c) { return query(row)[c]; });
      score = biased(sequence_, query_rows()[row], key, capped(scoring, score * scoring.scale));
    }
  }

 private:
  KVSTORE_DEVICE int channels() const { return params_.k_pool.layout.padded_channels(); }
  KVSTORE_DEVICE float* query(int row) const {
    return shared_at<float>(shared_.queries) + (warp_index() * kFloatRows + row) * channels();
  }

  /// `apply_rope`, by a warp.
  KVSTORE_DEVICE void turn(int position, float* x) const {
    const Scoring& scoring = params_.scoring;
    const auto pairs = static_cast<int>(scoring.rope_cos.size[1]);
    for (int pair = lane_index(); pair < pairs; pair += kLanes) {
      const float cos = scoring.rope_cos(position, pair);
      const float sin = scoring.rope_sin(position, pair);
      float& a = x[scoring.rope_interleaved ? 2 * pair : pair];
      float& b = x[scoring.rope_interleaved ? 2 * pair + 1 : pair + pairs];
      const float turned = a * cos - b * sin;
      b = a * sin + b * cos;
      a = turned;
    }
  }

  KVSTORE_DEVICE void multiply() const {
    const float* own = tile() + lane_index() * float_stride(channels());
    float sums[kFloatRows][4] = {};
#pragma unroll 4
    for (int c = 0; c < channels(); c += 4) {
      const auto key = load<FourFloats>(own + c);
#pragma unroll
      for (int row = 0; row < kFloatRows; ++row) {
        const auto four = load<FourFloats>(query(row) + c);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[row][i] = fmaf(four.x[i], key.x[i], sums[row][i]);
      }
    }
#pragma unroll
    for (int row = 0; row < kFloatRows; ++row)
      scores()[row * kTile + lane_index()] = (sums[row][0] + sums[row][1]) + (sums[row][2] + sums[row][3]);
  }

  const QueryParams& params_;
  const SharedLayout& shared_;
  const QueryBlock& block_;
  Sequence sequence_;
};

class FloatMath {
 public:
  static constexpr int kWarpRows = kFloatRows;
  static constexpr int kSliceChannels = kMaxHeadDim;

  KVSTORE_DEVICE FloatMath(const AttendLaunch& launch, const Task& task)
      : launch_(launch), task_(task), scorer_(launch.params, launch.shared, task.queries) {}

  KVSTORE_DEVICE void fetch(int /*key*/, int /*stage*/) const {}

  KVSTORE_DEVICE void fold(int key, int /*stage*/) {
    const AttendParams& params = launch_.params;
    const PlacedKey placed = scorer_.place(key);
    scorer_.score(placed);
    to_weights(key);
    sync_threads();
    if (!params.latent || params.scoring.rope_cos) scorer_.decode(params.v_pool, launch_.shared.v, key);
    if (scorer_.rows() <= 0) return;
    add_values();
    if (params.relative_values) add_relative_values(placed);
  }

  KVSTORE_DEVICE void finish() const {
    const Results results{launch_, task_};
#pragma unroll
    for (int row = 0; row < kFloatRows; ++row) {
      if (row >= scorer_.rows()) break;
      const SoftmaxState state{states_[row].max, sum_of_lanes(states_[row].sum)};
      RowResult result{};
      if (lane_index() == 0) result = results.settle(warp_index() * kFloatRows + row, scorer_.query_rows()[row], state);
      result = {shuffle(result.out, 0), shuffle(result.factor, 0)};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int channel = group * kGroup + lane_index();
        if (channel < results.channels()) write_total(result, results.dtype(), channel, totals_[row][group]);
      }
    }
  }

 private:
  static constexpr int kGroups = kSliceChannels / kGroup;

  /// A lane keeps its own part of each row's sum until the end.
  KVSTORE_DEVICE void to_weights(int key) {
#pragma unroll
    for (int row = 0; row < kFloatRows; ++row) {
      if (row >= scorer_.rows()) break;
      float& score = scorer_.scores()[row * kTile + lane_index()];
      score = floored(launch_.params, task_.queries.seq, scorer_.query_rows()[row], key, score);
      const SoftmaxState before = states_[row];
      SoftmaxState& state = states_[row];
      state.max = fmaxf(before.max, largest_of_lanes(score));
      const float rescale = state.weight_of(before);
      score = score == -kInfinity ? 0.0f : expf(score - state.max);
      state.sum = fmaf(before.sum, rescale, score);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) totals_[row][group] *= rescale;
    }
  }

  /// Each tile is summed apart, which keeps the rounding of a long sum small.
  KVSTORE_DEVICE void add_values() {
    const int stride = float_stride(launch_.params.v_pool.layout.padded_channels());
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (group * kGroup >= launch_.stored_channels) break;
      const float* own = scorer_.tile() + group * kGroup + lane_index();
      float sums[kFloatRows] = {};
#pragma unroll 1
      for (int first = 0; first < kTile; first += 4) {
#pragma unroll
        for (int row = 0; row < kFloatRows; ++row) {
          const auto weights = load<FourFloats>(scorer_.scores() + row * kTile + first);
#pragma unroll
          for (int i = 0; i < 4; ++i) sums[row] = fmaf(weights.x[i], own[(first + i) * stride], sums[row]);
        }
      }
#pragma unroll
      for (int row = 0; row < kFloatRows; ++row) totals_[row][group] += sums[row];
    }
  }

  /// Keys that share a row of the table pool their weights.
  KVSTORE_DEVICE void add_relative_values(PlacedKey key) {
    const Floats<3>& table = launch_.params.relative_values;
#pragma unroll
    for (int row = 0; row < kFloatRows; ++row) {
      if (row >= scorer_.rows()) break;
      const QueryRow& query = scorer_.query_rows()[row];
      const float own_weight = scorer_.scores()[row * kTile + lane_index()];
      const auto own = static_cast<int>(relative_distance(query.position, key.position, table.size[0]));
      for (uint32_t left = ballot(own_weight != 0.0f); left != 0;) {
        const int distance = shuffle(own, lowest_bit(left));
        const float weight = sum_of_lanes(own == distance ? own_weight : 0.0f);
        const float* values = &table(distance, query.head, 0);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const int channel = group * kGroup + lane_index();
          if (channel < table.size[2]) totals_[row][group] = fmaf(weight, values[channel], totals_[row][group]);
        }
        left &= ~ballot(own == distance);
      }
    }
  }

  const AttendLaunch& launch_;
  const Task& task_;
  FloatScorer scorer_;
  SoftmaxState states_[kFloatRows];
  float totals_[kFloatRows][kGroups] = {};
};

}  // namespace kvstore::cuda

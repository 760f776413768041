// Attention on tensor cores. Warps share each staged tile and have their own query rows.
#pragma once

#include "cuda/attention.h"
#include "cuda/products.h"

namespace kvstore::cuda {

/// A warp has `16 * kRowTiles` rows and adds up `kGroups` groups of value channels. The formats of keys and of values
/// are each chosen at run time, tile by tile; without `kQuantized` both must be 16-bit floats.
template <int kRowTiles, int kGroups, bool kQuantized = true>
class TensorMath {
 public:
  static constexpr int kWarpRows = 16 * kRowTiles;
  static constexpr int kSliceChannels = kGroups * kGroup;

  KVSTORE_DEVICE TensorMath(const AttendLaunch& launch, const Task& task)
      : launch_(launch), params_(launch.params), shared_(launch.shared), task_(task) {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) max_[i / 2][i % 2] = -kInfinity;
    if (rows() > 0) stage_queries();
  }

  /// Starts copying the tile in which this lane has `key`.
  KVSTORE_DEVICE void fetch(int key, int stage) const {
    const QueryBlock& block = task_.queries;
    const Pool& keys = params_.k_pool;
    const Slot slot = key >= 0 ? params_.paging.slot_of(block.seq, key) : Slot{};
    const uint32_t present = ballot(key >= 0);
    const bool listed = task_.keys.list != nullptr;
    const bool in_one_block = !listed && present == kAllLanes && keys.block_size % kTile == 0;
    const Share warps{warp_index(), warp_count()};
    uint8_t* staged = stage_at(stage);
#pragma unroll 1
    for (int side = 0; side < (params_.latent ? 1 : 2); ++side) {
      const Pool& pool = side == 0 ? keys : params_.v_pool;
      const uint8_t* row = key >= 0 ? pool.row(slot, block.kv_head) : nullptr;
      uint8_t* to = staged + side * shared_.values;
      const bool quantized = kQuantized && is_quantized(pool.format);
      const RowCopy& copy = side == 0 ? shared_.k : shared_.v;
      const int skipped_bytes = quantized ? 0 : side * 2 * kGroup * first_group();
      if (in_one_block && quantized) {
        copy_bytes(row - lane_index() * pool.slot_bytes, kTile * pool.layout.bytes, to);
      } else if (in_one_block && copy.unit == 16) {
        copy_even_rows(copy, row - lane_index() * pool.slot_bytes, pool.slot_bytes, skipped_bytes, to);
      } else {
        copy_rows(copy, row, pool.data, skipped_bytes, kTile, warps, to);
      }
    }
    if (!kQuantized || !keys.centred()) return;
    const uint8_t* centre = key >= 0 ? keys.centre(slot, block.kv_head, listed && key == 0) : nullptr;
    staged += shared_.centres;
    if (listed) return copy_rows_by<16>(shared_.centre, centre, keys.data, 0, kTile, warps, staged);
    centre = shuffle(centre, lowest_bit(present));
    copy_bytes(centre, shared_.centre.bytes, staged);
    if (ballot(key == 0) != 0)
      copy_bytes(centre + shared_.centre.bytes, shared_.centre.bytes, staged + shared_.centre.stride);
  }

  KVSTORE_DEVICE void fold(int key, int stage) {
    if (rows() <= 0) return;
    const uint8_t* staged = stage_at(stage);
    StagedCentres centres;
    if (kQuantized && params_.k_pool.centred())
      centres = {staged + shared_.centres, shared_.centre.stride, task_.keys.list != nullptr, ballot(key == 0) != 0};
    Scores<kRowTiles> scores = {};
    score(staged, centres, scores);
    scale_and_cap(scores);
    if (has_biases(params_.scoring) || (params_.floors && task_.keys.list != nullptr) ||
        is_disputed(launch_, task_, key)) {
      add_biases(key, scores);
    } else {
      hide_unseen(key, scores);
    }
    to_weights(scores);
    add_values(params_.latent ? staged : staged + shared_.values, scores);
    if (kQuantized && params_.latent && centres.rows != nullptr)
      add_centres(scores, centres, ballot(key >= 0), first_group(), groups(), totals_);
  }

  KVSTORE_DEVICE void finish() {
    if (rows() <= 0) return;
    const Results results{launch_, task_};
    auto* states = reinterpret_cast<SoftmaxState*>(exchange());
    sync_warp();
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const float sum = sum_of_lanes<4>(sum_[i / 2][i % 2]);
      if (fragment_pair() == 0) states[8 * i + fragment_row()] = {max_[i / 2][i % 2], sum};
    }
    sync_warp();
    const int lane = lane_index();
    if (lane < rows()) row_results()[lane] = results.settle(first_row() + lane, query_rows()[lane], states[lane]);
    const bool by_quads = kQuantized && is_quantized(params_.v_pool.format);
#pragma unroll
    for (int index = 0; index < kRowTiles * kGroups; ++index) {
      const int m = index / kGroups;
      const int group = index % kGroups;
      if (16 * m >= rows() || group * kGroup >= results.channels()) continue;
      sync_warp();
      to_exchange(totals_[m][group]);
      sync_warp();
      const int channel = group * kGroup + (by_quads ? channel_of_quad(lane % 8, lane / 8) : lane);
      if (channel < results.channels())
        write_rows(row_results() + 16 * m, lesser(16, rows() - 16 * m), results.dtype(), channel);
    }
  }

 private:
  KVSTORE_DEVICE int first_row() const { return warp_index() * kWarpRows; }
  KVSTORE_DEVICE int rows() const { return lesser(task_.queries.rows - first_row(), int{kWarpRows}); }
  KVSTORE_DEVICE int first_group() const { return task_.slice * kGroups; }
  KVSTORE_DEVICE int groups() const { return launch_.stored_channels / kGroup - first_group(); }
  KVSTORE_DEVICE int query_stride() const { return operand_stride(params_.k_pool.layout.padded_channels()); }
  KVSTORE_DEVICE QueryRow* query_rows() const { return shared_at<QueryRow>(shared_.query_rows) + first_row(); }
  /// Until the end, a row's factor is that of its scores.
  KVSTORE_DEVICE RowResult* row_results() const { return shared_at<RowResult>(shared_.row_results) + first_row(); }
  KVSTORE_DEVICE uint8_t* stage_at(int stage) const { return shared_at(shared_.stages + stage * shared_.stage_bytes); }
  KVSTORE_DEVICE uint8_t* queries_at(int offset) const { return shared_at(offset + first_row() * query_stride()); }
  KVSTORE_DEVICE float* exchange() const {
    return shared_at<float>(shared_.exchange) + warp_index() * 16 * kExchangeStride;
  }

  KVSTORE_DEVICE void stage_queries() const {
    const QueryBlock& block = task_.queries;
    const int lane = lane_index();
    const uint8_t* source = nullptr;
    if (lane < kWarpRows) query_rows()[lane] = {};
    if (lane < rows()) {
      const Sequence sequence(params_.scoring, params_.paging, block.seq);
      query_rows()[lane] = QueryRow::of(sequence, block.token(first_row() + lane), block.head(first_row() + lane));
      source = params_.q.row(query_rows()[lane].token, query_rows()[lane].head);
    }
    float factor = 1.0f;
    if (shared_.q.unit != 0) {
      copy_rows_by<16>(shared_.q, source, params_.q.bytes.data, 0, kWarpRows, {0, 1}, queries_at(shared_.queries));
    } else {
      float* scratch = shared_at<float>(shared_.stages) + warp_index() * params_.k_pool.layout.padded_channels();
#pragma unroll 1
      for (int row = 0; row < kWarpRows; ++row) {
        const int at = row * query_stride();
        uint8_t* low = shared_.low_queries != 0 ? queries_at(shared_.low_queries) + at : nullptr;
        const float own = stage_query(params_.q, shuffle(source, row), shared_.operands, scratch,
                                      queries_at(shared_.queries) + at, low);
        if (lane == row) factor = own;
      }
    }
    if (lane < kWarpRows) row_results()[lane].factor = factor * params_.scoring.scale;
  }

  KVSTORE_DEVICE void score(const uint8_t* keys, const StagedCentres& centres, Scores<kRowTiles>& scores) const {
    const Pool& pool = params_.k_pool;
    const StagedQueries queries{queries_at(shared_.queries),
                                shared_.low_queries != 0 ? queries_at(shared_.low_queries) : nullptr, query_stride()};
    if constexpr (kQuantized) {
      if (is_quantized(pool.format)) {
        return with_quantized(pool.format, [&](auto format) {
          score_codes<decltype(format)::value, kRowTiles>(queries, keys, pool.layout, centres, scores);
        });
      }
    }
#pragma unroll 1
    for (int term = 0; term < (queries.low != nullptr ? 2 : 1); ++term) {
      const uint8_t* rows = term == 0 ? queries.high : queries.low;
      if (pool.format == Format::kF16) {
        score_floats<Dtype::kF16, kRowTiles>(rows, keys, queries.stride, pool.layout.groups, scores);
      } else {
        score_floats<Dtype::kBf16, kRowTiles>(rows, keys, queries.stride, pool.layout.groups, scores);
      }
    }
  }

  /// Calls `run(row, key index, score)` for each of the lane's scores.
  template <class Run>
  KVSTORE_DEVICE static void for_scores(Scores<kRowTiles>& scores, Run run) {
#pragma unroll
    for (int i = 0; i < kRowTiles * 16; ++i) {
      const int half = i / 8;
      const int n = i / 2 % 4;
      run(8 * half + fragment_row(), 8 * n + 2 * fragment_pair() + i % 2, scores[half / 2][n][half % 2 * 2 + i % 2]);
    }
  }

  KVSTORE_DEVICE void scale_and_cap(Scores<kRowTiles>& scores) const {
    for_scores(scores, [&](int row, int, float& score) { score *= row_results()[row].factor; });
    const float cap = params_.scoring.softcap;
    if (cap == 0.0f) return;
    const float inverse = fast_reciprocal(cap);
    for_scores(scores, [&](int, int, float& score) { score = roughly_capped(score, cap, inverse); });
  }

  KVSTORE_DEVICE void hide_unseen(int key, Scores<kRowTiles>& scores) const {
    const QueryRow* all = query_rows();
    const uint32_t seen_by_all = ballot(all[0].sees(key) && all[rows() - 1].sees(key));
    if (seen_by_all == kAllLanes) return;
    const uint32_t present = ballot(key >= 0);
    const int first = shuffle(key, lowest_bit(present)) & -kTile;
    const bool listed = task_.keys.list != nullptr;  // then the rows are of one token
    for_scores(scores, [&](int row, int index, float& score) {
      const uint32_t seen = listed ? seen_by_all : present & (all[row].sinks.bits(first) | all[row].recent.bits(first));
      if (((seen >> index) & 1) == 0) score = -kInfinity;
    });
  }

  /// Row `r` of the exchange gets the 32 columns of four fragments.
  KVSTORE_DEVICE void to_exchange(const float (&fragments)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) *exchange_place(i) = fragments[i / 4][i % 4];
  }
  KVSTORE_DEVICE float* exchange_place(int i) const {
    return exchange() + (fragment_row() + i % 4 / 2 * 8) * kExchangeStride + i / 4 * 8 + 2 * fragment_pair() + i % 2;
  }

  /// With a lane for each key, masks are read in whole lines and the passes need no unrolling.
  KVSTORE_DEVICE void add_biases(int key, Scores<kRowTiles>& scores) const {
    const Sequence sequence(params_.scoring, params_.paging, task_.queries.seq);
    const PlacedKey placed = PlacedKey::of(sequence, key);
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      to_exchange(scores[m]);
      sync_warp();
#pragma unroll 1
      for (int row = 0; row < lesser(16, rows() - 16 * m); ++row) {
        float& score = exchange()[row * kExchangeStride + lane_index()];
        score = biased(sequence, query_rows()[16 * m + row], placed, score);
        score = floored(params_, sequence.index, query_rows()[16 * m + row], key, score);
      }
      sync_warp();
#pragma unroll
      for (int i = 0; i < 16; ++i) scores[m][i / 4][i % 4] = *exchange_place(i);
    }
  }

  /// The online softmax. A lane keeps its own part of each row's sum until the end.
  KVSTORE_DEVICE void to_weights(Scores<kRowTiles>& scores) {
    float rescale[kRowTiles][2];
    bool moved = false;
#pragma unroll
    for (int index = 0; index < 2 * kRowTiles; ++index) {
      const int m = index / 2;
      const int half = index % 2;
      float max = max_[m][half];
#pragma unroll
      for (int i = 0; i < 8; ++i) max = fmaxf(max, scores[m][i / 2][2 * half + i % 2]);
      max = largest_of_lanes<4>(max);
      const float base = max == -kInfinity ? 0.0f : max;
      moved |= max != max_[m][half];
      rescale[m][half] = fast_exp2((max_[m][half] - base) * kLog2E);
      max_[m][half] = max;
      sum_[m][half] *= rescale[m][half];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& score = scores[m][i / 2][2 * half + i % 2];
        score = fast_exp2((score - base) * kLog2E);
        sum_[m][half] += score;
      }
    }
    if (ballot(moved) == 0) return;
#pragma unroll
    for (int i = 0; i < kRowTiles * kGroups * 16; ++i)
      totals_[i / 16 / kGroups][i / 16 % kGroups][i / 4 % 4][i % 4] *= rescale[i / 16 / kGroups][i % 4 / 2];
  }

  KVSTORE_DEVICE void add_values(const uint8_t* values, const Scores<kRowTiles>& weights) {
    const Pool& pool = params_.v_pool;
    if constexpr (kQuantized) {
      if (is_quantized(pool.format)) {
        return with_quantized(pool.format, [&](auto format) {
          add_codes<decltype(format)::value>(weights, values, pool.layout, first_group(), groups(), totals_);
        });
      }
    }
    if (params_.latent) values += 2 * kGroup * first_group();
    if (pool.format == Format::kF16) {
      add_floats<Dtype::kF16>(weights, values, shared_.v.stride, groups(), totals_);
    } else {
      add_floats<Dtype::kBf16>(weights, values, shared_.v.stride, groups(), totals_);
    }
  }

  KVSTORE_DEVICE void write_rows(const RowResult* results, int count, Dtype dtype, int channel) const {
#pragma unroll 1
    for (int row = 0; row < count; ++row)
      write_total(results[row], dtype, channel, exchange()[row * kExchangeStride + lane_index()]);
  }

  const AttendLaunch& launch_;
  const AttendParams& params_;
  const SharedLayout& shared_;
  const Task& task_;
  Totals<kRowTiles, kGroups> totals_ = {};
  float max_[kRowTiles][2];
  float sum_[kRowTiles][2] = {};
};

}  // namespace kvstore::cuda

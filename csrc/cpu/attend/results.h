// Turns finished tasks into a call's output and LSE. Tasks that have only some of their queries' keys leave parts.
#pragma once

#include "cpu/attend/task_run.h"

namespace kvstore::cpu {
namespace {

/// Below this many products of a query row and a key, waking other threads costs more than it saves.
constexpr int64_t kFewestThreadedKeys = 1024;

class Results {
 public:
  Results(const AttendParams& params, int64_t partial_rows)
      : params_(params),
        channels_(is_rotated(params.v_pool.format)
                      ? rotated_prefix(params.v_pool.layout.padded_channels(), params.out.channels())
                      : round_up(params.out.channels(), kGroup)),
        width_(channels_ * (params.relative_values ? 2 : 1)),
        totals_(partial_rows * width_),
        states_(partial_rows) {}

  /// Starts a task of this call, or of the same call on other pools.
  std::unique_ptr<TaskRun> start(const AttendParams& params, const QueryBlock& queries, const KeySource& keys,
                                 bool side_by_side = false) const {
    return std::make_unique<TaskRun>(params, queries, keys, channels_, width_, side_by_side);
  }

  /// For a run that had all the keys.
  void write(const TaskRun& run) const {
    run.finish();
    for (int row = 0; row < run.queries().rows; ++row)
      write_row(run.queries().block, row, run.state(row), run.totals(row));
  }

  /// Keeps a run's rows as a part, from `first_row` on. The totals of one `on_copies` are not rotated yet.
  void keep(const TaskRun& run, int64_t first_row, bool on_copies = false) const {
    run.finish();
    for (int row = 0; row < run.queries().rows; ++row) {
      if (on_copies && is_rotated(params_.v_pool.format)) rotate(run.totals(row), channels_);
      states_[first_row + row] = run.state(row);
      std::copy_n(run.totals(row), width_, &totals_[(first_row + row) * width_]);
    }
  }

  /// Makes these rows a part with no keys.
  void keep_none(int64_t first_row, int rows) const { std::fill_n(&states_[first_row], rows, SoftmaxState{}); }

  const SoftmaxState* states(int64_t first_row) const { return &states_[first_row]; }

  /// Writes the results of `queries`, whose parts lie one after another from `first_row` on.
  void merge(const QueryBlock& queries, int64_t first_row, int parts) const {
    const int rows = queries.rows();
    float totals[2 * kMaxHeadDim];
    for (int row = 0; row < rows; ++row) {
      const auto at = [&](int64_t part) { return first_row + part * rows + row; };
      SoftmaxState state;
      for (int part = 0; part < parts; ++part) state.merge(states_[at(part)]);
      std::fill_n(totals, width_, 0.0f);
      for (int part = 0; part < parts; ++part) {
        if (states_[at(part)].sum != 0.0f)  // hidden values may have been NaN
          add_scaled(state.weight_of(states_[at(part)]), &totals_[at(part) * width_], width_, totals);
      }
      write_row(queries, row, state, totals);
    }
  }

  /// Call last.
  void close() const {
    for (int64_t token = params_.paging.token_starts(params_.paging.batch()); token < params_.q.tokens(); ++token) {
      for (int head = 0; head < params_.q.heads(); ++head) {
        std::fill_n(params_.out.row(token, head), params_.out.channels() * element_bytes(params_.out.dtype), 0);
        params_.lse(token, head) = -kInfinity;
      }
    }
    if (clipped_) warn_of_clipping("results, which have the dtype of the queries,", Format::kF16);
  }

 private:
  void write_row(const QueryBlock& queries, int row, SoftmaxState keys, float* totals) const {
    const int64_t token = queries.token(row);
    const int head = queries.head(row);
    const Rows& out = params_.out;
    SoftmaxState all = keys;
    if (params_.sink_logits) all.merge({params_.sink_logits(head), 1.0f});
    if (is_rotated(params_.v_pool.format)) unrotate(totals, channels_);
    if (params_.relative_values) add_scaled(1.0f, totals + channels_, out.channels(), totals);
    if (keys.sum == 0.0f) {
      std::fill_n(totals, out.channels(), 0.0f);  // hidden values may have been NaN
    } else {
      const float divisor = all.sum / all.weight_of(keys);
      for (int c = 0; c < channels_; c += kLanes) store(totals + c, load(totals + c) / divisor);
    }
    if (out.dtype == Dtype::kF16 && saturates(Format::kF16, totals, round_up(out.channels(), kGroup))) clipped_ = true;
    write_floats(totals, out.channels(), out.dtype, element_bytes(out.dtype), out.row(token, head));
    params_.lse(token, head) = all.lse();
  }

  const AttendParams& params_;
  int channels_;  // of the values, as they are added up: whole groups, and still rotated
  int width_;     // of a row's totals
  Buffer<float> totals_;
  Buffer<SoftmaxState> states_;
  mutable std::atomic<bool> clipped_ = false;
};

}  // namespace
}  // namespace kvstore::cpu

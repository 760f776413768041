// Writing tokens, their copies and their summaries. A thread block takes some keys of one head, a tile at a time: warps
// prepare its rows in shared memory, then each thread encodes a group with the codec of core/. Encoded rows leave
// together: the codec writes single bytes, and in pinned host memory each would cross the bus alone.
#include "cuda/checks.h"
#include "cuda/summaries.h"

namespace kvstore::cuda {
namespace {

constexpr int kWriteThreads = kSummaryThreads;

KVSTORE_DEVICE bool bad_write(const UpdateParams& params, int64_t seq, Share share) {
  const Paging& paging = params.paging;
  const KeyRange keys = params.written_keys(seq);
  if (bad_length(paging, seq) || keys.begin < 0 || keys.end > paging.lengths(seq)) return true;
  if (params.check_history && bad_kept_blocks(paging, seq, share)) return true;
  // A new centre reads the header before its own, unless it starts a run.
  const bool chained = params.k_pool.centred() && !params.centres.keep;
  const int64_t header = keys.begin - keys.begin % kHeaderTokens;
  const int64_t first = chained && header % kRunTokens != 0 ? header - kHeaderTokens : keys.begin;
  return bad_blocks(paging, seq, {first, keys.end}, share);
}

struct UpdateRule {
  UpdateParams params;
  UpdateParams of_copies;

  KVSTORE_DEVICE bool bad_step() const { return false; }
  KVSTORE_DEVICE bool bad_sequence(int64_t seq, Share share) const {
    return bad_write(params, seq, share) || (params.has_copies() && bad_write(of_copies, seq, share));
  }
};

/// The keys that a step writes, cut at the multiples of `keys`. A sequence's pieces are numbered from a start that
/// needs no sum over the sequences before it, so a few numbers go unused.
struct Pieces {
  int keys = kTile;
  int64_t count = 0;

  Pieces() = default;
  Pieces(int keys_each, int64_t tokens, int64_t batch) : keys(keys_each), count(tokens / keys + 2 * batch) {}

  KVSTORE_DEVICE int64_t first_of(const Paging& paging, int64_t seq) const {
    return paging.token_starts(seq) / keys + 2 * seq;
  }
};

struct UpdateLaunch {
  UpdateRule rule;
  Verdicts verdicts;  // none: each thread block checks its own sequence
  int heads;
  Pieces pieces[4];  // of keys and values, then of their copies
};

enum class RowState : int32_t { kAbsent, kEncoded, kNotFinite, kInHeader };
constexpr int kStateBytes = kTile * sizeof(RowState);

class TileWriter {
 public:
  /// `keys` lie under one header, and the first is `rows`' token `first_token`.
  KVSTORE_DEVICE TileWriter(const StoredHead& stored, const Rows& rows, KeyRange keys, int64_t first_token)
      : stored_(stored),
        pool_(stored.pool),
        rows_(rows),
        start_(keys.begin - keys.begin % kTile),
        begin_(static_cast<int>(keys.begin - start_)),
        end_(static_cast<int>(keys.end - start_)),
        token_of_start_(first_token - begin_),
        channels_(pool_.layout.padded_channels()) {}

  KVSTORE_DEVICE void write_floats() const {
    const Dtype dtype = dtype_of(pool_.format);
    const int item_bytes = element_bytes(dtype);
    const bool as_is = dtype == rows_.dtype && pool_.channel_bytes == item_bytes && rows_.channel_bytes() == item_bytes;
    for (int row = begin_ + warp_index(); row < end_; row += warp_count()) {
      const uint8_t* from = source(row);
      uint8_t* to = stored_.row(start_ + row);
      const auto offsets = reinterpret_cast<uintptr_t>(from) | reinterpret_cast<uintptr_t>(to) | pool_.layout.bytes;
      if (as_is && offsets % 16 == 0) {
        for (int at = 16 * lane_index(); at < pool_.layout.bytes; at += 16 * kLanes)
          store(to + at, load<FourFloats>(from + at));
      } else {
        for (int c = lane_index(); c < pool_.channels; c += kLanes)
          store_float(to + c * pool_.channel_bytes, dtype, channel_of(rows_, from, c));
      }
    }
  }

  KVSTORE_DEVICE void write_quantized(CentreRule rule) const {
    for (int at = 16 * thread_index(); at < kTile * pool_.layout.bytes; at += 16 * thread_count())
      store(encoded(0) + at, Words<4>{});  // a short row has padding, which the codec leaves alone
    for (int row = warp_index(); row < kTile; row += warp_count()) {
      const RowState state = row >= begin_ && row < end_ ? prepare(row) : RowState::kAbsent;
      if (lane_index() == 0) states()[row] = state;
    }
    sync_threads();
    if (pool_.centred()) subtract_centres(rule);
    const int rows = end_ - begin_;
    for (int item = thread_index(); item < rows * pool_.layout.groups; item += thread_count())
      encode(begin_ + item % rows, item / rows);
    sync_threads();  // the rows are encoded
    store_rows();
    sync_threads();
  }

 private:
  KVSTORE_DEVICE static RowState* states() { return shared_at<RowState>(0); }
  /// Neighbouring threads encode the same group of neighbouring rows, so the stride is odd.
  KVSTORE_DEVICE float* values(int row) const { return shared_at<float>(kStateBytes) + row * (channels_ + 1); }
  KVSTORE_DEVICE uint8_t* encoded(int row) const {
    return reinterpret_cast<uint8_t*>(values(kTile)) + row * pool_.layout.bytes;
  }
  KVSTORE_DEVICE const uint8_t* source(int row) const { return rows_.row(token_of_start_ + row, stored_.head); }

  KVSTORE_DEVICE RowState prepare(int row) const {
    float* x = values(row);
    const bool rotated = is_rotated(pool_.format);
    for (int c = lane_index(); c < channels_; c += kLanes)
      x[c] = channel_of(rows_, source(row), rotated ? c : lesser(c, pool_.channels - 1));
    if (!rotated) return RowState::kEncoded;
    if (!is_finite(largest_of_row(x, channels_))) return RowState::kNotFinite;
    for (int c = lane_index(); c < channels_; c += kLanes)
      x[c] = clamped(x[c], -kLargestRotatedInput, kLargestRotatedInput);
    rotate_row(x, channels_);
    return RowState::kEncoded;
  }

  /// Which of the first `count` stored keys under the header at `start` may take part in a centre.
  KVSTORE_DEVICE uint32_t finite_keys(int64_t start, int count, CentreRule rule) const {
    const int64_t key = start + lane_index();
    return ballot(lane_index() < count && key >= first_centred_key(start, rule) &&
                  is_finite_rotated_row(stored_.row(key)));
  }

  KVSTORE_DEVICE float mean_of(int64_t start, uint32_t keys, int channel) const {
    const Slot slot = stored_.paging.slot_of(stored_.seq, start);
    float sum = 0.0f;
    for (int row = 0; row < kTile; ++row) {
      if (((keys >> row) & 1) == 0) continue;
      const StoredRow key{pool_.row({slot.block, slot.index + row}, stored_.head),
                          pool_.centre(slot, stored_.head, start + row == 0)};
      sum += stored_channel(pool_, key, channel);
    }
    return sum / static_cast<float>(count_bits(keys));
  }

  /// `settle_centre` for all the tile's keys at once. Returns the rows that are now stored whole in the header.
  KVSTORE_DEVICE uint32_t settle_centres(CentreRule rule) const {
    const Slot slot = stored_.paging.slot_of(stored_.seq, start_);
    uint32_t finite = ballot(states()[lane_index()] == RowState::kEncoded);
    uint32_t in_header = 0;
    if (start_ == 0 && (finite & 1) != 0 && (rule.holds_first_key || !rule.keep)) {
      for (int c = thread_index(); c < channels_; c += thread_count())
        store(pool_.centre(slot, stored_.head, true) + 2 * c, to_f16(values(0)[c]));
      in_header = rule.holds_first_key ? 1 : 0;
      finite &= ~in_header;
    }
    if (rule.keep || finite == 0 || finite_keys(start_, begin_, rule) != 0) return in_header;
    const uint32_t previous = start_ % kRunTokens == 0 ? 0 : finite_keys(start_ - kTile, kTile, rule);
    const int first = lowest_bit(finite);
    for (int c = thread_index(); c < channels_; c += thread_count()) {
      store(pool_.centre(slot, stored_.head, false) + 2 * c,
            to_f16(previous != 0 ? mean_of(start_ - kTile, previous, c) : values(first)[c]));
    }
    return previous != 0 ? in_header : in_header | (1u << first);
  }

  KVSTORE_DEVICE void subtract_centres(CentreRule rule) const {
    const uint32_t in_header = settle_centres(rule);
    sync_threads();
    for (int row = begin_ + warp_index(); row < end_; row += warp_count()) {
      float* x = values(row);
      if (((in_header >> row) & 1) != 0 && largest_of_row(x, channels_) <= kLargestF16) {
        if (lane_index() == 0) states()[row] = RowState::kInHeader;
        continue;
      }
      const uint8_t* centre = stored_.centre(start_ + row);
      for (int c = lane_index(); c < channels_; c += kLanes) x[c] -= widen_f16(load<uint16_t>(centre + 2 * c));
    }
    sync_threads();
  }

  KVSTORE_DEVICE void encode(int row, int group) const {
    const RowLayout& layout = pool_.layout;
    uint8_t* out = encoded(row);
    const float* x = values(row) + group * kGroup;
    if (states()[row] != RowState::kEncoded) {
      if (group == 0) fill_rotated_row(states()[row] == RowState::kInHeader ? 0.0f : kNan, layout, out);
      return;
    }
    encode_group(pool_.format, x, layout, group, out);
  }

  /// A tile's rows lie end to end, from a multiple of 16 bytes on.
  KVSTORE_DEVICE void store_rows() const {
    const uint8_t* from = encoded(begin_);
    uint8_t* to = stored_.row(start_ + begin_);
    const int bytes = (end_ - begin_) * pool_.layout.bytes;
    if (((begin_ * pool_.layout.bytes) | bytes) % 16 == 0) {
      for (int at = 16 * thread_index(); at < bytes; at += 16 * thread_count())
        store(to + at, load<Words<4>>(from + at));
    } else {
      for (int at = 2 * thread_index(); at < bytes; at += 2 * thread_count()) store(to + at, load<uint16_t>(from + at));
    }
  }

  const StoredHead& stored_;
  const Pool& pool_;
  const Rows& rows_;
  int64_t start_;  // the header's first key, from which rows count
  int begin_;
  int end_;
  int64_t token_of_start_;
  int channels_;
};

__global__ void __launch_bounds__(kWriteThreads) write_kernel(const __grid_constant__ UpdateLaunch update) {
  int64_t index = grid_index() / update.heads;
  int kind = 0;
  for (; index >= update.pieces[kind].count; ++kind) index -= update.pieces[kind].count;
  const Pieces& pieces = update.pieces[kind];
  const UpdateParams& params = kind < 2 ? update.rule.params : update.rule.of_copies;
  const Paging& paging = params.paging;
  const bool keys = kind % 2 == 0;
  const int64_t tokens = (keys ? params.k : params.v).tokens();
  const bool checked = update.verdicts.faults != nullptr;
  if (checked ? !update.verdicts.step_passed() : refuses_step(update.rule, tokens)) return;
  const int64_t seq =
      last_not_after(paging.batch(), index, [&](int64_t each) { return pieces.first_of(paging, each); });
  const KeyRange all = params.written_keys(seq);
  const int64_t start = (all.begin / pieces.keys + index - pieces.first_of(paging, seq)) * pieces.keys;
  const KeyRange written = all.overlap({start, start + pieces.keys});
  if (written.size() == 0) return;
  if (checked ? !update.verdicts.passed(seq) : refuses_sequence(update.rule, tokens, seq, share_of_thread_block()))
    return;

  const StoredHead stored{keys ? params.k_pool : params.v_pool, paging, seq,
                          static_cast<int>(grid_index() % update.heads)};
  for (int64_t first = written.begin; first < written.end; first += kTile - first % kTile) {
    const KeyRange tile{first, lesser(written.end, first + kTile - first % kTile)};
    const TileWriter writer(stored, keys ? params.k : params.v, tile, paging.token_starts(seq) + first - all.begin);
    if (is_quantized(stored.pool.format)) {
      writer.write_quantized(params.centres);
    } else {
      writer.write_floats();
    }
  }
  if (!keys || !params.summaries.bytes) return;
  const int64_t each = params.summaries.keys_each(paging.block_size);
  for (int64_t first = written.begin - written.begin % each; first < written.end; first += each)
    renew_summary(params.summaries, stored, first, shared_at<float>(0));
}

int tile_bytes(const Pool& pool) {
  return is_quantized(pool.format) ? kStateBytes + kTile * ((pool.layout.padded_channels() + 1) * 4 + pool.layout.bytes)
                                   : 0;
}

}  // namespace

void update(const UpdateParams& params) {
  require_aligned(params.k_pool, "k_pool");
  require_aligned(params.v_pool, "v_pool");
  const Rows& rows = params.k ? params.k : params.v;
  const int64_t batch = params.paging.batch();
  if (rows.tokens() == 0 || batch == 0) return;
  UpdateLaunch update{{params, params.of_copies()}, {}, rows.heads(), {}};
  // Each thread block's own check grows with the tokens of its sequence, so a prompt is checked once, beforehand.
  if (rows.tokens() > kTile * batch) update.verdicts = check_step(update.rule, rows.tokens());
  int shared_bytes = greater(tile_bytes(params.k_pool), tile_bytes(params.v_pool));
  // One thread block takes the tiles of a run in order, as centres chain through it, and all the keys of a summary.
  int keys_each = params.k_pool.centred() && !params.centres.keep ? kRunTokens : kTile;
  if (params.summaries.bytes) {
    keys_each = greater(keys_each, static_cast<int>(params.summaries.keys_each(params.paging.block_size)));
    shared_bytes = greater(shared_bytes, summary_scratch_bytes(params.k_pool.layout.padded_channels()));
  }
  int64_t count = 0;
  for (int kind = 0; kind < (params.has_copies() ? 4 : 2); ++kind) {
    if (kind % 2 == 0 ? params.k : params.v)
      update.pieces[kind] = Pieces(kind == 0 ? keys_each : kTile, rows.tokens(), batch);
    count += update.pieces[kind].count;
  }
  launch(write_kernel, count * update.heads, kWriteThreads, shared_bytes, update);
}

}  // namespace kvstore::cuda

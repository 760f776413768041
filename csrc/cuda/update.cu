// Writing tokens and their summaries. A thread block takes some keys of one head, a tile at a time: warps prepare
// its rows in shared memory, then each thread encodes a group with the codec of core/.
#include "cuda/checks.h"
#include "cuda/summaries.h"

namespace kvstore::cuda {
namespace {

constexpr int kWriteThreads = 128;

struct UpdateRule {
  UpdateParams params;

  KVSTORE_DEVICE bool bad_step() const { return false; }

  KVSTORE_DEVICE bool bad_sequence(int64_t seq, Share share) const {
    const Paging& paging = params.paging;
    const KeyRange keys = params.written_keys(seq);
    if (keys.begin < 0 || keys.end > paging.lengths(seq)) return true;
    if (params.check_history && bad_kept_blocks(paging, seq, share)) return true;
    // A new centre reads the header before its own, unless it starts a run.
    const bool chained = params.k_pool.centred() && !params.centres.keep;
    const int64_t header = keys.begin - keys.begin % kHeaderTokens;
    const int64_t first = chained && header % kRunTokens != 0 ? header - kHeaderTokens : keys.begin;
    return bad_blocks(paging, seq, {first, keys.end}, share);
  }
};

/// The keys that a step writes, cut at the multiples of `keys`. A sequence's pieces are numbered from a start that
/// needs no sum over the sequences before it, so a few numbers go unused.
struct Pieces {
  int keys = kTile;
  int64_t count = 0;

  Pieces() = default;
  Pieces(int keys_each, int64_t tokens, int64_t batch) : keys(keys_each), count(tokens / keys + 2 * batch) {}

  struct Piece {
    int64_t seq = 0;
    int64_t start = 0;  // a multiple of `keys`
    KeyRange written;   // empty if there is nothing to do
  };

  KVSTORE_DEVICE Piece at(const UpdateParams& params, const Verdicts& verdicts, int64_t index) const {
    if (!verdicts.step_passed()) return {};
    const auto first_piece = [&](int64_t seq) { return params.paging.token_starts(seq) / keys + 2 * seq; };
    const int64_t seq = last_not_after(params.paging.batch(), index, first_piece);
    if (!verdicts.passed(seq)) return {};
    const KeyRange written = params.written_keys(seq);
    const int64_t start = (written.begin / keys + index - first_piece(seq)) * keys;
    return {seq, start, written.overlap({start, start + keys})};
  }
};

struct UpdateLaunch {
  UpdateParams params;
  Verdicts verdicts;
  int heads;
  Pieces of_keys, of_values, of_summaries;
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
    for (int row = warp_index(); row < kTile; row += warp_count()) {
      const RowState state = row >= begin_ && row < end_ ? prepare(row) : RowState::kAbsent;
      if (lane_index() == 0) states()[row] = state;
    }
    sync_threads();
    if (pool_.centred()) subtract_centres(rule);
    const int rows = end_ - begin_;
    for (int item = thread_index(); item < rows * pool_.layout.groups; item += thread_count())
      encode(begin_ + item % rows, item / rows);
    sync_threads();
  }

 private:
  KVSTORE_DEVICE static RowState* states() { return shared_at<RowState>(0); }
  /// Neighbouring threads encode the same group of neighbouring rows, so the stride is odd.
  KVSTORE_DEVICE float* values(int row) const { return shared_at<float>(kStateBytes) + row * (channels_ + 1); }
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
    uint8_t* out = stored_.row(start_ + row);
    const float* x = values(row) + group * kGroup;
    if (states()[row] != RowState::kEncoded) {
      if (group == 0) fill_rotated_row(states()[row] == RowState::kInHeader ? 0.0f : kNan, layout, out);
      return;
    }
    encode_group(pool_.format, x, layout, group, out);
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
  const UpdateParams& params = update.params;
  const int64_t index = grid_index() / update.heads;
  const bool keys = index < update.of_keys.count;
  const Pieces& pieces = keys ? update.of_keys : update.of_values;
  const auto piece = pieces.at(params, update.verdicts, keys ? index : index - update.of_keys.count);
  if (piece.written.size() == 0) return;
  const StoredHead stored{keys ? params.k_pool : params.v_pool, params.paging, piece.seq,
                          static_cast<int>(grid_index() % update.heads)};
  const int64_t token_of_key_zero = params.paging.token_starts(piece.seq) - params.written_keys(piece.seq).begin;
  for (int64_t first = piece.written.begin; first < piece.written.end; first += kTile - first % kTile) {
    const KeyRange tile{first, lesser(piece.written.end, first + kTile - first % kTile)};
    const TileWriter writer(stored, keys ? params.k : params.v, tile, token_of_key_zero + first);
    if (is_quantized(stored.pool.format)) {
      writer.write_quantized(params.centres);
    } else {
      writer.write_floats();
    }
  }
}

__global__ void __launch_bounds__(kSummaryThreads) summary_kernel(const __grid_constant__ UpdateLaunch update) {
  const UpdateParams& params = update.params;
  const auto piece = update.of_summaries.at(params, update.verdicts, grid_index() / update.heads);
  if (piece.written.size() == 0) return;
  const StoredHead keys{params.k_pool, params.paging, piece.seq, static_cast<int>(grid_index() % update.heads)};
  renew_summary(params.summaries, keys, piece.start, shared_at<float>(0));
}

int tile_bytes(const Pool& pool) {
  return is_quantized(pool.format) ? kStateBytes + kTile * (pool.layout.padded_channels() + 1) * 4 : 0;
}

}  // namespace

void update(const UpdateParams& params) {
  require_aligned(params.k_pool, "k_pool");
  require_aligned(params.v_pool, "v_pool");
  const Rows& rows = params.k ? params.k : params.v;
  const int64_t batch = params.paging.batch();
  if (rows.tokens() == 0 || batch == 0) return;
  UpdateLaunch update{params, check_step(UpdateRule{params}, rows.tokens()), rows.heads(), {}, {}, {}};
  // Centres chain through a run, so one thread block must take its tiles in order.
  const bool chained = params.k_pool.centred() && !params.centres.keep;
  if (params.k) update.of_keys = Pieces(chained ? kRunTokens : kTile, rows.tokens(), batch);
  if (params.v) update.of_values = Pieces(kTile, rows.tokens(), batch);
  launch(write_kernel, (update.of_keys.count + update.of_values.count) * update.heads, kWriteThreads,
         greater(tile_bytes(params.k_pool), tile_bytes(params.v_pool)), update);
  if (!params.summaries.bytes) return;
  const auto keys_each = static_cast<int>(params.summaries.keys_each(params.paging.block_size));
  update.of_summaries = Pieces(keys_each, rows.tokens(), batch);
  launch(summary_kernel, update.of_summaries.count * update.heads, kSummaryThreads,
         summary_scratch_bytes(params.k_pool.layout.padded_channels()), update);
}

}  // namespace kvstore::cuda

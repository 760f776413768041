// Moving rows from global to shared memory: stored bytes as they are, and queries as tensor-core operands.
#pragma once

#include "cuda/checks.h"
#include "cuda/rows.h"

namespace kvstore::cuda {

/// How rows of one kind are copied.
struct RowCopy {
  int unit = 0;             // bytes a lane copies at once: 16, 8 or 4 asynchronously, or 2
  int bytes = 0;            // of a source row
  int filled_bytes = 0;     // of a staged row; zeros follow the source's end
  int stride = 0;           // of staged rows
  int lane_shift = 0;       // log2 of the lanes that share a row
  int64_t unit_stride = 0;  // in the source

  RowCopy() = default;

  /// `offsets` is the union of the bits of the source's address and strides. Items that are not neighbours in the
  /// source go one by one.
  RowCopy(int64_t offsets, int item_bytes, int64_t item_stride, int source_bytes, int staged_bytes, int staged_stride)
      : unit(16), bytes(source_bytes), filled_bytes(staged_bytes), stride(staged_stride) {
    while (unit > item_bytes && (item_stride != item_bytes || ((offsets | bytes | stride) & (unit - 1)) != 0))
      unit /= 2;
    unit_stride = item_stride == item_bytes ? unit : item_stride;
    while (lane_shift < 5 && (unit << lane_shift) < filled_bytes) ++lane_shift;
  }

  static RowCopy of_floats(const Pool& pool, int staged_bytes, int staged_stride) {
    return {reinterpret_cast<intptr_t>(pool.data) | pool.block_bytes | pool.head_bytes | pool.slot_bytes,
            element_bytes(dtype_of(pool.format)),
            pool.channel_bytes,
            pool.layout.bytes,
            staged_bytes,
            staged_stride};
  }

  /// Rows of an aligned pool, which lie end to end there and in shared memory.
  static RowCopy of_quantized(const Pool& pool) {
    return {0, 2, 2, pool.layout.bytes, pool.layout.bytes, pool.layout.bytes};
  }
};

template <int kUnit>
KVSTORE_DEVICE void copy_rows_by(const RowCopy& copy, const uint8_t* own, const uint8_t* anywhere, int skipped_bytes,
                                 int rows, Share warps, uint8_t* staged) {
  const int rows_each = kLanes >> copy.lane_shift;
  const int first_unit = lane_index() & ((1 << copy.lane_shift) - 1);
  for (int first = warps.first * rows_each; first < rows; first += warps.step * rows_each) {
    const int row = first + (lane_index() >> copy.lane_shift);
    const uint8_t* source = shuffle(own, row);
    for (int at = first_unit * kUnit; at < copy.filled_bytes && row < rows; at += kUnit << copy.lane_shift) {
      const auto offset = static_cast<uint32_t>(skipped_bytes + at);
      const bool present = source != nullptr && offset < static_cast<uint32_t>(copy.bytes);
      const int64_t apart = kUnit > 4 ? offset : offset / kUnit * copy.unit_stride;
      const uint8_t* from = present ? source + apart : anywhere;
      if constexpr (kUnit == 2) {
        store<uint16_t>(staged + row * copy.stride + at, present ? load<uint16_t>(from) : 0);
      } else {
        copy_async<kUnit>(staged + row * copy.stride + at, from, present);
      }
    }
  }
}

/// Starts copying lane `i`'s row `own`, or zeros for a null one, to staged row `i`, for `i` below `rows`. The `warps`
/// pass the same rows. `anywhere` is an aligned global address, which is not read.
KVSTORE_DEVICE void copy_rows(const RowCopy& copy, const uint8_t* own, const uint8_t* anywhere, int skipped_bytes,
                              int rows, Share warps, uint8_t* staged) {
  if (copy.unit == 16) return copy_rows_by<16>(copy, own, anywhere, skipped_bytes, rows, warps, staged);
  if (copy.unit == 8) return copy_rows_by<8>(copy, own, anywhere, skipped_bytes, rows, warps, staged);
  if (copy.unit == 4) return copy_rows_by<4>(copy, own, anywhere, skipped_bytes, rows, warps, staged);
  copy_rows_by<2>(copy, own, anywhere, skipped_bytes, rows, warps, staged);
}

/// As `copy_rows` in units of 16 bytes, by the whole thread block, for a tile whose rows lie `source_stride` apart.
KVSTORE_DEVICE void copy_even_rows(const RowCopy& copy, const uint8_t* first_row, int64_t source_stride,
                                   int skipped_bytes, uint8_t* staged) {
  const int own_row = thread_index() >> copy.lane_shift;
  const int rows_each = thread_count() >> copy.lane_shift;
  const int first_unit = lane_index() & ((1 << copy.lane_shift) - 1);
  for (int at = 16 * first_unit; at < copy.filled_bytes; at += 16 << copy.lane_shift) {
    const bool present = skipped_bytes + at < copy.bytes;
    const uint8_t* from = first_row + own_row * source_stride + (present ? skipped_bytes + at : 0);
    for (int row = own_row; row < kTile; row += rows_each, from += rows_each * source_stride)
      copy_async<16>(staged + row * copy.stride + at, from, present);
  }
}

/// Starts copying aligned bytes, by the whole thread block.
KVSTORE_DEVICE void copy_bytes(const uint8_t* from, int bytes, uint8_t* staged) {
  for (int at = 16 * thread_index(); at < bytes; at += 16 * thread_count())
    copy_async<16>(staged + at, from + at, true);
}

/// Bytes from one row of 16-bit operands to the next. The eight rows of a matrix then meet in no bank.
KVSTORE_INLINE constexpr int operand_stride(int padded_channels) { return 2 * padded_channels + 16; }

/// A product's sum does not depend on the order of its channels, so queries are staged in the order that is
/// cheapest to unpack keys in. Within a group, half `h` of the `i`th B register of lane `4g + t` meets the query's
/// place `8i + 2t + h`.
enum class ChannelOrder : uint8_t {
  kNatural,
  kQuads,  // that half is member `i` of quad `t + 4h`: see unpack.h
  kSigns,  // it is bit `i + 4h` of a sketch's byte `t`
};

KVSTORE_DEVICE int place_in_group(ChannelOrder order, int c) {
  if (order == ChannelOrder::kQuads) return 8 * (2 * (c & 1) + (c >> 4)) + 2 * ((c >> 1) & 3) + ((c >> 3) & 1);
  return order == ChannelOrder::kSigns ? 8 * (c & 3) + 2 * (c >> 3) + ((c >> 2) & 1) : c;
}

struct OperandRule {
  Dtype type = Dtype::kF16;
  ChannelOrder order = ChannelOrder::kNatural;
  bool rotated = false;
};

/// Stages a query, by a warp, as a term `high` and, unless `low` is null, what rounding left of it. A null `source`
/// is zeros. `x` is a row of scratch. Returns what products with the staged query must be multiplied by.
KVSTORE_DEVICE float stage_query(const Rows& q, const uint8_t* source, OperandRule rule, float* x, uint8_t* high,
                                 uint8_t* low) {
  const int channels = round_up(q.channels(), kGroup);
  for (int c = lane_index(); c < channels; c += kLanes) x[c] = source != nullptr ? channel_of(q, source, c) : 0.0f;
  if (source != nullptr && rule.rotated) rotate_row(x, channels);
  // A power of two brings the largest channel just below 2^14, so that f16 neither overflows nor drops small ones.
  constexpr uint32_t kOne = 127;
  uint32_t exponent = kOne;
  if (source != nullptr && rule.type == Dtype::kF16)
    exponent = clamped(bits_of(largest_of_row(x, channels)) >> 23, 14u, 254u) - 13;
  const float stretch = float_of((2 * kOne - exponent) << 23);
  const bool half = rule.type == Dtype::kF16;
  const auto narrow = [&](float value) {
    return static_cast<uint16_t>(half ? pack_pair<Dtype::kF16>(value, 0.0f) : pack_pair<Dtype::kBf16>(value, 0.0f));
  };
  const int place = place_in_group(rule.order, lane_index());
  for (int first = 0; first < channels; first += kGroup) {
    const float value = x[first + lane_index()] * stretch;
    const uint16_t term = narrow(value);
    // NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): it infers a null `high` from a null `low`
    store(high + 2 * (first + place), term);
    if (low != nullptr) store(low + 2 * (first + place), narrow(value - (half ? widen_f16(term) : from_bf16(term))));
  }
  return float_of(exponent << 23);
}

}  // namespace kvstore::cuda

// Writing tokens and reading them back. The codecs of core/ are inlined here and vectorized for this instruction
// set; they give the same bytes on all of them.
#pragma once

#include "cpu/baseline.h"

namespace kvstore::cpu {
namespace {

/// Below this many rows, waking other threads costs more than it saves.
constexpr int64_t kFewestThreadedRows = 64;

/// Returns whether a value was clipped.
inline bool write_rows(const StoredHead& stored, const Rows& rows, KeyRange keys, int64_t first_token,
                       CentreRule centres) {
  const Pool& pool = stored.pool;
  const int64_t item_bytes = element_bytes(rows.dtype);
  const bool as_is = !is_quantized(pool.format) && dtype_of(pool.format) == rows.dtype &&
                     pool.channel_bytes == item_bytes && rows.channel_bytes() == item_bytes;
  alignas(kLineBytes) float values[kMaxHeadDim];
  bool clipped = false;
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    const uint8_t* row = rows.row(first_token + key - keys.begin, stored.head);
    if (as_is) {
      memmove(stored.row(key), row, pool.layout.bytes);
    } else {
      read_floats(row, rows.dtype, rows.channel_bytes(), pool.channels, values);
      clipped |= saturates(pool.format, values, pool.layout.padded_channels());
      encode_row(stored, key, centres, values);
    }
  }
  return clipped;
}

inline void refresh_summaries(const Summaries& summaries, const StoredHead& stored, KeyRange keys) {
  const int64_t each = summaries.keys_each(stored.paging.block_size);
  const Buffer<float> scratch(kHeaderTokens * stored.pool.layout.padded_channels());
  for (int64_t first = keys.begin - keys.begin % each; first < keys.end; first += each) {
    refresh_summary(summaries, stored, first, stored.paging.lengths(stored.seq), scratch.data());
  }
}

inline void summarize(const SummarizeParams& params) {
  const Paging& paging = params.paging;
  const int heads = params.k_pool.heads;
  for (int64_t seq = 0; seq < paging.batch(); ++seq) {
    const int64_t length = paging.lengths(seq);
    parallel_for(ceil_div(length, paging.block_size) * heads, thread_count(), [&](int64_t task) {
      const int64_t first = task / heads * paging.block_size;
      if (paging.released_keys(seq).holds(first)) return;
      refresh_summaries(params.summaries, {params.k_pool, paging, seq, static_cast<int>(task % heads)},
                        {first, lesser(first + paging.block_size, length)});
    });
  }
}

inline void update(const UpdateParams& params) {
  struct Run {
    int64_t seq;
    KeyRange keys;
    int64_t first_token;
  };
  std::vector<Run> runs;  // no centre and no summary reaches across runs
  const Paging& paging = params.paging;
  for (int64_t seq = 0; seq < paging.batch(); ++seq) {
    const KeyRange written = params.written_keys(seq);
    for (int64_t key = written.begin; key < written.end; key = runs.back().keys.end) {
      const int64_t end = lesser(written.end, round_up<int64_t>(key + 1, kRunTokens));
      runs.push_back({seq, {key, end}, paging.token_starts(seq) + key - written.begin});
    }
  }
  const int heads = params.k ? params.k.heads() : params.v.heads();
  const bool few = int64_t{paging.token_starts(paging.batch())} * heads < kFewestThreadedRows;
  std::atomic<bool> clipped_keys = false;
  std::atomic<bool> clipped_values = false;
  parallel_for(std::ssize(runs) * heads, few ? 1 : thread_count(), [&](int64_t task) {
    const Run& run = runs[task / heads];
    const StoredHead keys{params.k_pool, paging, run.seq, static_cast<int>(task % heads)};
    const StoredHead values{params.v_pool, paging, run.seq, keys.head};
    if (params.k && write_rows(keys, params.k, run.keys, run.first_token, params.centres)) clipped_keys = true;
    if (params.v && write_rows(values, params.v, run.keys, run.first_token, params.centres)) clipped_values = true;
    if (params.summaries.bytes) refresh_summaries(params.summaries, keys, run.keys);
  });
  if (clipped_keys) warn_of_clipping("keys", params.k_pool.format);
  if (clipped_values) warn_of_clipping("values", params.v_pool.format);
}

__attribute__((noinline)) inline void read_row(const StoredHead& stored, int64_t key, float* out) {
  alignas(kLineBytes) float values[kMaxHeadDim];
  decode_row(stored, key, values);
  std::copy_n(values, stored.pool.channels, out);
}

inline void get(const GetParams& params) {
  parallel_for(ceil_div<int64_t>(params.keys.size(), kRunTokens), thread_count(), [&](int64_t task) {
    for (int64_t i = task * kRunTokens; i < lesser(params.keys.size(), (task + 1) * kRunTokens); ++i) {
      for (int head = 0; head < params.k_pool.heads; ++head) {
        read_row({params.k_pool, params.paging, params.seq, head}, params.keys.begin + i, &params.k(i, head, 0));
        if (params.v_pool.channels > 0)
          read_row({params.v_pool, params.paging, params.seq, head}, params.keys.begin + i, &params.v(i, head, 0));
      }
    }
  });
}

}  // namespace
}  // namespace kvstore::cpu

// A task's queries as float32, with their places.
#pragma once

#include "cpu/simd/vectors.h"

namespace kvstore::cpu {
namespace {

struct Queries {
  const QueryParams& params;
  QueryBlock block;
  Sequence sequence;
  int rows;
  int channels;            // padded to whole groups
  Buffer<float> values;    // [rows, channels], turned by RoPE and not yet scaled
  Buffer<int64_t> places;  // [tokens]

  Queries(const QueryParams& call, const QueryBlock& queries)
      : params(call),
        block(queries),
        sequence(call.scoring, call.paging, queries.seq),
        rows(queries.rows()),
        channels(call.k_pool.layout.padded_channels()),
        values(int64_t{rows} * channels),
        places(queries.tokens) {
    for (int i = 0; i < block.tokens; ++i) places[i] = sequence.query_place(block.first_token + i);
    for (int r = 0; r < rows; ++r) {
      read_floats(call.q.row(block.token(r), block.head(r)), call.q.dtype, call.q.channel_bytes(), call.q.channels(),
                  row(r));
      if (call.scoring.rope_cos) apply_rope(call.scoring, position(r / block.heads), row(r));
    }
  }

  float* row(int r) const { return &values[int64_t{r} * channels]; }
  int64_t position(int token_index) const {
    return sequence.query_position(block.first_token + token_index, places[token_index]);
  }
  StoredHead stored(const Pool& pool) const { return {pool, params.paging, block.seq, block.kv_head}; }
};

}  // namespace
}  // namespace kvstore::cpu

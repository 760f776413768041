// Sums each key's attention weight over a sequence's queries.
#pragma once

#include "cpu/attend/scored_tiles.h"

namespace kvstore::cpu {
namespace {

inline void add_mass(const MassParams& params, const QueryBlock& block) {
  const Queries queries(params, block);
  ScoredTiles tiles(queries, keys_for(params, block), {params.precise});
  tiles.for_each([&] {
    const KeyTile& tile = tiles.tile().keys;
    for (int h = 0; h < block.heads; ++h) {
      Vec sums[kTileVectors] = {};
      for (auto row = static_cast<int>(tiles.band().begin) + h; row < tiles.band().end; row += block.heads) {
        const float lse = params.lse(block.token(row), block.first_head + h);
        if (lse == -kInfinity) continue;
        for (int v = 0; v < kTileVectors; ++v) sums[v] += exponential(load(tiles.scores(row) + v * kLanes) - lse);
      }
      for (int t = 0; t < tile.count; ++t)
        params.mass(block.seq, block.first_head + h, tile.keys[t]) += sums[t / kLanes][t % kLanes];
    }
  });
}

inline void mass(const MassParams& params) {
  const int kv_heads = params.k_pool.heads;
  const int each = tokens_per_task(params.group());
  std::fill_n(params.mass.data, params.mass.size[0] * params.mass.size[1] * params.mass.size[2], 0.0f);
  parallel_for(params.paging.batch() * kv_heads, thread_count(), [&](int64_t task) {
    const int64_t seq = task / kv_heads;
    const auto kv_head = static_cast<int>(task % kv_heads);
    const int64_t end = params.paging.token_starts(seq + 1);
    for (int64_t token = params.paging.token_starts(seq); token < end; token += each) {
      add_mass(params, {seq, token, static_cast<int>(lesser<int64_t>(each, end - token)), kv_head,
                        kv_head * params.group(), params.group()});
    }
  });
}

}  // namespace
}  // namespace kvstore::cpu

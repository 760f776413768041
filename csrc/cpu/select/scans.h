// Runs the scans of one token's heads side by side, on several threads.
//
// The scans take turns at each chunk. One block's summaries lie together, so memory is then read in long streams.
#pragma once

#include "cpu/select/candidates.h"

namespace kvstore::cpu {
namespace {

using Scans = std::vector<const Scan*>;

/// `found` has an entry for each scan.
inline void scan_sketches(const SelectParams& params, int64_t seq, const Scans& scans, KeyRange keys, Found* found) {
  std::vector<Scan::Worker> workers;
  workers.reserve(scans.size());
  for (const Scan* scan : scans) workers.emplace_back(*scan);
  SketchPlaces<kRunTokens> own;
  SketchPlaces<kRunTokens> next;
  next.locate(params, seq, keys.begin, keys.end);
  for (int64_t chunk = keys.begin; chunk < keys.end; chunk += kRunTokens) {
    own = next;
    next.locate(params, seq, chunk + kRunTokens, keys.end);
    for (size_t index = 0; index < scans.size(); ++index) {
      const Scan& scan = *scans[index];
      const HeadSketches coming =
          index + 1 < scans.size() ? scans[index + 1]->of_head(own.at) : scans[0]->of_head(next.at);
      scan.scan_keys(chunk, scan.of_head(own.at), coming, found[index], workers[index]);
    }
  }
}

inline void scan_anchors(const SelectParams& params, const Scans& scans, KeyRange keys, Found* found) {
  const Buffer<float> scratch(params.summaries.anchors * params.k_pool.layout.padded_channels());
  Lookahead ahead;
  for (int64_t chunk = keys.begin; chunk < keys.end; chunk += kRunTokens) {
    for (size_t index = 0; index < scans.size(); ++index) {
      const int64_t next_chunk = index + 1 < scans.size() ? chunk : chunk + kRunTokens;
      ahead.clear();
      scans[(index + 1) % scans.size()]->list_anchors({next_chunk, lesser(next_chunk + kRunTokens, keys.end)}, ahead);
      ahead.seal();
      scans[index]->scan_blocks(chunk, found[index], scratch.data(), ahead);
      ahead.finish();
    }
  }
}

/// Runs `scans` over `keys` of a sequence, and makes `found` what they found: [spans, scans].
inline void run_scans(const SelectParams& params, int64_t seq, const Scans& scans, KeyRange keys, int threads,
                      std::vector<Found>& found) {
  // A span is one task. Under top_p sums would change with the cuts, which then must not depend on the thread count.
  // Otherwise few are best, unless they are so long that a thread which finishes early would wait for long.
  constexpr int64_t kLongestSpan = 16384;
  const int64_t shared_spans = threads == 1 ? 1 : greater<int64_t>(2 * threads, keys.size() / kLongestSpan);
  const int64_t most_spans = params.top_p != 0.0f ? 32 : shared_spans;
  const auto span_keys = round_up<int64_t>(ceil_div(keys.size(), most_spans), 4 * kRunTokens);
  const int64_t spans = ceil_div(keys.size(), span_keys);
  found.resize(spans * scans.size());
  parallel_for(spans, threads, [&](int64_t span) {
    const KeyRange own = keys.overlap({keys.begin + span * span_keys, keys.begin + (span + 1) * span_keys});
    Found* results = &found[span * scans.size()];
    for (size_t index = 0; index < scans.size(); ++index) results[index].clear(scans[index]->rows());
    if (params.summaries.selector == Selector::kSketch) return scan_sketches(params, seq, scans, own, results);
    scan_anchors(params, scans, own, results);
  });
}

inline void anchors(const AnchorParams& params) {
  const int channels = params.k_pool.layout.padded_channels();
  const int64_t block_size = params.paging.block_size;
  parallel_for(params.k_pool.heads, thread_count(), [&](int64_t head) {
    const StoredHead stored{params.k_pool, params.paging, 0, static_cast<int>(head)};
    const Buffer<float> scratch(params.summaries.anchors * channels);
    for (int64_t block = 0; block < params.anchors.size[0]; ++block) {
      const KeyRange keys{block * block_size, lesser<int64_t>((block + 1) * block_size, params.paging.lengths(0))};
      const float* found = block_anchors(params.summaries, stored, keys, params.importance, scratch.data());
      for (int a = 0; a < params.summaries.anchors; ++a)
        std::copy_n(found + a * channels, params.k_pool.channels, &params.anchors(block, a, head, 0));
    }
  });
}

}  // namespace
}  // namespace kvstore::cpu

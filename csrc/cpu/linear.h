// A bf16 linear layer for a few tokens, as in a decode step: the weights are read once, where they lie.
#pragma once

#include "cpu/simd/vectors.h"

namespace kvstore::cpu {
namespace {

/// A register block: `sum_each` folds four sums at once, and the tokens take the registers that are left.
constexpr int kLinearOutputs = 4;
constexpr int kLinearTokens = kRegisters == 32 ? 6 : 2;
/// Outputs of one task. Smaller tasks balance better, but each starts with nothing prefetched.
constexpr int64_t kTaskOutputs = 64;

#ifndef KVSTORE_BF16_DOT
KVSTORE_INLINE Vec add_bf16_pairs(Vec sum, Words a, Words b) {
  sum = fma(as_floats(shift_up(a, 16)), as_floats(shift_up(b, 16)), sum);
  return fma(as_floats(a & ~0xffff), as_floats(b & ~0xffff), sum);
}
#endif

/// out [kTokens, kTaskOutputs] gets four products for each token from `token` on. Each turn prefetches `pace` bytes.
template <int kTokens>
KVSTORE_INLINE void multiply_weights(const LinearParams& params, const uint16_t* const (&weights)[kLinearOutputs],
                                     int token, float* out, const uint8_t*& ahead, int64_t pace) {
  Vec sums[kTokens][kLinearOutputs] = {};
  for (int64_t c = 0; c < params.x.size[1]; c += int64_t{2} * kLanes, ahead += pace) {
    Words own[kLinearOutputs];
    KVSTORE_UNROLL
    for (int64_t o = 0; o < kLinearOutputs; ++o) {
      own[o] = load_as<Words>(weights[o] + c);
      if (o * kLineBytes < pace) __builtin_prefetch(ahead + o * kLineBytes);
    }
    KVSTORE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      const auto x = load_as<Words>(&params.x(token + t, 0) + c);
      KVSTORE_UNROLL
      for (int o = 0; o < kLinearOutputs; ++o) sums[t][o] = add_bf16_pairs(sums[t][o], own[o], x);
    }
  }
  KVSTORE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    const Four totals = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
    __builtin_memcpy(out + t * kTaskOutputs, &totals, sizeof(totals));
  }
}

inline void linear_task(const LinearParams& params, int64_t first, int count) {
  const auto tokens = static_cast<int>(params.x.size[0]);
  // The first block of tokens takes the weights from memory and the others from L1, so all share the prefetches.
  const auto pace = ceil_div<int64_t>(kLinearOutputs * sizeof(Words), ceil_div(tokens, kLinearTokens));
  const Buffer<float> sums(tokens * kTaskOutputs);
  for (int done = 0; done < count; done += kLinearOutputs) {
    const uint16_t* weights[kLinearOutputs];
    for (int o = 0; o < kLinearOutputs; ++o) weights[o] = &params.weight(first + lesser(done + o, count - 1), 0);
    const auto* ahead = reinterpret_cast<const uint8_t*>(weights[kLinearOutputs - 1] + params.x.size[1]);
    for_row_blocks<kLinearTokens>(0, tokens, [&](auto block, int token) {
      multiply_weights<block.value>(params, weights, token, &sums[token * kTaskOutputs + done], ahead, pace);
    });
  }
  for (int token = 0; token < tokens; ++token) {
    float* own = &sums[token * kTaskOutputs];
    for (int o = 0; params.bias && o < count; ++o) own[o] += from_bf16(params.bias(first + o));
    write_floats(own, count, Dtype::kBf16, 2, reinterpret_cast<uint8_t*>(&params.out(token, first)));
  }
}

inline void linear(const LinearParams& params) {
  const int64_t outputs = params.weight.size[0];
  parallel_for(ceil_div(outputs, kTaskOutputs), thread_count(), [&](int64_t task) {
    linear_task(params, task * kTaskOutputs, static_cast<int>(lesser(kTaskOutputs, outputs - task * kTaskOutputs)));
  });
}

}  // namespace
}  // namespace kvstore::cpu

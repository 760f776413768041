"""The block selectors' rules, stated in plain PyTorch."""

import torch

BLOCK_SELECTORS = ("minmax", "mean", "max", "strided", "important")


def anchors(k, importance, sparse):
    """One block's anchors [anchors, kv_heads, dim], from its keys [n, kv_heads, dim] and importance [n, heads]."""
    n, kv_heads, _ = k.shape
    ranks = torch.arange(sparse.anchors)
    if sparse.selector == "minmax":
        return torch.stack([k.amin(0), k.amax(0)])
    if sparse.selector == "mean":
        return k.mean(0, keepdim=True)
    if sparse.selector == "max":
        return k.amax(0, keepdim=True)
    if sparse.selector == "strided":
        return k[ranks * n // sparse.anchors]
    best_first = importance.unflatten(1, (kv_heads, -1)).sum(-1).argsort(dim=0, stable=True).flip(0)
    return k[best_first[ranks.clamp(max=n - 1)], torch.arange(kv_heads)]


def all_anchors(k, importance, sparse, block_size):
    blocks = zip(k.split(block_size), importance.split(block_size), strict=True)
    return torch.stack([anchors(keys, weights, sparse) for keys, weights in blocks])


def ranking(scores, candidates):
    """Best first; equal scores go to the later block."""
    return sorted(candidates, key=lambda block: (scores[block], block), reverse=True)


def choose(q, k, importance, sparse, block_size):
    """The sorted keys that one query q [heads, dim] at the last of the keys k reads: a list for each choice."""
    (heads, _), (length, kv_heads, _) = q.shape, k.shape
    summary = all_anchors(k.double(), importance, sparse, block_size).repeat_interleave(heads // kv_heads, dim=2)
    scores = (summary * q).amax(1).sum(-1).T.tolist()
    blocks = [set(keys.tolist()) for keys in torch.arange(length).split(block_size)]
    always = {j for j in range(length) if j < sparse.sink_tokens or j >= length - sparse.local_tokens}
    # Importance is kept for a KV head: the sum over its query heads.
    shared = importance.unflatten(1, (kv_heads, -1)).sum(-1).repeat_interleave(heads // kv_heads, dim=1)

    def unread(chosen):
        return [block for block, keys in enumerate(blocks) if not keys <= chosen]

    def take(chosen, order):
        for block in order:
            if len(chosen | blocks[block]) > sparse.budget:
                break
            chosen = chosen | blocks[block]
        return chosen

    choices = []
    for group in torch.arange(heads).chunk({"layer": 1, "kv_head": kv_heads, "q_head": heads}[sparse.granularity]):
        mass = [weights.sum().item() for weights in shared[:, group].split(block_size)]
        chosen = take(always, ranking(mass, unread(always))[: sparse.preselect])
        turns = zip(*(ranking(scores[head], unread(chosen)) for head in group), strict=True)
        choices.append(sorted(take(chosen, [block for turn in turns for block in turn])))
    return choices

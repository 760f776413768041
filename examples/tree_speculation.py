"""A small decoder written directly on `KVCache`, compiled, that checks a whole tree of guesses in each pass.

The weights are random, so the text means nothing. What the example shows is that speculation gives the tokens of
plain greedy decoding in fewer passes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

import kvstore

VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_DIM = 48, 128, 2, 4, 2, 32

# Node 0 is the last token known. Each other node is (parent, rank): that parent's rank-th most common successor.
TREE = [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (3, 0), (6, 0)]

Forward = Callable[..., tuple[Tensor, Tensor]]


class Layer(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM))
        self.out = nn.Linear(HEADS * HEAD_DIM, WIDTH)
        self.mlp = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.slopes = nn.Buffer(kvstore.alibi_slopes(HEADS))

    def forward(
        self, x: Tensor, cache: kvstore.KVCache, step: kvstore.Step, tree: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(x).unflatten(-1, (-1, HEAD_DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        cache.update(self.index, step, k, v)
        # Under a tree mask ALiBi places each node by its depth, so the model needs no positions of its own.
        x = x + self.out(cache.attend(self.index, step, q, alibi_slopes=self.slopes, tree_mask=tree).flatten(1))
        return x + self.mlp(x), torch.stack([k, v])


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(index) for index in range(LAYERS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(
        self, tokens: Tensor, cache: kvstore.KVCache, step: kvstore.Step, tree: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the best token after each of `tokens`, and their keys and values [layers, 2, tokens, ...]."""
        x, written = self.embed(tokens), []
        for layer in self.layers:
            x, kv = layer(x, cache, step, tree)
            written.append(kv)
        return self.head(x).argmax(-1), torch.stack(written)


def greedy(forward: Forward, cache: kvstore.KVCache, seq: int, text: list[int], length: int) -> list[int]:
    text = list(text)
    while len(text) < length:
        best, _ = forward(torch.tensor(text[-1:]), cache, cache.extend([seq], [1]))
        text.append(int(best))
    return text


def guess(text: list[int]) -> list[int]:
    """A token for each node of the tree, from what has followed each token so far."""
    successors: dict[int, Counter[int]] = defaultdict(Counter)
    for token, following in pairwise(text):
        successors[token][following] += 1
    nodes = text[-1:]
    for parent, rank in TREE:
        common = successors[nodes[parent]].most_common(rank + 1)
        nodes.append(common[rank][0] if rank < len(common) else 0)
    return nodes


def speculate(
    forward: Forward, cache: kvstore.KVCache, seq: int, text: list[int], length: int
) -> tuple[list[int], int]:
    tree = torch.eye(len(TREE) + 1, dtype=torch.bool)
    for node, (parent, _) in enumerate(TREE, start=1):
        tree[node] |= tree[parent]

    text, passes = list(text), 0
    while len(text) < length:
        nodes, stored = guess(text), cache.length(seq)
        # Blocks are allocated here, outside the compiled graph.
        best, kv = forward(torch.tensor(nodes), cache, cache.extend([seq], [len(nodes)]), tree)
        passes += 1

        branch = [0]
        for node, (parent, _) in enumerate(TREE, start=1):
            if parent == branch[-1] and nodes[node] == best[parent]:
                branch.append(node)
        text += best[branch].tolist()

        # Keep the branch that was right: drop the tree, and write that branch's keys and values again.
        cache.truncate(seq, stored)
        step = cache.extend([seq], [len(branch)])
        for layer, (k, v) in enumerate(kv[:, :, branch]):
            cache.update(layer, step, k, v)
    return text[:length], passes


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    model, cache = Decoder(), kvstore.KVCache(LAYERS, KV_HEADS, HEAD_DIM, kv_dtype="f32")
    prompt, new_tokens = torch.randint(VOCABULARY, (40,)).tolist(), 100
    seq = cache.new_sequence()
    model(torch.tensor(prompt[:-1]), cache, cache.extend([seq], [len(prompt) - 1]))

    expected = greedy(model, cache, cache.fork(seq), prompt, len(prompt) + new_tokens)
    text, passes = speculate(torch.compile(model, fullgraph=True), cache, seq, prompt, len(expected))
    if text != expected:
        raise SystemExit("speculation and greedy decoding disagree")
    print(f"{new_tokens} tokens in {passes} compiled passes, the same as greedy decoding")


if __name__ == "__main__":
    main()

"""A random value for each option of `attend`, shaped for a given batch."""

import random

import torch

import kvstore

NAMES = (
    "scale",
    "not_causal",
    "window",
    "bool_mask",
    "additive_mask",
    "tree_mask",
    "visible",
    "softcap",
    "alibi_slopes",
    "relative_bias",
    "relative_kv",
    "rope",
    "positions",
    "sink_logits",
    "precise",
)


def rope_tables(positions, rotary_dim):
    frequencies = 10000.0 ** -(torch.arange(0, rotary_dim, 2, dtype=torch.float64) / rotary_dim)
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * frequencies
    return angles.cos().float(), angles.sin().float()


def tree_mask(parents):
    """Row i marks node i and its ancestors; a parent of -1 is the stored sequence."""
    mask = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            mask[node] |= mask[parent]
    return mask


class RandomOptions:
    """Each method named in `NAMES` returns keyword arguments of `attend`."""

    def __init__(self, batch, counts, seed=0):
        self.batch, self.counts, self.rng = batch, counts, random.Random(seed)
        self.lengths = [batch.cache.length(seq) for seq in batch.seqs]
        self.tokens, self.heads, self.longest = sum(counts), batch.heads, max(self.lengths)

    def draw(self, names):
        return {key: value for name in names for key, value in getattr(self, name)().items()}

    def scale(self):
        return {"scale": self.rng.uniform(0.3, 2.0) * self.batch.head_dim**-0.5}

    def not_causal(self):
        return {"causal": False}

    def window(self):
        return {"window": self.rng.choice([1, 7, 32, 45, 130]), "sink_tokens": self.rng.choice([0, 1, 4, 40])}

    def bool_mask(self):
        rows = self.rng.choice([(), (self.tokens, 1), (1, self.heads), (self.tokens, self.heads)])
        mask = torch.rand(*rows, self.longest) < 0.7
        gap = self.rng.randrange(self.longest)
        mask[..., gap : gap + self.longest // 3] = False  # Long enough to hide whole tiles.
        return {"mask": mask}

    def additive_mask(self):
        shown = self.bool_mask()["mask"]
        dtype = self.rng.choice([torch.float32, torch.float16, torch.bfloat16])
        return {"mask": torch.randn(shown.shape).masked_fill(~shown, -torch.inf).to(dtype)}

    def tree_mask(self):
        trees = [tree_mask([self.rng.randrange(-1, node) for node in range(count)]) for count in self.counts]
        return {"tree_mask": torch.cat([torch.nn.functional.pad(t, (0, max(self.counts) - len(t))) for t in trees])}

    def visible(self):
        lists, width = self.rng.choice([1, self.batch.kv_heads, self.heads]), self.rng.choice([5, 33, 100])
        keys = torch.rand(self.tokens, lists, self.longest).argsort(-1)[..., :width]
        lengths = torch.tensor(self.lengths).repeat_interleave(torch.tensor(self.counts))[:, None, None]
        return {"visible": keys.masked_fill((keys >= lengths) | (torch.rand(keys.shape) < 0.1), -1).int()}

    def softcap(self):
        return {"softcap": self.rng.choice([0.5, 3.0, 50.0])}

    def alibi_slopes(self):
        return {"alibi_slopes": 0.1 * torch.rand(*self.rng.choice([(), (len(self.counts),)]), self.heads)}

    def relative_bias(self):
        buckets = torch.randint(16, (self.rng.choice([1, 20, 128]),), dtype=torch.int32)
        return {"relative_bias": kvstore.RelativeBias(buckets, torch.randn(16, self.heads))}

    def relative_kv(self):
        rows = (self.rng.choice([1, 9, 70]), self.rng.choice([1, self.heads]))
        values = torch.randn(*rows, self.batch.v_head_dim) if self.rng.random() < 0.7 else None
        return {"relative_kv": kvstore.RelativeKV(0.5 * torch.randn(*rows, self.batch.head_dim), values)}

    def rope(self):
        pairs = self.batch.head_dim // 2
        tables = rope_tables(2 * self.longest, 2 * self.rng.choice([pairs, (pairs + 1) // 2]))
        return {"rope": kvstore.Rope(*tables, interleaved=self.rng.random() < 0.5)}

    def positions(self):
        return {
            "q_positions": torch.randint(2 * self.longest, (self.tokens,), dtype=torch.int32),
            "k_positions": torch.randint(2 * self.longest, (len(self.counts), self.longest), dtype=torch.int32),
        }

    def sink_logits(self):
        return {"sink_logits": 2 * torch.randn(self.heads)}

    def precise(self):
        return {"precise": True}

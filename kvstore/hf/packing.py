"""The map between a model's padded batch and the packed tokens that the cache stores."""

from functools import cached_property

import torch

from kvstore.errors import UnsupportedModelError
from kvstore.hf.masks import Rule
from kvstore.hf.pool import PAD, Row


class Packing:
    """Where each token of one forward pass comes from.

    The model counts *slots*, padding included. The cache holds real tokens only, so that padding costs nothing and a
    row's first key is its first token whatever the rest of the batch is.
    """

    def __init__(self, rows: list[Row], ids: list[list[int]], mask: torch.Tensor | None = None) -> None:
        """`ids` are each row's new slots; `mask` [rows, all slots] is the caller's `attention_mask`, on the CPU."""
        self.rows, self.ids = rows, ids
        self.counts = [len(new) - new.count(PAD) for new in ids]
        self.lengths = [row.length + count for row, count in zip(rows, self.counts, strict=True)]
        self.past = [len(row.ids) for row in rows]
        self.slot_count = sum(map(len, ids))
        self.padded = sum(self.lengths) < sum(self.past) + self.slot_count
        self.real: torch.Tensor | None = None  # which of the new slots hold tokens, unless all do
        if sum(self.counts) < self.slot_count:
            self.real = (torch.tensor(ids, device="cpu").flatten() != PAD).nonzero()[:, 0]
        self.shown: torch.Tensor | None = None  # `mask`, where it hides tokens that are stored
        if mask is not None and not (torch.equal(mask, self.stored) if self.padded else mask.all()):
            if (mask & ~self.stored).any():
                raise ValueError("attention_mask shows slots that were padding when the cache read them")
            self.shown = mask
        self._rule_masks: dict[tuple[Rule, bool], torch.Tensor | None] = {}

    def pack(self, states: torch.Tensor) -> torch.Tensor:
        """[batch, heads, slots, dim] -> [tokens, heads, dim]"""
        flat = states.squeeze(2) if states.shape[2] == 1 else states.transpose(1, 2).flatten(0, 1)
        return flat if self.real is None else flat[self.real.to(flat.device)]

    def unpack(self, out: torch.Tensor, batch: int, slots: int) -> torch.Tensor:
        """[tokens, heads, dim] -> [batch, slots, heads, dim], with zeros for padding."""
        if self.real is not None:
            out = out.new_zeros(batch * slots, *out.shape[1:]).index_copy(0, self.real.to(out.device), out)
        return out.unsqueeze(1) if slots == 1 else out.unflatten(0, (batch, slots))

    @cached_property
    def stored(self) -> torch.Tensor:
        """bool [rows, all slots]"""
        past = torch.stack([row.id_tensor() for row in self.rows])
        return torch.cat((past, torch.tensor(self.ids, dtype=torch.int32, device="cpu")), dim=1) != PAD

    @cached_property
    def query_rows(self) -> torch.Tensor:
        """[tokens]: the row of each query."""
        return torch.arange(len(self.rows), device="cpu").repeat_interleave(torch.tensor(self.counts, device="cpu"))

    @cached_property
    def query_places(self) -> torch.Tensor:
        """[tokens]: the place of each query among its row's stored tokens."""
        spans = zip(self.lengths, self.counts, strict=True)
        return torch.cat([torch.arange(length - count, length, device="cpu") for length, count in spans])

    @cached_property
    def key_slots(self) -> torch.Tensor:
        """[rows, longest]: the slot of each stored token. What follows a short row's end is never read."""
        if not self.padded:
            return torch.arange(max(self.lengths), device="cpu").expand(len(self.rows), -1)
        return (~self.stored).to(torch.uint8).argsort(dim=1, stable=True)[:, : max(self.lengths)]

    @cached_property
    def query_slots(self) -> torch.Tensor:
        """[tokens]"""
        return self.key_slots[self.query_rows, self.query_places] if self.padded else self.query_places

    def rule_mask(self, rule: Rule, streamed: bool, device: torch.device) -> torch.Tensor | None:
        """What `rule` and the caller hide beyond the cache's own causal window: bool [tokens, 1, longest] or None."""
        if not (self.padded or rule.chunk or self.shown is not None):
            return None
        if (rule, streamed) not in self._rule_masks:
            mask = None if streamed else self._reach_mask(rule)
            if self.shown is not None:
                shown = self.shown.gather(1, self.key_slots)[self.query_rows]
                mask = shown if mask is None else mask & shown
            self._rule_masks[rule, streamed] = None if mask is None else mask[:, None].to(device)
        mask = self._rule_masks[rule, streamed]
        return None if mask is None else mask.to(device)

    def _reach_mask(self, rule: Rule) -> torch.Tensor | None:
        """Models measure windows and chunks in slots, which differs from tokens where padding lies in between."""
        if rule.chunk:
            starts = self.key_slots[:, 0] if self.shown is None else self.shown.to(torch.uint8).argmax(dim=1)
            first = self.query_slots - (self.query_slots - starts[self.query_rows]) % rule.chunk
        elif rule.window:
            first = self.query_slots - rule.window + 1
        else:
            return None
        oldest = (self.query_places - (rule.chunk or rule.window or 0) + 1).clamp(min=0)
        if (self.key_slots[self.query_rows, oldest] >= first).all():
            return None
        if self.padded:
            return self.key_slots[self.query_rows] >= first[:, None]
        return self.key_slots[:1] >= first[:, None]

    def pack_mask(self, mask: torch.Tensor, batch: int, slots: int, cross: bool) -> torch.Tensor:
        """A mask or bias [batch or 1, heads or 1, slots or 1, all slots] -> [tokens, heads or 1, longest]."""
        if batch != len(self.rows):
            raise UnsupportedModelError("a model that builds a dense attention mask or bias cannot be scheduled")
        total = self.rows[0].cross_length if cross else self.past[0] + slots
        if mask.ndim != 4 or mask.shape[3] < total:
            raise ValueError(f"the attention mask has shape {list(mask.shape)}, but it must cover {total} keys")
        packed = self.pack(mask[..., :total].expand(batch, -1, slots, -1))
        if cross or not self.padded:
            return packed
        index = self.key_slots[self.query_rows][:, None].to(packed.device)
        return packed.gather(2, index.expand(-1, packed.shape[1], -1))

"""Which of a cache's tokens a new prompt can go on from."""

from bisect import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kvstore.engine.identity import PER_CALL, Identity
from kvstore.engine.rows import PAD, UNKNOWN, Row
from kvstore.hf.reuse.digests import COPIED, MEDIA, digests_of, embedding_digests, encoded_slots, has_media
from kvstore.hf.storage.runner import CacheRunner


def _first(flags: torch.Tensor) -> int:
    """The index of the first flag that is set, or else their number."""
    found = flags.nonzero()
    return int(found[0]) if len(found) else len(flags)


class Unpadded(NamedTuple):
    """A row or a prompt, less the padding that has no bearing on its keys."""

    ids: torch.Tensor
    digests: torch.Tensor
    slots: torch.Tensor  # where each stood, and then the number of all slots

    @classmethod
    def of(cls, ids: torch.Tensor, digests: torch.Tensor, padding: str) -> "Unpadded":
        """`padding` says which is left out: "all", "left" or "none"."""
        kept = {"all": ids != PAD, "left": (ids != PAD).cumsum(0) > 0, "none": ids >= PAD}[padding]
        return cls(ids[kept].long(), digests[kept], torch.cat([kept.nonzero()[:, 0], digests.new_tensor([len(ids)])]))

    def sort_key(self) -> bytes:
        return torch.stack([self.ids, self.digests], 1).numpy().tobytes()


class Match(NamedTuple):
    shared: int  # slots of the prompt that the row can serve
    needed: int  # slots of the prompt that only the row can supply
    row: int


@dataclass(frozen=True)
class Prompt:
    """Whole texts, to be compared with what a cache holds."""

    model: Any
    ids: torch.Tensor  # [rows, slots]
    digests: torch.Tensor | None = None  # [rows, slots]; None where ids tell everything
    complete: bool = True  # False if it may rely on a cache for images that did not come with it
    placed_by_images: bool = False  # the position of a token depends on the sizes of the images before it

    @classmethod
    def of(cls, model: Any, ids: torch.Tensor, inputs: dict[str, Any]) -> "Prompt":
        digests = digests_of(model.config, inputs, has_media(inputs), ids, 0, [0])
        media, encoded = digests == MEDIA, encoded_slots(inputs)
        placed_by_images = getattr(inputs.get("position_ids"), "ndim", 0) == 3
        if 0 < encoded < media.sum():  # a later turn of a chat, which brings only its new images
            earlier = media & (media.flip(1).cumsum(dim=1).flip(1) > encoded // len(ids))
            return cls(model, ids, digests.masked_fill(earlier, 0), False, placed_by_images)
        return cls(model, ids, digests, bool(media.any() or (ids == UNKNOWN).any()), placed_by_images)

    def compare(self, text: Unpadded, row: Unpadded) -> tuple[int, int]:
        """How many entries of `text` the row shares, and how many of the row's it cannot do without."""
        ids, own = text.ids[: len(row.ids)], row.digests.clone()
        own_ids = row.ids[: len(ids)]
        shared = _first((own_ids != ids) & (own_ids != UNKNOWN) & ((ids != UNKNOWN) | (own_ids == PAD)))
        if self.digests is None:
            return shared, 0
        shared = _first(text.digests[:shared] == MEDIA)
        relied_on = own == COPIED if self.complete else (own == COPIED) | (own == MEDIA)
        needed = shared - _first(relied_on[:shared].flip(0))
        if needed:  # tokens of one image see each other, so it stands or falls as a whole
            needed += _first(~relied_on[needed:])
            # Without the images such a model places the rest as in its last call, which may have had others.
            checkable = self.placed_by_images and own[needed - 1] == MEDIA and needed < len(ids)
            if checkable and own[needed] != text.digests[needed]:
                return 0, needed

        ids, own_ids, own = ids[:shared], own_ids[:shared], own[:shared]
        trusted = relied_on[:shared].clone()
        trusted[:needed] |= own_ids[:needed] != UNKNOWN  # without its images, a prompt may not know its positions
        either = torch.maximum(ids, own_ids)
        embedded = (torch.minimum(ids, own_ids) == UNKNOWN) & (either >= 0) & (own >= 0)  # on one side only
        if embedded.any():
            own[embedded] ^= embedding_digests(self.model, either[embedded])
        return _first((own != text.digests[:shared]) & ~trusted), needed


class Reuse:
    """The rows that each text of a prompt goes on from. Its time is linear in the rows, apart from sorting them."""

    def __init__(self, runner: CacheRunner, prompt: Prompt, now: Identity) -> None:
        self.rows, self.prompt, pools = runner.read_ids(), prompt, runner.store.pools
        # Windows and recurrent layers count the padding between tokens. A stock cache has stored all of its own.
        self.recurrent = bool(pools.states)
        padding = "left" if self.recurrent or any(cache.window for cache in runner.store.caches) else "all"
        padding = "none" if any(COPIED in row.digests[:1] for row in self.rows) else padding
        self.keeps_slots = padding == "none"
        digests = torch.zeros_like(prompt.ids) if prompt.digests is None else prompt.digests
        self.texts = [Unpadded.of(ids, own, padding) for ids, own in zip(prompt.ids, digests, strict=True)]
        self.stored = [Unpadded.of(row.id_tensor(), row.digest_tensor(), padding) for row in self.rows]
        self.usable = [
            row.identity and not row.identity.difference(now) and PER_CALL not in now.adapters for row in self.rows
        ]
        order = sorted((text.sort_key(), number) for number, text in enumerate(self.stored))
        self.matches = []
        for number, text in enumerate(self.texts):
            # The row that shares most is next to the text in that order. Among equals, the row in its place wins.
            place = bisect(order, (text.sort_key(), 0))
            rows = dict.fromkeys(
                [number * len(self.rows) // len(self.texts), *(n for _, n in order[max(place - 1, 0) : place + 1])]
            )
            self.matches.append(max((self._match(text, row) for row in rows), key=lambda match: match.shared))

    def _match(self, text: Unpadded, row: int) -> Match:
        shared, needed = self.prompt.compare(text, self.stored[row])
        beyond = max(needed - len(text.ids), 0)
        needed = int(text.slots[needed - beyond - 1]) + 1 + beyond if needed else 0
        return Match(int(text.slots[shared if self.usable[row] else 0]), needed, row)

    @property
    def shared(self) -> int:
        """The slots that all texts share with their rows."""
        return min(match.shared for match in self.matches)

    def _pairs(self) -> "zip[tuple[Unpadded, int]]":
        return zip(self.texts, (match.row for match in self.matches), strict=True)

    def _latest_start(self, text: Unpadded, number: int, most: int) -> int:
        """The last of the text's slots, up to `most`, from which that row can go on."""
        stored, count = self.stored[number], int((text.slots < most).sum())
        if count in (0, len(stored.ids)):
            return most
        places = (stored.ids[:count] != PAD).nonzero()[:, 0]
        length = self.rows[number].latest_start(len(places))
        if length == (count if self.recurrent else len(places)):
            return most
        return int(text.slots[places[length - 1]]) + 1 if length else int(text.slots[0])

    def slots_to_keep(self, most: int, rereads: int) -> int:
        """How many of the prompt's slots, up to `most`, need not be read. The last `rereads` are, where they can be."""
        needed, slots = max(match.needed for match in self.matches), self.prompt.ids.shape[1]
        kept = min(most, max(slots - rereads, needed), self.shared)
        while kept > (start := min(self._latest_start(*pair, kept) for pair in self._pairs())):
            kept = start
        kept *= bool((self.prompt.ids[:, :kept] != PAD).any())
        if kept < needed and any(MEDIA in self.rows[match.row].digests for match in self.matches if match.needed):
            raise ValueError(
                f"the prompt must be read again from token {kept}, but the cache holds images or other inputs up to"
                f" token {needed} that did not come with it: pass them all again, or reset() the cache"
            )
        if 0 < kept < needed:
            raise ValueError(
                f"the cache holds {needed} tokens from a stock cache, and without their ids it cannot tell what they"
                " share with the prompt: pass a prompt that continues the cache, or reset() it"
            )
        return kept

    def fork_rows(self, kept: int) -> list[Row]:
        """Return rows that hold the prompt's first `kept` slots."""
        forks = []
        for ids, (text, number) in zip(self.prompt.ids, self._pairs(), strict=True):
            stored, count = self.stored[number], int((text.slots < kept).sum())
            forks.append(row := self.rows[number].fork(int(stored.slots[count - 1]) + 1 if count else 0))
            if not self.keeps_slots:  # lay its tokens out under the prompt's padding
                laid = torch.stack([torch.full_like(ids[:kept], PAD), torch.zeros_like(ids[:kept])]).long()
                laid[:, text.slots[:count]] = torch.stack([stored.ids[:count], stored.digests[:count]])
                row.record(0, *laid.tolist())
        return forks


def inputs_behind(rows: list[Row], device: torch.device) -> dict[str, torch.Tensor] | None:
    """The inputs of a pass that reads the rows again; None if anything but ids and usual positions went into them."""
    if not any(row.length for row in rows):
        return None
    ids, digests = torch.stack([row.id_tensor() for row in rows]).long(), torch.stack([r.digest_tensor() for r in rows])
    real = ids != PAD
    # `generate` leaves padding out of the positions, and a plain pass counts it.
    for positions in ((real.cumsum(1) - 1).clamp(min=0), torch.arange(ids.shape[1], device="cpu").expand_as(ids)):
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": real.long(), "position_ids": positions}
        if UNKNOWN not in ids and torch.equal(digests, digests_of(None, inputs, False, ids, 0, [0])):
            return {name: tensor.to(device) for name, tensor in inputs.items()}
    return None

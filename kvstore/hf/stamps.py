"""Whether a cached slot is what a new prompt would make of it, which token ids alone do not tell.

A slot's *stamp* is a digest of whatever else went into its keys: its embedding, token type and position id. It is 0 for
a plain token at its usual position, and negative where the inputs cannot be compared.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kvstore.hf.pool import PAD, UNKNOWN, Row

MEDIA = -1  # filled by an image, audio or the like: a prompt that comes without those relies on the cache for it
COPIED = -2  # from a stock cache, and taken on trust
UNMATCHED = -3  # never reused by another prompt, as it was read under a mask that the prompt does not state

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_NOT_MEDIA = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "cache", *TOKEN_TYPES,
    "labels", "shift_labels", "num_items_in_batch", "logits_to_keep",
}  # fmt: skip
_MODALITIES = ("image", "video", "audio")


def _digests(kind: str, values: torch.Tensor) -> torch.Tensor:
    """[slots, anything] -> int64 [slots], none negative."""
    name, rows = kind.encode(), values.detach().cpu().contiguous().numpy()
    hashes = (hashlib.blake2b(name + row.tobytes(), digest_size=8).digest() for row in rows)
    return torch.tensor([int.from_bytes(each, "little") >> 1 for each in hashes], dtype=torch.int64, device="cpu")


def _placeholders(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Which of `ids` media may fill: all, if the model does not name the tokens that stand for them."""
    named = [token for kind in _MODALITIES if (token := getattr(model.config, f"{kind}_token_id", None)) is not None]
    return torch.isin(ids, ids.new_tensor([*named, UNKNOWN])) if named else ids != PAD


def _encoded_slots(inputs: Mapping[str, Any]) -> int:
    """How many placeholders the images and videos that `generate` has encoded will fill."""
    outputs = (getattr(each, "pooler_output", None) for each in (inputs.get("mm_encoder_outputs") or {}).values())
    return sum(part.shape[:-1].numel() for parts in outputs if parts is not None for part in parts)


def has_media(inputs: Mapping[str, Any]) -> bool:
    """Any tensor of unknown purpose counts."""
    others = [value for name, value in inputs.items() if name not in _NOT_MEDIA]
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(others))


def stamps_of(model: Any, inputs: Mapping[str, Any], ids: torch.Tensor, rows: Sequence[Row] = ()) -> torch.Tensor:
    """The stamps of a pass over `ids` [rows, slots] that continues `rows`, or starts anew: int64 [rows, slots]."""
    stamps, real, count = torch.zeros_like(ids, dtype=torch.int64), ids != PAD, ids.shape[1]

    def add(kind: str, values: torch.Tensor, where: torch.Tensor) -> None:
        """`values` is [rows or 1, slots, anything]."""
        if where.any():
            stamps[where] ^= _digests(kind, values.cpu().expand(*ids.shape, -1)[where])

    if (positions := inputs.get("position_ids")) is None:
        positions = torch.arange(count, device="cpu") + (len(rows[0].ids) if rows else 0)
    usual = real.cumsum(dim=1) + ids.new_tensor([row.length - 1 for row in rows] or [-1])[:, None]
    # Multimodal models rotate by three axes. They pass one for all three, the three, or those after one for the mask.
    shifts = (positions[..., -count:].cpu() - usual).reshape(-1, *ids.shape)[-3:]
    if (moved := real & shifts.any(dim=0)).any():
        add("position", (shifts.expand(3, -1, -1) if len(shifts) == 1 else shifts).permute(1, 2, 0), moved)
    for name in TOKEN_TYPES:
        if (types := inputs.get(name)) is not None:
            types = torch.atleast_2d(types)[:, -count:].cpu().long()
            # 0 is text among media types, but GPT-2 adds an embedding for it.
            add(name, types[..., None], real if name == "token_type_ids" else real & (types != 0))
    if (embeddings := inputs.get("inputs_embeds")) is not None:
        add("embedding", embeddings.flatten(2).float(), real)
    if has_media(inputs):
        stamps[_placeholders(model, ids)] = MEDIA
    return stamps


def mark_lookahead(stamps: torch.Tensor, mask: torch.Tensor, real: torch.Tensor) -> None:
    """Mark the slots that see later ones, or are so seen, under `mask` [rows or 1, heads or 1, slots, slots]."""
    shown = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    ahead = shown.any(dim=1).cpu().triu(1) & real[:, :, None] & real[:, None]
    stamps[ahead.any(dim=1) | ahead.any(dim=2)] = MEDIA if (stamps == MEDIA).any() else UNMATCHED


@dataclass(frozen=True)
class Prompt:
    """Whole texts, to be compared with what a cache holds."""

    model: Any
    ids: torch.Tensor  # [rows, slots]
    stamps: torch.Tensor | None = None  # [rows, slots]; None where ids tell everything
    complete: bool = True  # False if it may rely on a cache for images that did not come with it
    placed_by_images: bool = False  # the position of a token depends on the sizes of the images before it

    @classmethod
    def of(cls, model: Any, ids: torch.Tensor, inputs: Mapping[str, Any]) -> "Prompt":
        stamps = stamps_of(model, inputs, ids)
        media, encoded = stamps == MEDIA, _encoded_slots(inputs)
        placed_by_images = getattr(inputs.get("position_ids"), "ndim", 0) == 3
        if 0 < encoded < media.sum():  # a later turn of a chat, which brings only its new images
            earlier = media & (media.flip(1).cumsum(dim=1).flip(1) > encoded // len(ids))
            return cls(model, ids, stamps.masked_fill(earlier, 0), False, placed_by_images)
        return cls(model, ids, stamps, bool(media.any() or (ids == UNKNOWN).any()), placed_by_images)

    def compare(self, number: int, row: Row) -> tuple[int, int]:
        """How many slots text `number` shares with `row`, and how many of the row's it cannot do without."""
        own_ids, own = row.id_tensor().long(), row.stamp_tensor()
        ids = self.ids[number, : len(own_ids)]
        own_ids = own_ids[: len(ids)]
        shared = _first((own_ids != ids) & (own_ids != UNKNOWN) & ((ids != UNKNOWN) | (own_ids == PAD)))
        if self.stamps is None:
            return shared, 0
        stamps = self.stamps[number]
        shared = _first(stamps[:shared] == MEDIA)
        relied_on = own == COPIED if self.complete else (own == COPIED) | (own == MEDIA)
        needed = shared - _first(relied_on[:shared].flip(0))
        if needed:  # tokens of one image see each other, so it stands or falls as a whole
            needed += _first(~relied_on[needed:])
            # Without the images such a model places the rest as in its last call, which may have had others.
            checkable = self.placed_by_images and own[needed - 1] == MEDIA and needed < len(ids)
            if checkable and own[needed] != stamps[needed]:
                return 0, needed

        ids, own_ids, own, stamps = ids[:shared], own_ids[:shared], own[:shared], stamps[:shared]
        trusted = relied_on[:shared].clone()
        trusted[:needed] |= own_ids[:needed] != UNKNOWN  # without its images, a prompt may not know its positions
        either = torch.maximum(ids, own_ids)
        embedded = (torch.minimum(ids, own_ids) == UNKNOWN) & (either >= 0) & (own >= 0)  # on one side only
        if embedded.any():
            own[embedded] ^= self._embedding_stamps(either[embedded])
        return _first((own != stamps) & ~trusted), needed

    @torch.no_grad()
    def _embedding_stamps(self, ids: torch.Tensor) -> torch.Tensor:
        return _digests("embedding", self.model.get_input_embeddings()(ids[None].to(self.model.device))[0].float())


def _first(flags: torch.Tensor) -> int:
    """The index of the first flag that is set, or else their number."""
    found = flags.nonzero()
    return int(found[0]) if len(found) else len(flags)

"""What went into a slot's keys beside its token id: its embedding, token type and position id, as one number.

This *digest* is 0 for a plain token at its usual position, and negative where the inputs cannot be compared.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from kvstore.engine.rows import PAD, UNKNOWN
from kvstore.hf import compat

MEDIA = -1  # filled by an image, audio or the like: a prompt that comes without those relies on the cache for it
COPIED = -2  # from a stock cache, and taken on trust
UNMATCHED = -3  # never reused by another prompt, as it was read under a mask that the prompt does not state

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
DIGESTED = ("position_ids", *TOKEN_TYPES)  # with one entry for each slot, in their last dimension
_NOT_MEDIA = {
    "input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "cache", *TOKEN_TYPES,
    "labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx",
}  # fmt: skip
_MODALITIES = ("image", "video", "audio")


def _hashed(kind: str, values: torch.Tensor) -> torch.Tensor:
    """[slots, anything] -> int64 [slots], none negative."""
    name, rows = kind.encode(), values.detach().cpu().contiguous().numpy()
    hashes = (hashlib.blake2b(name + row.tobytes(), digest_size=8).digest() for row in rows)
    return torch.tensor([int.from_bytes(each, "little") >> 1 for each in hashes], dtype=torch.int64, device="cpu")


def _placeholders(config: Any, ids: torch.Tensor) -> torch.Tensor:
    """Which of `ids` media may fill: all, if the model does not name the tokens that stand for them."""
    named = [token for kind in _MODALITIES if (token := getattr(config, f"{kind}_token_id", None)) is not None]
    return torch.isin(ids, ids.new_tensor([*named, UNKNOWN])) if named else ids != PAD


def encoded_slots(inputs: Mapping[str, Any]) -> int:
    """How many placeholders the images and videos that `generate` has encoded will fill."""
    outputs = (getattr(each, "pooler_output", None) for each in (inputs.get("mm_encoder_outputs") or {}).values())
    return sum(part.shape[:-1].numel() for parts in outputs if parts is not None for part in parts)


def has_media(inputs: Mapping[str, Any]) -> bool:
    """Any tensor of unknown purpose counts."""
    others = [value for name, value in inputs.items() if name not in _NOT_MEDIA and not isinstance(value, int | None)]
    return bool(others) and any(isinstance(leaf, torch.Tensor) for leaf in compat.tree_leaves(others))


def digests_of(
    config: Any, inputs: Mapping[str, Any], media: bool, ids: torch.Tensor, past_slots: int, past_tokens: list[int]
) -> torch.Tensor:
    """Those of a pass over `ids` [rows, slots], after that many slots and each row's tokens: int64 [rows, slots]."""
    digests, real, count = torch.zeros_like(ids, dtype=torch.int64), ids != PAD, ids.shape[1]

    def add(kind: str, values: torch.Tensor, where: torch.Tensor) -> None:
        """`values` is [rows or 1, slots, anything]."""
        if where.any():
            digests[where] ^= _hashed(kind, values.cpu().expand(*ids.shape, -1)[where])

    if (positions := inputs.get("position_ids")) is None:
        positions = torch.arange(count, device="cpu") + past_slots
    usual = real.cumsum(dim=1) + ids.new_tensor(past_tokens)[:, None] - 1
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
    if media:
        digests[_placeholders(config, ids)] = MEDIA
    return digests


def mark_lookahead(digests: torch.Tensor, mask: torch.Tensor, real: torch.Tensor) -> None:
    """Mark the slots that see later ones, or are so seen, under `mask` [rows or 1, heads or 1, slots, slots]."""
    shown = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    ahead = shown.any(dim=1).cpu().triu(1) & real[:, :, None] & real[:, None]
    digests[ahead.any(dim=1) | ahead.any(dim=2)] = MEDIA if (digests == MEDIA).any() else UNMATCHED


@torch.no_grad()
def embedding_digests(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """What the tokens `ids` would have as digests, had they come as embeddings."""
    return _hashed("embedding", model.get_input_embeddings()(ids[None].to(model.device))[0].float())

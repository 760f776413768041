"""Latent attention (MLA) in its absorbed form, which reads the stored latents without expanding them."""

from typing import Any

import torch

from kvstore.hf.model.handles import Handle


def is_latent(module: torch.nn.Module) -> bool:
    """Whether `module` caches a latent and a rotary key, and expands them into heads as DeepSeek-V3 does."""
    return all(hasattr(module, name) for name in ("expand_kv", "kv_b_proj", "kv_lora_rank", "qk_nope_head_dim"))


def keep_latent(latent: Handle, rotary_key: Handle) -> tuple[Handle, Handle]:
    """Stands in for `expand_kv`."""
    return latent, rotary_key


def absorb(module: Any, query: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `query` [batch, heads, tokens, dim] in the latent space, and the map [heads, v_dim, rank] out of it."""
    projection, rank, plain = module.kv_b_proj, module.kv_lora_rank, module.qk_nope_head_dim
    weight: Any = projection.weight if type(projection) is torch.nn.Linear else None
    weight = weight.to_local() if hasattr(weight, "to_local") else weight  # this rank's part
    weight = weight if type(weight) in (torch.Tensor, torch.nn.Parameter) else None
    if weight is None or weight.is_meta or weight.shape != (query.shape[1] * (plain + module.v_head_dim), rank):
        # Adapted, quantized, offloaded or gathered from other ranks: only running the layer tells its matrix.
        weight = projection(torch.eye(rank, dtype=query.dtype, device=query.device)).T
    weight = weight.reshape(query.shape[1], -1, rank).to(query.dtype)
    folded = torch.einsum("bhtc,hcr->bhtr", query[..., :plain], weight[:, :plain])
    return torch.cat((folded, query[..., plain:]), dim=-1), weight[:, plain:]


def expand_output(out: torch.Tensor, value_map: torch.Tensor) -> torch.Tensor:
    """Turn attention over latents [batch, tokens, heads, rank] into attention over values."""
    return torch.einsum("bthr,hcr->bthc", out, value_map)

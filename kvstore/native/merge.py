"""Joins attention results over disjoint keys."""

from collections.abc import Sequence

import torch

from ..errors import checked_tensor
from .operators import call


def _stacked(name: str, parts: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
    if isinstance(parts, torch.Tensor):
        return parts
    if not isinstance(parts, (list, tuple)) or not all(isinstance(part, torch.Tensor) for part in parts):
        raise TypeError(f"{name} must be a list of tensors, or one tensor with the parts first")
    if not parts:
        raise ValueError(f"{name} is empty, but must have at least one part")
    for index, part in enumerate(parts):
        checked_tensor(f"{name}[{index}]", part, parts[0].device)
        if part.shape != parts[0].shape or part.dtype != parts[0].dtype:
            raise ValueError(
                f"{name}[{index}] is {part.dtype} {list(part.shape)}, but {name}[0] is {parts[0].dtype} "
                f"{list(parts[0].shape)}"
            )
    return torch.stack(list(parts))


def merge_states(
    outs: torch.Tensor | Sequence[torch.Tensor], lses: torch.Tensor | Sequence[torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output and log-sum-exp of attention over all the parts' keys.

    Each of `outs` is [..., v_head_dim] and each of `lses` is [...]. An infinite LSE marks a part with no keys.
    """
    outs = _stacked("outs", outs)
    lses = checked_tensor("lses", _stacked("lses", lses), outs.device)
    if outs.dim() < 2 or outs.shape[:-1] != lses.shape:
        raise ValueError(f"outs is {list(outs.shape)} with the parts first, so lses cannot be {list(lses.shape)}")
    out, lse = call(torch.ops.kvstore.merge.default, outs[:, None].flatten(1, -2), lses[:, None].flatten(1).float())
    return out.view(outs.shape[1:]), lse.view(lses.shape[1:])

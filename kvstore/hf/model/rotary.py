"""Rotary embeddings: scaling that depends on the length, and angles that stay exact at any position."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from kvstore.engine.layout import Rotation
from kvstore.errors import UnsupportedModelError


def _frequency_tables(module: torch.nn.Module) -> dict[str | None, torch.Tensor]:
    """A rotary module's frequencies by layer type, as they are before a long input stretches them."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    suffix = "original_inv_freq" if any("original_inv_freq" in name for name in buffers) else "inv_freq"
    return {
        name.removesuffix(suffix).rstrip("_") or None: table.double()
        for name, table in buffers.items()
        if name.endswith(suffix)
    }


def rotary_modules(decoder: torch.nn.Module) -> list[torch.nn.Module]:
    """The modules that turn positions into cosines and sines."""
    return [module for module in decoder.modules() if _frequency_tables(module)]


def rope_limit(config: Any) -> int | None:
    """The length past which the model changes its frequencies, if it ever does."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for entry in [parameters, *(value for value in parameters.values() if isinstance(value, dict))]:
        if entry.get("rope_type") == "longrope":
            return int(entry["original_max_position_embeddings"])
        if entry.get("rope_type") == "dynamic":
            return int(config.max_position_embeddings)
    return None


def rotary_length(model: Any, limit: int | None, length: int) -> int:
    """The length that a pass's frequencies are scaled for, if its last position is `length - 1`; 0 for no scaling."""
    if limit is None or length < limit:
        return 0
    modules = [module for module in model.modules() if "dynamic" in str(vars(module).get("rope_type"))]
    if not modules:  # longrope has one set for all lengths past the limit
        return limit if length > limit else 0
    # Dynamic scaling stays at the longest length that it has met, until a short input resets it.
    met = [value for module in modules for name, value in vars(module).items() if name.endswith("max_seq_len_cached")]
    longest = max(length, *map(int, met))
    return longest if longest > limit else 0


@contextlib.contextmanager
def scaled_for(model: Any, length: int | None) -> Iterator[None]:
    """Have the passes within choose their frequencies as one would whose last position is `length - 1`."""

    def add_position(_module: Any, args: Any, kwargs: Any) -> Any:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        longer = torch.nn.functional.pad(positions, (0, 1), value=(length or 0) - 1)
        return (
            (args, {**kwargs, "position_ids": longer})
            if "position_ids" in kwargs
            else ((args[0], longer, *args[2:]), kwargs)
        )

    def drop_position(_module: Any, _args: Any, tables: Any) -> Any:
        return tuple(table[..., :-1, :] for table in tables) if isinstance(tables, tuple) else tables[..., :-1, :]

    with contextlib.ExitStack() as hooks:
        for module in rotary_modules(model.get_decoder()) if length else ():
            hooks.enter_context(module.register_forward_pre_hook(add_position, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(drop_position))
        yield


class ExactRotary:
    """A rotary module's `forward` with angles in float64: float32 is off by 0.18 rad at position 10 million."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.frequencies = _frequency_tables(module)
        self.tables = {kind: self._imitate(module, kind, table) for kind, table in self.frequencies.items()}

    @staticmethod
    def _imitate(module: Any, kind: str | None, table: torch.Tensor) -> tuple[torch.Tensor, float]:
        """Find the order of channels and the gain with which the module lays out its output."""
        positions = torch.arange(4, device=table.device)[None]
        try:
            stock = type(module).forward(module, table.float(), positions, *([kind] if kind else []))
        except (IndexError, RuntimeError, TypeError):  # it wants other positions than one for each token
            stock = None
        if isinstance(stock, tuple) and len(stock) == 2:
            gain = float(stock[0].flatten()[0])
            for channels in (table.repeat(2), table.repeat_interleave(2), table):
                sines = (positions[..., None] * channels).sin().float() * gain
                if sines.shape == stock[1].shape and torch.allclose(sines, stock[1], atol=1e-5):
                    return channels, gain
        raise UnsupportedModelError(f"streaming cannot reproduce the output of {type(module).__name__}")

    def __call__(
        self, x: torch.Tensor, position_ids: torch.Tensor, layer_type: str | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if position_ids.ndim != 2:
            raise UnsupportedModelError("streaming needs one position for each token, and this model has several axes")
        channels, gain = self.tables[layer_type]
        angles = position_ids[..., None].to(x.device) * channels.to(x.device)
        return (angles.cos() * gain).to(x.dtype), (angles.sin() * gain).to(x.dtype)


def find_rotation(rotaries: list[ExactRotary], near: torch.Tensor, far: torch.Tensor, shift: int) -> Rotation | None:
    """Return the rotation that takes queries `near` to `far`, `shift` positions on; None if they do not turn."""
    tolerance = 1e-3 if near.dtype in (torch.float32, torch.float64) else 0.05
    near, far = near.float(), far.float()

    def candidates() -> Iterator[Rotation | None]:
        yield None
        for table in (table for rotary in rotaries for table in rotary.frequencies.values()):
            spare = near.shape[-1] - 2 * len(table)
            for start in (0, spare) if spare >= 0 else ():
                yield from (Rotation(table, start, interleaved) for interleaved in (False, True))

    def error(rotation: Rotation | None) -> float:
        guess = near if rotation is None else rotation.turn(near, torch.tensor([shift], device="cpu"))
        return float((guess - far).norm())

    best = min(candidates(), key=error)
    if not error(best) <= tolerance * float(far.norm()):
        raise UnsupportedModelError("streaming needs queries that depend on position through a rotation alone")
    return best

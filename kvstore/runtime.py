"""The back ends that this installation has, and which one is in use."""

import importlib.metadata
import os
from typing import Any

import torch

from . import _C, cuda, ops  # noqa: F401 (the operators must be defined before CUDA implements them)

cuda.load()


def _isa(variant: str) -> str:
    """A variant is an instruction set with some of its extensions, as in `avx512_vnni`."""
    return variant.partition("_")[0]


def apply_forced_isa() -> None:
    name = os.environ.get("KVSTORE_ISA", "").strip().lower()
    if not name:
        return
    matches = [variant for variant in _C.variants() if name in (variant, _isa(variant))]
    if not matches:
        raise ValueError(f"KVSTORE_ISA is {name!r}, but this CPU runs only {', '.join(info()['cpu_isas'])}")
    _C.use_variant(matches[-1])


def info() -> dict[str, Any]:
    """Return the version, the CPU back end in use and those that run here, the thread count and CUDA support."""
    return {
        "version": importlib.metadata.version("kvstore"),
        "cpu_isa": _isa(_C.variant()),
        "cpu_isas": list(dict.fromkeys(map(_isa, _C.variants()))),
        "cpu_variant": _C.variant(),
        "threads": torch.get_num_threads(),
        "cuda": cuda.load() is None,
    }

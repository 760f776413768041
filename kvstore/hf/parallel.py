"""What differs from rank to rank when transformers spreads a model over a process group."""

import os
from typing import Any

import torch

from kvstore.files import FilePath, checked_path


def own_shard(weight: torch.Tensor) -> torch.Tensor:
    """This rank's part of a distributed weight; any other weight whole."""
    return weight.to_local() if hasattr(weight, "to_local") else weight


def own_file(model: Any, path: FilePath) -> FilePath:
    """Each rank caches its own heads, so it needs its own file."""
    if model is None or not any(hasattr(weight, "to_local") for weight in model.parameters()):
        return path
    return f"{os.fspath(checked_path('path', path))}.rank{torch.distributed.get_rank()}"

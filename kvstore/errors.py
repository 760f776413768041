"""The exceptions that kvstore defines, and the checks that most arguments go through."""

import numbers
import operator
from typing import Any

import numpy as np
import torch

LONGEST_SEQUENCE = 2**31 - 1
NO_BACKWARD = "kvstore is for inference only: its attention has no backward pass (to train a model, unpatch it)"


class CacheFullError(RuntimeError):
    """The pool cannot supply the blocks that were asked for. The cache is unchanged."""


class UnsupportedModelError(ValueError):
    """A model, or something asked of it, cannot be served exactly."""


class CorruptFileError(ValueError):
    """A file is damaged, or is not a saved cache."""


def checked_int(
    name: str, value: Any, least: int, most: int = LONGEST_SEQUENCE, error: type[Exception] = ValueError
) -> int:
    """Return `value` as an int from `least` to `most`."""
    if type(value) is not int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} is {value!r}, but must be an int")
        value = operator.index(value)
    if not least <= value <= most:
        raise error(f"{name} is {value}, but must be from {least} to {most}")
    return value


def checked_bool(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is {value!r}, but must be True or False")
    return bool(value)


def checked_float(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} is {value!r}, but must be a number")
    return float(value)


def checked_tensor(name: str, value: Any, device: torch.device) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but must be on {device}")
    return value


def checked_range(start: Any, stop: Any, length: int) -> tuple[int, int]:
    """Return `start` and `stop`, which is `length` by default, as positions in a sequence of that length."""
    stop = length if stop is None else checked_int("stop", stop, 0, length, IndexError)
    return checked_int("start", start, 0, stop, IndexError), stop


def checked_start(start: Any, tokens: int, length: int) -> int:
    """Return `start` as a position from which a sequence of that length has `tokens` to overwrite."""
    if (start := checked_int("start", start, 0, length, IndexError)) + tokens > length:
        raise IndexError(f"start is {start} and k has {tokens} tokens, but the sequence has {length}")
    return start

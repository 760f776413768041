"""The back ends that this installation has: the CPU's instruction sets, and GPUs, which are vetted before use."""

import functools
import importlib.metadata
import importlib.util
import os
import threading
from pathlib import Path
from typing import Any

import torch

from .. import _C
from . import selfcheck

_lock = threading.Lock()
_working: set[torch.device] = set()


@functools.cache
def load_cuda() -> str | None:
    """Register the operators' CUDA kernels. Return None, or why there are none."""
    found = importlib.util.find_spec("kvstore._cuda")
    if found is None or found.origin is None:
        note = Path(_C.__file__).with_name("no_cuda.txt")  # from setup.py
        why = f", since {note.read_text().rstrip('.')}" if note.exists() else ""
        return f"this build of kvstore has kernels only for 'cpu'{why}; install it again with nvcc and KVSTORE_CUDA=1"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA support"
    try:
        torch.ops.load_library(found.origin)
    except OSError as error:  # built for another major version of CUDA, say; the CPU back end still works
        return f"kvstore's CUDA library did not load: {error.__cause__ or error}"
    return None


def obstacle(device: torch.device) -> str | None:
    """Return why the kernels cannot run on a CUDA device, or None."""
    if load_cuda() is not None:
        return load_cuda()
    if (device.index or 0) >= torch.cuda.device_count():
        return f"torch finds {torch.cuda.device_count()} GPUs"
    major, minor = torch.cuda.get_device_capability(device)
    return f"its compute capability is {major}.{minor}, and kvstore needs 8.0 or higher" if major < 8 else None


def usable_gpu(device: torch.device) -> torch.device:
    """Return a CUDA device with its index, once the kernels have given right answers on it."""
    if device in _working:
        return device
    if (problem := obstacle(device)) is not None:
        raise ValueError(f"device is '{device}', but {problem}")
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    if not torch.cuda.is_current_stream_capturing():  # the check reads results back, which a capture forbids
        with _lock:
            if device not in _working:
                selfcheck.require_right_answers(device, selfcheck.checks(short=True, gpu=True))
                _working.add(device)
    return device


def has_gpu_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and obstacle(device) is None


@functools.cache
def vet_pinned(device: torch.device) -> None:
    """Raise unless the kernels on a usable GPU read pinned host memory rightly."""
    selfcheck.require_right_answers(device, selfcheck.PINNED)


def kernel_device(device: Any) -> torch.device:
    """Return `device` if the kernels run there."""
    try:
        found = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}, which torch does not know") from error
    if found.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}, but kvstore has kernels only for 'cpu' and 'cuda'")
    return usable_gpu(found) if found.type == "cuda" else torch.device("cpu")


def torch_device(device: Any) -> torch.device:
    """Return `device`, with its index, if torch can put a tensor there."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:  # each is how torch reports some missing back end
        raise ValueError(f"device is {device!r}, which torch cannot use here: {error}") from error


def vet(tensor: torch.Tensor) -> None:
    """For calls that take their device from a tensor. Compiled code cannot stop for the check."""
    if tensor.is_cuda and not torch.compiler.is_compiling():
        usable_gpu(tensor.device)


def _isa(variant: str) -> str:
    """A variant is an instruction set with some of its extensions, as in `avx512_vnni`."""
    return variant.partition("_")[0]


def _apply_forced_isa() -> None:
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
        "cuda": load_cuda() is None,
    }


load_cuda()
_apply_forced_isa()

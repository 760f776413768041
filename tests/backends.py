"""The back ends that the `backend` fixture runs each case on."""

import contextlib
from dataclasses import dataclass

import kvstore
from kvstore import _C


@dataclass(frozen=True)
class Backend:
    """Where a test's kernels run. A subclass says in `active` how calls get there."""

    name: str
    device: str = "cpu"
    gpu_kernels: bool = False  # Real or simulated.

    def active(self):
        return contextlib.nullcontext()

    def cache(self, *args, **options):
        return kvstore.KVCache(*args, device=self.device, **options)


class NativeCpu(Backend):
    @contextlib.contextmanager
    def active(self):
        previous = _C.variant()
        _C.use_variant(self.name)
        try:
            yield
        finally:
            _C.use_variant(previous)


DEFAULT = Backend("default")


def available():
    return [NativeCpu(name) for name in _C.variants()]

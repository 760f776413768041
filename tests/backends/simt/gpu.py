"""The back end that runs the CUDA kernels' own source on a simulated GPU, in another process."""

import contextlib
import functools
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.backends.emulated.remote import Runner
from tests.backends.emulated.runners import ROOT, require
from tests.support.backends import Backend

HERE = Path(__file__).parent


def make(sanitized, *arguments):
    """Return the folder that was built in."""
    require("make")
    out = ROOT / "build" / "simt" / ("sanitized" if sanitized else "plain")
    variables = [f"OUT={out}", f"SANITIZE={'1' * sanitized}"]
    with FileLock(out.with_suffix(".lock")):  # another test process may be building it
        subprocess.run(["make", "-s", f"-j{os.cpu_count()}", "-C", HERE, *variables, *arguments], check=True)
    return out


@functools.cache
def build(sanitized):
    return make(sanitized) / "runner"


@dataclass(frozen=True)
class SimulatedGpu(Backend):
    sanitized: bool = False
    processors: int = 3
    shared_bytes: int = 163 * 1024  # As on compute capability 8.0.
    seed: int = int(os.environ.get("SIMT_SEED", 1))
    most_launches: int = 10**9  # A call that takes more raises.
    runner: Path | None = None

    @contextlib.contextmanager
    def active(self):
        names = ("processors", "shared_bytes", "seed", "most_launches")
        settings = [f"SIMT_{name.upper()}={getattr(self, name)}" for name in names]
        settings.append("ASAN_OPTIONS=detect_stack_use_after_return=0")  # It knows nothing of the fibers' stacks.
        with contextlib.closing(Runner(["env", *settings, self.runner or build(self.sanitized)])) as runner:
            with runner:
                yield
            assert runner.calls, "no call reached the simulated GPU"


PLAIN = SimulatedGpu("simt")
SANITIZED = SimulatedGpu("simt-asan", sanitized=True)

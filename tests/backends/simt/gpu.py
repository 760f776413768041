"""The back end that runs the CUDA kernels' own source on a simulated GPU, in another process."""

import contextlib
import functools
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from tests.backends.emulated.remote import Runner
from tests.backends.emulated.runners import ROOT, require
from tests.support.backends import Backend

HERE = Path(__file__).parent
KERNEL = r"^(\w+) [tTW] (?:void )?kvstore::cuda::((?:\w+::)?\w+_kernel(?:<[^()]*>)?)\(kvstore::[\w:<> ]*\)$"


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


@functools.cache
def kernel_names():
    """Every kernel of the runner, by the address that the log of launches has for it."""
    symbols = subprocess.run(["nm", "-C", build(False)], capture_output=True, text=True, check=True).stdout
    (origin,) = re.findall(r"^(\w+) T kvstore::simt::note_kernel\(long, unsigned int\)$", symbols, re.M)
    symbols = symbols.replace("(anonymous namespace)::", "").replace("(kvstore::Format)", "")
    return {
        int(address, 16) - int(origin, 16): re.sub(r"kvstore::cuda::(lean::)?", "", name)
        for address, name in re.findall(KERNEL, symbols, re.M)
    }


@dataclass(frozen=True)
class SimulatedGpu(Backend):
    cuda_kernels = True
    sanitized: bool = False
    processors: int = 3
    shared_bytes: int = 163 * 1024  # As on compute capability 8.0.
    seed: int = int(os.environ.get("SIMT_SEED", 1))
    most_launches: int = 10**9  # A call that takes more raises.
    runner: Path | None = None
    kernel_log: str = ""

    @contextlib.contextmanager
    def active(self):
        names = ("processors", "shared_bytes", "seed", "most_launches", *["kernel_log"] * bool(self.kernel_log))
        settings = [f"SIMT_{name.upper()}={getattr(self, name)}" for name in names]
        settings.append("ASAN_OPTIONS=detect_stack_use_after_return=0")  # It knows nothing of the fibers' stacks.
        with contextlib.closing(Runner(["env", *settings, self.runner or build(self.sanitized)])) as runner:
            with runner:
                yield
            assert runner.calls, "no call reached the simulated GPU"

    @contextlib.contextmanager
    def launches(self):
        """Like `active`. Afterwards the list has the name and the number of thread blocks of each kernel that ran."""
        started = []
        with tempfile.NamedTemporaryFile("r") as log:
            with replace(self, kernel_log=log.name).active():
                yield started
            started += [(kernel_names()[int(address)], int(grid)) for address, grid in map(str.split, log)]


PLAIN = SimulatedGpu("simt")
SANITIZED = SimulatedGpu("simt-asan", sanitized=True)

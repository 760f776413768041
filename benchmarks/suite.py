"""Times cases in turn with one another, and holds the figures beside their targets."""

import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from benchmarks import machine


@dataclass
class Case:
    """Calls that do the same work on different memory. Its time is their mean."""

    calls: Sequence[Callable[[], object]]
    error: float | None = None  # Relative RMS, against float64 attention over the values that the case stores.


@dataclass
class Timing:
    name: str
    median_ms: float
    min_ms: float
    error: float | None


@dataclass
class Target:
    name: str
    value: float | None  # None when one of its cases did not run.
    relation: str
    bound: float
    met: bool | None


@dataclass
class Suite:
    name: str
    match: str = ""
    rounds: int | None = None
    timings: list[Timing] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def time(
        self, builders: dict[str, Callable[[], Case | None]], rounds: int = 21, cold: bool = True
    ) -> dict[str, float]:
        """Return each case's median in ms, or NaN if it did not run. Each round runs every case once.

        With `cold`, the CPU's caches are flushed before each case, so its data comes from memory.
        """
        built = {name: build() for name, build in builders.items() if re.search(self.match, name)}
        cases = {name: case for name, case in built.items() if case is not None}
        samples: dict[str, list[float]] = {name: [] for name in cases}
        for _ in range(self.rounds or rounds):
            for name, case in cases.items():
                if cold:
                    machine.evict_caches()
                start = time.perf_counter()
                for call in case.calls:
                    call()
                samples[name].append((time.perf_counter() - start) * 1e3 / len(case.calls))

        medians = dict.fromkeys(builders, math.nan) | {name: statistics.median(ms) for name, ms in samples.items()}
        for name, case in cases.items():
            self.timings.append(Timing(name, medians[name], min(samples[name]), case.error))
            error = "" if case.error is None else f"  error {case.error:.1e}"
            print(f"  {name:<44}{medians[name]:10.3f} ms  (fastest {min(samples[name]):.3f}){error}", flush=True)
        return medians

    def at_most(self, name: str, value: float, bound: float) -> None:
        self._record(name, value, "<=", bound, value <= bound)

    def at_least(self, name: str, value: float, bound: float) -> None:
        self._record(name, value, ">=", bound, value >= bound)

    def _record(self, name: str, value: float, relation: str, bound: float, met: bool) -> None:
        if math.isnan(value):
            self.targets.append(Target(name, None, relation, bound, None))
            if not self.match:
                print(f"  not run {name}")
        else:
            self.targets.append(Target(name, value, relation, bound, met))
            print(f"  {'met' if met else 'MISSED':<8}{name}: {value:.4g} (target {relation} {bound:g})", flush=True)

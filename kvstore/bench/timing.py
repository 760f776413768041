"""Times cases in turn with one another, so that a busy moment costs them all alike."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvstore.bench import machine


@dataclass
class Case:
    """Calls that do the same work on different memory. Its time is their mean."""

    calls: Sequence[Callable[[], object]]
    error: float | None = None  # Relative RMS, against float64 attention over the values that the case stores.
    repeats: float = 1  # One call's work over the work whose time is reported.


@dataclass
class Timing:
    name: str
    median_ms: float
    min_ms: float
    rounds: int
    error: float | None

    @classmethod
    def of(cls, name: str, samples_ms: Sequence[float], error: float | None = None) -> "Timing":
        return cls(name, statistics.median(samples_ms), min(samples_ms), len(samples_ms), error)


def measure(
    cases: dict[str, Case], rounds: Iterable[object], *, cold: bool, case_seconds: float = math.inf
) -> list[Timing]:
    """Run each case once for each of `rounds`, until it has taken `case_seconds`.

    With `cold`, the CPU's caches are flushed before each case, so its data comes from memory.
    """
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in rounds:
        for name, case in cases.items():
            if sum(seconds[name]) > case_seconds:
                continue
            if cold:
                machine.evict_caches()
            start = time.perf_counter()
            for call in case.calls:
                call()
            seconds[name].append(time.perf_counter() - start)
    return [
        Timing.of(name, [1e3 * each / (len(case.calls) * case.repeats) for each in seconds[name]], case.error)
        for name, case in cases.items()
    ]

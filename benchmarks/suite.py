"""Holds a suite's timings, its figures beside their targets, and the peers that are absent."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from kvstore.bench.timing import Case, Timing, measure

RELATIONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge, ">": operator.gt}

Builders = dict[str, Callable[[], Case]]


class AbsentError(Exception):
    """A peer cannot run here, for the reason in the message."""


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
    absent: dict[str, str] = field(default_factory=dict)  # the reason for each such case

    def time(
        self, builders: Builders, rounds: int = 21, *, cold: bool = True, case_seconds: float = 10, show: bool = True
    ) -> dict[str, float]:
        """Return each case's median in ms, or NaN if it did not run. The options are those of `measure`."""
        cases = {}
        for name in filter(self.wants, builders):
            try:
                cases[name] = builders[name]()
            except AbsentError as error:
                self.note_absent(name, error)
        timings = measure(cases, range(self.rounds or rounds), cold=cold, case_seconds=case_seconds)
        return dict.fromkeys(builders, math.nan) | {timing.name: self.add(timing, show) for timing in timings}

    def wants(self, name: str) -> bool:
        return re.search(self.match, name) is not None

    def add(self, timing: Timing, show: bool = True) -> float:
        """Keep a timing, and return its median."""
        self.timings.append(timing)
        if show:
            error = "" if timing.error is None else f"  error {timing.error:.1e}"
            print(f"  {timing.name:<52}{timing.median_ms:10.3f} ms  (fastest {timing.min_ms:.3f}){error}", flush=True)
        return timing.median_ms

    def note_absent(self, name: str, error: AbsentError) -> None:
        if str(error) not in self.absent.values():
            print(f"  absent: {error}", flush=True)
        self.absent[name] = str(error)

    def at_most(self, name: str, value: float, bound: float) -> None:
        self.judge(name, value, "<=", bound)

    def at_least(self, name: str, value: float, bound: float) -> None:
        self.judge(name, value, ">=", bound)

    def judge(self, name: str, value: float, relation: str, bound: float) -> None:
        if math.isnan(value):
            self.targets.append(Target(name, None, relation, bound, None))
            if not self.match:
                print(f"  not run {name}")
        else:
            met = RELATIONS[relation](value, bound)
            self.targets.append(Target(name, value, relation, bound, met))
            print(f"  {'met' if met else 'MISSED':<8}{name}: {value:.4g} (target {relation} {bound:.4g})", flush=True)


def fastest(ms: dict[str, float], prefix: str) -> float:
    """The least time among the cases whose name begins so, or NaN if none of them ran."""
    times = (each for name, each in ms.items() if name.startswith(prefix) and not math.isnan(each))
    return min(times, default=math.nan)

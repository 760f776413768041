"""`refine`: every token has an original, in a second pool whose blocks have the same ids as those of its codes."""

from typing import Any

import numpy as np

from ..errors import LONGEST_SEQUENCE
from .disk import DiskPool, checked_directory
from .geometry import FIRST_TOKENS, Geometry
from .host import HUGE_PAGE_BYTES, HostMemory
from .pool import Pool
from .sequences import Sequences
from .step import Span, StepShape


class RefinedSequences(Sequences):
    def copy_arrays(self, spans: list[Span], shape: StepShape) -> dict[str, Any]:
        """A decoding query reads the sink tokens and its latest ones from their originals, and a prompt's reads all."""
        bounds = np.zeros((shape.batch, 3), np.int32)
        for row, span in enumerate(spans):
            gone = self.released_tokens(span.sequence)
            first_end = max(FIRST_TOKENS * span.sequence.holds_first_key, self.sink_tokens if self.window else 0)
            bounds[row, :2] = (min(first_end, gone.start), gone.stop) if gone else (first_end, 0)
        reach = [self.pool.geometry.exact_tokens if span.decode else LONGEST_SEQUENCE for span in spans]
        counts = [span.tokens for span in spans]
        exact_tokens = np.array([*reach, 0], np.int32).repeat([*counts, shape.tokens - sum(counts)])
        return {"exact_bounds": bounds, "exact_tokens": exact_tokens}


class PoolOverFile(Pool):
    """Its originals lie in a mapped file."""

    def __init__(self, geometry: Geometry, directory: Any, max_blocks: int | None) -> None:
        self._directory, self._max_blocks = checked_directory(directory), max_blocks
        memory = HostMemory(geometry.region_bytes(), 8 * HUGE_PAGE_BYTES)  # memory is short: waste at most an eighth
        super().__init__(geometry, memory, claims_copies=True)

    def beside(self, geometry: Geometry) -> Pool:
        return DiskPool(geometry, self._directory, self._max_blocks)

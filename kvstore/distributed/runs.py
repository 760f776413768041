"""Which of a sequence's tokens a rank holds, when runs of them are dealt round the ranks."""

from typing import NamedTuple

import torch

# Whole blocks of any size. Runs are encoded independently, so a rank stores what one process would.
from ..native.formats import RUN_TOKENS


class Deal(NamedTuple):
    """A rank keeps its tokens of a sequence in order. A *position* counts all tokens, and an *index* only those."""

    turn: int  # this rank's first run
    ranks: int

    def held(self, length: int) -> int:
        """How many of the first `length` positions are this rank's."""
        rounds, rest = divmod(max(length, 0), RUN_TOKENS * self.ranks)
        return rounds * RUN_TOKENS + min(max(rest - self.turn * RUN_TOKENS, 0), RUN_TOKENS)

    def holds(self, position: int) -> bool:
        return position >= 0 and position // RUN_TOKENS % self.ranks == self.turn

    def positions(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        """This rank's positions from `start` to `stop`, int64."""
        return position_of(torch.arange(self.held(start), self.held(stop), device=device), self.turn, self.ranks)


def position_of(index: torch.Tensor, turn: torch.Tensor | int, ranks: int) -> torch.Tensor:
    return (index // RUN_TOKENS * ranks + turn) * RUN_TOKENS + index % RUN_TOKENS


def index_of(position: torch.Tensor, turn: torch.Tensor, ranks: int) -> torch.Tensor:
    """-1 where a position is negative or another rank's."""
    run = position // RUN_TOKENS
    return (run // ranks * RUN_TOKENS + position % RUN_TOKENS).where((position >= 0) & (run % ranks == turn), -1)

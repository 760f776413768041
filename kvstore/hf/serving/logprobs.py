"""The log-probabilities of a request's tokens, under the model's own distribution."""

from collections.abc import Iterable

import torch


class Tokens(list[int]):
    """New token ids. Where a request asked for them, the two attributes have an entry for each."""

    def __init__(self, ids: Iterable[int] = (), scores: torch.Tensor | None = None) -> None:
        """`scores` is from `score_tokens`."""
        super().__init__(ids)
        rows = [] if scores is None else scores.tolist()
        self.logprobs: list[float] = [row[0] for row in rows]
        self.top_logprobs: list[dict[int, float]] = [  # by token id, the likeliest first
            dict(zip(map(int, row[1::2]), row[2::2], strict=True)) for row in rows
        ]

    def join(self, later: "Tokens") -> None:
        self.extend(later)
        self.logprobs += later.logprobs
        self.top_logprobs += later.top_logprobs


def score_tokens(logprobs: torch.Tensor, beams: torch.Tensor, tokens: torch.Tensor, top: int) -> torch.Tensor:
    """For each of the `tokens` that follow those `beams`: its log-probability, then the `top` ids, each with its own.

    `logprobs` is [beams, vocabulary], and the result float64 [tokens, 1 + 2 * top].
    """
    best = logprobs.topk(top)
    pairs = torch.stack((best.indices.double(), best.values.double()), dim=2).flatten(1)
    return torch.cat((logprobs[beams, tokens, None].double(), pairs[beams]), dim=1)

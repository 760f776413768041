"""A request's new tokens, and their log-probabilities under the model's own distribution."""

from functools import cached_property

import torch


class Tokens(list[int]):
    """New token ids. Where a request asked for log-probabilities, the lists have an entry for each token."""

    cached_tokens = 0  # of the prompt, that were not read

    @cached_property
    def logprobs(self) -> list[float]:
        return []

    @cached_property
    def top_logprobs(self) -> list[dict[int, float]]:
        """By token id, the likeliest first."""
        return []

    @cached_property
    def prompt_logprobs(self) -> list[float]:
        """They come with a request's first tokens."""
        return []

    @cached_property
    def prompt_top_logprobs(self) -> list[dict[int, float]]:
        return []

    def add_scores(self, rows: list[list[float]], top: int, of_prompt: bool = False) -> None:
        """`rows` are from `score_tokens`."""
        own, best = (
            (self.prompt_logprobs, self.prompt_top_logprobs) if of_prompt else (self.logprobs, self.top_logprobs)
        )
        own += [row[0] for row in rows]
        best += [dict(zip(map(int, row[1 : 1 + 2 * top : 2]), row[2::2], strict=False)) for row in rows]

    def join(self, later: "Tokens") -> None:
        self.extend(later)
        for name, value in vars(later).items():
            setattr(self, name, getattr(self, name) + value if isinstance(value, list) else value)


def score_tokens(logprobs: torch.Tensor, tokens: torch.Tensor, top: int) -> torch.Tensor:
    """For each of the `tokens`: its log-probability, then the `top` ids, each with its own.

    `logprobs` is [tokens, vocabulary], and the result float64 [tokens, 1 + 2 * top].
    """
    best = logprobs.topk(top)
    pairs = torch.stack((best.indices.double(), best.values.double()), dim=2).flatten(1)
    return torch.cat((logprobs.gather(1, tokens[:, None]).double(), pairs), dim=1)

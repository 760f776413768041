"""A scheduler's requests, and the model that it runs them on."""

import time
from array import array
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch

from kvstore.engine.beams import Search
from kvstore.engine.identity import Identity
from kvstore.engine.layout import Options
from kvstore.engine.plan import Plan
from kvstore.engine.prefixes.cache import PrefixCache
from kvstore.engine.prefixes.text import Text
from kvstore.engine.rows import Row
from kvstore.engine.runner import Runner
from kvstore.engine.sampler import Sample
from kvstore.engine.tokens import Tokens


class Model(Protocol):
    """All that the engine knows of a model."""

    @property
    def runner(self) -> Runner: ...

    vocabulary: int
    options: Options
    prefix_cache: PrefixCache | None

    def examine(self, whole: bool) -> Identity:
        """Bring the attributes up to date. With `whole` every weight is read, and not only looked at."""

    def has_graphs(self) -> bool:
        """Whether decode steps are to be static."""

    def may_share(self, identity: Identity, salt: str | None) -> bool:
        """Whether keys of that identity may serve another request."""

    def prefix_key(self, identity: Identity, salt: str | None) -> str | None:
        """All that decides the keys, beside their text. None where that is not known."""

    def forward(self, plan: Plan) -> torch.Tensor:
        """Read the plan's `input_ids` at its `position_ids`, and return float32 logits for its `wanted` tokens."""


@dataclass(eq=False)
class Request:
    sample: Sample  # its prompt, and unless it is a beam search its answer so far
    search: Search | None
    prompt_length: int
    prompt_end: int  # from where its tokens are read as decoding reads them
    text: Text  # as much of the prompt as it may share with other requests
    salt: str | None
    start: Row | None  # a checkpoint from the cache that came with it. It then leaves the prefix cache alone.
    scores_from: int  # the first token of the prompt whose log-probability is still wanted
    news: Tokens | None = field(default_factory=Tokens)  # to go with its first tokens
    number: int = 0
    cached_tokens: int = 0
    rows: list[Row] = field(default_factory=list)  # none while waiting, one in the prompt, then one for each beam
    added: float = field(default_factory=time.perf_counter)
    admitted: float | None = None  # when that first happened

    def __post_init__(self) -> None:
        if self.scores_from == 0 and self.news is not None:  # nothing predicts the first token
            self.news.add_scores([[np.nan]], 0, of_prompt=True)
            self.scores_from = 1

    @property
    def texts(self) -> "list[array[int]]":
        """For each beam: the prompt, and what has been chosen since."""
        return self.search.tokens if self.search else [self.sample.tokens]

    @property
    def done(self) -> int:
        """Tokens that the cache holds."""
        return self.rows[0].length if self.rows else 0

    @property
    def unread(self) -> int:
        return len(self.texts[0]) - self.done

    def can_lend(self, tokens: int) -> int:
        """How many of its first `tokens` another request can go on from, now or once it has read them."""
        return tokens if tokens >= self.done else self.rows[0].latest_start(tokens)

    def start_over(self) -> None:
        """Under a changed model it shares nothing, and scores again what it has not reported."""
        self.text = Text("", self.text.symbols[:0], self.text.block_size)
        if self.news is not None:
            self.scores_from -= len(self.news.prompt_logprobs)
            self.news = Tokens()
            self.__post_init__()

    def is_late(self) -> bool:
        limit = self.sample.sampling.max_seconds
        return limit is not None and time.perf_counter() - (self.admitted or 0) > limit


Work = list[tuple[Request, int]]  # with the tokens that each of its rows reads

"""A scheduler's requests, and one pass over some of them: from their next tokens to what each has chosen."""

import time
from array import array
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from kvstore.engine.beams import Search
from kvstore.engine.prefixes.text import Text
from kvstore.engine.rows import Row
from kvstore.engine.sampler import NO_TOKEN, Sample, Sampler
from kvstore.engine.tokens import Tokens, score_tokens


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

    def is_late(self) -> bool:
        limit = self.sample.sampling.max_seconds
        return limit is not None and time.perf_counter() - (self.admitted or 0) > limit


Work = list[tuple[Request, int]]  # with the tokens that each of its rows reads


class Choices(NamedTuple):
    """What a pass has read back from the device."""

    tokens: list[int]  # of the requests that sample
    ended: list[int]  # by their own criteria
    scores: list[list[float]]  # of those tokens, if any wants them, and then of prompts' tokens
    searches: dict[Request, Search | None]
    errors: dict[Request, Exception]


class Pass:
    """Logits are wanted for the requests that sample, then for the beams, then for the prompts' tokens to score."""

    def __init__(self, work: Work, sampler: Sampler) -> None:
        self.work, self.sampler = work, sampler
        self.rows: list[Row] = []
        self.ids: list[list[int]] = []
        self.prompt_ends: list[int] = []
        self.sampling: list[Request] = []
        self.searching: list[Request] = []
        self.scoring: list[tuple[Request, range]] = []  # with the positions of those tokens
        sampled, searched, scored, stop = [], [], [], 0
        for request, count in work:
            done, search = request.rows[0].length, request.search
            for row, text in zip(request.rows, search.tokens if search else (request.sample.tokens,), strict=False):
                self.rows.append(row)
                self.ids.append(text[done : done + count].tolist())
                self.prompt_ends.append(request.prompt_end)
            stop += count * len(request.rows)
            if request.scores_from < request.prompt_length:
                tokens = range(max(request.scores_from, done + 1), min(request.prompt_length, done + count + 1))
                self.scoring.append((request, tokens))
                scored += [stop - count + token - 1 - done for token in tokens]
            if done + count == len(text) < request.sample.sampling.max_length:
                if search:
                    self.searching.append(request)
                    searched += range(stop - count * (len(request.rows) - 1) - 1, stop, count)
                else:
                    self.sampling.append(request)
                    sampled.append(stop - 1)
        self.wanted, self.samples = (
            np.array(sampled + searched + scored, np.int64),
            [own.sample for own in self.sampling],
        )
        self.arrays = sampler.prepare(self.samples) if self.samples else {}
        targets = [request.sample.tokens[token] for request, tokens in self.scoring for token in tokens]
        self.arrays |= {"targets": np.array(targets, np.int64)} if targets else {}
        tops = {sample.sampling.top_logprobs for sample in self.samples} - {None}
        self.scores_samples = bool(tops)
        self.top = max(
            [top or 0 for top in (*tops, *(own.sample.sampling.top_logprobs for own, _ in self.scoring))], default=0
        )

    def choose(self, logits: torch.Tensor, tensors: Mapping[Hashable, torch.Tensor]) -> Choices:
        """Take float32 `logits` [wanted, vocabulary]. Only beams wait for the device more than once."""
        count, errors, searches, report = len(self.samples), {}, {}, []
        tensors = {name: tensors[name].to(logits.device) for name in self.arrays}  # they came with the block tables
        if self.samples:
            raw = logits[:count].log_softmax(1) if self.scores_samples else None
            tokens, ended, failed = self.sampler.choose(self.samples, logits[:count], tensors)
            errors = {self.sampling[row]: error for row, error in failed.items()}
            report += (
                [tokens, ended] if raw is None else [tokens, ended, score_tokens(raw, tokens.clamp(min=0), self.top)]
            )
        stops = list(accumulate([len(request.rows) for request in self.searching], initial=count))
        for request, start, stop in zip(self.searching, stops, stops[1:], strict=False):
            try:
                searches[request] = request.search and request.search.after(logits[start:stop], request.is_late())
            except Exception as error:
                errors[request] = error
        if "targets" in self.arrays:
            report.append(score_tokens(logits[stops[-1] :].log_softmax(1), tensors["targets"], self.top))
        numbers = torch.cat([part.flatten().double() for part in report]).cpu().numpy() if report else np.zeros(0)
        chosen, ended_by = numbers[: 2 * count].astype(np.int64).reshape(2, count)
        for row in np.flatnonzero(chosen == NO_TOKEN).tolist():
            errors.setdefault(self.sampling[row], RuntimeError("its scores hold NaN or infinity, or allow no token"))
        scores = numbers[2 * count :].reshape(-1, 1 + 2 * self.top).tolist()
        return Choices(chosen.tolist(), ended_by.tolist(), scores, searches, errors)

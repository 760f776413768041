"""Beam search for one request, by the same rules as transformers' `generate`."""

import copy
from array import array
from dataclasses import dataclass

import torch

from kvstore.engine.sampler import Sampling
from kvstore.engine.tokens import Tokens, score_tokens

_IMPOSSIBLE = -1e9  # the score that rules a beam out


@dataclass(frozen=True)
class BeamOptions:
    beams: int
    length_penalty: float
    early_stopping: bool | str
    rank: int  # of the answer that is wanted, among those that end


class Search:
    """The beams after some tokens. They are final only at the end."""

    def __init__(self, prompt: list[int], sampling: Sampling, options: BeamOptions, device: torch.device) -> None:
        self.sampling, self.options, self.prompt_length = sampling, options, len(prompt)
        self.tokens = [array("q", prompt)] * options.beams
        self.texts = torch.tensor([prompt] * options.beams, device=device)
        self.scores = torch.tensor([0.0] + [_IMPOSSIBLE] * (options.beams - 1), device=device)
        self.parents: list[int] = []  # the beam that each continues
        self.logprobs: torch.Tensor | None = None  # [beams, tokens, ...], see `score_tokens`
        self.ended: list[tuple[float, Tokens]] = []  # best first
        self.answer: Tokens | None = None
        self.random = torch.Generator(device).manual_seed(sampling.seed).get_state() if sampling.temperature else None

    def after(self, logits: torch.Tensor, is_late: bool) -> "Search":
        """The search one token later, given `logits` [beams or 1, vocabulary]. This one stays as it is."""
        own, sampling, beams = copy.copy(self), self.sampling, self.options.beams
        assert sampling.criteria is not None
        raw = logits.log_softmax(dim=-1).expand(beams, -1)
        totals = (sampling.process(self.texts, raw.clone()) + self.scores[:, None]).flatten()
        count = max(2, 1 + len(sampling.stops)) * beams  # leaves `beams` running if every beam may stop
        if self.random is None:
            picks = totals.topk(count).indices
        else:
            generator = torch.Generator(logits.device).set_state(self.random)
            picks = torch.multinomial(totals.softmax(dim=-1), count, generator=generator)
            picks, own.random = picks[totals[picks].argsort(descending=True)], generator.get_state()
        parents, scores = picks // logits.shape[1], totals[picks]
        texts = torch.cat((self.texts[parents], picks[:, None] % logits.shape[1]), dim=1)
        stopped, new, logprobs = sampling.criteria(texts, None) | is_late, texts.shape[1] - self.prompt_length, None
        if sampling.top_logprobs is not None:
            latest = score_tokens(raw[parents], texts[:, -1], sampling.top_logprobs)[:, None]
            logprobs = latest if self.logprobs is None else torch.cat((self.logprobs[parents], latest), dim=1)
        for rank in stopped[:beams].nonzero()[:, 0].tolist():
            answer = Tokens(texts[rank, self.prompt_length :].tolist())
            answer.add_scores([] if logprobs is None else logprobs[rank].tolist(), sampling.top_logprobs or 0)
            own.ended = [*own.ended, (float(scores[rank] / new**self.options.length_penalty), answer)]
        own.ended = sorted(own.ended, key=lambda entry: -entry[0])[:beams]
        own.scores, running = (scores + stopped * _IMPOSSIBLE).topk(beams)
        own.texts, own.logprobs = texts[running], None if logprobs is None else logprobs[running]
        own.parents, tokens = torch.stack([parents[running], own.texts[:, -1]]).tolist()
        own.tokens = [
            self.tokens[parent] + array("q", [token]) for parent, token in zip(own.parents, tokens, strict=True)
        ]
        if bool(stopped.all()) or (len(own.ended) == beams and not own._may_improve(new)):
            own.answer = own.ended[self.options.rank][1]
        return own

    def _may_improve(self, new: int) -> bool:
        options = self.options
        if options.early_stopping is True:
            return False
        if options.early_stopping == "never" and options.length_penalty > 0:
            new = self.sampling.max_length - self.prompt_length
        return float(self.scores[0] / new**options.length_penalty) > self.ended[-1][0]

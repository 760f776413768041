"""Chooses the next token of all requests at once, on the model's device, each by its own options and seed."""

from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

NO_TOKEN = -1  # drawn where the scores are no distribution
# Weights are integers, so that their sums do not depend on the order. A token whose share is less has none.
_ONE, _DEEPEST = 2.0**32, 23.0
_BINS = 1024  # two histograms of as many find the edge of top-p, to 2e-5 in the logits
_GREEDY, _WHOLE = 1, 0  # in place of a number of candidates
_OPTIONS = np.dtype([("draw", "f8", 5), ("penalties", "f4", 3), ("width", "i4"), ("seed", "u8")])


@dataclass(frozen=True)
class Sampling:
    """A request's options. The last two are arbitrary code, and run for that request alone."""

    max_length: int
    min_length: int = 0
    stops: frozenset[int] = frozenset()
    max_seconds: float | None = None
    temperature: float = 0.0  # 0 is greedy search
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0  # of the prompt's tokens too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None unless log-probabilities are wanted
    processors: Sequence[Callable[[Tensor, Tensor], Tensor]] = ()  # from ids [rows, length] and scores to scores
    criteria: Callable[[Tensor, None], Tensor] | None = None  # from ids to whether each row has ended

    def process(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Calling transformers' own list would inspect each processor's signature for each token."""
        for processor in self.processors:
            scores = processor(ids, scores)
        return scores


class Sample:
    """One request's text, as the sampler needs it."""

    def __init__(self, prompt: list[int], sampling: Sampling, vocabulary: int) -> None:
        self.tokens, self.sampling = array("q", prompt), sampling
        top_k = min(sampling.top_k, vocabulary)
        # Its own options decide how many candidates it has, with room for ties, so its neighbours change nothing.
        width = min(1 << (top_k + top_k // 4).bit_length(), vocabulary) if top_k else _WHOLE
        top_p = sampling.top_p if sampling.top_p < 1 else 1
        draw = max(sampling.temperature, 1e-30), top_k, top_p, sampling.min_p, 0.0
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        options = draw, penalties, width if sampling.temperature else _GREEDY, sampling.seed % 2**64
        self.options = np.array(options, _OPTIONS).tobytes()
        # For each token of the text: how often it is in the answer, and a half if it is in the prompt.
        self.counts = None if penalties == (1, 0, 0) else {token: 0.5 for token in prompt if token < vocabulary}
        self.is_plain = not (
            sampling.bias or sampling.processors or sampling.criteria or sampling.min_length > len(prompt)
        )


def mixed(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """64 random bits that depend on a seed and a position alone, by two rounds of SplitMix64."""
    for counts in (np.ones_like(seeds), positions.astype(np.uint64)):
        seeds = seeds + counts * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            seeds = (seeds ^ (seeds >> np.uint64(shift))) * np.uint64(factor)
    return seeds


class Sampler:
    """`prepare` is the host's part, and `choose` the device's. Doing either twice for one position changes nothing."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self._counted: tuple[list[Sample], Tensor | None] = [], None  # the latest samples, and their `counts` as rows

    def forget(self) -> None:
        self._counted = [], None

    def prepare(self, samples: list[Sample]) -> dict[str, np.ndarray]:
        """What `choose` needs on the device."""
        options = np.frombuffer(b"".join([sample.options for sample in samples]), _OPTIONS)
        draw, arrays = options["draw"].copy(), {}
        draw[:, 4] = (
            mixed(options["seed"], np.array([len(sample.tokens) for sample in samples])) >> np.uint64(11)
        ) * 2.0**-53
        self._groups = []  # rows with equally many candidates: how many, and whether any has a top-p
        for width in np.unique(options["width"]).tolist():
            rows = arrays[f"rows.{width}"] = np.flatnonzero(options["width"] == width)
            arrays[f"draw.{width}"] = draw[rows].T[..., None]
            self._groups.append((width, bool((draw[rows, 2] < 1).any())))
        if (options["penalties"] != (1, 0, 0)).any():
            self._counts_answers = bool(options["penalties"][:, 1:].any())
            arrays |= {"penalties": options["penalties"].T[..., None], **self._new_counts(samples)}
        else:
            self.forget()
        biases: list[tuple[int, float]] = []
        for row, sample in [(row, sample) for row, sample in enumerate(samples) if not sample.is_plain]:
            own = sample.sampling
            banned = dict.fromkeys(own.stops, -np.inf) if len(sample.tokens) < own.min_length else {}
            biases += [
                (row * self.vocabulary + token, bias)
                for token, bias in {**own.bias, **banned}.items()
                if 0 <= token < self.vocabulary
            ]
            if own.processors or own.criteria:
                arrays[f"text.{row}"] = np.array(sample.tokens)[None]
        if biases:
            places, values = zip(*biases, strict=True)
            arrays |= {"bias_places": np.array(places), "biases": np.array(values, np.float32)}
        return arrays

    def _new_counts(self, samples: list[Sample]) -> dict[str, np.ndarray]:
        """A sample that was in the latest call has gained one token since. Any other brings all its counts."""
        earlier, size, arrays = self._counted[0], self.vocabulary, {}
        known = list(range(len(samples)))
        places: list[int] = []
        values: list[float] = []
        if samples != earlier:
            rows = {sample: row for row, sample in enumerate(earlier)}
            sources = arrays["count_rows"] = np.array([rows.get(sample, -1) for sample in samples])
            known = np.flatnonzero(sources >= 0).tolist()
            for row in np.flatnonzero(sources < 0).tolist():
                places += [row * size + token for token in samples[row].counts or ()]
                values += (samples[row].counts or {}).values()
        for row in known:
            if (counts := samples[row].counts) and (token := samples[row].tokens[-1]) in counts:
                places.append(row * size + token)
                values.append(counts[token])
        return arrays | {"count_places": np.array(places, np.int64), "counts": np.array(values, np.float32)}

    def _penalized(self, samples: list[Sample], scores: Tensor, tensors: Mapping[Hashable, Tensor]) -> Tensor:
        with torch.inference_mode(False):  # a later step may write to them outside it
            if (counts := self._counted[1]) is None:
                counts = torch.zeros_like(scores)
            elif (rows := tensors.get("count_rows")) is not None:
                counts = counts.index_select(0, rows.clamp(min=0)).mul_(rows[:, None] >= 0)
        counts.view(-1).index_copy_(0, tensors["count_places"], tensors["counts"])
        self._counted = samples, counts
        repetition, presence, frequency = tensors["penalties"]
        factors = torch.ones_like(repetition).lerp(repetition, counts.sign())  # `where` is ten times slower on a CPU
        scores = scores.clamp(max=0).mul_(factors).add_(scores.clamp_(min=0).div_(factors))
        if self._counts_answers:
            answered = counts.floor()
            scores.addcmul_(answered, -frequency).addcmul_(answered.sign_(), -presence)
        return scores

    def choose(
        self, samples: list[Sample], scores: Tensor, tensors: Mapping[Hashable, Tensor]
    ) -> tuple[Tensor, Tensor, dict[int, Exception]]:
        """Return each row's token, whether its criteria end it, and the errors of its own code. `scores` change."""
        errors: dict[int, Exception] = {}
        if "penalties" in tensors:
            scores = self._penalized(samples, scores, tensors)
        if "biases" in tensors:
            scores.view(-1).index_add_(0, tensors["bias_places"], tensors["biases"])
        own_code = [(row, sample.sampling) for row, sample in enumerate(samples) if not sample.is_plain]
        for row, own in own_code:
            try:
                if own.processors:
                    scores[row] = own.process(tensors[f"text.{row}"].clone(), scores[row : row + 1].clone())[0]
            except Exception as error:
                errors[row] = error
        tokens, ended = scores.new_zeros(2, len(scores), dtype=torch.long)
        for width, has_top_p in self._groups:
            rows = tensors[f"rows.{width}"]
            own_scores = scores if len(rows) == len(scores) else scores.index_select(0, rows)
            drawn = (
                own_scores.argmax(1)
                if width == _GREEDY
                else _draw(own_scores, width, has_top_p, tensors[f"draw.{width}"])
            )
            tokens.index_copy_(0, rows, drawn)
        for row, own in own_code:
            try:
                if own.criteria and row not in errors:
                    ended[row] = own.criteria(
                        torch.cat([tensors[f"text.{row}"], tokens[None, row : row + 1].clamp(min=0)], 1), None
                    )[0]
            except Exception as error:
                errors[row] = error
        return tokens, ended, errors


def _draw(scores: Tensor, width: int, has_top_p: bool, options: Tensor) -> Tensor:
    """One token for each row of `scores`, among its best `width`. `options` is [5, rows, 1]."""
    temperature, top_k, top_p, min_p, uniform = options
    scores, ids = scores.topk(width) if width else (scores, None)
    best = scores.amax(1, keepdim=True)
    depths = (best - scores).div_(temperature.float()).nan_to_num_(_DEEPEST).clamp_(max=_DEEPEST)
    weights = depths.neg().exp_().mul_(_ONE).long()
    if width:
        weights *= scores >= scores.gather(1, top_k.long() - 1)
    if has_top_p:
        wanted = (top_p * weights.sum(1, keepdim=True)).clamp(min=1)
        weights *= weights.cumsum(1) - weights < wanted if width else _nucleus(depths, weights, wanted)
    totals = weights.mul_(weights >= (min_p * _ONE).long()).cumsum(1)
    picks = torch.searchsorted(totals, (uniform * totals[:, -1:]).long(), right=True).clamp(max=scores.shape[1] - 1)
    return (picks if ids is None else ids.gather(1, picks)).where(best.isfinite(), NO_TOKEN)[:, 0]


def _nucleus(depths: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """Which tokens are the fewest best that weigh as much as is `wanted`, without sorting them."""
    places, edge = depths.mul_((_BINS**2 - 1) / _DEEPEST).long(), torch.zeros_like(wanted, dtype=torch.long)
    for shift in (_BINS.bit_length() - 1, 0):
        bins = (places >> shift) if shift else (places - edge).clamp_(0, _BINS)
        masses = weights.new_zeros(len(weights), _BINS + 1).scatter_add_(1, bins, weights).cumsum(1)
        edge += (masses < wanted).sum(1, keepdim=True) << shift
    return places <= edge

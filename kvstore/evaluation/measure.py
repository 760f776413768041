"""One run of a trial through a patched model."""

import copy
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from tqdm.auto import tqdm

from kvstore.evaluation.facts import Question
from kvstore.evaluation.trial import Trial
from kvstore.hf.cache import PROGRESS_DELAY_SECONDS, PagedCache

_WARM_UP_TOKENS = 64  # so that the first setting measured does not pay for starting threads and kernels
_TIMED_STEPS = 24
_SCORED_AT_ONCE = 256


@dataclass(frozen=True)
class Measurement:
    trial: Trial
    logits: list[torch.Tensor]  # runs of [tokens, vocabulary], which predict the continuation from its second token
    answer_logits: list[torch.Tensor]  # for each question, [tokens of its answer, vocabulary]
    used_bytes: int  # with the document in the cache
    original_bytes: int
    prompt_seconds: float
    decode_steps_seconds: list[float]
    prompt_read_share: float
    decode_read_share: float
    cache: Any = None  # with the document, on request

    @property
    def found(self) -> list[bool]:
        """For each question, whether greedy decoding gives its answer: each token is the likeliest in its place."""
        pairs = zip(self.answer_logits, self.trial.questions, strict=True)
        return [logits.argmax(dim=1).tolist() == question.code for logits, question in pairs]


@torch.no_grad()
def measure(model: Any, trial: Trial, *, progress: bool = True, keeps_cache: bool = False) -> Measurement:
    """Read the document once under the options that `model` is patched with, and do all else on forks of it."""
    _decode(
        model, PagedCache(model).prefill(model, trial.document[:_WARM_UP_TOKENS], progress=False), trial.document[:1]
    )
    start = _now(model)
    cache = PagedCache(model).prefill(model, trial.document, progress=progress)
    seconds, run = _now(model) - start, measure_after(model, trial, cache, progress=progress)
    return replace(run, prompt_seconds=seconds, cache=cache if keeps_cache else None)


@torch.no_grad()
def measure_after(
    model: Any, trial: Trial, cache: PagedCache, *, timed_steps: int = _TIMED_STEPS, progress: bool = True
) -> Measurement:
    """All but reading the document, which `cache` holds."""
    stats, fork, fed = cache.stats(), copy.deepcopy(cache), trial.continuation[:-1]
    logits = [_decode(model, fork, fed[at : at + _SCORED_AT_ONCE]).cpu() for at in range(0, len(fed), _SCORED_AT_ONCE)]
    questions = tqdm(trial.questions, "questions", delay=PROGRESS_DELAY_SECONDS, disable=not progress)
    return Measurement(
        trial,
        logits,
        answer_logits=[_answer(model, copy.deepcopy(cache), trial.document, question) for question in questions],
        used_bytes=stats.used_bytes,
        original_bytes=stats.original_bytes,
        prompt_seconds=math.nan,
        decode_steps_seconds=step_seconds(model, cache, trial, timed_steps),
        prompt_read_share=stats.prompt_read_share,
        decode_read_share=fork.stats().read_share,
    )


def _decode(model: Any, cache: PagedCache, ids: list[int]) -> torch.Tensor:
    """The logits [tokens, vocabulary] after each of `ids`. Past the prompt, each reads as a decode step does."""
    positions = cache.get_seq_length() + torch.arange(len(ids), device=model.device)
    return model(torch.tensor([ids], device=model.device), position_ids=positions[None], cache=cache).logits[0]


def _answer(model: Any, cache: PagedCache, document: list[int], question: Question) -> torch.Tensor:
    cache.prefill(model, document + question.prompt, progress=False)
    return answer_logits(model, cache, question)


def answer_logits(model: Any, cache: PagedCache, question: Question) -> torch.Tensor:
    """`cache` ends with the question's prompt."""
    return _decode(model, cache, question.lead + question.code[:-1])[-len(question.code) :].to("cpu", copy=True)


@torch.no_grad()
def step_seconds(model: Any, cache: PagedCache, trial: Trial, steps: int = _TIMED_STEPS) -> list[float]:
    """Of decode steps on a fork of `cache`, without the first: it copies a block, and may compile."""
    fork, seconds = copy.deepcopy(cache), []
    for token in trial.continuation[: steps + 1]:
        start = _now(model)
        _decode(model, fork, [token])
        seconds.append(_now(model) - start)
    return seconds[1:]


def _now(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    return time.perf_counter()

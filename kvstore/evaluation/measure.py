"""One run of a trial through a patched model."""

import copy
import statistics
import time
from dataclasses import dataclass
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
    found: list[bool]  # for each question
    used_bytes: int  # with the document in the cache
    prompt_seconds: float
    decode_step_seconds: float
    prompt_read_share: float
    decode_read_share: float


@torch.no_grad()
def measure(model: Any, trial: Trial, *, progress: bool = True) -> Measurement:
    """Read the document once under the options that `model` is patched with, and do all else on forks of it."""
    _decode(
        model, PagedCache(model).prefill(model, trial.document[:_WARM_UP_TOKENS], progress=False), trial.document[:1]
    )
    start = _now(model)
    cache = PagedCache(model).prefill(model, trial.document, progress=progress)
    prompt_seconds, stats = _now(model) - start, cache.stats()

    fork, fed = copy.deepcopy(cache), trial.continuation[:-1]
    logits = [_decode(model, fork, fed[at : at + _SCORED_AT_ONCE]).cpu() for at in range(0, len(fed), _SCORED_AT_ONCE)]
    questions = tqdm(trial.questions, "questions", delay=PROGRESS_DELAY_SECONDS, disable=not progress)
    return Measurement(
        trial,
        logits,
        found=[_answers(model, copy.deepcopy(cache), trial.document, question) for question in questions],
        used_bytes=stats.used_bytes,
        prompt_seconds=prompt_seconds,
        decode_step_seconds=_step_seconds(model, copy.deepcopy(cache), fed[:_TIMED_STEPS]),
        prompt_read_share=stats.prompt_read_share,
        decode_read_share=fork.stats().read_share,
    )


def _decode(model: Any, cache: PagedCache, ids: list[int]) -> torch.Tensor:
    """The logits [tokens, vocabulary] after each of `ids`. Past the prompt, each reads as a decode step does."""
    positions = cache.get_seq_length() + torch.arange(len(ids), device=model.device)
    return model(torch.tensor([ids], device=model.device), position_ids=positions[None], cache=cache).logits[0]


def _answers(model: Any, cache: PagedCache, document: list[int], question: Question) -> bool:
    """Whether greedy decoding gives the code: it does if each of its tokens is the likeliest after those before."""
    cache.prefill(model, document + question.prompt, progress=False)
    logits = _decode(model, cache, question.lead + question.code[:-1])
    return logits[-len(question.code) :].argmax(dim=1).tolist() == question.code


def _step_seconds(model: Any, cache: PagedCache, ids: list[int]) -> float:
    seconds = []
    for token in ids:
        start = _now(model)
        _decode(model, cache, [token])
        seconds.append(_now(model) - start)
    return statistics.median(seconds)


def _now(model: Any) -> float:
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)
    return time.perf_counter()

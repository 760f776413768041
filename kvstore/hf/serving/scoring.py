"""`score`: how likely continuations are, as an evaluation harness asks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from kvstore.hf.cache import PROGRESS_DELAY_SECONDS
from kvstore.hf.serving.scheduler import Scheduler

_PLAIN = {"max_new_tokens": 0, "top_logprobs": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}


class Score(NamedTuple):
    logprobs: list[float]  # of each token of the continuation
    is_greedy: bool  # each is the likeliest in its place


def score(
    model: Any,
    contexts: Sequence[Sequence[int]],
    continuations: Sequence[Sequence[int]],
    *,
    cache_salt: str | None = None,
    progress: bool = True,
) -> list[Score]:
    """Score each continuation after its context. Contexts share prefixes; continuations are read as decoding reads."""
    if len(contexts) != len(continuations):
        raise ValueError(f"there are {len(contexts)} contexts, but {len(continuations)} continuations")
    scheduler, scores = Scheduler(model, frozen=True), [Score([], True)] * len(contexts)
    for number, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
        if not (start := len(context)):
            raise ValueError(f"contexts[{number}] is empty, but a continuation must follow some token")
        scheduler.submit(scheduler.requests([*context, *continuation], None, cache_salt, start, start, _PLAIN))
    with tqdm(desc="score", total=len(scores), delay=PROGRESS_DELAY_SECONDS, disable=not progress) as bar:
        while scheduler:
            for number, own, _ in scheduler.step():
                best = [next(iter(top.values())) for top in own.prompt_top_logprobs]
                scores[number] = Score(own.prompt_logprobs, own.prompt_logprobs == best)
                bar.update()
    return scores

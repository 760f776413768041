"""`generate_batch`: a list of prompts through one scheduler."""

from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from kvstore.engine.tokens import Tokens
from kvstore.hf.cache import PROGRESS_DELAY_SECONDS
from kvstore.hf.serving.scheduler import Scheduler


def generate_batch(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int] | None = None,
    *,
    progress: bool = True,
    **generation_options: Any,
) -> list[Tokens]:
    """Return the new token ids for each of `prompts`, in order. `max_new_tokens` is one number, or one per prompt.

    The options are those of `Scheduler.add`. Under `num_return_sequences` a prompt's answers follow each other.
    If requests fail, the others finish, and then the first error is raised with all the answers as its `results`.
    """
    given = max_new_tokens.tolist() if hasattr(max_new_tokens, "tolist") else max_new_tokens  # type: ignore[union-attr]
    limits = list(given) if isinstance(given, Sequence) else [given] * len(prompts)
    if len(limits) != len(prompts):
        raise ValueError(f"max_new_tokens has {len(limits)} entries, but there are {len(prompts)} prompts")
    scheduler = Scheduler(model, frozen=True)
    for prompt, limit in zip(prompts, limits, strict=True):
        scheduler.add(prompt, limit, **generation_options)
    results: list[Tokens] = [Tokens() for _ in range(len(scheduler))]
    errors: list[Exception] = []
    bar = tqdm(desc="generate", total=len(results), unit="prompt", delay=PROGRESS_DELAY_SECONDS, disable=not progress)
    with bar:
        while scheduler:
            try:
                events = scheduler.step()
            except Exception as error:
                vars(error)["results"] = results
                if not hasattr(error, "request"):
                    raise
                errors.append(error)
                continue
            for request, tokens, _ in events:
                results[request].join(tokens)
            totals = scheduler.stats()
            bar.set_postfix_str(f"{totals.new_tokens / totals.seconds:.1f} new tokens/s", refresh=False)
            bar.update(sum(finished for _, _, finished in events))
    if errors:
        raise errors[0]
    return results

"""Continuous batching: many requests in each forward pass, with no padding."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from tqdm.auto import tqdm

from kvstore.errors import CacheFullError, UnsupportedModelError, checked_int
from kvstore.hf.cache import PREFILL_CHUNK_TOKENS, PROGRESS_DELAY_SECONDS, PagedCache, checked_ids
from kvstore.hf.decoding import Decoder, make_decoder
from kvstore.hf.identity import adapters_of, same_adapters
from kvstore.hf.interrupts import uninterrupted
from kvstore.hf.layout import patch_of
from kvstore.hf.packing import Packing
from kvstore.hf.passes import OBSERVED_QUERIES, Pass, observes
from kvstore.hf.pool import Row
from kvstore.hf.transaction import Transaction


@dataclass
class SchedulerStats:
    """Totals since a scheduler was made."""

    steps: int = 0
    seconds: float = 0.0  # spent in `step`
    read_tokens: int = 0  # run through the model, those recomputed after a preemption included
    shared_tokens: int = 0  # of prompts, taken from another request's blocks
    new_tokens: int = 0
    preemptions: int = 0
    started: int = 0  # requests that have chosen their first token
    first_token_seconds: float = 0.0  # from `add` to the first token, summed over those requests
    used_bytes: int = 0  # now


@dataclass(eq=False)
class _Request:
    number: int
    decoder: Decoder
    added: float = field(default_factory=time.perf_counter)
    rows: list[Row] = field(default_factory=list)  # none while waiting, one in the prompt, then one per beam
    logits: torch.Tensor | None = None  # [rows, vocabulary], between a pass and the choice of a token

    @property
    def prompt(self) -> torch.Tensor:
        return self.decoder.texts[0, : self.decoder.prompt_length]

    @property
    def done(self) -> int:
        """Tokens that the cache holds."""
        return self.rows[0].length if self.rows else 0


class Scheduler:
    """Runs requests together. Each gets the tokens that it would get alone."""

    def __init__(self, model: Any, *, chunk_tokens: int = PREFILL_CHUNK_TOKENS, max_running: int = 256) -> None:
        """A step reads at most `chunk_tokens` tokens beside its decodes, for at most `max_running` requests."""
        self._chunk_tokens = checked_int("chunk_tokens", chunk_tokens, 1)
        self._max_running = checked_int("max_running", max_running, 1)
        self._model = patch_of(model).model
        self._cache = PagedCache(model)
        if self._model.config.is_encoder_decoder or self._cache._recurrent:
            raise UnsupportedModelError("Scheduler needs a decoder-only model without recurrent layers")
        if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
            raise UnsupportedModelError("Scheduler cannot add the virtual tokens of a prompt-learning adapter")
        self._cache._batch.packed = True
        self._pool = self._cache._batch.pool
        self._block_size = self._pool.groups[0].cache.block_size
        self._waiting: deque[_Request] = deque()
        self._running: list[_Request] = []  # oldest first
        self._news: list[tuple[int, list[int], bool]] = []
        self._added = 0
        self._stats = SchedulerStats()

    def __len__(self) -> int:
        """Requests that `step` has yet to report as finished, less those cancelled."""
        return len(self._waiting) + len(self._running) + sum(finished for _, _, finished in self._news)

    def stats(self) -> SchedulerStats:
        return replace(self._stats, used_bytes=self._pool.used_bytes())

    def add(self, token_ids: Any, max_new_tokens: int | None = None, **generation_options: Any) -> int:
        """Queue a prompt and return its number. The options are `generate`'s, and `seed` for sampling."""
        prompt = checked_ids(self._model, token_ids, "token_ids").cpu()
        if prompt.ndim != 1:
            raise ValueError(f"token_ids has shape {list(prompt.shape)}, but it must be one list of ids")
        if max_new_tokens is not None:
            generation_options["max_new_tokens"] = max_new_tokens
        decoder = make_decoder(self._model, prompt, generation_options)
        options, limit = self._pool.options, self._pool.layout.rope_limit
        if limit is not None and options.streaming is None and decoder.config.max_length - 1 > limit:
            raise UnsupportedModelError(
                f"past {limit} tokens this model's rotary frequencies depend on the rest of the batch, and the request"
                f" may reach {decoder.config.max_length}"
            )
        if options.max_tokens is not None and len(prompt) > self._capacity():
            raise CacheFullError(f"the prompt has {len(prompt)} tokens, but max_tokens is {options.max_tokens}")
        self._waiting.append(_Request(self._added, decoder))
        self._added += 1
        return self._added - 1

    @uninterrupted
    def cancel(self, request: int) -> None:
        """Drop an unfinished request and free its blocks."""
        for queue in (self._running, self._waiting):
            for entry in queue:
                if entry.number == request:
                    queue.remove(entry)
                    self._pool.release(entry.rows)
                    return
        raise KeyError(f"request {request!r} is not waiting or running")

    @torch.no_grad()
    def step(self) -> list[tuple[int, list[int], bool]]:
        """Run one forward pass; return (request, new_token_ids, finished) for each request with news."""
        start = time.perf_counter()
        # Logits and news wait on the scheduler, so that a step that was interrupted is finished by the next one.
        if (self._waiting or self._running) and not any(request.logits is not None for request in self._running):
            self._admit()
            while not self._try_pass():
                self._preempt()
            self._stats.steps += 1
        for request in list(self._running):
            if request.logits is not None:
                self._advance(request, request.logits)
        self._stats.seconds += time.perf_counter() - start
        try:
            return self._news
        finally:
            self._news = []

    def _try_pass(self) -> bool:
        """Run the next pass, unless the pool is too full for it."""
        plan = self._plan()
        try:
            logits = self._forward(plan)
        except CacheFullError as error:
            if len(self._running) == 1:
                raise CacheFullError(f"request {self._running[0].number} does not fit even alone") from error
            return False
        for request, _ in plan:
            if request.done == request.decoder.texts.shape[1]:
                request.logits, logits = logits[: len(request.rows)], logits[len(request.rows) :]
        return True

    def _capacity(self) -> float:
        """Tokens that the layers which keep everything can hold."""
        stats = [group.cache.stats() for group in self._pool.groups if group.window is None]
        blocks = [own.used_blocks + own.free_blocks for own in stats if own.free_blocks is not None]
        return min(blocks, default=torch.inf) * self._block_size

    def _has_room(self, starting: list[tuple[_Request, int]]) -> bool:
        """Whether these requests, past their shared tokens, fit beside the running ones with a block to spare each."""
        if not self._running or self._pool.options.max_tokens is None:
            return True
        wanted = [*starting, *((other, other.done) for other in self._running)]
        for group in self._pool.groups:
            most = torch.inf if group.window is None else group.window + self._chunk_tokens
            tokens = sum(min(own.decoder.texts.shape[1] - done, most) for own, done in wanted)
            spare = sum(len(own.decoder.texts) for own, _ in wanted)
            if tokens / self._block_size + spare > (group.cache.stats().free_blocks or 0):
                return False
        return True

    @uninterrupted
    def _admit(self) -> None:
        """Start waiting requests, in order, while this step has prompt tokens to spare."""
        backlog = sum(request.decoder.texts.shape[1] - request.done - 1 for request in self._running)
        deferred: list[tuple[_Request, int]] = []  # those that overtake them must leave them room
        for request in list(self._waiting):
            if backlog >= self._chunk_tokens or len(self._running) >= self._max_running:
                return
            donor, shared = self._best_prefix(request)
            if donor is not None and shared > donor.done:
                deferred.append((request, shared))  # in a few steps the prefix will be there to share
                continue
            if not self._has_room([*deferred, (request, shared)]):
                return
            request.rows = [self._first_row(donor, shared)]
            self._waiting.remove(request)
            self._running.append(request)
            self._stats.shared_tokens += request.done
            backlog += request.decoder.texts.shape[1] - request.done

    def _best_prefix(self, request: _Request) -> tuple[_Request | None, int]:
        """The running request whose prompt shares most whole blocks with this one's, and their tokens."""
        size, adapters = self._block_size, adapters_of(self._model)
        fed = OBSERVED_QUERIES if observes(patch_of(self._model).options.sparse) else 1
        prompt = request.prompt[:-fed]
        best: tuple[_Request | None, int] = (None, 0)
        for other in self._running:
            if other.done and not same_adapters(other.rows[0].adapters, adapters):
                continue
            length = min(len(prompt), len(other.prompt))
            shared = int((prompt[:length] == other.prompt[:length]).cumprod(0).sum()) // size * size
            if shared > best[1]:
                best = (other, shared)
        return best

    def _first_row(self, donor: _Request | None, shared: int) -> Row:
        if donor is None:
            return self._pool.new_row()
        try:
            row = donor.rows[0].fork(shared)
        except (ValueError, IndexError):  # the donor's window has moved on
            return self._pool.new_row()
        if observes(patch_of(self._model).options.sparse):
            row.forget_importance()
        return row

    @uninterrupted
    def _plan(self) -> list[tuple[_Request, int]]:
        """The tokens that each row of each request reads in this step."""
        plan, budget = [], self._chunk_tokens
        for request in self._running:
            texts, prompt_length = request.decoder.texts, request.decoder.prompt_length
            if request.done == texts.shape[1]:  # an interrupt lost the logits of its last pass
                old, request.rows = request.rows, [row.fork(request.done - 1) for row in request.rows]
                self._pool.release(old)
            if request.done >= prompt_length:
                request.rows += [request.rows[0].fork() for _ in range(len(texts) - len(request.rows))]
            # A pass never spans the end of the prompt, where beams part and sparse attention begins.
            count = (prompt_length if request.done < prompt_length else texts.shape[1]) - request.done
            if count > 1:
                count = min(count, -(-budget // len(request.rows)))
                budget = max(budget - count * len(request.rows), 0)
            if count:
                plan.append((request, count))
        return plan

    def _forward(self, plan: list[tuple[_Request, int]]) -> torch.Tensor:
        """Run `plan`, and return the logits of every row that reached the end of its text."""
        rows, ids, prompt_ends = [], [], []
        positions: list[int] = []
        last = []
        for request, count in plan:
            start, texts = request.done, request.decoder.texts
            for row, text in zip(request.rows, texts, strict=False):
                rows.append(row)
                ids.append(text[start : start + count].tolist())
                prompt_ends.append(request.decoder.prompt_length)
                positions.extend(range(start, start + count))
                if start + count == texts.shape[1]:
                    last.append(len(positions) - 1)
        patch, device = patch_of(self._model), self._model.device
        self._pool.check_serves(patch)
        position_ids = torch.tensor([positions], device=device)
        keep, trims = torch.tensor(last, dtype=torch.long, device=device), self._model._supports_logits_to_keep()
        inputs = {
            "input_ids": torch.tensor([[token for own in ids for token in own]], device=device),
            "position_ids": position_ids,
            "cache": self._cache,
            "use_cache": True,
            "return_dict": True,
            **({"logits_to_keep": keep} if trims else {}),
        }
        current = Pass(patch, self._pool, Packing(rows, ids), prompt_ends, position_ids)
        logits = Transaction(self._cache, current).run(self._model, inputs).logits[0]
        self._stats.read_tokens += len(positions)
        return (logits if trims else logits[keep]).float().cpu()

    @uninterrupted
    def _preempt(self) -> None:
        """Send the youngest request back to the head of the queue; it will compute its tokens again."""
        request = self._running.pop()
        rows, request.rows = request.rows, []
        self._waiting.appendleft(request)
        self._pool.release(rows)
        self._stats.preemptions += 1

    @uninterrupted
    def _advance(self, request: _Request, logits: torch.Tensor) -> None:
        decoder = request.decoder
        parents, tokens = decoder.advance(logits.expand(len(decoder.texts), -1).clone())
        request.logits = None
        if tokens or decoder.finished:
            self._news.append((request.number, tokens, decoder.finished))
        self._stats.new_tokens += len(tokens)
        if decoder.texts.shape[1] == decoder.prompt_length + 1:
            self._stats.started += 1
            self._stats.first_token_seconds += time.perf_counter() - request.added
        if decoder.finished:
            self.cancel(request.number)
        elif len(request.rows) > 1:
            old, request.rows = request.rows, [request.rows[parent].fork() for parent in parents]
            self._pool.release(old)


def generate_batch(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | Sequence[int] | None = None,
    *,
    progress: bool = True,
    **generation_options: Any,
) -> list[list[int]]:
    """Return the new token ids for each of `prompts`, in order. `max_new_tokens` is one number, or one per prompt."""
    given = max_new_tokens.tolist() if hasattr(max_new_tokens, "tolist") else max_new_tokens  # type: ignore[union-attr]
    limits = list(given) if isinstance(given, Sequence) else [given] * len(prompts)
    if len(limits) != len(prompts):
        raise ValueError(f"max_new_tokens has {len(limits)} entries, but there are {len(prompts)} prompts")
    scheduler = Scheduler(model)
    for prompt, limit in zip(prompts, limits, strict=True):
        scheduler.add(prompt, limit, **generation_options)
    results: list[list[int]] = [[] for _ in prompts]
    bar = tqdm(desc="generate", total=len(prompts), unit="prompt", delay=PROGRESS_DELAY_SECONDS, disable=not progress)
    with bar:
        while scheduler:
            events = scheduler.step()
            for request, tokens, _ in events:
                results[request] += tokens
            totals = scheduler._stats
            bar.set_postfix_str(f"{totals.new_tokens / totals.seconds:.1f} new tokens/s", refresh=False)
            bar.update(sum(finished for _, _, finished in events))
    return results

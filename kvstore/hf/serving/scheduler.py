"""Continuous batching: many requests in each forward pass, with no padding."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from kvstore.errors import CacheFullError, UnsupportedModelError, checked_int
from kvstore.hf.cache import PagedCache, checked_ids, restart
from kvstore.hf.model.identity import PER_CALL, Identity
from kvstore.hf.model.layout import Patch, patch_of
from kvstore.hf.prefix.rows import leave
from kvstore.hf.reuse.checkpoints import reusable_tokens
from kvstore.hf.serving.decoding import make_decoder
from kvstore.hf.serving.logprobs import Tokens
from kvstore.hf.serving.packed import Chunk, run_packed
from kvstore.hf.serving.requests import PrefixIndex, Request, prefixes_of
from kvstore.hf.serving.starts import first_row, pass_marks, start_from
from kvstore.hf.step.inputs import PREFILL_CHUNK_TOKENS
from kvstore.hf.storage.store import Store
from kvstore.interrupts import uninterrupted
from kvstore.retrieval.prefill import cut_at

Work = list[tuple[Request, int]]  # with the tokens that each of its rows reads


@dataclass
class SchedulerStats:
    """Totals since a scheduler was made."""

    steps: int = 0
    seconds: float = 0.0  # spent in `step`
    read_tokens: int = 0  # run through the model, those recomputed after a preemption included
    shared_tokens: int = 0  # of prompts, taken from another request, a `cache` or the prefix cache
    new_tokens: int = 0
    preemptions: int = 0
    started: int = 0  # requests that have chosen their first token
    first_token_seconds: float = 0.0  # from `add` to the first token, summed over those requests
    used_bytes: int = 0  # now


class Scheduler:
    """Runs requests together. Each gets the tokens that it would get alone."""

    def __init__(self, model: Any, *, chunk_tokens: int = PREFILL_CHUNK_TOKENS, max_running: int = 256) -> None:
        """A step reads at most `chunk_tokens` tokens beside its decodes, for at most `max_running` requests."""
        self._chunk_tokens = checked_int("chunk_tokens", chunk_tokens, 1)
        self._max_running = checked_int("max_running", max_running, 1)
        self._given, self._model, self._cache = model, patch_of(model).model, PagedCache(model)
        if self._model.config.is_encoder_decoder:
            raise UnsupportedModelError("Scheduler needs a decoder-only model")
        self._refuse_adapters(patch_of(model).identity(0))
        self._cache.batch.packed = True
        self._block_size = self._store.caches[0].block_size
        self._shared_unit = cut_at(patch_of(model).options.sparse, 0, self._block_size)  # whole blocks and tiles
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # oldest first
        self._retired: list[Request] = []  # finished, and kept while a waiting request starts with their prompt
        self._prefixes = PrefixIndex()
        self._news: list[tuple[int, Tokens, bool]] = []
        self._errors: dict[int, Exception] = {}  # that `step` has yet to raise
        self._failed: set[int] = set()
        self._added = 0
        self._stats = SchedulerStats()

    @property
    def _store(self) -> Store:
        return self._cache.batch.store

    def _refuse_adapters(self, identity: Identity) -> None:
        """Those that PEFT's own wrapper has to apply to each call."""
        if PER_CALL in identity.adapters:
            raise UnsupportedModelError("Scheduler cannot give each request an adapter of its own")
        for name, config in getattr(self._given, "peft_config", {}).items():
            if config.is_prompt_learning:
                raise UnsupportedModelError("Scheduler cannot add the virtual tokens of a prompt-learning adapter")
            if getattr(config, "alora_invocation_tokens", None) and f"{name} x" in identity.adapters:
                raise UnsupportedModelError("Scheduler cannot apply an activated LoRA from its invocation tokens on")

    def __len__(self) -> int:
        """Requests that `step` has yet to report as finished or failed, less those cancelled."""
        return len(self._waiting) + len(self._running) + len(self._errors) + sum(done for _, _, done in self._news)

    def stats(self) -> SchedulerStats:
        return replace(self._stats, used_bytes=self._store.used_bytes())

    def add(
        self,
        token_ids: Any,
        max_new_tokens: int | None = None,
        *,
        cache: PagedCache | None = None,
        **generation_options: Any,
    ) -> int:
        """Queue a whole prompt and return its number. It starts from what it shares with `cache`, which stays as it is.

        The options are `generate`'s, `seed` for sampling, `logprobs` and `top_logprobs`.
        """
        prompt, patch = checked_ids(self._model, token_ids, "token_ids"), patch_of(self._model)
        if prompt.ndim != 1:
            raise ValueError(f"token_ids has shape {list(prompt.shape)}, but it must be one list of ids")
        if max_new_tokens is not None:
            generation_options["max_new_tokens"] = max_new_tokens
        decoder = make_decoder(self._model, prompt, generation_options)
        if patch.rope_limit is not None and decoder.config.max_length - 1 > patch.rope_limit:
            raise UnsupportedModelError(
                f"past {patch.rope_limit} tokens this model's rotary frequencies depend on the rest of the batch, and"
                f" the request may reach {decoder.config.max_length}"
            )
        for own in self._store.caches:
            if own.window is None and len(prompt) > (own.sequences.max_blocks or len(prompt)) * self._block_size:
                raise CacheFullError(f"the prompt has {len(prompt)} tokens, but max_tokens is {own.max_tokens}")
        start = None if cache is None else start_from(cache, patch, self._store.pools, prompt)
        shareable = prompt[: reusable_tokens(patch.options.sparse, len(prompt))]
        prefixes = prefixes_of(shareable, self._shared_unit, start.origin if start else b"")
        self._enqueue(Request(self._added, decoder, prefixes, start))
        self._added += 1
        return self._added - 1

    @uninterrupted
    def _enqueue(self, request: Request) -> None:
        self._waiting[request.number] = request
        self._prefixes.want(request)

    @uninterrupted
    def cancel(self, request: int) -> None:
        """Drop an unfinished or failed request, and free its blocks."""
        if request in self._failed:
            self._failed.remove(request)
            self._errors.pop(request, None)
        elif request in self._waiting:
            self._prefixes.want(self._waiting.pop(request), -1)
        elif request in self._running:
            self._release(self._running.pop(request))
        else:
            raise KeyError(f"request {request!r} is not waiting or running")
        self._sweep()

    def _release(self, request: Request) -> None:
        rows, request.rows = request.rows, []
        self._prefixes.forget(request)
        self._store.release(rows)

    @uninterrupted
    def _sweep(self, keep: int | None = None) -> None:
        """Free the finished requests that no waiting one starts from, and all but `keep` of the others."""
        retired, self._retired = self._retired, []
        for request in retired:
            if len(self._retired) < (self._max_running if keep is None else keep) and self._prefixes.blocks_to_keep(
                request
            ):
                self._retired.append(request)
            else:
                self._release(request)

    @uninterrupted
    def _fail(self, request: Request, error: Exception) -> None:
        """End a request by its own fault. The error keeps its type, and gains the request's number."""
        self.cancel(request.number)
        error.args = (f"request {request.number}: {error}",)
        vars(error)["request"], self._errors[request.number] = request.number, error
        self._failed.add(request.number)

    def step(self) -> list[tuple[int, Tokens, bool]]:
        """Run one forward pass; return (request, new_token_ids, finished) for each request with news.

        A request that fails is ended, and its error raised. The other requests' news comes with the next step.
        """
        self._advance()
        if self._errors:
            raise self._errors.pop(next(iter(self._errors)))
        news = self._news
        try:  # Nothing may run after this, not even a decorator: a Ctrl-C there would lose the news.
            self._news = []
            return news
        except KeyboardInterrupt:
            self._news = news
            raise

    @torch.no_grad()
    def _advance(self) -> None:
        start = time.perf_counter()
        # Logits and news wait on the scheduler, so that a step that was interrupted is finished by the next one.
        waits = any(request.logits is not None or request.report is not None for request in self._running.values())
        if (self._waiting or self._running) and not (waits or self._errors):
            self._run_pass()
            self._stats.steps += 1
        for request in list(self._running.values()):
            if request.logits is not None:
                self._choose(request, request.logits)
        if reports := {request: request.report for request in self._running.values() if request.report is not None}:
            numbers = iter(torch.cat(list(reports.values())).tolist())  # the step's one wait for the device
            for request, report in reports.items():
                self._accept(request, [next(numbers) for _ in range(len(report))])
            self._leave(reports)
        self._sweep()
        self._stats.seconds += time.perf_counter() - start

    def _leave(self, requests: Iterable[Request]) -> None:
        """Give the prefix cache each prompt that has just been read, and each whole text."""
        patch = patch_of(self._model)
        for request in requests if patch.options.prefix_cache and self._store.pools.options is patch.options else ():
            prompt_length = request.decoder.prompt_length
            if not request.start and (request.decoder.finished or request.done == prompt_length):
                leave(patch, request.rows[0], request.rows[0].states, prompt_length)

    def _run_pass(self) -> None:
        patch = patch_of(self._model)
        with patch.runtime.lock, self._store.pools.lock:
            self._store.pools.check_serves(patch)
            identity = patch.identity(0, may_wait=bool(self._waiting) and not self._running)
            self._refuse_adapters(identity)
            self._drop_stale_keys(patch, identity)
            self._admit(patch, identity)
            while work := self._next_work():
                try:
                    return self._forward(patch, identity, work)
                except CacheFullError as error:
                    self._make_room(error)
                except Exception as error:
                    return self._find_fault(patch, identity, work, error)

    @uninterrupted
    def _drop_stale_keys(self, patch: Patch, identity: Identity) -> None:
        """After a change to the model, its requests are read again, each by itself."""
        fits, holders = self._store.pools.fits(patch), [*self._running.values(), *self._retired]
        if fits and all(request.rows[0].identity == identity for request in holders if request.done):
            return
        self._sweep(keep=0)
        for request in reversed(list(self._running.values())):
            self._prefixes.forget(request)
            request.prefixes = []
            self._preempt()
        restart(self._cache, patch)

    def _make_room(self, error: CacheFullError) -> None:
        if self._retired:
            self._sweep(keep=0)
        elif len(self._running) > 1:
            self._preempt()
        else:
            self._fail(next(iter(self._running.values())), CacheFullError(f"it does not fit even alone: {error}"))

    def _find_fault(self, patch: Patch, identity: Identity, work: Work, error: Exception) -> None:
        """Run each request of a failed pass alone, and end those that fail. If none is to blame, raise `error`."""
        cache = PagedCache(self._model)
        cache.batch.packed = True
        try:  # a fault of the model's own also meets two fresh texts
            run_packed(patch, cache, identity, [Chunk(cache.batch.store.new_row(), [0], 1, True) for _ in range(2)])
        except Exception:
            raise error from error.__cause__
        for request, count in work:
            try:
                self._forward(patch, identity, [(request, count)])
            except CacheFullError:
                continue  # the next step makes room
            except Exception as own:
                self._fail(request, own)
        if not self._errors:
            raise error

    def _has_room(self, starting: Work) -> bool:
        """Whether these requests, past their shared tokens, fit beside the running ones with a block to spare each."""
        if not self._running or self._store.pools.options.max_tokens is None:
            return True
        wanted = [*starting, *((other, other.done) for other in self._running.values())]
        for cache in self._store.caches:
            most = torch.inf if cache.window is None else cache.window + self._chunk_tokens
            tokens = sum(min(own.length - done, most) for own, done in wanted)
            spare = sum(len(own.decoder.tokens) for own, _ in wanted)
            if tokens / self._block_size + spare > (cache.sequences.max_blocks or 0) - cache.sequences.used:
                return False
        return True

    @uninterrupted
    def _admit(self, patch: Patch, identity: Identity) -> None:
        """Start waiting requests, in order, while this step has prompt tokens to spare."""
        backlog = sum(request.length - request.done - 1 for request in self._running.values())
        deferred: Work = []  # those that overtake them must leave them room
        started, forgets = [], self._store.pools.forgets
        for request in self._waiting.values():
            if backlog >= self._chunk_tokens or len(self._running) + len(deferred) >= self._max_running:
                break
            holder, shared = self._prefixes.best_holder(request, self._shared_unit)
            if holder is not None and shared >= holder.done and forgets:
                holder.marks[shared] = True
                pass_marks(holder)
            if holder is not None and shared > holder.done:
                deferred.append((request, shared))  # in a few steps the prefix will be there to share
                continue
            if not self._has_room([*deferred, (request, holder.can_lend(shared) if holder else 0)]):
                break
            partings = [blocks * self._shared_unit for blocks in self._prefixes.partings(request)]
            request.marks = dict.fromkeys(filter(None, [shared, *partings]) if forgets else (), True)
            request.rows = [first_row(patch, self._store, identity, request, holder, shared)]
            pass_marks(request)
            self._running[request.number] = request
            self._prefixes.hold(request)
            started.append(request)
            self._stats.shared_tokens += request.done
            backlog += request.length - request.done
        for request in started:
            self._prefixes.want(self._waiting.pop(request.number), -1)

    def _step_back(self, request: Request) -> None:
        """Go back by a token, or else to a checkpoint in the prompt."""
        old, length = request.rows, request.done - 1
        if all(row.latest_start(length) == length for row in old):
            request.rows = [row.fork(length) for row in old]
        else:
            request.rows = [old[0].fork(old[0].latest_start(min(length, request.decoder.prompt_length)))]
        self._store.release(old)

    @uninterrupted
    def _next_work(self) -> Work:
        work, budget, sparse = [], self._chunk_tokens, patch_of(self._model).options.sparse
        for request in self._running.values():
            prompt_length = request.decoder.prompt_length
            if request.done == request.length:  # an interrupt lost the logits of its last pass
                self._step_back(request)
            if request.done >= prompt_length:
                request.rows += [request.rows[0].fork() for _ in range(len(request.decoder.tokens) - len(request.rows))]
            # A pass never spans the end of the prompt, where beams part and sparse attention begins.
            count = (prompt_length if request.done < prompt_length else request.length) - request.done
            if self._cache.recurrent_layers:  # its states are known only where a pass ends
                count = min([count, *(length - request.done for length in request.marks if length > request.done)])
            if count > 1:
                room = -(-budget // len(request.rows))
                if 0 < room < count and request.done < prompt_length:
                    whole = cut_at(sparse, request.done, room)
                    room = whole if whole <= room or budget == self._chunk_tokens else 0
                count = min(count, room)
                budget = max(budget - count * len(request.rows), 0)
            if count:
                work.append((request, count))
        return work

    def _forward(self, patch: Patch, identity: Identity, work: Work) -> None:
        """Run one pass, and leave its logits with each request that reached the end of its text."""
        chunks = [
            Chunk(
                row,
                text[request.done : request.done + count],
                request.decoder.prompt_length,
                request.done + count == len(text),
            )
            for request, count in work
            for row, text in zip(request.rows, request.decoder.tokens, strict=False)
        ]
        logits = run_packed(patch, self._cache, identity, chunks)
        self._stats.read_tokens += sum(len(chunk.ids) for chunk in chunks)
        for request, _ in work:
            if request.done == request.length:
                request.logits, logits = logits[: len(request.rows)], logits[len(request.rows) :]
            if request.marks:
                pass_marks(request)

    @uninterrupted
    def _preempt(self) -> None:
        """Send the youngest request back to the head of the queue; it will compute its tokens again."""
        number, request = self._running.popitem()
        self._release(request)
        self._enqueue(request)
        self._waiting.move_to_end(number, last=False)
        self._stats.preemptions += 1

    @uninterrupted
    def _choose(self, request: Request, logits: torch.Tensor) -> None:
        try:
            request.report = request.decoder.choose(logits.expand(len(request.decoder.tokens), -1).clone())
        except Exception as error:
            self._fail(request, error)
        request.logits = None

    @uninterrupted
    def _accept(self, request: Request, report: list[int]) -> None:
        decoder, request.report = request.decoder, None
        parents, tokens = decoder.accept(report)
        if tokens or decoder.finished:
            self._news.append((request.number, tokens, decoder.finished))
        self._stats.new_tokens += len(tokens)
        if request.length == decoder.prompt_length + 1:
            self._stats.started += 1
            self._stats.first_token_seconds += time.perf_counter() - request.added
        if decoder.finished:
            self._retired.append(self._running.pop(request.number))
        elif len(request.rows) > 1:
            old, request.rows = request.rows, [request.rows[parent].fork() for parent in parents]
            self._store.release(old)

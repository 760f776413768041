"""Continuous batching: many requests in each forward pass, with no padding."""

import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import partial

import torch

from kvstore.engine.admission import Queue, best_lender, first_row
from kvstore.engine.checkpoints import take_due
from kvstore.engine.passes import Choices, Pass, next_work, packed
from kvstore.engine.pools import Store
from kvstore.engine.requests import Model, Request, Work
from kvstore.engine.rows import Row, release
from kvstore.engine.sampler import Sampler
from kvstore.engine.tokens import Tokens
from kvstore.errors import CacheFullError, checked_bool, checked_int
from kvstore.interrupts import uninterrupted

_MOST_FAILED = 4096  # requests that may still be cancelled after their error was raised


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
    original_bytes: int = 0  # now, under `refine`


class Engine:
    """Runs requests together. Other threads touch only the inbox and `_open`, so they never wait for a step."""

    def __init__(self, model: Model, chunk_tokens: int, max_running: int, frozen: bool) -> None:
        self._model, self._sampler = model, Sampler(model.vocabulary)
        self._chunk_tokens = checked_int("chunk_tokens", chunk_tokens, 1)
        self._max_running = checked_int("max_running", max_running, 1)
        self._frozen = checked_bool("frozen", frozen)
        self._identity = model.examine(whole=self._frozen)
        self._is_whole = self._frozen  # every weight has been read in this step
        self._numbering, self._turn, self._in_step = threading.RLock(), threading.RLock(), False
        self._inbox: deque[Request] = deque()  # added or cancelled
        self._open: dict[int, Request] = {}  # not finished, failed or cancelled
        self._waiting, self._added = Queue(), 0
        self._running: dict[int, Request] = {}  # oldest first
        self._retired: list[Request] = []  # finished, and kept while a waiting request starts with their prompt
        self._unpublished: list[Request] = []  # have just read their prompt, or finished
        self._news: list[tuple[int, Tokens, bool]] = []
        self._errors: dict[int, Exception] = {}  # that `step` has yet to raise
        self._failed: deque[int] = deque(maxlen=_MOST_FAILED)
        self._stats = SchedulerStats()

    @property
    def _store(self) -> Store:
        return self._model.runner.store

    def __len__(self) -> int:
        """Requests that `step` has yet to report as finished or failed, less those cancelled."""
        return len(self._open) + len(self._errors) + sum(done for _, _, done in self._news)

    def stats(self) -> SchedulerStats:
        return replace(self._stats, used_bytes=self._store.used_bytes(), original_bytes=self._store.original_bytes())

    @uninterrupted
    def submit(self, requests: list[Request]) -> int:
        """Give them consecutive numbers, and return the first."""
        with self._numbering:
            for request in requests:
                request.number, self._added = self._added, self._added + 1
                self._open[request.number] = request
                self._inbox.append(request)
        return requests[0].number

    @uninterrupted
    def cancel(self, request: int) -> None:
        """Drop an unfinished or failed request, and free its blocks: now, or at the end of a step that is under way."""
        if request in self._failed:
            self._failed.remove(request)
            self._errors.pop(request, None)
        elif found := self._open.pop(request, None):
            self._inbox.append(found)
        else:
            raise KeyError(f"request {request!r} is not waiting or running")
        if not self._in_step and self._turn.acquire(blocking=False):
            try:
                self._tidy()
            finally:
                self._turn.release()

    def step(self) -> list[tuple[int, Tokens, bool]]:
        """Run one forward pass; return (request, new_token_ids, finished) for each request with news.

        A request that fails is ended, and its error raised. The other requests' news comes with the next step.
        """
        self._advance()
        for number in list(self._errors):
            if error := self._errors.pop(number, None):
                raise error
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
        with self._turn:
            try:
                self._in_step, self._is_whole = True, self._frozen
                if self._inbox:
                    self._tidy()
                if (self._waiting.requests or self._running) and not self._errors:
                    with self._store.pools.lock:
                        self._run()
                    self._stats.steps += 1
                if self._unpublished:
                    self._publish()
            finally:
                self._in_step = False
                if self._inbox or self._retired:
                    self._tidy()
        self._stats.seconds += time.perf_counter() - start

    @uninterrupted
    def _tidy(self, keep: bool = True) -> None:
        """Take in what was added or cancelled, and free the finished requests that no waiting one starts from."""
        while self._inbox:
            if (request := self._inbox.popleft()).number in self._open:
                self._waiting.put(request)
            else:
                self._waiting.remove(request)
                self._running.pop(request.number, None)
                self._release(request)
        retired, self._retired = self._retired, []
        for request in (own for own in retired if own.rows):  # a cancelled one has none
            wanted = keep and len(self._retired) < self._max_running and self._waiting.wanted_tokens(request)
            lender, shared = best_lender(self._model, self._identity, request, self._retired if wanted else ())
            if (keep and request in self._unpublished) or (
                wanted and request.can_lend(wanted) > (lender.can_lend(shared) if lender else 0)
            ):
                self._retired.append(request)
            else:
                self._release(request)
        if not self._running:
            self._sampler.forget()

    def _release(self, request: Request) -> None:
        rows, request.rows = request.rows, []
        if rows:
            release(rows[0].store.pools, rows)

    def _publish(self) -> None:
        """Give the prefix cache each prompt that has just been read, and each whole text."""
        identity = self._identity if self._is_whole else self._model.examine(whole=True)
        while self._unpublished:
            request, prefix_cache = self._unpublished.pop(), self._model.prefix_cache
            is_own = request.rows and request.rows[0].identity == identity and request.rows[0].store is self._store
            if prefix_cache and is_own and (key := self._model.prefix_key(identity, request.salt)):
                prefix_cache.publish(key, request.rows[0], request.prompt_end)

    def _run(self) -> None:
        if not self._frozen:
            self._examine(whole=False)
        if self._waiting.requests and not self._admit():
            self._examine(whole=True)
            self._admit()
        # In every other step the oldest prompt comes first, so that short ones cannot starve it.
        while work := next_work(self._model, self._running.values(), self._chunk_tokens, self._stats.steps % 2 == 0):
            passes = defaultdict(list)  # a recurrent layer cannot tell packed texts apart
            for own in work if self._store.pools.states else ():
                passes[own[1]].append(own)
            read = self._stats.read_tokens
            try:
                for work in passes.values() or [work]:  # noqa: B020
                    self._forward(work)
                return
            except CacheFullError as error:
                if self._stats.read_tokens > read:
                    return
                self._make_room(error)
            except Exception as error:
                return self._find_fault(work, error)

    def _examine(self, whole: bool) -> None:
        store, identity = self._store, self._model.examine(whole)
        if store is not self._store or identity.difference(self._identity):
            self._read_again()
        self._identity, self._is_whole = identity, whole

    @uninterrupted
    def _read_again(self) -> None:
        """After a change to the model, its requests start over, each by itself."""
        self._tidy(keep=False)
        self._sampler.forget()
        for request in reversed(list(self._running.values())):
            request.start_over()
            self._preempt()

    @uninterrupted
    def _preempt(self) -> None:
        """Send the youngest request back to the head of the queue; it will compute its tokens again."""
        request = self._running.popitem()[1]
        self._release(request)
        self._waiting.put(request, first=True)
        self._stats.preemptions += 1

    @uninterrupted
    def _fail(self, request: Request, error: Exception) -> None:
        """End a request by its own fault. The error keeps its type, and gains the request's number."""
        message = str(error).removeprefix(f"request {vars(error).get('request')}: ")
        if "request" in vars(error):  # one object was raised again, and may still wait to be reported
            raised, error = error, type(error).__new__(type(error)).with_traceback(error.__traceback__)
            vars(error).update(vars(raised))
        error.args, vars(error)["request"] = (f"request {request.number}: {message}",), request.number
        if request.number in self._open:
            self._errors[request.number] = error
            self._failed.append(request.number)
        self._open.pop(request.number, None)
        self._running.pop(request.number, None)
        self._release(request)

    def _make_room(self, error: CacheFullError) -> None:
        if self._retired:
            self._tidy(keep=False)
        elif len(self._running) > 1:
            self._preempt()
        else:
            self._fail(next(iter(self._running.values())), CacheFullError(f"it does not fit even alone: {error}"))

    def _find_fault(self, work: Work, error: Exception) -> None:
        """Run each request of a failed pass alone, and end those that fail. If none is to blame, raise `error`."""
        rows = [Row.empty(Store(self._store.pools, capped=False)) for _ in range(2)]
        try:  # a fault of the model's own also meets two fresh texts
            self._model.runner.run(
                packed(self._model, self._identity, rows, [[0], [0]], [1, 1], [0, 1], {}), self._model.forward
            )
        except Exception:
            raise error from error.__cause__
        finally:
            release(self._store.pools, rows)
        for request, count in work:
            try:
                self._forward([(request, count)])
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
        spare = sum(len(own.texts) for own, _ in wanted) + len(starting) - 1  # one that is overtaken waits longer
        for owner in self._store.owners:
            most = torch.inf if owner.window is None else owner.window + self._chunk_tokens
            blocks = sum(min(len(own.texts[0]) - done, most) for own, done in wanted) / owner.block_size + spare
            is_near = owner.allocator.used + blocks > (owner.max_blocks or 0)  # before the slower, exact count
            if is_near and owner.used + blocks > (owner.max_blocks or 0):
                return False
        return True

    @uninterrupted
    def _admit(self) -> bool:
        """Start waiting requests, in order, while this step has prompt tokens to spare. A long prompt holds up none.

        Return False at one that would reuse keys, unless the weights have been read whole.
        """
        backlog = sum(unread - 1 for own in self._running.values() if (unread := own.unread) <= self._chunk_tokens)
        deferred: Work = []  # those that overtake them must leave them room
        started, may_go_on = [], True
        for request in self._waiting.requests.values():
            if backlog >= self._chunk_tokens or len(self._running) + len(deferred) >= self._max_running:
                break
            lender, shared = best_lender(
                self._model, self._identity, request, [*self._retired, *self._running.values()]
            )
            if lender and shared >= lender.done and self._store.pools.needs_checkpoints:
                lender.rows[0].due = {**lender.rows[0].due, shared: True}
                take_due(lender.rows[0])
            if lender and shared > lender.done:
                deferred.append((request, shared))  # in a few steps the prefix will be there to share
                continue
            if not self._has_room([*deferred, (request, lender.can_lend(shared) if lender else 0)]):
                break
            if not (may_go_on := self._is_whole or not (lender or request.start or self._model.prefix_cache)):
                break
            branches = self._waiting.branches(request) if self._store.pools.needs_checkpoints else []
            request.rows = [first_row(self._model, self._identity, request, lender, shared, branches)]
            self._running[request.number] = request
            started.append(request)
            self._stats.shared_tokens += request.done
            backlog += request.unread * (request.unread <= self._chunk_tokens)
        for request in started:
            self._waiting.remove(request)
        return may_go_on

    def _forward(self, work: Work) -> None:
        own, model = Pass(self._model, self._identity, work, self._sampler), self._model
        model.runner.run(
            own.batch, lambda plan: own.choose(model.forward(plan), plan.tensors), partial(self._accept, own)
        )

    def _accept(self, done: Pass, choices: Choices) -> None:
        """Part of the pass's commit, so that a step which is interrupted loses nothing."""
        self._stats.read_tokens += sum(done.batch.counts)
        scores = choices.scores[len(done.samples) * done.scores_samples :]
        for request, tokens in done.scoring:
            assert request.news is not None
            request.news.add_scores(scores[: len(tokens)], request.sample.sampling.top_logprobs or 0, of_prompt=True)
            request.scores_from, scores = request.scores_from + len(tokens), scores[len(tokens) :]
        for row, (request, token, ended) in enumerate(zip(done.sampling, choices.tokens, choices.ended, strict=True)):
            sample, sampling, new = request.sample, request.sample.sampling, Tokens((token,))
            sample.tokens.append(token)
            if sample.counts is not None:
                sample.counts[token] = sample.counts.get(token, 0) + 1
            if sampling.top_logprobs is not None:
                new.add_scores(choices.scores[row : row + 1], sampling.top_logprobs)
            is_over = len(sample.tokens) >= sampling.max_length or (token in sampling.stops and not sampling.criteria)
            if request not in choices.errors:
                self._report(
                    request, new, bool(ended or is_over or (sampling.max_seconds is not None and request.is_late()))
                )
        for request, search in choices.searches.items():
            request.search, old = search, request.rows
            if search.answer is None and len(old) > 1:
                request.rows = [old[parent].fork() for parent in search.parents]
                release(self._store.pools, old)
            self._report(request, search.answer, search.answer is not None)
        for request, _ in done.work if len(done.sampling) < len(done.work) else ():
            if request.done == request.sample.sampling.max_length:  # it has only a prompt to score
                self._report(request, Tokens(), True)
        for request, error in choices.errors.items():
            self._fail(request, error)

    def _report(self, request: Request, new: Tokens | None, finished: bool) -> None:
        is_first = request.rows[0].length == request.prompt_length
        if is_first:
            self._stats.started += 1
            self._stats.first_token_seconds += time.perf_counter() - request.added
        if new is not None and request.number in self._open:
            if request.news is not None:
                new.join(request.news)
                request.news = None
            if request.cached_tokens:
                new.cached_tokens = request.cached_tokens
            self._news.append((request.number, new, finished))
            self._stats.new_tokens += len(new)
        if (is_first or finished) and self._model.prefix_cache and not request.start:
            self._unpublished.append(request)
        if finished:
            self._open.pop(request.number, None)
            self._retired.append(self._running.pop(request.number))

"""The one thread that runs the model. Others reach it through `submit` and `cancel`, and hear from it on a queue."""

import asyncio
import collections
import contextlib
import itertools
import math
import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers

from kvstore.engine.tokens import Tokens
from kvstore.errors import CacheFullError, UnsupportedModelError
from kvstore.hf import Scheduler
from kvstore.server.errors import ApiError, log, reported

_IDLE_SECONDS = 0.1  # between looks at whether to stop
_PENALTIES = ("presence_penalty", "frequency_penalty", "logit_bias")


@dataclass(eq=False)
class Job:
    """One answer to one prompt."""

    ids: list[int]
    options: dict[str, Any]  # of `Scheduler.add`
    media: Any = None  # all of `generate`'s inputs, if the prompt has images
    request: int | None = None  # its number in the scheduler
    # None once it is cancelled: an unread report would keep it, with its images and grammar, until a full collection.
    reports: "asyncio.Queue[JobReport] | None" = None

    @property
    def cancelled(self) -> bool:
        return self.reports is None


class JobReport(NamedTuple):
    """The first reports on the jobs of one `submit` have no tokens: they say whether each was accepted."""

    job: Job
    tokens: Tokens = Tokens()
    finished: bool = False
    error: ApiError | None = None


def _deliver(reports: list[JobReport]) -> None:
    for report in reports:
        if report.job.reports is not None:
            report.job.reports.put_nowait(report)


def _refusal(error: Exception) -> ApiError:
    if isinstance(error, CacheFullError):
        return ApiError(f"the server's cache is too small: {error}", code="context_length_exceeded")
    return ApiError(str(error)) if isinstance(error, ValueError) else reported(error)


@dataclass
class _Penalties:
    """The scheduler's options that `generate` lacks, as a logits processor.

    It is no function, since `generate` inspects one for each token, which leaves a copy of `sys.modules` as garbage.
    """

    prompt_tokens: int
    presence: float
    frequency: float
    bias: dict[int, float]

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        counts = ids[0, self.prompt_tokens :].bincount(minlength=scores.shape[1])
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        scores[0, list(self.bias)] += scores.new_tensor(list(self.bias.values()))
        return scores


class ModelWorker:
    def __init__(self, model: Any) -> None:
        self.fault: str | None = None  # of the model, until it next works
        self.deadline = math.inf  # on `time.monotonic`: then every job is ended
        self._model = model
        self._inbox: queue.SimpleQueue[list[Job]] = queue.SimpleQueue()
        self._outbox: list[JobReport] = []
        self._scheduled: dict[int, Job] = {}
        self._unscheduled: collections.deque[Job] = collections.deque()  # these wait for `generate`
        self.scheduler: Scheduler | None = None
        try:  # This also spares the first client the model's slow first pass.
            (scheduler := Scheduler(model, frozen=True)).add([0, 0], 2, num_beams=1, cache_salt=__name__)
            while len(scheduler):
                scheduler.step()
            self.scheduler = scheduler
        except UnsupportedModelError as error:
            log.warning("requests are answered one at a time: %s", error)

    def submit(self, jobs: list[Job]) -> "asyncio.Queue[JobReport]":
        """Call it on the event loop, which is then the one that gets the reports."""
        self._loop, reports = asyncio.get_running_loop(), asyncio.Queue[JobReport]()
        for job in jobs:
            job.reports = reports
        self._inbox.put(jobs)
        return reports

    def cancel(self, jobs: list[Job]) -> None:
        """Their blocks are freed before the next step. A job that has ended may be cancelled too."""
        for job in jobs:
            job.reports = None
        self._inbox.put(jobs)

    def run(self, is_needed: Callable[[], bool]) -> None:
        while is_needed():
            self._turn(wait=not (self._scheduled or self._unscheduled))
            if self._unscheduled:
                self._generate(self._unscheduled.popleft())

    def _turn(self, wait: bool) -> None:
        """Take in what has come, and run a step."""
        with contextlib.suppress(queue.Empty):
            arrived = [self._inbox.get(wait, _IDLE_SECONDS), *(self._inbox.get() for _ in range(self._inbox.qsize()))]
            for job in itertools.chain(*arrived):
                self._take(job)
        if time.monotonic() > self.deadline:
            self._end_scheduled(self._stopping())
        self._send()
        if self.scheduler is not None and len(self.scheduler):
            self._step(self.scheduler)
            self._send()

    def _stopping(self) -> ApiError:
        return ApiError("the server is shutting down", status=503)

    def _send(self) -> None:
        """All at once, since each waking of the event loop takes the GIL from the model."""
        if reports := self._outbox:
            self._outbox = []
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(_deliver, reports)

    def _take(self, job: Job) -> None:
        if job.cancelled:
            if job.request in self._scheduled:
                self._drop(job.request)
            return
        try:
            with contextlib.suppress(UnsupportedModelError):
                if self.scheduler is not None and not job.media:
                    job.request = self.scheduler.add(job.ids, **job.options)
                    self._scheduled[job.request] = job
            if job.request is None:
                self._queue_for_generate(job)
            self._outbox.append(JobReport(job))
        except Exception as error:
            self._outbox.append(JobReport(job, error=_refusal(error)))

    def _drop(self, request: int) -> Job:
        with contextlib.suppress(KeyError):  # it has finished, and the next step would say so
            if self.scheduler is not None:
                self.scheduler.cancel(request)
        return self._scheduled.pop(request)

    def _end_scheduled(self, error: ApiError) -> None:
        self._outbox += [JobReport(self._drop(request), error=error) for request in list(self._scheduled)]

    def _step(self, scheduler: Scheduler) -> None:
        try:
            news = scheduler.step()
        except Exception as error:
            if (request := getattr(error, "request", None)) is None:
                self._end_scheduled(self._model_failed(error))
            elif request in self._scheduled:
                self._outbox.append(JobReport(self._drop(request), error=_refusal(error)))
            return
        self.fault = None
        for request, tokens, finished in news:
            if request in self._scheduled:
                job = self._scheduled.pop(request) if finished else self._scheduled[request]
                self._outbox.append(JobReport(job, tokens, finished))

    def _model_failed(self, error: Exception) -> ApiError:
        reported(error)
        self.fault = f"the model failed with a {type(error).__name__}"
        return ApiError(self.fault, status=500)

    def _queue_for_generate(self, job: Job) -> None:
        needs = {
            "logprobs": "top_logprobs" in job.options,
            "max_tokens": job.options["max_new_tokens"] == 0,
            "generation_config": job.options["num_beams"] > 1,
        }
        if name := next((name for name, needed in needs.items() if needed), None):
            raise ApiError(f"{name}: this request is not batched, so it has no logprobs, beams or empty answer", name)
        self._unscheduled.append(job)

    def _generate(self, job: Job) -> None:
        """Answer a job that the scheduler refuses. The scheduled ones take a step after each of its tokens."""
        options, model = dict(job.options), self._model

        def check() -> None:
            if job.cancelled or time.monotonic() > self.deadline:
                raise self._stopping()

        def after_token(ids: torch.Tensor, _scores: Any, **_: Any) -> torch.Tensor:
            self._outbox.append(JobReport(job, Tokens(ids[0, -1:].tolist())))
            self._turn(wait=False)
            check()
            return ids.new_zeros(1, dtype=torch.bool)

        penalize = _Penalties(len(job.ids), *map(options.pop, _PENALTIES))
        options["logits_processor"] = [penalize, *options.get("logits_processor", ())]
        options["stopping_criteria"] = [*options.get("stopping_criteria", ()), after_token]
        ids = torch.tensor([job.ids])
        inputs = transformers.BatchFeature(
            dict(job.media or {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        )
        try:
            check()
            torch.manual_seed(options.pop("seed"))
            model.generate(**inputs.to(model.device, dtype=model.dtype), **options)
            self.fault, report = None, JobReport(job, finished=True)
        except Exception as error:
            report = JobReport(job, error=_refusal(error))
            if not isinstance(error, ApiError):
                try:  # a fault of the model's own also meets a fresh text
                    model.generate(ids.new_zeros(1, 2).to(model.device), max_new_tokens=1, cache_salt=__name__)
                except Exception as own:
                    report = JobReport(job, error=self._model_failed(own))
        self._outbox.append(report)
        self._send()

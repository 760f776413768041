"""The HTTP application: its routes, and the course of one generating request."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import prometheus_client
import pydantic_core
import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kvstore.server.access import AccessRules, read_body, too_large
from kvstore.server.bodies import MOST_CHOICES, Body, ChatBody, CompletionBody, ResponseBody, validated
from kvstore.server.choices import ChoiceReader, Delta
from kvstore.server.errors import ApiError, reported
from kvstore.server.metrics import ServerMetrics
from kvstore.server.replies import ChatReply, CompletionReply, Reply, ResponseReply
from kvstore.server.service import ServedModel
from kvstore.server.worker import Job, JobReport, ModelWorker

GRACE_SECONDS = 10  # that running answers get once the server is told to stop
IMAGE_BYTES = 32 * 10**6  # that a body's data: URLs may take besides its limit
_LINGER_SECONDS = 5
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, or one may send as it is closed
_LARGE_BYTES = 2**18  # such bodies take turns on one thread: tokenizing may need 200 times a text's bytes
_CLIENT_LEFT = 499  # the status that nginx logs for it
_ROUTES: dict[str, tuple[type[Body], type[Reply]]] = {
    "/v1/chat/completions": (ChatBody, ChatReply),
    "/v1/completions": (CompletionBody, CompletionReply),
    "/v1/responses": (ResponseBody, ResponseReply),
}


class _ErrorResponse(Response):
    def __init__(self, error: ApiError, unread: bool) -> None:
        """`unread` says that the client may still be sending its body."""
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
        super().__init__(json.dumps({"error": error.details()}), error.status, headers, "application/json")
        self._unread = unread

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Closing on a client that is still sending would reset its connection before it reads why."""

        async def discard_body() -> None:
            while self._unread and (await receive()).get("more_body"):
                pass

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard_body(), _LINGER_SECONDS)
        await send({"type": "http.response.body"})


class _WhileConnected(Response):
    """Runs `respond`, and cancels it as soon as the client leaves, also while nothing is being sent."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Any]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.ensure_future(each) for each in (self._respond(scope, receive, send), receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()


class ApiServer:
    def __init__(self, served: ServedModel, worker: ModelWorker, rules: AccessRules) -> None:
        self._served, self._worker, self._rules = served, worker, rules
        self.answered = threading.Event()  # set after each request that reached the model
        self._small_lane, self._large_lane, self._open_choices = ThreadPoolExecutor(4), ThreadPoolExecutor(1), 0
        self._metrics = ServerMetrics(worker)
        self._metrics.choices.set_function(lambda: self._open_choices)
        self._card = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "kvstore"}
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        guarded: dict[str, Any] = {"dependencies": [Depends(self._check_caller)], "response_model": None}
        for path in _ROUTES:
            app.post(path, **guarded)(self._generate)
        app.get("/v1/models", **guarded)(self._models)
        app.get("/metrics", **guarded)(self._measure)
        app.get("/health")(self._health)
        for kind in (ApiError, HTTPException):
            app.add_exception_handler(kind, self._refuse)
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        options |= {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": GRACE_SECONDS + 2}
        self._http = uvicorn.Server(uvicorn.Config(app, **options))

    def run(self, listener: socket.socket) -> None:
        """Serve until `stop`. The model runs on this thread, which has loaded it and so has torch's thread pool."""
        http = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        http.start()
        self._worker.run(http.is_alive)
        for lane in (self._small_lane, self._large_lane):
            lane.shutdown(wait=False, cancel_futures=True)

    def stop(self, grace_seconds: float = GRACE_SECONDS) -> None:
        self._worker.deadline = min(self._worker.deadline, time.monotonic() + grace_seconds)
        self._http.should_exit = True

    async def _check_caller(self, request: Request) -> None:
        self._rules.check_caller(request)

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)
        return _ErrorResponse(self._counted(request, reported(error)), unread=True)

    def _counted(self, request: Request, error: ApiError) -> ApiError:
        if (path := request.scope["path"]) in _ROUTES:
            self._metrics.requests.labels(path, error.status).inc()
        return error

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._card]}

    async def _health(self) -> Response:
        fault = self._worker.fault
        return JSONResponse({"status": fault or "ok"}, 503 if fault else 200)

    def _measure(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _generate(self, request: Request) -> Response:
        try:
            with self._places(1):
                raw = await read_body(request, self._rules.body_bytes + IMAGE_BYTES * self._served.takes_images)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        return _WhileConnected(lambda *connection: self._respond(request.scope["path"], raw, *connection))

    async def _respond(self, path: str, raw: bytearray, scope: Scope, receive: Receive, send: Send) -> None:
        status, start = _CLIENT_LEFT, time.monotonic()

        async def events(reply: Reply, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
            nonlocal status
            yield "".join(reply.start())
            try:
                async for delta in deltas:
                    yield "".join(reply.update(delta))
                status, last = 200, reply.end()
            except Exception as error:
                refusal = reported(error)
                status, last = refusal.status, reply.fail(refusal)
            yield "".join(last)

        try:
            async with self._accepted(path, raw) as (body, reply, readers, reports):
                deltas = self._deltas(readers, reports, start)
                if body.stream:
                    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                    stream = StreamingResponse(events(reply, deltas), 200, headers, "text/event-stream")
                    return await stream.stream_response(send)
                wholes = [Delta(reader.index) for reader in readers.values()]
                async for delta in deltas:
                    wholes[delta.index].join(delta)
                response: Response = await self._in_thread(raw, lambda: JSONResponse(reply.whole(wholes)))
        except Exception as error:
            response = _ErrorResponse(reported(error), unread=False)
            status = response.status_code
        else:
            status = 200
        finally:
            self._metrics.requests.labels(path, status).inc()
        await response(scope, receive, send)

    async def _in_thread(self, raw: bytearray, function: Callable[..., Any], *arguments: Any) -> Any:
        lane = self._large_lane if len(raw) > _LARGE_BYTES else self._small_lane
        return await asyncio.get_running_loop().run_in_executor(lane, function, *arguments)

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._open_choices + count > self._rules.open_choices:
            raise ApiError("the server's queue is full: try again later", status=429, code="rate_limit_exceeded")
        self._open_choices += count
        try:
            yield
        finally:
            self._open_choices -= count

    def _parse(self, kind: type[Body], raw: bytearray) -> Body:
        try:
            given = pydantic_core.from_json(raw, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"the body is not JSON: {error}") from None
        body = validated(kind, given)
        if len(raw) - sum(map(len, body.image_urls())) > self._rules.body_bytes:
            raise too_large(self._rules.body_bytes)
        if body.choice_count() > (most := min(MOST_CHOICES, self._rules.open_choices)):
            raise ApiError(f"n: the request asks for {body.choice_count()} answers, but may ask for {most}", "n")
        return body

    @contextlib.asynccontextmanager
    async def _accepted(
        self, path: str, raw: bytearray
    ) -> AsyncIterator[tuple[Body, Reply, dict[Job, ChoiceReader], "asyncio.Queue[JobReport]"]]:
        """Hand a request's jobs to the model, and take them back however the request ends."""
        body_kind, reply_kind = _ROUTES[path]
        with self._places(1):
            body = await self._in_thread(raw, self._parse, body_kind, raw)
        with self._places(body.choice_count()):
            readers = {each.job: each for each in await self._in_thread(raw, self._served.prepare, body)}
            reply, reports = reply_kind(self._served, body, list(readers.values())), self._worker.submit(list(readers))
            try:
                for _ in readers:
                    if error := (await reports.get()).error:
                        raise error
                yield body, reply, readers, reports
            finally:
                self._worker.cancel(list(readers))
                for kind, count in zip(("prompt", "cached", "answer"), reply.counts(), strict=False):
                    self._metrics.tokens.labels(kind).inc(count)
                self.answered.set()

    async def _deltas(
        self, readers: dict[Job, ChoiceReader], reports: "asyncio.Queue[JobReport]", start: float
    ) -> AsyncIterator[Delta]:
        running = dict(readers)
        while running:
            job, tokens, finished, error = await reports.get()
            if (reader := running.get(job)) is None:  # it has met a stop string
                continue
            if error and not (reader.tokens and error.code == "context_length_exceeded"):
                raise error
            if not reader.tokens:
                self._metrics.first_token.observe(time.monotonic() - start)
            delta = reader.read(tokens, finished or error is not None)  # an answer that fills the cache ends there
            if delta.finish:
                self._worker.cancel([running.pop(job).job])
            if delta != Delta(delta.index):
                yield delta

"""Several clients at once: none waits for another, and none is harmed by another."""

import gc
import json
import logging
import random
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import openai
import psutil
import pytest

from kvstore.hf import Scheduler
from kvstore.server.bodies import CompletionBody
from kvstore.server.service import ServedModel
from kvstore.server.worker import ModelWorker
from tests.server import models
from tests.server.running import (
    PATIENCE_SECONDS,
    connected,
    refused,
    running,
    saying,
    stepping,
    user,
    wait_until,
    watching,
)
from tests.support.servers import kvstore_command, serving_process


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    with running(models.save(tmp_path_factory.mktemp("long"), max_position_embeddings=16384)) as own:
        yield own


def posted(own, body):
    """A connection on which a completion has been asked for."""
    connection, data = socket.create_connection(own.address), json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    connection.sendall(f"{head}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


@pytest.mark.parametrize("before", [1, 2, 3])
def test_a_short_request_behind_a_prompt_of_8000_tokens_starts_within_two_steps(roomy, before):
    wait_until(lambda: roomy.metric("open_choices") == roomy.metric("cache_bytes") == 0)
    with ThreadPoolExecutor(1) as thread, stepping() as steps, roomy.complete(str(before) * 8000, stream=True):
        steps.run(before)
        wait_until(lambda: steps.is_holding)
        with watching("submit") as submitted:
            short = thread.submit(roomy.complete, "Hello", max_tokens=1)
            wait_until(lambda: submitted)
        steps.run(1 + 2)  # the first had begun before it came
        assert short.result(PATIENCE_SECONDS).usage.completion_tokens == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [8000, 5], ids=["in its prompt", "in its answer"])
def test_a_client_that_leaves_frees_its_blocks_within_a_step(roomy, stream, length):
    wait_until(lambda: roomy.metric("cache_bytes") == 0)
    with stepping() as steps:
        with watching("cancel") as cancelled:
            with posted(roomy, {"prompt": "b" * length, "stream": stream, "cache_salt": str(stream)}):
                steps.run(2)
                wait_until(lambda: steps.is_holding)
                before = roomy.metric("steps_total")
                assert roomy.metric("cache_bytes") > 0
            wait_until(lambda: cancelled)
        steps.run(1)
        wait_until(lambda: roomy.metric("cache_bytes") == roomy.metric("open_choices") == 0)
        assert roomy.metric("steps_total") == before + 1


@pytest.mark.parametrize("end", ["is answered", "meets a stop string", "is left", "is refused", "fails"])
def test_a_request_is_freed_without_the_garbage_collector(roomy, end):
    jobs, submit = [], ModelWorker.submit

    def noted(worker, given):
        jobs.extend(map(weakref.ref, given))
        return submit(worker, given)

    gc.disable()
    try:
        with mock.patch.object(ModelWorker, "submit", noted):
            if end == "is answered":
                roomy.chat(n=2, response_format={"type": "json_object"})
            elif end == "meets a stop string":
                roomy.chat(n=2, stop=roomy.stock_text()[:1])
            elif end == "is left":
                with roomy.chat(max_tokens=None, stream=True) as stream:
                    next(stream)
            else:
                method, error = ("add", ValueError) if end == "is refused" else ("step", RuntimeError)
                with mock.patch.object(Scheduler, method, side_effect=error), pytest.raises(openai.APIError):
                    roomy.chat(n=2)
        assert jobs
        wait_until(lambda: not any(job() for job in jobs))
    finally:
        gc.enable()


def test_a_client_that_reads_nothing_holds_up_no_other(own):
    with posted(own, {"prompt": "a", "stream": True, "n": 32, "logprobs": 20, "max_tokens": 100}):
        wait_until(lambda: own.metric("cache_bytes") > 0)
        assert own.text() == own.stock_text()
        wait_until(lambda: own.metric("cache_bytes") == 0)


def test_large_bodies_are_tokenized_one_at_a_time_and_hold_up_no_small_one(own):
    prepare, entered, gate = ServedModel.prepare, [], threading.Event()

    def slow_prepare(served, body):
        if isinstance(body, CompletionBody):
            entered.append(body), gate.wait(PATIENCE_SECONDS)
        return prepare(served, body)

    with mock.patch.object(ServedModel, "prepare", slow_prepare), ThreadPoolExecutor(5) as threads:
        large = [threads.submit(own.complete, "a" * 300_000) for _ in range(5)]
        wait_until(lambda: entered and own.metric("open_choices") == 5)
        assert own.text() == own.stock_text() and len(entered) == 1
        gate.set()
        assert [each.exception().status_code for each in large] == [400] * 5


def test_a_requests_fault_is_its_own(own):
    with stepping() as steps:
        other = own.chat(stream=True)
        with ThreadPoolExecutor(1) as thread, saying(own, [5, 10**6]), watching("submit") as submitted:
            faulty = thread.submit(own.chat)
            wait_until(lambda: submitted)
            steps.run(3)
            with refused(None, "IndexError", 500):
                faulty.result(PATIENCE_SECONDS)
        assert own.http.get("/health").status_code == 200
    assert "".join(chunk.choices[0].delta.content or "" for chunk in other) == own.stock_text()


@pytest.mark.parametrize("family", ["llama", "llama4_text"], ids=["scheduled", "through generate"])
def test_a_fault_of_the_model_fails_health_and_logs_no_prompt(tmp_path, caplog, family):
    with running(models.save(tmp_path, family=family)) as own:
        secret = "".join(["my", "secret"])
        with caplog.at_level(logging.INFO), mock.patch("torch.nn.Embedding.forward", side_effect=RuntimeError(secret)):
            with refused(None, "the model failed", 500):
                own.chat(secret)
            with pytest.raises(openai.APIError, match="the model failed"):
                list(own.chat(secret, stream=True))
            assert list(own.respond(secret, stream=True))[-1].response.status == "failed"
            assert own.http.get("/health").status_code == 503
        assert "RuntimeError" in caplog.text and secret not in caplog.text
        assert own.text() == own.stock_text() and own.http.get("/health").status_code == 200


def test_stopping_ends_the_answers_that_outlast_the_grace(tmp_path):
    with running(models.save(tmp_path), "--stream-window", 64) as own:
        stream = own.chat(max_tokens=None, stream=True)
        own.server.stop(0.1)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def mixed_request(own, case):
    """The text of a request that the number `case` chooses."""
    chance = random.Random(case)
    text = chance.choice(["", "Rules. " * 20, "Other rules. " * 15]) + "".join(
        chance.choices("abc ", k=chance.randint(1, 90))
    )
    count = chance.randint(1, 24) if case % 3 else 120  # long answers outgrow the room that they were given
    options = chance.choice(
        [{}, {}, {"stop": "e"}, {"frequency_penalty": 1}, {"n": 2}, {"extra_body": {"cache_salt": "s"}}]
    )
    if case % 4 == 0:
        return own.respond(text, max_output_tokens=count).output_text
    if case % 4 == 1:
        return own.complete(text, max_tokens=count, **options).choices[-1].text
    if case % 8 == 2:
        options = options | {"response_format": {"type": "json_object"}}
    return "".join(
        each.delta.content or ""
        for chunk in own.chat(text, max_tokens=count, stream=True, **options)
        for each in chunk.choices
        if each.index == 0
    )


@pytest.mark.parametrize("requests", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_32_clients_with_disconnects_malformed_bodies_and_a_full_cache(folder, tmp_path, requests, record_property):
    command = kvstore_command(folder, "--max-tokens", 1024, "--prefix-cache-gb", 0.001)
    # In a process of its own, so that the clients' memory is not counted.
    with (
        serving_process(command, tmp_path / "log") as (client, process),
        connected(folder, client.base_url.port) as own,
    ):
        alone = [mixed_request(own, case) for case in range(requests // 5)]

        def one(number):
            chance = random.Random(number)
            if number % 67 == 0:  # outgrows the cache, whatever else is running
                assert own.complete("a", n=10, max_tokens=120).usage.completion_tokens > 1024
            elif (kind := chance.random()) < 0.1:
                with own.chat("Rules. " * chance.randint(1, 60), max_tokens=None, stream=True) as stream:
                    list(zip(range(chance.randrange(5)), stream, strict=False))
            elif kind < 0.15:
                posted(own, {"prompt": "c" * 400}).close()
            elif kind < 0.25:
                body = json.dumps({"messages": user("a")})[: chance.randrange(40)]
                reply = own.http.post(
                    "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"}
                )
                assert reply.status_code == 400
            elif kind < 0.35:
                assert own.chat(temperature=1.5).usage.completion_tokens > 0
            else:
                assert mixed_request(own, case := chance.randrange(len(alone))) == alone[case]

        resident = []
        with ThreadPoolExecutor(32) as clients:
            for quarter in range(4):
                list(clients.map(one, range(quarter, requests, 4)))
                wait_until(lambda: own.metric("open_choices") == own.metric("cache_bytes") == 0)
                resident.append(psutil.Process(process.pid).memory_info().rss)
        record_property("resident_bytes", resident)
        assert own.metric("preemptions_total") > 0
        assert own.metric("requests_total", status="499") > 0 == own.metric("requests_total", status="500")
        assert resident[-1] - resident[1] < 8e6  # over the second half

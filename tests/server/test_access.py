"""Who may ask and how much, and mistakes in the flags."""

import contextlib
import http.client
import json
import socket

import pytest

from kvstore.cli import main
from kvstore.server import access
from tests.server.running import refused, running, stepping, wait_until

BODY = {"prompt": "a", "max_tokens": 1}


def statuses(own, **headers):
    replies = [own.http.post("/v1/completions", json=BODY, headers=headers)]
    return [
        each.status_code
        for each in replies + [own.http.get(path, headers=headers) for path in ("/v1/models", "/metrics", "/health")]
    ]


@pytest.mark.parametrize("in_flag", [True, False])
def test_a_key_guards_all_but_health(folder, monkeypatch, in_flag):
    monkeypatch.setenv("KVSTORE_API_KEY", "other" if in_flag else "key")
    with running(folder, *["--api-key", "key"] * in_flag) as own:
        assert own.text() == own.stock_text()
        assert statuses(own, Authorization="Bearer key", Host="team.example") == [200] * 4
        for headers in (
            {},
            {"Authorization": "Bearer other"},
            {"Authorization": "key"},
            {"Authorization": b"Bearer \xe9"},
        ):
            assert statuses(own, **headers) == [401, 401, 401, 200]


def test_without_a_key_the_host_header_must_name_loopback(own, folder):
    for host in ("localhost", "127.0.0.1:8000", "[::1]:8000"):
        assert statuses(own, Host=host) == [200] * 4
    for host in ("page.example", "localhost.page.example", "127.0.0.1.page.example:8000", "under_score.example"):
        assert statuses(own, Host=host) == [403, 403, 403, 200]
    with running(folder, "--no-api-key") as unguarded:
        assert statuses(unguarded, Host="team.example") == [200] * 4


@pytest.mark.parametrize(
    ("kind", "status"),
    [("text/plain", 415), (None, 415), ("text/plain; application/json", 415), ("application/json; charset=utf-8", 200)],
)
def test_a_body_must_be_json_by_its_type(own, kind, status):
    headers = {"Content-Type": kind} if kind else {}
    assert own.http.post("/v1/completions", content=json.dumps(BODY), headers=headers).status_code == status


@contextlib.contextmanager
def only_headers(own, length):
    with contextlib.closing(http.client.HTTPConnection(*own.address, timeout=60)) as connection:
        connection.request(
            "POST", "/v1/completions", headers={"Content-Type": "application/json", "Content-Length": length}
        )
        yield connection


def test_a_large_body_is_refused_before_it_is_sent(own):
    with only_headers(own, 10**8) as connection:
        assert connection.getresponse().status == 413


def test_the_limit_on_a_body_holds_to_the_byte_also_in_chunks(folder):
    with running(folder, "--max-body-bytes", 100) as own:
        for length, status in ((100, 200), (101, 413)):
            body = json.dumps(BODY).ljust(length).encode()
            for content in (body, iter([body[:60], body[60:]])):
                reply = own.http.post("/v1/completions", content=content, headers={"Content-Type": "application/json"})
                assert reply.status_code == status


def test_a_body_that_never_comes_gives_up_its_place(own, monkeypatch):
    monkeypatch.setattr(access, "UPLOAD_SECONDS", 0.1)
    with only_headers(own, 10) as connection:
        assert connection.getresponse().status == 408
    assert own.metric("open_choices") == 0


def test_a_full_queue_refuses_and_then_serves_again(folder):
    with running(folder, "--max-queue", 3) as own:
        with refused("n", "may ask for 3"):
            own.chat(n=4)
        with stepping():
            stream = own.chat(n=3, stream=True)
            with refused(None, "queue is full", 429):
                own.chat()
        assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 3
        wait_until(lambda: own.metric("open_choices") == 0)
        assert own.text() == own.stock_text()


def test_a_request_that_cannot_fit_the_cache_is_refused_and_an_answer_ends_where_it_is_full(folder):
    with running(folder, "--max-tokens", 128) as own:
        with refused(None, "128"):
            own.complete("a" * 200)
        reply = own.complete("a" * 100, max_tokens=None)
        assert reply.choices[0].finish_reason == "length" and 96 < reply.usage.total_tokens <= 129
        assert reply.choices[0].text == own.tokenizer.decode(own.stock_ids([64] * 100, reply.usage.completion_tokens))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "--port is 70000"),
        (["--port", "{taken}"], "cannot listen on 127.0.0.1"),
        (["--host", ""], "--host is empty"),
        (
            ["--host", "0.0.0.0", "--port", "70000"],
            "give --api-key, or --no-api-key",
        ),  # the port keeps it from listening
        (["--api-key", ""], "API key is empty"),
        (["--prefix-cache-disk-gb", "1"], "needs --prefix-cache-dir"),
        (["--port", "0", "--prefix-cache-dir", "{model}/config.json"], "config.json"),
        (["--port", "0", "--model", "{model}/absent"], "absent"),
        (["--port", "0", "--kv-dtype", "q9"], "q9"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_gets_one_line(folder, capsys, flags, message):
    capsys.readouterr()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1], model=folder) for flag in flags]
        assert main(["serve", "--model", str(folder), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

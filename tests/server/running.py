"""A server on loopback, in threads of the test's own process, beside the stock model that it must match."""

import contextlib
import functools
import socket
import threading
import time
from unittest import mock

import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from kvstore import PrefixCache
from kvstore.cli import make_parser
from kvstore.cli.model_flags import cache_options
from kvstore.cli.serve import access_rules
from kvstore.cli.server import load_server
from kvstore.hf import Scheduler
from kvstore.server.worker import ModelWorker

PATIENCE_SECONDS = 60  # after which a test has hung


def user(content):
    return [{"role": "user", "content": content}]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def refused(param, words="", status=400):
    with pytest.raises(openai.APIStatusError) as caught:
        yield
    error = caught.value
    assert (error.status_code, error.param) == (status, param), error.body
    assert error.body.keys() == {"message", "type", "param", "code"} and words in error.body["message"]


def metric(http, name, **labels):
    samples = (each for family in text_string_to_metric_families(http.get("/metrics").text) for each in family.samples)
    return sum(
        each.value for each in samples if each.name == f"kvstore_{name}" and labels.items() <= each.labels.items()
    )


class Running:
    def __init__(self, folder, http):
        self.name, self.http = str(folder), http
        self.address = ("127.0.0.1", http.base_url.port)
        url = http.base_url.join("/v1")
        # Strict: each reply must fit the client's own types.
        self.client = openai.OpenAI(
            base_url=url, api_key="key", http_client=http, max_retries=0, _strict_response_validation=True
        )
        self.lenient = openai.OpenAI(base_url=url, api_key="key", http_client=http, max_retries=0)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.metric = functools.partial(metric, http)

    @functools.cached_property
    def stock(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.name)

    def prompt(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]

    def stock_ids(self, ids, count=8, **options):
        return self.stock.generate(torch.tensor([ids]), max_new_tokens=count, **options)[0, len(ids) :].tolist()

    def stock_text(self, text="Hello", count=8, **options):
        return self.tokenizer.decode(self.stock_ids(self.prompt(user(text)), count, **options))

    def chat(self, text="Hello", **options):
        options = {"model": self.name, "messages": user(text), "max_tokens": 8} | options
        return self.client.chat.completions.create(**options)

    def text(self, text="Hello", **options):
        return self.chat(text, **options).choices[0].message.content

    def complete(self, prompt="Hello", **options):
        """The client's type for a completion has no room for the nulls that its API sends."""
        return self.lenient.completions.create(**{"model": self.name, "prompt": prompt, "max_tokens": 8} | options)

    def respond(self, text="Hello", **options):
        return self.client.responses.create(**{"model": self.name, "input": text, "max_output_tokens": 8} | options)


@contextlib.contextmanager
def connected(folder, port):
    url = f"http://127.0.0.1:{port}"
    with openai.DefaultHttpxClient(base_url=url, trust_env=False, timeout=PATIENCE_SECONDS) as http:
        yield Running(folder, http)


@contextlib.contextmanager
def running(folder, *flags):
    arguments = make_parser().parse_args(["serve", "--model", str(folder), "--device", "cpu", *map(str, flags)])
    server = load_server(arguments, cache_options(arguments), access_rules(arguments), PrefixCache(arguments.max_bytes))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        (thread := threading.Thread(target=server.run, args=(listener,), daemon=True)).start()
        try:
            with connected(folder, listener.getsockname()[1]) as own:
                own.server = server
                yield own
        finally:
            server.stop(0)
            thread.join(PATIENCE_SECONDS)
    assert not thread.is_alive()


@contextlib.contextmanager
def saying(own, text):
    """Make the model give this answer, or these ids, to every request."""
    script = own.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
    add = Scheduler.add

    def add_scripted(scheduler, ids, **options):
        def follow(so_far, scores):
            scores = torch.full_like(scores, -torch.inf)
            scores[0, script[so_far.shape[1] - len(ids)]] = 0
            return scores

        options["max_new_tokens"] = min(options["max_new_tokens"], len(script))
        return add(scheduler, ids, **options | {"logits_processor": [follow, *options.get("logits_processor", ())]})

    with mock.patch.object(Scheduler, "add", add_scripted):
        yield


class Steps:
    """Holds the scheduler at the start of each step."""

    def __init__(self):
        self.turns, self.done = threading.Semaphore(0), threading.Semaphore(0)
        self.is_free = self.is_holding = False

    def run(self, count):
        for _ in range(count):
            self.turns.release()
            assert self.done.acquire(timeout=PATIENCE_SECONDS)


@contextlib.contextmanager
def stepping():
    step, steps = Scheduler.step, Steps()

    def held_step(scheduler):
        if not steps.is_free:
            steps.is_holding = True
            steps.turns.acquire()
            steps.is_holding = False
        try:
            return step(scheduler)
        finally:
            steps.done.release()

    with mock.patch.object(Scheduler, "step", held_step):
        try:
            yield steps
        finally:
            steps.is_free = True
            steps.turns.release()


@contextlib.contextmanager
def watching(name):
    """Yields a list that grows when that method of the worker has returned."""
    method, returned = getattr(ModelWorker, name), []

    def watched(*arguments):
        returned.append(result := method(*arguments))
        return result

    with mock.patch.object(ModelWorker, name, watched):
        yield returned

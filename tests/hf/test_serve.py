"""`kvstore serve` with a real model, through the real `openai` client."""

import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

from kvstore.cli import main
from tests.hf.models import pretrained
from tests.hf.test_cli import save_model
from tests.hf.test_pretrained import CHAT_MODEL
from tests.support.servers import kvstore_command, serving

SYSTEM = " ".join(f"Room {number} is on floor {number % 7}." for number in range(20))
QUESTIONS = ["Where is room 3?", "Name a colour.", "Say hello.", "What is a cat?"]


def messages(question):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]


def ask(client, question, **options):
    options = {"max_tokens": 6, "temperature": 0, **options}
    return client.chat.completions.create(model=CHAT_MODEL, messages=messages(question), **options)


def text_of(answer):
    return answer.choices[0].message.content


def reports(log, count):
    """The server's totals of reused and read tokens, once it has printed that many."""
    deadline = time.monotonic() + 60
    while len(found := re.findall(r"(\d+) reused, (\d+) read", log.read_text())) < count:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return [tuple(map(int, each)) for each in found]


@pytest.fixture(scope="module")
def expected():
    model, tokenizer = pretrained(CHAT_MODEL), transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    answers = {}
    for question in QUESTIONS:
        inputs = tokenizer.apply_chat_template(messages(question), add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            new = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers[question] = tokenizer.decode(new, skip_special_tokens=True)
    return answers


@pytest.fixture(scope="module")
def client(expected, tmp_path_factory):
    with serving(kvstore_command(CHAT_MODEL, "--dtype", "float32"), tmp_path_factory.mktemp("serve") / "log") as own:
        yield own


def test_whole_and_streamed_answers_are_the_stock_models(client, expected):
    for question in QUESTIONS[:2]:
        assert text_of(ask(client, question)) == expected[question]
        parts = [chunk.choices[0].delta.content or "" for chunk in ask(client, question, stream=True) if chunk.choices]
        assert len(parts) > 2 and "".join(parts) == expected[question]


def test_four_clients_at_once(client, expected):
    with ThreadPoolExecutor(4) as threads:
        assert [text_of(each) for each in threads.map(lambda text: ask(client, text), QUESTIONS)] == [
            expected[question] for question in QUESTIONS
        ]


def test_a_client_that_disconnects_harms_no_other(client, expected):
    with ask(client, "Tell a very long story.", stream=True, max_tokens=4000) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert text_of(ask(client, QUESTIONS[2])) == expected[QUESTIONS[2]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_models_length_gets_an_error_and_the_server_lives(client, expected, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, "one two " * 5000, stream=stream)
    assert "at most 8192" in refusal.value.body["detail"]
    assert text_of(ask(client, QUESTIONS[3])) == expected[QUESTIONS[3]]


def test_a_system_prompt_is_read_once_even_across_a_restart(expected, tmp_path):
    command = kvstore_command(CHAT_MODEL, "--dtype", "float32", "--prefix-cache-dir", tmp_path / "prefixes")
    with serving(command, log := tmp_path / "first") as client:
        prompt_tokens = ask(client, QUESTIONS[0]).usage.prompt_tokens
        assert reports(log, 1) == [(0, prompt_tokens)]
        assert text_of(ask(client, QUESTIONS[1])) == expected[QUESTIONS[1]]
        assert reports(log, 2)[1][1] - prompt_tokens < 12 < 150 < prompt_tokens
    with serving(command, log := tmp_path / "second") as client:
        assert text_of(ask(client, QUESTIONS[2])) == expected[QUESTIONS[2]]
        assert reports(log, 1)[0][1] < 12 + 32  # where texts part within a last block, the files have only the others


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "70000"], "--port is 70000"),
        (["--port", "{taken}"], "cannot listen on 127.0.0.1"),
        (["--host", ""], "--host is empty"),
        (["--prefix-cache-disk-gb", "1"], "needs --prefix-cache-dir"),
        (["--port", "0", "--prefix-cache-dir", "{model}/config.json"], "config.json"),
        (["--port", "0", "--model", "{model}/absent"], "absent"),
        (["--port", "0", "--kv-dtype", "q9"], "q9"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_gets_one_line(tmp_path, capsys, flags, message):
    model = save_model(tmp_path)
    capsys.readouterr()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.format(taken=taken.getsockname()[1], model=model) for flag in flags]
        assert main(["serve", "--model", str(model), *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line

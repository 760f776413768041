"""Servers under several users at once, and `kvstore serve` beside a client that asks for too much."""

import itertools
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import openai
import torch

from benchmarks.model import LONG_MODEL
from benchmarks.servers import llama_command, text_of, transformers_command
from benchmarks.suite import AbsentError, Suite, fastest
from kvstore.bench.timing import Timing
from tests.support.servers import kvstore_command, serving

LOADS = {1: (2, 64), 8: (2, 64), 32: (1, 32)}  # for each number of users: the rounds, and an answer's tokens
SYSTEM_TOKENS, SLOT_TOKENS, LONG_TOKENS = 1000, 1280, 8000
# On a CPU, each peer serves 8 users about half as fast again with these as with its defaults.
LLAMA_FLAGS = ("--flash-attn", "off")
TRANSFORMERS_FLAGS = ("--cb-block-size", 32, "--cb-max-batch-tokens", 256, "--cb-max-memory-percent", 0.2)


class Streamed(NamedTuple):
    ms: list[float]  # from the request to each piece of text
    tokens: int


def _ask(client: Any, question: str, new_tokens: int, system: str) -> Streamed:
    """Lines are read raw: the client shares the server's cores, and its typed chunks cost ten times as much."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    options = {"max_tokens": new_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    with client.chat.completions.with_streaming_response.create(
        model=LONG_MODEL, messages=messages, **options
    ) as reply:
        lines = [
            (1000 * (time.perf_counter() - start), line) for line in reply.iter_lines() if line.startswith("data: {")
        ]
    chunks = [(ms, json.loads(line.removeprefix("data: "))) for ms, line in lines]
    if "usage" not in chunks[-1][1]:
        raise AbsentError(f"a stream ended with {lines[-1][1][:200]}")
    times = [ms for ms, chunk in chunks if chunk["choices"] and chunk["choices"][0]["delta"].get("content")]
    return Streamed(times, chunks[-1][1]["usage"]["completion_tokens"])


def _crowd(suite: Suite, name: str, client: Any, system: str, questions: Any) -> None:
    with ThreadPoolExecutor(max(LOADS)) as threads:

        def at_once(count: int, new_tokens: int) -> list[Streamed]:
            asked = list(itertools.islice(questions, count))
            return list(threads.map(lambda question: _ask(client, question, new_tokens, system), asked))

        for count, (rounds, answer_tokens) in LOADS.items():
            if not suite.wants(case := f"{name}, {count} at once"):
                continue
            at_once(count, 2)  # each of llama.cpp's slots reads the system prompt
            answers, token_ms = [], []
            for _ in range(suite.rounds or rounds):
                start = time.perf_counter()
                answers += at_once(count, answer_tokens)
                token_ms.append(1000 * (time.perf_counter() - start) / sum(each.tokens for each in answers[-count:]))
            firsts = [each.ms[0] for each in answers]
            gaps = [later - earlier for each in answers for earlier, later in itertools.pairwise(each.ms)]
            samples = {
                "token": token_ms,
                "first": firsts,
                "worst first": [max(firsts)],
                "gap": gaps,
                "worst gap": [max(gaps)],
            }
            ms = [suite.add(Timing.of(f"{what}: {case}", each, None), show=False) for what, each in samples.items()]
            tokens = sum(each.tokens for each in answers) / len(answers)
            print(
                f"  {case:<26}{1000 / ms[0]:9.1f}" + "".join(f"{each:12.0f}" for each in (*ms[1:], tokens)), flush=True
            )


def users(suite: Suite) -> None:
    """granite-4.0-350m in bf16 behind each server: 1, 8 and 32 users who share a system prompt of 1,000 tokens."""
    system, slots = text_of(0, SYSTEM_TOKENS), max(LOADS)
    titles = ("first, ms", "worst", "gap, ms", "worst", "tokens")
    print(f"  {'tokens/s':>35}" + "".join(f"{title:>12}" for title in titles))
    questions = [f"{year}: write a long story about a farmer who lived in that year." for year in range(1500, 1700)]
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "kvstore": lambda: kvstore_command(LONG_MODEL, "--dtype", "bfloat16"),
            "llama.cpp": lambda: [*llama_command(Path(folder), torch.bfloat16, slots, SLOT_TOKENS), *LLAMA_FLAGS],
            "transformers": lambda: [*transformers_command("bfloat16"), "--continuous-batching", *TRANSFORMERS_FLAGS],
        }
        for name, command in commands.items():
            if any(suite.wants(f"{name}, {count} at once") for count in LOADS):
                try:
                    with serving(command(), Path(folder, name)) as client:
                        _crowd(suite, name, client, system, itertools.cycle(questions))
                except AbsentError as error:
                    suite.note_absent(name, error)
    ms = {timing.name: timing.median_ms for timing in suite.timings}
    for peer in ("llama.cpp", "transformers"):
        speed, wait = (
            fastest(ms, f"{what}: {peer}, 8") / fastest(ms, f"{what}: kvstore, 8") for what in ("token", "worst first")
        )
        suite.at_least(f"8 users: tokens a second over {peer}", speed, 2)
        suite.at_least(f"8 users: the worst first token, sooner than {peer} by", wait, 1)


def large_requests(suite: Suite) -> None:
    """granite-4.0-350m behind `kvstore serve`: a body of 100 MB, and a short request behind 8,000 tokens."""
    with tempfile.TemporaryDirectory() as folder, serving(kvstore_command(LONG_MODEL), Path(folder, "log")) as client:
        body, start = json.dumps({"prompt": "a" * 10**8}).encode(), time.perf_counter()
        try:
            client.post("/completions", content=body, cast_to=object)
        except openai.APIStatusError as error:
            assert error.status_code == 413, error
            ms = suite.add(Timing.of("sending 100 MB, and its refusal", [1000 * (time.perf_counter() - start)], None))
            suite.at_most("ms to refuse 100 MB", ms, 1000)
        else:
            raise AssertionError("a body of 100 MB was answered")
        suite.add(Timing.of("a short request's first token, alone", _ask(client, "Hello.", 1, "Be kind.").ms, None))
        long = [{"role": "user", "content": text_of(0, LONG_TOKENS)}]
        with client.chat.completions.create(model=LONG_MODEL, messages=long, stream=True):
            time.sleep(1)
            suite.add(Timing.of("behind the long prompt", _ask(client, "Goodbye.", 1, "Be brief.").ms, None))

"""`kvstore serve` beside plain `transformers serve` and llama.cpp's server, through the `openai` client."""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.model import LONG_MODEL, load_model, load_tokenizer, text_ids
from benchmarks.peers import llama_cpp
from benchmarks.suite import AbsentError, Suite
from kvstore.bench.timing import Timing
from tests.support.servers import kvstore_command, serving

SYSTEM_TOKENS = 8000
QUESTIONS = ("What is this text about?", "Name one keyword.", "What does assert do?", "What is a slice?")
# The agent's trace: a system prompt, and in each turn a tool's output and a reply.
TRACE_SYSTEM_TOKENS, TURNS, TOOL_TOKENS, REPLY_TOKENS = 2000, 10, 150, 24

Messages = list[dict[str, str]]


def _streamed(client: Any, messages: Messages, new_tokens: int) -> tuple[float, float]:
    """The ms until the first token, and until the last."""
    start, options = time.perf_counter(), {"max_tokens": new_tokens, "temperature": 0, "stream": True}
    chunks = client.chat.completions.create(model=LONG_MODEL, messages=messages, **options)
    times = [time.perf_counter() for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]
    return 1000 * (times[0] - start), 1000 * (times[-1] - start)


def text_of(start: int, tokens: int) -> str:
    return str(load_tokenizer(LONG_MODEL).decode(text_ids(start + tokens, LONG_MODEL)[0, start:]))


def _warm_up(client: Any) -> None:
    _streamed(client, [{"role": "user", "content": "Say hello."}], 2)


def _wait_for_reports(log: Path, count: int) -> None:
    """The server writes each answer's prefix to disk before it reports, and would slow the next request meanwhile."""
    while log.read_text().count("reused") < count:
        time.sleep(0.05)


def prefixes(suite: Suite) -> None:
    """granite-4.0-350m behind `kvstore serve`: the first token after a system prompt of 8,000 tokens."""
    system = {"role": "system", "content": text_of(0, SYSTEM_TOKENS)}
    with tempfile.TemporaryDirectory() as folder:
        command = kvstore_command(LONG_MODEL, "--prefix-cache-dir", Path(folder, "prefixes"))
        times = []
        for run, questions in enumerate((QUESTIONS[:2], QUESTIONS[2:3], QUESTIONS[3:])):
            with serving(command, log := Path(folder, f"log{run}")) as client:
                _warm_up(client)
                for number, question in enumerate(questions, 1):
                    _wait_for_reports(log, number)
                    times.append(_streamed(client, [system, {"role": "user", "content": question}], 4)[0])
    first = suite.add(Timing.of("the first request", times[:1], None))
    second = suite.add(Timing.of("the second request", times[1:2], None))
    restarted = suite.add(Timing.of("after a restart", times[2:], None))
    suite.at_least("the second request's first token, sooner by", first / second, 50)
    suite.at_least("after a restart, sooner by", first / restarted, 20)


def _trace(suite: Suite, name: str, command: list[Any], log: Path) -> float:
    """Every server gets the same history, whatever it replied, so each turn parts from the last at that reply."""
    messages, firsts, wholes = [{"role": "system", "content": text_of(0, TRACE_SYSTEM_TOKENS)}], [], []
    outputs = [text_of(TRACE_SYSTEM_TOKENS + turn * TOOL_TOKENS, TOOL_TOKENS) for turn in range(TURNS)]
    with serving(command, log) as client:
        _warm_up(client)
        for turn, output in enumerate(outputs):
            messages.append({"role": "user", "content": f"The tool returned:\n{output}\nExplain it at length."})
            first, whole = _streamed(client, messages, REPLY_TOKENS)
            firsts.append(first), wholes.append(whole)
            messages.append({"role": "assistant", "content": f"I have read part {turn + 1}, and will fetch the next."})
    suite.add(Timing.of(f"{name}: first token of the first turn", firsts[:1], None))
    suite.add(Timing.of(f"{name}: first token of a later turn", firsts[1:], None))
    return suite.add(Timing.of(f"{name}: all turns", [sum(wholes)], None))


def transformers_command(dtype: str) -> list[Any]:
    flags = ["--host", "127.0.0.1", "--device", "cpu", "--dtype", dtype]
    return [Path(sys.executable).with_name("transformers"), "serve", LONG_MODEL, *flags]


def llama_command(folder: Path, dtype: torch.dtype, slots: int, slot_tokens: int) -> list[Any]:
    llama_cpp.require("llama-server")
    model, tokenizer = load_model(torch.float32, LONG_MODEL), load_tokenizer(LONG_MODEL)
    llama_cpp.convert(model, tokenizer, path := folder / "model.gguf", dtype)
    (template := folder / "template.jinja").write_text(tokenizer.chat_template)
    flags = f"--host 127.0.0.1 -c {slots * slot_tokens} -np {slots} -t {torch.get_num_threads()} --device none --jinja"
    return ["llama-server", "-m", path, "--chat-template-file", template, *flags.split()]


def agent(suite: Suite) -> None:
    """granite-4.0-350m behind each server: ten turns of an agent, after a system prompt of 2,000 tokens."""
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "kvstore": lambda: kvstore_command(LONG_MODEL),
            "transformers": lambda: transformers_command("float32"),  # faster on a CPU without bf16 instructions
            "llama.cpp": lambda: llama_command(Path(folder), torch.float16, 1, 8192),
        }
        ms = dict.fromkeys(commands, torch.nan)
        for name in filter(suite.wants, commands):
            try:
                ms[name] = _trace(suite, name, commands[name](), Path(folder, name))
            except AbsentError as error:
                suite.note_absent(name, error)
    for peer in ("transformers", "llama.cpp"):
        suite.judge(f"speed over {peer}", ms[peer] / ms["kvstore"], ">", 1)

"""How long a long prompt keeps its user waiting: stock transformers, llama.cpp, and a dense and a sparse patch."""

import contextlib
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import kvstore
from benchmarks import plot
from benchmarks.model import LONG_MODEL, load_model, load_tokenizer, patched, text_ids
from benchmarks.peers import llama_cpp as llama
from benchmarks.suite import AbsentError, Suite
from kvstore.bench.timing import Timing
from kvstore.blocks.pool import Pool
from kvstore.retrieval.selection import Retrieval

LENGTHS = (2048, 4096, 8192, 16384, 32768)
NEW_TOKENS = 2  # part of each length. llama.cpp reports its times only after a second token.
WARM_UP_TOKENS = 128
STOCK, LLAMA, DENSE, SPARSE = "stock", "llama.cpp", "kvstore dense", "kvstore sparse"
COLORS = {STOCK: "#444444", LLAMA: "#999999", DENSE: "#1b6ca8", SPARSE: "#d1600f"}
OPTIONS = {DENSE: {}, SPARSE: {"sparse": kvstore.Sparse(1.0, prefill_mass=0.95)}}
LLAMA_DTYPE, LLAMA_FLAGS = torch.float16, "-fa on"  # its fastest of f16 and bf16, with flash attention and without
ATTENTION = ": attention"  # ends the name of that part of a case's time


def _case_name(contender: str, length: int) -> str:
    return f"{contender}, {length:,} tokens"


@contextlib.contextmanager
def _attention_seconds() -> Iterator[list[float]]:
    """A list that grows by the time of each layer's attention, choosing included."""
    seconds: list[float] = []
    depth = 0  # retrieval calls the pool, and itself

    def timed(attend: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal depth
            depth, start = depth + 1, time.perf_counter()
            result = attend(*args, **kwargs)
            depth -= 1
            if depth == 0:
                seconds.append(time.perf_counter() - start)
            return result

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner in (Pool, Retrieval):
            stack.enter_context(mock.patch.object(owner, "attend", timed(owner.attend)))
        yield seconds


def _time_generate(suite: Suite, name: str, contender: str, stock: Any, ids: torch.Tensor) -> None:
    model = stock if contender == STOCK else patched(stock, **OPTIONS[contender])
    generate = partial(model.generate, max_new_tokens=1, do_sample=False, return_dict_in_generate=True)
    generate(ids[:, :WARM_UP_TOKENS])
    with _attention_seconds() as attention:
        start = time.perf_counter()
        cache = generate(ids).cache
        suite.add(Timing.of(name, [1e3 * (time.perf_counter() - start)]))
    if contender != STOCK:
        assert len(attention) >= model.config.num_hidden_layers, "some layers' attention went untimed"
        suite.add(Timing.of(name + ATTENTION, [1e3 * sum(attention)]))
    if contender == SPARSE:
        print(f"  {name} read {cache.stats().prompt_read_share:.1%} of the keys", flush=True)


def _time_llama(suite: Suite, name: str, stock: Any, ids: torch.Tensor) -> None:
    llama.require()
    tokenizer = load_tokenizer(LONG_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        llama.convert(stock, tokenizer, path := Path(folder, "model.gguf"), LLAMA_DTYPE)
        answer, features = llama.generate(path, tokenizer.decode(ids[0]), ids.shape[1], NEW_TOKENS, LLAMA_FLAGS)
    suite.add(Timing.of(name, [answer.prompt_ms]))
    print(f"  {name} ran with {features or 'no instruction set extension'}", flush=True)


def first_token(suite: Suite) -> None:
    """The first token of granite-4.0-350m with 16-bit weights, after 2,048 to 32,768 tokens of text."""
    stock, text = load_model(torch.bfloat16, LONG_MODEL), text_ids(LENGTHS[-1], LONG_MODEL)
    assert text.shape[1] == LENGTHS[-1]
    for length in LENGTHS:
        ids = text[:, : length - NEW_TOKENS]
        for contender in COLORS:
            if not suite.wants(name := _case_name(contender, length)):
                continue
            suite.timings = [earlier for earlier in suite.timings if earlier.name not in (name, name + ATTENTION)]
            try:
                if contender == LLAMA:
                    _time_llama(suite, name, stock, ids)
                else:
                    _time_generate(suite, name, contender, stock, ids)
            except AbsentError as error:
                suite.note_absent(name, error)
    ms = {timing.name: timing.median_ms for timing in suite.timings}
    for other, part, bound in ((DENSE, "", 2), (STOCK, "", 2.5), (DENSE, ATTENTION, 3.5)):
        theirs, ours = (ms.get(_case_name(each, LENGTHS[-1]) + part, math.nan) for each in (other, SPARSE))
        suite.at_least(
            f"{_case_name(SPARSE, LENGTHS[-1])}{part or ': first token'}, speed over {other}", theirs / ours, bound
        )


def save_plot(suite: Suite, title: str, path: Path) -> None:
    seconds = {timing.name: timing.median_ms / 1e3 for timing in suite.timings}
    lines = {
        contender: {length: seconds[name] for length in LENGTHS if (name := _case_name(contender, length)) in seconds}
        for contender in COLORS
    }
    plot.save_lines(lines, COLORS, title, path)

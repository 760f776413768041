"""A patched model beside llama.cpp, and beside transformers' `QuantizedCache`."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.model import Steps, load_model, load_tokenizer, patched, text_ids
from benchmarks.model_suites import TokenClock
from benchmarks.peers import llama_cpp as llama
from benchmarks.suite import AbsentError, Suite, fastest
from kvstore.bench.timing import Case, Timing

PROMPT_TOKENS, NEW_TOKENS = 4096, 32
LLAMA_PROMPT_TOKENS = (4096, 8000)
LLAMA_SETTINGS = {
    "f16 cache, flash attention": "-fa on",
    "f16 cache, plain attention": "-fa off",
    "q8_0 cache": "-fa on -ctk q8_0 -ctv q8_0",
}
# The weights' dtype, and the options of `patch`.
OUR_SETTINGS = {
    "bf16 weights": (torch.bfloat16, {}),
    "bf16 weights, compile=True": (torch.bfloat16, {"compile": True}),
}


def _generate(model: Any, ids: torch.Tensor, tokenizer: Any) -> llama.Answer:
    model.generate(ids[:, :2], max_new_tokens=3)  # llama.cpp warms up too
    clock, start = TokenClock(), time.perf_counter()
    out = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, streamer=clock)
    text = tokenizer.decode(out[0, ids.shape[1] :])
    return llama.Answer(text, 1e3 * (clock.times[1] - start), statistics.mean(clock.step_ms()))


def _llama_answers(suite: Suite, ids: torch.Tensor, tokenizer: Any) -> dict[str, llama.Answer]:
    llama.require()
    answers = {}
    with tempfile.TemporaryDirectory() as folder:
        llama.convert(load_model(torch.float32), tokenizer, path := Path(folder, "model.gguf"))
        for setting, flags in LLAMA_SETTINGS.items():
            if suite.wants(name := f"llama.cpp {setting}"):
                answers[name], features = llama.generate(
                    path, tokenizer.decode(ids[0]), ids.shape[1], NEW_TOKENS, flags
                )
                print(f"  {name} ran with {features or 'no instruction set extension'}", flush=True)
    return answers


def llama_cpp(suite: Suite) -> None:
    """SmolLM2-135M with 16-bit weights beside llama.cpp: a prompt of 4,096 or 8,000 tokens, then 32 greedy ones."""
    settings = {f"kvstore {name}": own for name, own in OUR_SETTINGS.items()}
    models = {name: patched(load_model(dtype), **own) for name, (dtype, own) in settings.items() if suite.wants(name)}
    for tokens in LLAMA_PROMPT_TOKENS:
        _beside_llama(suite, models, text_ids(tokens), load_tokenizer())


def _beside_llama(suite: Suite, models: dict[str, Any], ids: torch.Tensor, tokenizer: Any) -> None:
    answers = {name: _generate(model, ids, tokenizer) for name, model in models.items()}
    try:
        answers |= _llama_answers(suite, ids, tokenizer)
    except AbsentError as error:
        suite.note_absent("llama.cpp", error)
    for part, field in ((f"{ids.shape[1]:,} tokens", "prompt_ms"), (f"a token after {ids.shape[1]:,}", "token_ms")):
        ms = {name: suite.add(Timing.of(f"{name}: {part}", [getattr(own, field)])) for name, own in answers.items()}
        speed = fastest(ms, "llama.cpp") / fastest(ms, "kvstore")
        suite.judge(f"{part}: speed over llama.cpp, each in its fastest setting", speed, ">", 1)
    first = next(iter(answers), None)
    for name, answer in answers.items():
        same = name != first and answer.text == answers[first].text
        print(f"  {name} answers {'the same' if same else repr(answer.text)}")


def _quanto(steps: Steps, axis_key: int, axis_value: int) -> Case:
    make_cache = partial(transformers.QuantizedCache, "quanto", nbits=4, axis_key=axis_key, axis_value=axis_value)
    try:
        return steps.stock(make_cache)
    except ImportError as error:
        raise AbsentError(f"QuantizedCache cannot use optimum-quanto: {error}") from error


def quantized_cache(suite: Suite) -> None:
    """One float32 decode step after 4,096 tokens of text, with 4-bit caches. Errors are those of the logits."""
    stock, ids = load_model(torch.float32), text_ids(PROMPT_TOKENS + 1)
    cache = transformers.DynamicCache(config=stock.config)
    stock(ids[:, :-1], cache=cache, logits_to_keep=1)
    steps = Steps(stock, [(layer.keys, layer.values) for layer in cache.layers], ids[:, -1:])
    cases = {"stock, unquantized": steps.stock}
    cases |= {f"kvstore {name}": partial(steps.ours, kv_dtype=name) for name in ("q4_0", "q4_1", "rot4")}
    for axes in ((0, 0), (-1, 0)):  # its default, and keys grouped by channel
        cases[f"QuantizedCache int4, axes {axes}"] = partial(_quanto, steps, *axes)
    ms = suite.time(cases, cold=False, case_seconds=3)
    for name in ("q4_0", "q4_1", "rot4"):
        suite.judge(f"{name} speed over QuantizedCache", fastest(ms, "QuantizedCache") / ms[f"kvstore {name}"], ">", 1)

"""The time around the kernels: a scheduler's step as requests and texts grow, and a token beside its linear layers."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from benchmarks.model import LONG_MODEL, load_model, patched, text_ids
from benchmarks.model_suites import TokenClock
from benchmarks.suite import Suite
from kvstore.bench.timing import Case, Timing
from kvstore.blocks.pool import Pool
from kvstore.hf import Scheduler, generate_batch
from tests.hf.models import build, tokens

SAMPLED = {"do_sample": True, "temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}


class _Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return operator(*args, **kwargs or {})


def _decoding(requests: int, length: int, vocabulary: int) -> Scheduler:
    model = kvstore.patch(build("llama", num_hidden_layers=1, vocab_size=vocabulary))
    scheduler = Scheduler(model, chunk_tokens=1 << 14)
    for number in range(requests):
        scheduler.add(tokens(length, seed=number), 10_000, seed=number, **SAMPLED)
    while scheduler.stats().started < requests:
        scheduler.step()
    return scheduler


def _in_turns(suite: Suite, steps: dict[str, Callable[[], float]], rounds: int = 12) -> list[float]:
    """Median milliseconds, over short turns, so that all meet the same noise."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(suite.rounds or rounds):
        for name, step in steps.items():
            times[name] += [step() for _ in range(6)][1:]
    return [suite.add(Timing.of(name, own)) for name, own in times.items()]


def _ms(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - start)


def _host_ms(scheduler: Scheduler) -> float:
    """A step's time outside its attention kernel."""
    kernel, decode = [], Pool.decode

    def timed(*args: Any) -> torch.Tensor:
        start, out = time.perf_counter(), decode(*args)
        kernel.append(1e3 * (time.perf_counter() - start))
        return out

    Pool.decode = timed
    try:
        return _ms(scheduler.step) - sum(kernel)
    finally:
        Pool.decode = decode


def scheduler_step(suite: Suite) -> None:
    """A sampled decode step of a one-layer toy: 256 requests beside 8, and texts of 8,000 tokens beside 1,000."""
    for vocabulary in (97, 1000):
        schedulers, counts = {count: _decoding(count, 16, vocabulary) for count in (8, 256)}, []
        for scheduler in schedulers.values():
            with _Operators() as operators:
                scheduler.step()
            counts.append(operators.count)
        steps = {f"{n} requests, {vocabulary} ids": partial(_ms, own.step) for n, own in schedulers.items()}
        few, many = _in_turns(suite, steps)
        suite.at_most(f"{vocabulary} ids: operators of 256 requests over those of 8", counts[1] / counts[0], 1.2)
        suite.at_most(f"{vocabulary} ids: time of 256 requests over that of 8", many / few, 3)
    steps = {f"host, 32 x {n:,} tokens": partial(_host_ms, _decoding(32, n, 97)) for n in (1000, 8000)}
    short, long = _in_turns(suite, steps)
    suite.at_most("the host's time at 8,000 tokens over that at 1,000", long / short, 1.2)


def token_overhead(suite: Suite) -> None:
    """A token of SmolLM2-135M in bf16 through `generate` after 16, beside stock's and its linear layers alone."""
    stock, ids = load_model(torch.bfloat16), text_ids(16)
    models = {"stock": stock, "patched": patched(stock), "compile=True": patched(stock, compile=True)}

    def token_ms(model: Any) -> float:
        model.generate(ids, max_new_tokens=7, min_new_tokens=7, streamer=(clock := TokenClock()))
        return statistics.median(clock.step_ms())

    def linears_ms(layers: list[tuple[Callable[[torch.Tensor], Any], torch.Tensor]]) -> float:
        return _ms(lambda: [layer(x) for layer, x in layers])

    linears = [own for own in stock.modules() if isinstance(own, torch.nn.Linear)]
    inputs = [torch.ones(1, own.in_features, dtype=torch.bfloat16) for own in linears]
    kernels = {
        "torch's": torch.nn.functional.linear,
        "our": lambda x, weight: torch.ops.kvstore._linear(x, weight, None),
    }
    steps = {name: partial(token_ms, model) for name, model in models.items()}
    for name, kernel in kernels.items():
        layers = [(partial(kernel, weight=own.weight.detach()), x) for own, x in zip(linears, inputs, strict=True)]
        steps[f"linear layers alone, {name} kernel"] = partial(linears_ms, layers)
    token_ms(models["compile=True"])
    theirs, eager, compiled, *alone = _in_turns(suite, steps, rounds=4)
    suite.at_least("patched speed over stock's", theirs / eager, 1)
    suite.at_most("a compiled token's time over that of the faster linear layers", compiled / min(alone), 1.3)


def sampled_batch(suite: Suite) -> None:
    """32 prompts of 8 to 256 tokens, with 32 new tokens each by top-p, on SmolLM2-135M in bf16."""
    stock, lengths = load_model(torch.bfloat16), torch.logspace(3, 8, 32, base=2).round().long()[torch.randperm(32)]
    model, prompts = patched(stock), [own.tolist() for own in text_ids(int(lengths.sum()))[0].split(lengths.tolist())]
    options = {"max_new_tokens": 32, "do_sample": True, "top_p": 0.9, "top_k": 0}

    def ours() -> None:
        answers = generate_batch(model, prompts, min_new_tokens=32, progress=False, **options)
        assert [len(own) for own in answers] == [32] * 32

    def theirs() -> None:
        bounds = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=512)
        config = transformers.GenerationConfig(eos_token_id=-1, **options)
        answers = stock.generate_batch(prompts, config, bounds, warmup=False).values()
        assert [len(own.generated_tokens) for own in answers] == [32] * 32

    cases = {"kvstore generate_batch": lambda: Case([ours]), "transformers generate_batch": lambda: Case([theirs])}
    own_ms, their_ms = suite.time(cases, rounds=3, cold=False, case_seconds=30).values()
    suite.at_least("throughput over transformers' generate_batch's", their_ms / own_ms, 2)


def prefix_hit(suite: Suite) -> None:
    """The first token of granite-4.0-350m in bf16 through `generate`, before and after 8,000 tokens are cached."""
    model = kvstore.patch(load_model(torch.bfloat16, LONG_MODEL), prefix_cache=kvstore.PrefixCache(4e9))
    text = text_ids(8200, LONG_MODEL)
    model.generate(text[:, -20:], max_new_tokens=1)
    prompts = [torch.cat([text[:, :8000], question], 1) for question in text[:, 8000:].split(20, 1)]
    first, *later = (_ms(partial(model.generate, prompt, max_new_tokens=1)) for prompt in prompts)
    hit = suite.add(Timing.of("a hit, with every weight read", later))
    suite.at_least("a hit is sooner by", suite.add(Timing.of("the first request", [first])) / hit, 100)

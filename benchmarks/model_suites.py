"""Whole models, patched beside stock: decoding, continuous batching, beams, saved caches and streaming."""

import argparse
import copy
import dataclasses
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

import kvstore
from benchmarks import machine, quality
from benchmarks.suite import Case, Suite
from kvstore.hf import PagedCache, generate_batch

MODEL = quality.MODEL


def _load(dtype: torch.dtype) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model.generation_config.eos_token_id = None  # every case generates equally many tokens
    return model


def _text(tokens: int) -> torch.Tensor:
    """[1, tokens]"""
    return quality.text(transformers.AutoTokenizer.from_pretrained(MODEL), tokens)[None]


def _decode_step(model: Any, context: int, options: dict[str, Any] | None) -> Case:
    """One more token after `context` random ones, whose values do not change the time."""
    weights = {id(weight): weight for weight in model.parameters()}  # shared, so that no case has luckier pages
    model, config = copy.deepcopy(model, weights), model.config
    cache = transformers.DynamicCache(config=config)
    for layer in range(config.num_hidden_layers):
        cache.update(*torch.randn(2, 1, config.num_key_value_heads, context, config.head_dim).to(model.dtype), layer)
    if options is not None:
        cache = PagedCache.from_dynamic(cache, kvstore.patch(model, **options))
    token = torch.tensor([[100]])
    model(token, cache=cache)
    return Case([lambda: model(token, cache=cache)])


def decode(suite: Suite) -> None:
    """One decode step of SmolLM2-135M in bf16, after 8,000 tokens and after 16."""
    model = _load(torch.bfloat16)
    settings: dict[str, dict[str, Any] | None] = {"stock": None, "kvstore": {}, "kvstore q8_0": {"kv_dtype": "q8_0"}}
    more = {"kvstore rot4": {"kv_dtype": "rot4"}, "kvstore sparse 1,024": {"sparse": kvstore.Sparse(1024)}}
    for context, cases in ((8000, settings | more), (16, settings)):
        builders = {
            f"{name}, {context:,} tokens": lambda options=options, context=context: _decode_step(
                model, context, options
            )
            for name, options in cases.items()
        }
        stock, ours, *_ = suite.time(builders, rounds=41, cold=False).values()
        if context == 16:
            suite.at_most("time over stock's at 16 tokens", ours / stock, 1.1)
        else:
            suite.at_least("tokens/s over stock's at 8,000 tokens", stock / ours, 3)


def batch(suite: Suite) -> None:
    """32 prompts of 8 to 256 tokens, 32 new tokens each, in float32."""
    stock, new_tokens = _load(torch.float32), 32
    model = kvstore.patch(copy.deepcopy(stock))
    lengths = torch.logspace(3, 8, 32, base=2).round().long()[torch.randperm(32)]
    prompts = [part.tolist() for part in _text(int(lengths.sum()))[0].split(lengths.tolist())]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_side="left")
    mask = torch.arange(ids.shape[1]) >= ids.shape[1] - lengths[:, None]
    answers: dict[str, list[list[int]]] = {}

    def padded() -> list[list[int]]:
        return stock.generate(ids, attention_mask=mask.long(), max_new_tokens=new_tokens)[:, -new_tokens:].tolist()

    def theirs() -> list[list[int]]:
        config = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
        bounds = transformers.ContinuousBatchingConfig(page_size=32, num_blocks=512, max_batch_tokens=512)
        return [own.generated_tokens for own in stock.generate_batch(prompts, config, bounds, warmup=False).values()]

    runs = {
        "kvstore generate_batch": lambda: generate_batch(model, prompts, new_tokens, progress=False),
        "stock padded generate": padded,
        "transformers generate_batch": theirs,
    }
    builders = {
        name: lambda name=name, run=run: Case([lambda: answers.update({name: run()})]) for name, run in runs.items()
    }
    ours, padded_ms, theirs_ms = suite.time(builders, rounds=1, cold=False).values()
    first, *others = answers.values()
    assert all([len(answer) for answer in own] == [new_tokens] * 32 for own in answers.values())
    for name, own in zip(list(answers)[1:], others, strict=True):
        print(f"  {sum(a == b for a, b in zip(first, own, strict=True))} of 32 answers equal those of {name}")
    suite.at_least("throughput over padded generate's", padded_ms / ours, 2)
    suite.at_least("throughput over transformers' generate_batch's", theirs_ms / ours, 1)


def beams(suite: Suite) -> None:
    """Peak cache bytes of four beams and of one, over 4,096 tokens and 32 new ones."""
    peaks: list[int] = []
    model = kvstore.patch(
        _load(torch.float32), on_attend=lambda cache, *_, **__: peaks.append(cache.stats().used_bytes)
    )
    most = {}
    for count in (1, 4):
        peaks.clear()
        model.generate(_text(4096), max_new_tokens=32, num_beams=count)
        most[count] = max(peaks)
        print(f"  {count} beams: {most[count] / 1e6:.1f} MB")
    suite.at_most("four beams' bytes over one's", most[4] / most[1], 1.2)


def load(suite: Suite) -> None:
    """Loading 8,000 saved tokens beside prefilling them, in float32. The file is in the page cache."""
    model, text = kvstore.patch(_load(torch.float32)), _text(8008)
    caches = {}

    def prefill() -> None:
        caches["read"] = PagedCache(model).prefill(model, text[:, :8000], progress=False)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "document.kv")
        (reading,) = suite.time({"prefill": lambda: Case([prefill])}, rounds=1, cold=False).values()
        cases = {
            "save": lambda: Case([lambda: caches["read"].save(path)]),
            "load": lambda: Case([lambda: caches.update(loaded=PagedCache.load(path, model))]),
        }
        loading = suite.time(cases, rounds=3, cold=False)["load"]
    assert torch.equal(*(model(text[:, 8000:], cache=cache).logits for cache in caches.values()))
    suite.at_least("loading's speed over prefill's, continuing bit for bit", reading / loading, 20)


def stream(suite: Suite) -> None:
    """Streaming through 4 times the trained length, beside stock passes over each of the last windows afresh."""
    stock, streaming = _load(torch.float32), kvstore.Streaming()
    model = kvstore.patch(copy.deepcopy(stock), streaming=streaming)
    total, scored, stride = 4 * stock.config.max_position_embeddings, 512, 16
    text, cache = _text(total + 1), PagedCache(model)
    assert text.shape[1] == total + 1
    used, start = [], time.perf_counter()
    for stop in (*range(total // 8, total, total // 8), total - scored):
        used.append(cache.prefill(model, text[:, :stop], progress=False).stats().used_bytes)
        resident = psutil.Process().memory_info().rss
        print(f"  {stop:6,} tokens: cache {used[-1] / 1e6:.1f} MB, process {resident / 1e6:.0f} MB", flush=True)
    print(f"  {stop / (time.perf_counter() - start):.0f} tokens/s")
    streamed = model(text[:, total - scored : total], cache=cache).logits
    # Each fresh window scores its last `stride` tokens, whose context is at most 15 tokens short of a full one.
    ends = range(total - scored + stride, total + 1, stride)
    fresh = torch.cat([stock(text[:, end - streaming.span : end], logits_to_keep=stride).logits for end in ends], 1)
    ours, theirs = (math.exp(torch.nn.functional.cross_entropy(x[0], text[0, -scored:])) for x in (streamed, fresh))
    print(f"  perplexity of the last {scored} tokens: {ours:.3f} streamed, {theirs:.3f} afresh")
    suite.at_most("cache bytes at the end over those after an eighth", used[-1] / used[0], 1)
    suite.at_most("perplexity over that of fresh windows", ours / theirs, 1.05)


SUITES = {run.__name__: run for run in (decode, batch, beams, load, stream)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model_suites", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=list(SUITES))
    parser.add_argument("--threads", type=int, default=2, help="the targets are stated for 2, the default")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"), help="for JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.out.mkdir(parents=True, exist_ok=True)
    setup = machine.description() | {"transformers": transformers.__version__}
    print(", ".join(f"{key}: {value}" for key, value in setup.items()))
    for name in arguments.suites:
        suite, about = Suite(f"model_{name}"), SUITES[name].__doc__
        print(f"\n{name}: {about}", flush=True)
        torch.manual_seed(0)
        with torch.no_grad():
            SUITES[name](suite)
        record = {"about": about, "machine": setup, **dataclasses.asdict(suite)}
        (arguments.out / f"{suite.name}.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()

"""A model of Llama 3.1 8B's shape, with random weights, through `generate`: stock, patched and compiled."""

import gc
import importlib.util
import math
import time
from itertools import pairwise
from typing import Any, NamedTuple

import torch

import kvstore
from benchmarks.suite import AbsentError, Suite
from kvstore.bench.timing import Timing

SHAPE = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
NEW_TOKENS = 32


class Run(NamedTuple):
    first_ms: float
    later_ms: float  # the median, which leaves out the few tokens that are compiled
    peak_bytes: float


def _used_bytes(device: torch.device) -> float:
    """By the driver's count, as torch's leaves out a pool's pages. What torch has cached shows its own peak."""
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, math.nan)
    return total - free


def _run(suite: Suite, name: str, model: Any, ids: torch.Tensor) -> Run:
    gc.collect()
    torch.cuda.empty_cache()
    stamps, used = [time.perf_counter()], []

    def stamp(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        assert scores.isfinite().all()  # this also waits for the GPU
        stamps.append(time.perf_counter())
        if len(stamps) > NEW_TOKENS:
            used.append(_used_bytes(ids.device))
        return scores

    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "logits_processor": [stamp]}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    first, *later = (1000 * (end - start) for start, end in pairwise(stamps))
    suite.add(Timing.of(f"{name}, first token after {ids.shape[1]}", [first], None))
    print(f"  {name}, peak memory: {used[0] / 1e9:.1f} GB")
    return Run(first, suite.add(Timing.of(f"{name}, later ones", later, None)), used[0])


def measure(suite: Suite, tokens: int = 32_768, device: str = "cuda") -> None:
    if not importlib.util.find_spec("transformers"):
        return suite.note_absent("model", AbsentError("transformers is not installed"))
    import transformers

    config = transformers.LlamaConfig(**SHAPE, **HEADS, max_position_embeddings=2 * tokens, eos_token_id=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (1, tokens))
    model.generate(ids[:, :64], max_new_tokens=2)
    stock = _run(suite, "stock", model, ids)
    kvstore.patch(model).generate(ids[:, :64], max_new_tokens=2)  # the check before a GPU's first use
    patched = _run(suite, "patched", model, ids)
    _run(suite, "patched, rot4", kvstore.patch(model, kv_dtype="rot4"), ids)
    refined = {"kv_dtype": "rot4", "refine": True, "offload": "cpu" if ids.is_cuda else None}
    _run(suite, "patched, refined rot4", kvstore.patch(model, **refined), ids)
    compiled = _run(suite, "compile=True", kvstore.patch(model, compile=True), ids)
    suite.at_most("the first token's time, over stock", patched.first_ms / stock.first_ms, 1)
    suite.at_most("peak memory, over stock", patched.peak_bytes / stock.peak_bytes, 1)
    suite.at_least("tokens a second with compile=True, over stock", stock.later_ms / compiled.later_ms, 2)

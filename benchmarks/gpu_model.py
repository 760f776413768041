"""A model of Llama 3.1 8B's shape, with random weights, through `generate`: stock, patched and compiled."""

import importlib.util
import time
from itertools import pairwise
from typing import Any

import torch

import kvstore
from benchmarks.suite import AbsentError, Suite
from kvstore.bench.timing import Timing

SHAPE = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32, "vocab_size": 128_256}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
NEW_TOKENS = 32


def _token_ms(suite: Suite, name: str, model: Any, ids: torch.Tensor) -> float:
    """The median time of a new token, which leaves out the few that are compiled."""
    stamps = [time.perf_counter()]

    def stamp(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        assert scores.isfinite().all()  # this also waits for the GPU
        stamps.append(time.perf_counter())
        return scores

    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "logits_processor": [stamp]}
    model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    first, *later = (1000 * (end - start) for start, end in pairwise(stamps))
    suite.add(Timing.of(f"{name}, first token after {ids.shape[1]}", [first], None))
    return suite.add(Timing.of(f"{name}, later ones", later, None))


def measure(suite: Suite, tokens: int = 32_768, device: str = "cuda") -> None:
    if not importlib.util.find_spec("transformers"):
        return suite.note_absent("model", AbsentError("transformers is not installed"))
    import transformers

    config = transformers.LlamaConfig(**SHAPE, **HEADS, max_position_embeddings=2 * tokens, eos_token_id=None)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (1, tokens))
    model.generate(ids[:, :64], max_new_tokens=2)
    stock = _token_ms(suite, "stock", model, ids)
    _token_ms(suite, "patched", kvstore.patch(model), ids)
    _token_ms(suite, "patched, rot4", kvstore.patch(model, kv_dtype="rot4"), ids)
    compiled = _token_ms(suite, "compile=True", kvstore.patch(model, compile=True), ids)
    suite.at_least("tokens a second with compile=True, over stock", stock / compiled, 2)

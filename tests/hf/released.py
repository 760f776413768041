"""The models and prompts behind the `PagedCache` files and prefix directories in tests/saved, which releases wrote."""

import peft
import torch

import kvstore
from kvstore.hf import PagedCache
from tests.hf.models import build

SPARSE = kvstore.Sparse(48, sink_tokens=4, local_tokens=8, dense_layers=0, selector="important")
CASES = {
    "plain": ("llama", {}),
    "sparse": ("llama", {"kv_dtype": ("q8_0", "rot4"), "sparse": SPARSE, "exact_tokens": 0}),
    "streaming": ("llama", {"streaming": kvstore.Streaming(12, 3), "kv_dtype": "f16"}),
    "sliding": ("gemma2", {"kv_dtype": "f16"}),
    "hybrid": ("qwen3_next", {}),
    "latent": ("deepseek_v3", {}),
    "adapter": ("llama", {}),
    "copies": ("llama", {"kv_dtype": "rot4", "exact_tokens": 16}),
}
FORMAT_1 = [name for name in CASES if name != "copies"]
FORMAT_2 = ["sparse", "streaming", "sliding", "hybrid", "adapter", "copies"]


def _pattern(count, offset):
    """Numbers from 0 to 1008 that depend on no random generator."""
    return (torch.arange(count) + offset) ** 2 * 7919 % 1009


def model_for(name):
    family, options = CASES[name]
    model = build(family)
    if name == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])).eval()
    with torch.no_grad():
        for number, (_, weight) in enumerate(sorted(model.named_parameters())):
            values = (_pattern(weight.numel(), 31 * number) - 504) / 2048
            weight.copy_(values.view(weight.shape) + (weight.ndim == 1))
    return kvstore.patch(model, **options)


def prompt(slots=45):
    """Two rows, of which the second starts with padding."""
    mask = (torch.arange(slots) >= torch.tensor([[0], [30]])).long()
    return {"input_ids": (3 + _pattern(2 * slots, 0).view(slots, 2).T % 90) * mask, "attention_mask": mask}


def fill(name, model):
    return PagedCache(model).prefill(model, **prompt(40))


def text(length):
    return 3 + _pattern(length, 5)[None] % 90


def fill_forks(model):
    """Two rows that share a start, with checkpoints behind them where the model needs any."""
    cache = PagedCache(model).prefill(model, text(50))
    cache.batch_repeat_interleave(2)
    with torch.no_grad():
        model(torch.tensor([[7] * 12, [8] * 12]), cache=cache)
    return cache


def with_prefixes(name, directory):
    """The rotary frequencies enter a prefix's name, so they must not depend on the CPU's rounding either."""
    model = model_for(name)
    for buffer_name, frequencies in model.named_buffers():
        if buffer_name.endswith("inv_freq"):
            frequencies.copy_(torch.tensor([0.5**pair for pair in range(len(frequencies))]))
    prefixes = kvstore.PrefixCache(1e8, directory=directory)
    return kvstore.patch(model, **CASES[name][1], prefix_cache=prefixes), prefixes

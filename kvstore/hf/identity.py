"""Whether keys computed earlier are the ones that a model would compute now."""

import hashlib
import json
from typing import Any

import torch

from kvstore.hf.parallel import own_shard

MIXED_ADAPTERS = "mixed"  # matches no model, so such keys are never shared
_SAMPLED_WORDS = 256  # per tensor, beside the sum of all: tells apart weights that were only reordered
# Settings that differ between two loads of one model and leave its keys alone.
_INCIDENTAL = {"_name_or_path", "transformers_version", "architectures", "dtype", "use_cache", "return_dict"}


def adapters_of(model: Any) -> str:
    """Describe the PEFT adapters in effect; empty if there are none."""
    if not hasattr(model, "peft_config"):
        return ""
    # PEFT switches all its layers together, so the first speaks for the rest.
    layer = next((module for module in model.modules() if hasattr(module, "merged_adapters")), None)
    if layer is None or layer.disable_adapters:
        return ""
    if layer._forward_pre_hooks:  # this is how a batch gives each row an adapter of its own
        return MIXED_ADAPTERS
    scaling = getattr(layer, "scaling", None)
    names = sorted(layer.merged_adapters or layer.active_adapters)
    return ", ".join(f"{name} x{scaling.get(name)}" if isinstance(scaling, dict) else name for name in names)


def same_adapters(stored: str, current: str) -> bool:
    return stored == current != MIXED_ADAPTERS


def _settings(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {
        str(name): _settings(value)
        for name, value in config.items()
        if name not in _INCIDENTAL and not str(name).startswith("output_") and not str(name).endswith("_token_id")
    }


def config_fingerprint(model: Any) -> str:
    """A digest of the settings that differ from the library's defaults."""
    settings = json.dumps(_settings(model.config.to_diff_dict()), sort_keys=True, default=str)
    return hashlib.sha256(settings.encode()).hexdigest()


def weights_fingerprint(model: Any) -> str:
    """A digest that any one changed weight alters, at the speed of reading the weights, on any device."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise ValueError(f"{name} is offloaded, so the model cannot be fingerprinted")
        data = own_shard(weight.detach()).flatten().view(torch.uint8)
        words = data.view(torch.int32) if len(data) % 4 == 0 and data.storage_offset() % 4 == 0 else data
        sample = words[:: max(len(words) // _SAMPLED_WORDS, 1)].tolist()
        digest.update(repr((name, weight.shape, weight.dtype, int(words.sum(dtype=torch.int32)), sample)).encode())
    return digest.hexdigest()

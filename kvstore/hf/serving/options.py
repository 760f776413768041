"""`generate`'s options as the sampler's. What it lacks is left to transformers' own processors, a request at a time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from kvstore.engine.beams import BeamOptions
from kvstore.engine.sampler import Sampling, mixed
from kvstore.errors import checked_bool, checked_float, checked_int
from kvstore.hf import compat

_NEEDS_GENERATE = (
    "cache_implementation", "prompt_lookup_num_tokens", "assistant_early_exit", "penalty_alpha", "dola_layers",
    "force_words_ids", "constraints", "token_healing", "return_dict_in_generate", "output_scores", "output_logits",
    "output_attentions", "output_hidden_states", "prefill_chunk_size", "use_mtp",
)  # fmt: skip
_PENALTIES = ("presence_penalty", "frequency_penalty")
_NOT_IN_CONFIG = (
    "seed", "logprobs", "top_logprobs", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn",
    "tokenizer", "logit_bias", *_PENALTIES,
)  # fmt: skip
_WARPERS = ("temperature", "top_k", "top_p", "min_p")


def _config(model: Any, prompt_tokens: int, options: dict[str, Any], fewest: int) -> Any:
    """Check `generate`'s `options`, and fill in the model's defaults."""
    new = options.pop("max_new_tokens", None)
    given = options.pop("generation_config", None)
    config, unknown = compat.generation_config(model, given, options)
    refused = [name for name in _NEEDS_GENERATE if getattr(config, name, None)]
    refused += [name for name in ("num_beam_groups", "guidance_scale") if getattr(config, name, None) not in (None, 1)]
    if refused or unknown:
        raise ValueError(f"{(refused or list(unknown))[0]} is not an option of a scheduled request")
    if (new := config.max_new_tokens if new is None else new) is not None:
        config.max_length = prompt_tokens + checked_int("max_new_tokens", new, fewest)
    elif "max_length" not in options and getattr(given, "max_length", None) is None:
        raise ValueError("a request needs max_new_tokens")
    if config.max_length < prompt_tokens + fewest:
        raise ValueError(f"max_length is {config.max_length}, but the prompt already has {prompt_tokens} tokens")
    if config.min_new_tokens is not None:
        config.min_length, config.min_new_tokens = prompt_tokens + config.min_new_tokens, None
    checked_int("num_beams", config.num_beams, 1)
    return config


def _finite(name: str, value: Any) -> float:
    if not math.isfinite(number := checked_float(name, value)):
        raise ValueError(f"{name} is {number}, but it must be finite")
    return number


def _own_options(extras: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    """Those that `generate` does not have."""
    own: dict[str, Any] = {name: _finite(name, extras[name]) for name in _PENALTIES if extras[name]}
    if not isinstance(bias := extras["logit_bias"] or {}, Mapping):
        raise TypeError(f"logit_bias is {bias!r}, but it must map token ids to numbers")
    if bias:
        own["bias"] = {
            checked_int("an id in logit_bias", n, 0, vocabulary - 1): _finite("logit_bias", x) for n, x in bias.items()
        }
    return own


def _batched(config: Any, extras: dict[str, Any]) -> dict[str, Any]:
    """Take from `config` what the sampler does, where no other processor must come first or may replace it."""
    names: list[str] = []
    if not (config.sequence_bias or config.encoder_repetition_penalty not in (None, 1) or extras["logits_processor"]):
        names += ["repetition_penalty", "min_length"]
    others = config.top_h or config.epsilon_cutoff or config.eta_cutoff or config.watermarking_config
    names += _WARPERS if config.do_sample and not others and config.typical_p in (None, 1) else ()
    taken = {name: value for name in names if (value := getattr(config, name)) is not None}
    vars(config).update(dict.fromkeys(names))
    return taken


def samplings(
    model: Any, vocabulary: int, prompt: torch.Tensor, options: dict[str, Any], scores_prompt: bool
) -> list[tuple[Sampling, BeamOptions | None]]:
    """How to choose the tokens of each sequence that a request asks for."""
    options = {name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()}
    extras = {name: options.pop(name, None) for name in _NOT_IN_CONFIG}
    config = _config(model, len(prompt), dict(options), 0 if scores_prompt else 1)
    own, top = _own_options(extras, vocabulary), extras["top_logprobs"]
    if config.num_beams > 1 and own:
        raise ValueError("a beam search takes no logit_bias, presence_penalty or frequency_penalty")
    if top is not None or (extras["logprobs"] is not None and checked_bool("logprobs", extras["logprobs"])):
        own["top_logprobs"] = checked_int("top_logprobs", top or 0, 0, vocabulary)
    own |= {"max_seconds": config.max_time, "stops": frozenset(compat.stop_tokens(config))}
    if (seed := extras["seed"]) is None:
        seed = int(torch.randint(2**62, (), device="cpu")) if config.do_sample else 0
    count, beams = checked_int("num_return_sequences", config.num_return_sequences, 1), config.num_beams
    config.max_time, config.num_return_sequences, ids = None, 1, prompt.to(model.device)
    found: list[tuple[Sampling, BeamOptions | None]] = []
    try:
        seed = checked_int("seed", seed, -(2**63), 2**64 - 1) % 2**64
        compat.logits_processors(model, config, ids, {})  # they check their options
        own |= {"temperature": float(config.do_sample)} | (_batched(config, extras) if beams == 1 else {})
        if trial := compat.logits_processors(model, config, ids, {}):  # some check their ids only on scores
            trial(ids.expand(beams, -1), torch.zeros(beams, vocabulary, device=model.device))
        for rank, other_seed in enumerate(mixed(np.full(count, seed, np.uint64), -np.arange(count)).tolist()):
            own["seed"] = other_seed if rank and beams == 1 else seed
            own["processors"] = compat.logits_processors(model, config, ids, extras)
            if beams > 1 or config.stop_strings or extras["stopping_criteria"]:
                own["criteria"] = compat.stopping_criteria(model, config, extras)
            search = BeamOptions(beams, config.length_penalty, config.early_stopping, rank) if beams > 1 else None
            found.append((Sampling(config.max_length, **own), search))
    except (IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"the options {', '.join(options)} do not fit this model: {error}") from error
    return found

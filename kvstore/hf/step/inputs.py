"""The arguments and the result of a patched model's `forward`: what is refused, and how a call is cut into passes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers.utils import ModelOutput

from kvstore.blocks.sequences import ROLLBACK_TOKENS
from kvstore.errors import UnsupportedModelError
from kvstore.hf import compat
from kvstore.hf.model.state import IMPLEMENTATION, Patch
from kvstore.hf.reuse.digests import TOKEN_TYPES, has_media
from kvstore.hf.storage.runner import CacheRunner
from kvstore.retrieval.prefill import cut_at
from kvstore.retrieval.settings import reads_sparsely

PREFILL_CHUNK_TOKENS = 512  # larger chunks fill the matrix products no better, and lose more to an interrupt
MOST_PASS_SLOTS = 2048  # of a prompt, which bounds the memory of its activations

Inputs = dict[str, Any]


def refuse_what_cannot_be_honoured(patch: Patch, inputs: Inputs, keeps_cache: bool) -> None:
    config, wanted = patch.configs[0][0], inputs.get("output_attentions")
    if config.output_attentions or patch.model.config.output_attentions if wanted is None else wanted:
        raise UnsupportedModelError("output_attentions is not supported: the weights are never materialized")
    if inputs.get("is_causal", getattr(config, "is_causal", True)) is False:
        raise UnsupportedModelError("is_causal=False is not supported")
    if compat.attention_of(config) != IMPLEMENTATION:
        raise UnsupportedModelError(
            f"the attention implementation was set to {compat.attention_of(config)!r} after kvstore.patch:"
            " patch the model again, or unpatch it"
        )
    by_positions = not keeps_cache and inputs.get("attention_mask") is None
    for name, is_packed in (
        ("position_ids", lambda positions: by_positions and (positions.diff(dim=-1) != 1).any()),
        ("cu_seq_lens_q", lambda starts: len(starts) > 2),
        ("cu_seq_lens_k", lambda starts: len(starts) > 2),
        ("seq_idx", lambda texts: texts.diff(dim=-1).any()),
    ):
        if inputs.get(name) is not None and is_packed(inputs[name]):
            raise UnsupportedModelError(f"texts packed into one row by {name} are not supported: use Scheduler")


def tokens_of(inputs: Inputs, prefix: str) -> torch.Tensor:
    """The input whose first two dimensions are the decoder's [rows, slots]."""
    for name in (prefix + "input_ids", prefix + "inputs_embeds", *(["labels"] if prefix else [])):
        if (tokens := inputs.get(name)) is not None:
            if tokens.ndim < 2 or 0 in tokens.shape:
                raise ValueError(f"{name} has shape {list(tokens.shape)}, but needs a row with at least one token")
            return tokens
    raise ValueError(f"a forward pass needs {prefix}input_ids or {prefix}inputs_embeds")


def sliced(inputs: Inputs, prefix: str, start: int, stop: int) -> Inputs:
    """`inputs` for its tokens from `start` to `stop`."""
    part, later = dict(inputs), tokens_of(inputs, prefix).shape[1] - stop
    for name in ("input_ids", "inputs_embeds", *TOKEN_TYPES):
        if part.get(prefix + name) is not None:
            part[prefix + name] = part[prefix + name][:, start:stop]
    if (positions := part.get(prefix + "position_ids")) is not None:
        part[prefix + "position_ids"] = positions[..., start:stop]
    if (mask := part.get(prefix + "attention_mask")) is not None and later:
        if getattr(mask, "ndim", None) != 2:
            raise UnsupportedModelError("a pass with a 4D mask cannot span the end of a sparse cache's prompt")
        part[prefix + "attention_mask"] = mask[:, :-later]
    return part


def _can_be_cut(config: Any, inputs: Inputs) -> bool:
    """Whether `sliced` knows all the inputs, and `joined` all the outputs."""

    def setting(name: str) -> Any:
        return getattr(config.get_text_config(decoder=True), name, None) if inputs.get(name) is None else inputs[name]

    plain_inputs = getattr(inputs.get("attention_mask"), "ndim", 2) == 2 and not has_media(inputs)
    plain_outputs = setting("return_dict") is not False and not setting("output_router_logits")
    return plain_inputs and plain_outputs and isinstance(inputs.get("logits_to_keep", 0), int)


def chunk_cuts(patch: Patch, mask: torch.Tensor | None, start: int, stop: int, chunk: int) -> list[int]:
    """Where chunks cut the slots from `start` to `stop`, with both. The row with the least padding has whole tiles."""
    sparse, cuts = patch.options.sparse, [start]
    padding = int((mask[:, :stop] == 0).sum(1).min()) if mask is not None and reads_sparsely(sparse) else 0
    while cuts[-1] + chunk < stop and (cut := cuts[-1] + cut_at(sparse, cuts[-1] - padding, chunk)) < stop:
        cuts.append(cut)
    return [*cuts, stop] if start < stop else []


def cuts_of(patch: Patch, runner: CacheRunner, inputs: Inputs, prefix: str, activated: bool) -> list[int]:
    """Where a call's tokens are cut into passes, with 0 and their number.

    An `activated` LoRA counts its invocation from the end of the call, so that cannot be cut.
    """
    rows, count = tokens_of(inputs, prefix).shape[:2]
    cuts = {0, count}
    if count == 1 or inputs.get("labels") is not None:
        return [0, count]
    if patch.options.decodes_differently and 0 < (in_prompt := (runner.prompt_length or 0) - runner.slots) < count:
        if activated:
            raise UnsupportedModelError(
                "with an activated LoRA, a call cannot span the prompt's end under sparse or refine"
            )
        cuts.add(in_prompt)
    # Any other call stays one pass, for hooks that collect a layer's output. Token types can make tokens see later
    # ones, and Mamba 1 reads all but a first pass token by token.
    keeps_few = isinstance(kept_logits := inputs.get("logits_to_keep"), int) and kept_logits > 0
    is_prompt = keeps_few or runner.slots < (runner.prompt_length or 0)
    is_typed = inputs.get("token_type_ids") is not None
    most = MOST_PASS_SLOTS * (1 if patch.model.device.type == "cpu" else 4)  # on a GPU, long enough to hide offload
    chunk = most if is_prompt and not patch.layout.scan_restarts and not is_typed else count
    # Windows release their blocks between passes only.
    chunk = PREFILL_CHUNK_TOKENS if patch.options.streaming else chunk
    for cache in runner.store.caches:
        if cache.window and cache.max_tokens:
            kept = cache.window + cache.sink_tokens + ROLLBACK_TOKENS + 3 * cache.block_size
            chunk = min(chunk, room) if (room := cache.max_tokens // rows - kept) > 0 else chunk
    due = [slot for row in runner.rows[:1] for slot in row.due if slot < runner.slots + count and runner.recurrent]
    if (chunk < count or due) and not (activated or prefix) and _can_be_cut(patch.model.config, inputs):
        slots = chunk_cuts(patch, inputs.get("attention_mask"), runner.slots, runner.slots + count, chunk)
        cuts.update(slot - runner.slots for slot in slots + due * (not is_typed))
    return sorted(cuts)


@contextlib.contextmanager
def placed_as_one_pass(decoder: torch.nn.Module) -> Iterator[None]:
    """Where a model leaves the first pass's positions to its decoder, have it leave the later ones too.

    A multimodal model would take those for decoding, and shift them by the images of its previous call.
    """
    are_left: list[bool] = []

    def place(_module: Any, args: Any, kwargs: Inputs) -> Any:
        are_left.append(kwargs.get("position_ids") is None)
        return (args, {**kwargs, "position_ids": None}) if are_left[0] and not are_left[-1] else None

    with decoder.register_forward_pre_hook(place, with_kwargs=True):
        yield


def joined(outputs: list[Any], logits_to_keep: Any) -> Any:
    """The output of one pass over the tokens of several."""
    last = outputs[-1]
    if not isinstance(last, ModelOutput) or not isinstance(logits_to_keep, int):
        raise UnsupportedModelError("a call that is read in several passes needs return_dict=True")
    for name in ("logits", "last_hidden_state"):
        if name in last:
            whole = torch.cat([output[name] for output in outputs], dim=1)
            last[name] = whole[:, -logits_to_keep:] if name == "logits" else whole
    for name in ("hidden_states", "decoder_hidden_states"):
        if name in last:
            layers = zip(*(output[name] for output in outputs), strict=True)
            last[name] = tuple(None if parts[0] is None else torch.cat(parts, dim=-2) for parts in layers)
    return last

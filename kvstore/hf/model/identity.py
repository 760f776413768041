"""Whose keys these are: everything about a model, beside its inputs, that decides the keys which it computes."""

import ctypes
import hashlib
import json
from typing import Any, NamedTuple

import torch

from kvstore.hf import compat
from kvstore.hf.model.rotary import rotary_length

MIXED = "mixed"  # in place of a field that changed while the keys were computed, so that they match no model
OFFLOADED = "offloaded"  # ends the digest of weights of which some could not be read
PER_CALL = " called with "  # in the description of adapters whose effect depends on the call
ACTIVATED = "alora_offsets"
_BY_ROW = "adapter_names"
_ROW_WORDS = 1021  # a prime, so that no pattern of a weight's own rows or columns cancels in the sums
_WATCHED_BYTES = 64  # of each tensor. PEFT merges and some optimizers write through `.data`, which counts no write.


class Identity(NamedTuple):
    """Recorded with keys when they are computed. Keys are reused only where it is still the model's."""

    dtype: str
    adapters: str
    weights: str
    frequencies: str  # of the rotary embeddings, unless they depend on the length
    rotary_length: int | str  # the length that they were scaled for, or 0

    def joined(self, other: "Identity") -> "Identity":
        """That of keys of which some have this identity, and some the other."""
        return (
            self if self == other else Identity._make(a if a == b else MIXED for a, b in zip(self, other, strict=True))
        )

    def of_row(self, number: int) -> "Identity":
        """That of one row, in a call that names an adapter for each."""
        adapters, _, call = self.adapters.partition(PER_CALL)
        names = json.loads(call).get(_BY_ROW) if call else None
        return (
            self._replace(adapters=f"{adapters}{PER_CALL}{json.dumps({_BY_ROW: names[number:][:1]})}")
            if names
            else self
        )

    def difference(self, now: "Identity") -> str | None:
        """The name of the first field that has changed."""
        return next((name for name, a, b in zip(self._fields, self, now, strict=True) if a != b), None)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return tensor.contiguous().view(-1).view(torch.uint8)


def _summary(name: str, weight: Any) -> str:
    """A digest of the sums of the rows and the columns of the weight's words, which any device makes at full speed."""
    digest = hashlib.sha256(repr((name, getattr(weight, "shape", None), getattr(weight, "dtype", None))).encode())
    for tensor in compat.plain_tensors(weight):
        if tensor.is_meta:
            return OFFLOADED
        data = _bytes_of(tensor)
        whole = len(data) - len(data) % (4 * _ROW_WORDS)
        rows = (
            (data[:whole].clone() if data.storage_offset() % 4 else data[:whole]).view(torch.int32).view(-1, _ROW_WORDS)
        )
        sums = [rows.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1)]
        digest.update(torch.cat([*sums, data[whole:]]).cpu().numpy().tobytes())
    return digest.hexdigest()


def _version_1_summary(name: str, weight: torch.Tensor) -> str:
    data = _bytes_of(compat.plain_tensors(weight)[0])
    words = data.view(torch.int32) if len(data) % 4 == 0 and data.storage_offset() % 4 == 0 else data
    sample = words[:: max(len(words) // 256, 1)].tolist()
    return repr((name, weight.shape, weight.dtype, int(words.sum(dtype=torch.int32)), sample))


def _middle_line(tensor: torch.Tensor) -> tuple[int, int, int]:
    """The offset, stride and length of an evenly spaced run of the tensor's own elements, which skips any gaps."""
    axes = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if stride)
    first, step, length = 0, 1, 1
    for stride, size in axes:
        if length == 1:
            step, length = stride, size
        elif stride == step * length:
            length *= size
        else:
            first += size // 2 * stride
    return first, step, length


def _mark(weight: Any, may_wait: bool) -> tuple[Any, Any]:
    """What is cheap to know of a weight: where and how it is stored, and a few of its bytes or None."""
    if not isinstance(weight, torch.Tensor):
        return (id(weight), weight), b""  # kept, so that no later object gets its id
    state = id(weight), weight.requires_grad
    if type(weight) is not torch.nn.Parameter and (parts := compat.plain_tensors(weight))[0] is not weight:
        places, samples = zip(*(_mark(part, may_wait) for part in parts), strict=True)
        return (state, places, [compat.write_count(part) for part in parts]), None if None in samples else samples
    if (weight.layout != torch.strided and (weight := compat.stored_values(weight)) is None) or weight.is_meta:
        return state, b""
    address, item_bytes = weight.data_ptr(), weight.itemsize
    place = state, address, weight.dtype, weight.shape, weight.stride()
    if not (may_wait or weight.is_cpu):
        return place, None
    if not (address and weight.untyped_storage().nbytes()):
        return place, b""
    first, stride, length = (0, 1, weight.numel()) if weight.is_contiguous() else _middle_line(weight)
    first, count = first + length // 2 * stride, min(length - length // 2, _WATCHED_BYTES // item_bytes)
    if weight.is_cpu and stride == 1:
        return place, ctypes.string_at(address + first * item_bytes, count * item_bytes)
    return place, repr(weight.detach().as_strided((count,), (stride,), weight.storage_offset() + first).tolist())


def _digest(summaries: list[str]) -> str:
    return hashlib.sha256("".join(summaries).encode()).hexdigest() + OFFLOADED * (OFFLOADED in summaries)


def _describe(layer: Any) -> str:
    if layer.disable_adapters:
        return ""
    scaling = getattr(layer, "scaling", None)
    names = sorted(getattr(layer, "merged_adapters", None) or layer.active_adapters)
    return ", ".join(f"{name} x{scaling.get(name)}" if isinstance(scaling, dict) else name for name in names)


class Watcher:
    """Tells one model's identity. A weight is read whole only when its address, its write count or a sample changes."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Any, Any, str]] = {}  # by name: place and write count, sample, summary
        self._adapter_layers: list[Any] = []
        self._latest = Identity("", "", "", "", 0)
        self.writes = 0  # to all weights, at the latest look

    def identity(self, model: Any, rope_limit: int | None, length: int, may_wait: bool = True) -> Identity:
        """That of a pass whose last position is `length - 1`. Unless it `may_wait`, nothing is sampled from a GPU."""
        known, changed, self._adapter_layers, self.writes = {}, False, [], 0
        for prefix, module in compat.named_modules(model):
            if compat.is_adapter_layer(module):
                self._adapter_layers.append(module)
            for own_name, weight in compat.own_weights(module):
                if weight is None or (rope_limit and own_name.endswith("inv_freq")):
                    continue
                name, (place, sample) = prefix + own_name, _mark(weight, may_wait)
                entry = self._known.get(name)
                counted = compat.write_count(weight)  # if it is not, only reading it all tells, before each prompt
                place, self.writes = (place, counted), self.writes + (counted or 0)
                if not entry or entry[0] != place or sample not in (None, entry[1]) or (may_wait and counted is None):
                    entry, changed = (place, sample, _summary(name, weight)), True
                known[name] = entry
        if changed or len(known) != len(self._known):
            weights = [entry[2] for name, entry in known.items() if not name.endswith("inv_freq")]
            frequencies = [entry[2] for name, entry in known.items() if name.endswith("inv_freq")]
            self._latest = Identity(str(model.dtype), "", _digest(weights), _digest(frequencies), 0)
            self._known = known
        return self.with_same_weights(model, rope_limit, length)

    def forget(self) -> None:
        """Have the next look read every weight, which also finds a small write through `.data`."""
        self._known = {}

    def with_same_weights(self, model: Any, rope_limit: int | None, length: int) -> Identity:
        """The same for the later passes of one call, which leave the weights unexamined."""
        layers = [_describe(layer) for layer in self._adapter_layers]
        adapters = "; ".join(distinct := dict.fromkeys(layers))
        if len(distinct) > 1:
            adapters += f" (in layers {_digest(layers)[:16]})"
        calls = (compat.adapter_call_arguments(layer) for layer in self._adapter_layers)
        if call := next(filter(None, calls), None):  # an activated LoRA's offsets change with every pass
            adapters += PER_CALL + json.dumps(
                {name: value if name == _BY_ROW else None for name, value in call.items()}
            )
        return self._latest._replace(adapters=adapters, rotary_length=rotary_length(model, rope_limit, length))

    def as_in_version_1(self, model: Any) -> dict[str, str]:
        """What files of format version 1 hold of the latest identity: the first adapter layer, and parameters alone."""
        first = next((layer for layer in self._adapter_layers if hasattr(layer, "merged_adapters")), None)
        weights = _digest([_version_1_summary(name, weight) for name, weight in model.named_parameters()])
        return {"adapters": "" if first is None else _describe(first), "weights": weights}

"""Tells a model's identity: at a glance before each call, and by reading every weight where keys are reused."""

import ctypes
import hashlib
import json
import weakref
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch

from kvstore import _C
from kvstore.engine.identity import BY_ROW, OFFLOADED, PER_CALL, Identity
from kvstore.hf import compat
from kvstore.hf.model import settings, structure
from kvstore.hf.model.rotary import rotary_length

ACTIVATED = "alora_offsets"
_ROW_WORDS = 1021  # a prime, so that no pattern of a weight's own rows or columns cancels in the sums
_WATCHED_BYTES = 64  # of a tensor on the host. PEFT merges and fused optimizers write without counting it.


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
        if rows.is_cpu and whole:  # in one pass, where torch's two take three times as long
            digest.update(_C.word_sums(rows.numpy(), torch.get_num_threads()) + data[whole:].numpy().tobytes())
        else:
            sums = [rows.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1)]
            digest.update(torch.cat([*sums, data[whole:]]).cpu().numpy().tobytes())
    return digest.hexdigest()


def _version_1_summary(name: str, weight: torch.Tensor) -> str:
    data = _bytes_of(compat.plain_tensors(weight)[0])
    words = data.view(torch.int32) if len(data) % 4 == 0 and data.storage_offset() % 4 == 0 else data
    sample = words[:: max(len(words) // 256, 1)].tolist()
    return repr((name, weight.shape, weight.dtype, int(words.sum(dtype=torch.int32)), sample))


def _mark(weight: Any) -> Any:
    """What is cheap to know of a weight: where and how it is stored, its count of writes, and a few of its bytes."""
    if type(weight) is not torch.nn.Parameter:
        if not isinstance(weight, torch.Tensor):
            return id(weight), weight  # kept, so that no later object gets its id
        if (parts := compat.plain_tensors(weight))[0] is not weight:
            return compat.write_count(weight), [_mark(part) for part in parts]
    state = compat.write_count(weight), weight.requires_grad
    if weight.layout != torch.strided:
        return state
    address, size = weight.data_ptr(), weight.nbytes
    is_readable = address and weight.is_cpu and weight.is_contiguous() and weight.untyped_storage().nbytes()
    middle = is_readable and ctypes.string_at(address + size // 2, min(size - size // 2, _WATCHED_BYTES))
    return state, address, weight.dtype, weight.shape, weight.stride(), middle


def _digest(summaries: list[str]) -> str:
    return hashlib.sha256("".join(summaries).encode()).hexdigest() + OFFLOADED * (OFFLOADED in summaries)


def _describe(layer: Any) -> str:
    if layer.disable_adapters:
        return ""
    scaling = getattr(layer, "scaling", None)
    names = sorted(getattr(layer, "merged_adapters", None) or layer.active_adapters)
    scaled = (f"{name} x{scaling.get(name)}" if isinstance(scaling, dict) else name for name in names)
    return ", ".join(text + _edits(layer, name) for name, text in zip(names, scaled, strict=True))


def _edits(layer: Any, adapter: str) -> str:
    """What was done to an adapter's modules since PEFT built them; empty if nothing was."""
    dropouts, edits = getattr(layer, "lora_dropout", {}), ""
    if adapter in dropouts and type(dropouts[adapter]) not in (torch.nn.Dropout, torch.nn.Identity):
        edits += f" after {dropouts[adapter]!r}"
    if getattr(layer, "use_dora", {}).get(adapter) and adapter not in getattr(layer, "lora_variant", [adapter]):
        edits += " without DoRA"
    return edits


class Watcher:
    """It keeps no module or weight alive."""

    def __init__(self) -> None:
        self._modules: list[weakref.ref[Any]] = []
        self._weights: list[weakref.ref[Any]] = []
        self._namespaces: list[Mapping[str, Any]] = []  # of their classes, files and configs
        self._seen: Any = None  # at the latest glance
        self._values: list[Any] = []  # of attributes, so that no other gets their ids
        self._containers: list[Any] = []
        self._known: dict[str, tuple[Any, str]] = {}  # by name: a weight's mark and its summary
        self._adapter_layers: list[Any] = []
        self._description: structure.Description = {}
        self._built: tuple[Any, structure.Description] = None, {}
        self._latest = Identity("", "", "", "", 0, "")
        self.hook: str | None = None  # names some code of the caller's that the model runs
        self.doubted: set[str] = set()  # weights that were written unseen, and so may label other weights' keys
        self.hooks_made = 0  # at the latest look
        self.shapes = 0  # a hash of how the weights are laid out
        self.changes = self.writes = 0  # that glances have found; and the sum of the weights' own counts

    def _glance(self) -> Any:
        """A value that changes with any module, attribute, hook or weight. Its loops are C's, but for the weights."""
        modules, weights = [ref() for ref in self._modules], [ref() for ref in self._weights]
        if not (modules and all(each is not None for each in modules + weights)):
            return None
        attributes = list(map(vars, modules))
        values = chain.from_iterable(map(dict.values, chain(attributes, compat.tables_of(attributes))))
        elsewhere = chain.from_iterable(own.values() for own in self._namespaces)
        ids = list(map(id, chain(values, elsewhere, map(type, modules))))
        return ids, repr(self._containers), list(map(_mark, weights))

    def look(self, model: Any, rope_limit: int | None, whole: bool) -> None:
        """Unless `whole`, only weights that look new are read."""
        seen, before, self.hooks_made = self._glance(), self._latest.weights, compat.hooks_made()
        if whole or seen is None or seen != self._seen:
            is_alike, self._seen = seen is not None and seen == self._seen, None
            modules = compat.named_modules(model)
            self.hook = self.hook if is_alike else structure.foreign_code(modules)
            earlier = self._description if is_alike else {}
            self._description = structure.describe(modules, partial(_summary, ""), earlier)
            self._read(model, modules, rope_limit, whole)
            self.changes, self._seen = self.changes + (not is_alike), seen if is_alike else self._glance()
            self.doubted = (self.doubted | {before} if is_alike else self.doubted) - {self._latest.weights}

    def _read(self, model: Any, modules: list[tuple[str, Any]], rope_limit: int | None, whole: bool) -> None:
        known = {}
        weights = {
            path + name: weight
            for path, module in modules
            for name, weight in compat.own_weights(module)
            if weight is not None and not (rope_limit and name.endswith("inv_freq"))
        }
        for name, weight in weights.items():
            mark, entry = (id(weight), _mark(weight)), self._known.get(name)
            known[name] = entry if entry and entry[0] == mark and not whole else (mark, _summary(name, weight))
        digests = [
            _digest([own for name, (_, own) in known.items() if name.endswith("inv_freq") == of])
            for of in (False, True)
        ]
        described = _digest([repr((self._description, self.hook, settings.fingerprint(model.config)))])
        self._known, self._latest = known, Identity(str(model.dtype), "", digests[0], digests[1], 0, described)
        self._modules = [weakref.ref(module) for _, module in modules]
        self._weights = [weakref.ref(weight) for weight in weights.values() if isinstance(weight, torch.Tensor)]
        configs = {id(own): vars(own) for _, module in modules if hasattr(own := vars(module).get("config"), "to_dict")}
        self._namespaces = [*structure.namespaces({type(module) for _, module in modules}).values(), *configs.values()]
        tables = [*(vars(module) for _, module in modules), *configs.values()]
        self._values = [x for table in tables for x in table.values() if isinstance(x, (int, float, str))]
        self._containers = structure.containers(modules, list(configs.values()))
        self._adapter_layers = [module for _, module in modules if compat.is_adapter_layer(module)]
        tensors = [(name, x) for name, own in weights.items() for x in compat.plain_tensors(own)]
        self.shapes = hash(
            tuple((name, x.shape, x.dtype, x.device, x.layout == torch.strided and x.stride()) for name, x in tensors)
        )
        self.writes = sum(compat.write_count(weight) or 0 for weight in weights.values())

    def edits(self, model: Any, since_built: bool) -> list[Any]:
        """The latest structure; `since_built`, as far as the class and the config do not say it."""
        built = since_built and (settings.fingerprint(model.config), model.training, model.dtype)
        if built != self._built[0]:
            self._built = built, structure.as_built(model, partial(_summary, "")) if built else {}
        return [*structure.differences(self._description, self._built[1]), *["hooked"] * bool(self.hook)]

    def identity(self, model: Any, rope_limit: int | None, length: int) -> Identity:
        """That of a pass whose last position is `length - 1`, by the latest look and the adapters as they now are."""
        if not (self._adapter_layers or rope_limit):
            return self._latest
        layers = [_describe(layer) for layer in self._adapter_layers]
        adapters = "; ".join(distinct := dict.fromkeys(layers))
        if len(distinct) > 1:
            adapters += f" (in layers {_digest(layers)[:16]})"
        calls = (compat.adapter_call_arguments(layer) for layer in self._adapter_layers)
        if call := next(filter(None, calls), None):  # an activated LoRA's offsets change with every pass
            adapters += PER_CALL + json.dumps({name: value if name == BY_ROW else None for name, value in call.items()})
        return self._latest._replace(adapters=adapters, rotary_length=rotary_length(model, rope_limit, length))

    def as_in_version_1(self, model: Any) -> dict[str, str]:
        """What files of format version 1 hold of the latest identity: the first adapter layer, and parameters alone."""
        first = next((layer for layer in self._adapter_layers if hasattr(layer, "merged_adapters")), None)
        weights = _digest([_version_1_summary(name, weight) for name, weight in model.named_parameters()])
        return {"adapters": "" if first is None else _describe(first), "weights": weights}

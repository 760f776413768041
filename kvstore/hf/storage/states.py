"""The states of a model's recurrent layers, as named tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

States = dict[str, torch.Tensor]  # `layer.state.conv` and `layer.state.state`, each [rows, ...]


def states_of(layers: list[Any]) -> States:
    """What the layers need to go on. These are their own tensors, which the next pass may write to."""
    states = {}
    for number, layer in enumerate(layers):
        for state in range(layer.number_of_states):
            if (conv := layer.conv_states[state]) is not None:
                missing = layer.conv_kernel_size[state] - conv.shape[-1]  # a layer that records its past has any width
                states[f"{number}.{state}.conv"] = torch.nn.functional.pad(conv, (missing, 0)) if missing else conv
            if (memory := layer.recurrent_states[state]) is not None:
                states[f"{number}.{state}.state"] = memory
    return states


def row_of(states: States, number: int) -> States:
    return {name: tensor[number : number + 1].detach() for name, tensor in states.items()}


def copied(states: Mapping[str, torch.Tensor], devices: list[torch.device]) -> States:
    """A copy of each, on its layer's device."""
    return {name: tensor.to(devices[int(name.partition(".")[0])], copy=True) for name, tensor in states.items()}


def stacked(rows: Sequence[States]) -> States:
    """The states of a batch. A row that has none has read nothing, which zeros stand for."""
    return {
        name: torch.cat([row[name] if row else torch.zeros_like(like) for row in rows])
        for name, like in next(filter(None, rows), {}).items()
    }


def put_states(layers: list[Any], devices: list[torch.device], states: Mapping[str, torch.Tensor], slots: int) -> None:
    """Give the layers a copy of `states`, which were reached after that many slots."""
    for number, (layer, device) in enumerate(zip(layers, devices, strict=True)):
        recording = layer.record_past  # a stock reset keeps the shapes, and these states may have other rows
        LinearAttentionLayer.__init__(layer, number_of_states=layer.number_of_states)
        for state in range(layer.number_of_states):
            if (conv := states.get(f"{number}.{state}.conv")) is not None:
                LinearAttentionLayer.update_conv_state(layer, conv.to(device), state)
            if (memory := states.get(f"{number}.{state}.state")) is not None:
                LinearAttentionLayer.update_recurrent_state(layer, memory.to(device), state)
                layer.has_previous_state[state] = True
        layer.cumulative_length_linear.fill_(slots)
        if recording:
            layer.activate_past_recording(layer.recurrent_states_to_keep)


def refill_states(layers: list[Any], devices: list[torch.device], rows: Sequence[States]) -> None:
    """Give the layers these rows' states, in place if they have as many rows: a CUDA graph holds the addresses."""
    present, like = states_of(layers), next(filter(None, rows), {})
    fits = all(len(own) == len(rows) and not own.is_inference() for own in present.values())
    if like and fits and present.keys() == like.keys():
        for name, own in present.items():
            torch.cat([row[name] if row else torch.zeros_like(like[name]) for row in rows], out=own)
    else:
        put_states(layers, devices, stacked(rows), 0)

"""The states of a model's recurrent layers, as named tensors."""

import copy
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

from kvstore.engine.layout import States

_RECORDING = ("recurrent_states_to_keep", "recurrent_states_history")


def states_of(layers: list[Any]) -> States:
    """What the layers need to go on, as `layer.state.conv` and `layer.state.state`. Mostly their own tensors."""
    states = {}
    for number, layer in enumerate(layers):
        for state in range(layer.number_of_states):
            if (conv := layer.conv_states[state]) is not None:
                missing = layer.conv_kernel_size[state] - conv.shape[-1]  # a layer that records its past has any width
                states[f"{number}.{state}.conv"] = torch.nn.functional.pad(conv, (missing, 0)) if missing else conv
            if (memory := layer.recurrent_states[state]) is not None:
                states[f"{number}.{state}.state"] = memory
    return states


def put_states(layers: list[Any], states: States, slots: int) -> None:
    """Start the layers afresh from a copy of `states`, which were reached after that many slots."""
    for number, layer in enumerate(layers):
        recording = layer.record_past  # a stock reset keeps the shapes, and these states may have other rows
        LinearAttentionLayer.__init__(layer, number_of_states=layer.number_of_states)
        for state in range(layer.number_of_states):
            if (conv := states.get(f"{number}.{state}.conv")) is not None:
                LinearAttentionLayer.update_conv_state(layer, conv, state)
            if (memory := states.get(f"{number}.{state}.state")) is not None:
                LinearAttentionLayer.update_recurrent_state(layer, memory, state)
                layer.has_previous_state[state] = True
        layer.cumulative_length_linear.fill_(slots)
        if recording:
            layer.activate_past_recording(layer.recurrent_states_to_keep)


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return {key: _copied(item) for key, item in value.items()} if isinstance(value, dict) else copy.copy(value)


def copy_layer(source: Any, target: Any) -> None:
    """Copy all that one recurrent layer holds to another, its recorded past too."""
    names = [*vars(LinearAttentionLayer()), *_RECORDING]
    vars(target).update({name: _copied(vars(source)[name]) for name in names if name in vars(source)})

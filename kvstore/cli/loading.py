"""Loading what the model flags name, with one line for each thing that can be wrong."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import kvstore
from kvstore.evaluation.chat import ChatTurn
from kvstore.gpu.pinned import pins
from kvstore.hf.model.state import patch_of


@contextlib.contextmanager
def _reading_files(failure: str) -> Iterator[None]:
    """transformers meets a model's damaged files with exceptions of any type, and of many lines."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).strip().splitlines()[:2]) or type(error).__name__
        raise ValueError(f"{failure}: {f'it lacks {reason}' if isinstance(error, KeyError) else reason}") from error


def _loader(config: Any, text_only: bool = True) -> Any:
    """A model that also takes images is loaded whole, unless its text will do and transformers has a class for that."""
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (text_only or not takes_images):
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText if takes_images else None


def position_limit(config: Any) -> int | None:
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)


def load_config(arguments: argparse.Namespace) -> Any:
    """The first thing to load: it also silences transformers."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    name, window = arguments.model, arguments.stream_window
    if os.path.exists(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ValueError(f"{name} is not a model: it must be a folder with a config.json")
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ValueError(f"the model folder {name} does not exist")
    with _reading_files(f"cannot load the model {name!r}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder or _loader(config) is None:
        raise ValueError(f"{name} is a {config.model_type} model, but this command runs decoder-only language models")
    if window and (limit := position_limit(config)) and (span := kvstore.Streaming(window).span) > limit:
        raise ValueError(f"--stream-window keeps {span} tokens with its sinks, but the model takes {limit}")
    return config


def load_tokenizer(arguments: argparse.Namespace) -> Any:
    with _reading_files(f"cannot load the tokenizer of {arguments.model}"):
        return transformers.AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)


def load_turn(arguments: argparse.Namespace, system: str | None = None) -> ChatTurn:
    tokenizer = load_tokenizer(arguments)
    advice = ", and --raw leaves it out" if system is None else " with --system"
    with _reading_files(f"the model's chat template fails{advice}"):
        turn = ChatTurn.of(tokenizer, arguments.raw, system)
    if system is not None and (not turn.templated or system.strip() not in turn.head + turn.tail):
        raise ValueError(f"{arguments.model} has no chat template with a place for --system: put it in the prompt")
    return turn


def checked_device(name: str | None) -> torch.device:
    usable = torch.cuda.is_available() and bool(kvstore.info()["cuda"])
    try:
        device = torch.device(name or ("cuda" if usable else "cpu"))
    except RuntimeError as error:
        raise ValueError(f"--device is {name!r}, but it must be cpu, cuda or cuda:N") from error
    if device.type != "cpu" and not (
        usable and device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()
    ):
        raise ValueError(f"--device is {name!r}, but kvstore has no such device here")
    return device


def load_model(config: Any, arguments: argparse.Namespace, text_only: bool = True) -> Any:
    """The stock model, on its device."""
    device = checked_device(arguments.device)
    with _reading_files(failure := f"cannot load the weights of {arguments.model}"):
        loaded: Any = _loader(config, text_only).from_pretrained(
            arguments.model, dtype=arguments.dtype, trust_remote_code=False, output_loading_info=True
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ValueError(f"{failure}: {len(missing)} are missing, such as {missing[0]}")
    model.generation_config.cache_implementation = None
    if arguments.quantize:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_  # optional

        quantize_(model, Int8WeightOnlyConfig())
    return model.to(device)


def back_end(model: Any) -> str:
    """Where a patched model's attention runs."""
    options = patch_of(model).options
    in_place = options.refine or pins(options.offload, options.sparse, model.device)
    if model.device.type != "cpu" and (options.offload is None or in_place):
        return str(model.device)
    return "{cpu_isa}, {threads} threads".format(**kvstore.info())

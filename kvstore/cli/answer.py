"""`kvstore generate`: one prompt through a patched model, with its speeds."""

import argparse
import contextlib
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import kvstore
from kvstore.hf.cache import PagedCache
from kvstore.hf.model.layout import patch_of
from kvstore.hf.patch import patch

_CONTENT = "\x00prompt\x00"  # marks the place of the user's text in a chat template
_LEAST_OVERLAP = 32  # characters


class TimedStreamer(transformers.TextStreamer):
    """Prints the answer as it comes, and notes when each token came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)

    def tokens_per_second(self) -> float | None:
        """The speed of decoding; the first token comes from the prompt's pass, so it does not count."""
        return (len(self.times) - 1) / (self.times[-1] - self.times[0]) if len(self.times) > 1 else None


class _RecallMeter:
    """An `on_attend` that collects each layer's recall while `active`."""

    def __init__(self) -> None:
        self.active = False
        self.recalls: dict[tuple[Any, int], list[torch.Tensor]] = defaultdict(list)

    def __call__(self, cache: Any, layer: int, step: Any, q: torch.Tensor, **options: Any) -> None:
        if self.active:
            self.recalls[cache, layer].append(cache.recall(layer, step, q, **options).cpu())

    def report(self, cache: PagedCache) -> None:
        print("layer  mean recall  worst head", file=sys.stderr)
        store = cache.batch.store
        for key, (index, layer) in sorted(store.pools.places.items()):
            if store.caches[index].sparse and (recalls := self.recalls[store.caches[index], layer]):
                heads = torch.cat(recalls).mean(dim=0)
                print(f"{key:5}  {heads.mean():11.3f}  {heads.min():10.3f}", file=sys.stderr)


@contextlib.contextmanager
def _reading_files(failure: str) -> Iterator[None]:
    """transformers meets a model's damaged files with exceptions of any type, and of many lines."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).strip().splitlines()[:2]) or type(error).__name__
        raise ValueError(f"{failure}: {f'it lacks {reason}' if isinstance(error, KeyError) else reason}") from error


def _loader(config: Any) -> Any:
    """A model that also takes images is loaded whole, unless transformers has a class for its text alone."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    takes_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if takes_images else None


def _load_config(name: str) -> Any:
    if os.path.exists(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ValueError(f"{name} is not a model: it must be a folder with a config.json")
    if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ValueError(f"the model folder {name} does not exist")
    with _reading_files(f"cannot load the model {name!r}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder or _loader(config) is None:
        raise ValueError(f"{name} is a {config.model_type} model, but this command runs decoder-only language models")
    return config


def _device(name: str | None) -> torch.device:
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


def _repeats(saved: str, text: str) -> bool:
    """Whether `text` starts with what `saved` ends in, and that is more than a chance overlap."""
    saved, text = saved.rstrip(), text.lstrip()
    starts = (found.start() for found in re.finditer(re.escape(text[:_LEAST_OVERLAP]), saved))
    return any(len(saved) - start >= _LEAST_OVERLAP and text.startswith(saved[start:]) for start in starts)


def _split_prompt(tokenizer: Any, text: str, raw: bool, saved: list[int]) -> tuple[list[int], list[int]]:
    """The ids up to the end of the user's text, which a later question can follow, and those that end the turn."""
    head = tail = ""
    chat = not raw and tokenizer.chat_template is not None
    if chat:
        messages = [{"role": "user", "content": _CONTENT}]
        with _reading_files("the model's chat template fails, and --raw leaves it out"):
            template = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        head, found, tail = template.partition(_CONTENT)
        if not found:
            raise ValueError("the model's chat template has no place for the prompt, and --raw leaves it out")

    def encode(part: str, first: bool = False) -> list[int]:
        return list(tokenizer(part, add_special_tokens=first and not chat, verbose=False).input_ids)

    body = encode(head + text, first=True)
    # The saved text's last token may have merged with what now follows it.
    if saved and (len(saved) < 2 or body[: len(saved) - 1] != saved[:-1] or len(body) < len(saved)):
        if _repeats(tokenizer.decode(saved), tokenizer.decode(encode(text))):
            raise ValueError(
                "the prompt starts with the saved text, but --load-cache was saved after another start: the chat"
                " template has changed (some print the date), or only one run had --raw. Give the question alone"
            )
        body = saved + encode("\n\n" + text)
    return body, encode(tail)


def _room_for_answer(config: Any, prompt_tokens: int, arguments: argparse.Namespace) -> int:
    """How many tokens may be generated before the model runs out of positions."""
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit is None:
        return int(arguments.max_new_tokens)
    if arguments.stream_window is not None:
        if (span := kvstore.Streaming(arguments.stream_window).span) > limit:
            raise ValueError(f"--stream-window keeps {span} tokens with its sinks, but the model takes {limit}")
        return int(arguments.max_new_tokens)
    if prompt_tokens + (arguments.max_new_tokens > 0) > limit:
        raise ValueError(
            f"the prompt has {prompt_tokens} tokens, but the model takes {limit} with its answer: shorten it, or read"
            " it through --stream-window"
        )
    return int(min(arguments.max_new_tokens, limit - prompt_tokens))


def _load_model(config: Any, arguments: argparse.Namespace, meter: _RecallMeter) -> Any:
    budget, window = arguments.sparse_budget, arguments.stream_window
    sparse = None if budget is None else kvstore.Sparse(budget)
    device = _device(arguments.device)
    with _reading_files(failure := f"cannot load the weights of {arguments.model}"):
        loaded: Any = _loader(config).from_pretrained(
            arguments.model, dtype=arguments.dtype, trust_remote_code=False, output_loading_info=True
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ValueError(f"{failure}: {len(missing)} are missing, such as {missing[0]}")
    model.generation_config.cache_implementation = None
    return patch(
        model.to(device),
        kv_dtype=arguments.kv_dtype,
        sparse=sparse,
        streaming=None if window is None else kvstore.Streaming(window),
        offload=arguments.offload,
        on_attend=meter if arguments.report_recall else None,
    )


def answer(arguments: argparse.Namespace, text: str) -> None:
    """Stream the answer to standard output, and the figures to standard error."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = _load_config(arguments.model)
    with _reading_files(f"cannot load the tokenizer of {arguments.model}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, trust_remote_code=False)
    body, ending = _split_prompt(tokenizer, text, arguments.raw, [])
    if not body:
        raise ValueError(f"the tokenizer of {arguments.model} made no tokens of the prompt: are its files there?")
    room = _room_for_answer(config, len(body + ending), arguments)
    meter = _RecallMeter()
    model = _load_model(config, arguments, meter)
    if arguments.load_cache is None:
        cache = PagedCache(model)
    else:
        cache = PagedCache.load(arguments.load_cache, model)
        if (saved := cache.token_ids) is None or len(saved) != 1 or len(saved[0]) != cache.get_seq_length():
            raise ValueError(f"{arguments.load_cache} must hold one text, with its token ids")
        body, ending = _split_prompt(tokenizer, text, arguments.raw, saved[0])
        room = _room_for_answer(config, len(body + ending), arguments)

    prompt, loaded = body + ending, cache.get_seq_length()
    seconds, streamer = 0.0, TimedStreamer(tokenizer)
    if arguments.save_cache is not None or not room:
        start = time.perf_counter()
        _read(model, cache, body)
        seconds += time.perf_counter() - start
    if arguments.save_cache is not None:
        cache.save(arguments.save_cache)
    if room:
        start = time.perf_counter()
        _read(model, cache, prompt[:-1])  # `generate` needs a token to feed
        _generate(model, cache, prompt, room, arguments, streamer, meter)
        seconds += streamer.times[0] - start
    if arguments.report_recall:
        meter.report(cache)
    if len(streamer.times) == room < arguments.max_new_tokens:
        print("the answer stops at the model's last position", file=sys.stderr)
    _summarize(model, cache, len(prompt if room else body) - loaded, loaded, seconds, streamer)


def _read(model: Any, cache: PagedCache, ids: list[int]) -> None:
    """Make the cache hold `ids`. Recurrent layers cannot give tokens back, so they then start over."""
    held = (cache.token_ids or [[]])[0]
    if not ids or (cache.recurrent_layers and ids[: len(held)] != held):
        cache.reset()
    if ids:
        cache.prefill(model, ids)


def _generate(
    model: Any,
    cache: PagedCache,
    prompt: list[int],
    room: int,
    arguments: argparse.Namespace,
    streamer: TimedStreamer,
    meter: _RecallMeter,
) -> None:
    def start_measuring(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        meter.active = True  # the first logits end the prompt
        return scores

    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    ids = torch.tensor([prompt], device=model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        cache=cache,
        max_new_tokens=room,
        num_beams=1,
        do_sample=arguments.temperature > 0,
        temperature=arguments.temperature or None,
        logits_processor=[start_measuring],
        streamer=streamer,
    )


def _summarize(model: Any, cache: PagedCache, read: int, loaded: int, seconds: float, streamer: TimedStreamer) -> None:
    stats, speed, about = cache.stats(), streamer.tokens_per_second(), kvstore.info()
    formats = "/".join(dict.fromkeys(cache.batch.store.caches[0].formats))
    on_cpu = model.device.type == "cpu" or patch_of(model).options.offload is not None
    lines = [
        f"prompt: {read} tokens, {read / seconds:.1f} tokens/s" + (f", after {loaded} loaded" if loaded else ""),
        f"decode: {len(streamer.times)} tokens" + (f", {speed:.1f} tokens/s" if speed else ""),
        f"cache: {stats.used_bytes:,} bytes in {formats}"
        + (f", {stats.read_share:.1%} of the keys read" if stats.read_share < 1 else ""),
        f"back end: {about['cpu_isa']}, {about['threads']} threads" if on_cpu else f"back end: {model.device}",
    ]
    print("\n".join(lines), file=sys.stderr)

"""`kvstore generate`: one prompt through a patched model, with its speeds."""

import argparse
import re
import sys
import time
from collections import defaultdict
from typing import Any

import torch
import transformers

from kvstore.cli.loading import back_end, load_config, load_model, load_turn, position_limit
from kvstore.evaluation.chat import ChatTurn
from kvstore.hf.cache import PagedCache
from kvstore.hf.patch import patch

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
        store, sparse = cache.runner.store, []
        for key, (index, layer) in sorted(store.pools.places.items()):
            if (settings := store.caches[index].sparse) and (recalls := self.recalls[store.caches[index], layer]):
                heads = torch.cat(recalls).mean(dim=0)
                print(f"{key:5}  {heads.mean():11.3f}  {heads.min():10.3f}", file=sys.stderr)
                sparse += [heads] * (layer >= settings.dense_layers)
        if sparse:
            heads = torch.cat(sparse)
            print(f"recall: {heads.mean():.3f} over the sparse layers, worst head {heads.min():.3f}", file=sys.stderr)


def _repeats(saved: str, text: str) -> bool:
    """Whether `text` starts with what `saved` ends in, and that is more than a chance overlap."""
    saved, text = saved.rstrip(), text.lstrip()
    starts = (found.start() for found in re.finditer(re.escape(text[:_LEAST_OVERLAP]), saved))
    return any(len(saved) - start >= _LEAST_OVERLAP and text.startswith(saved[start:]) for start in starts)


def _split_prompt(turn: ChatTurn, text: str, question: str, saved: list[int]) -> tuple[list[int], list[int]]:
    """The ids up to the end of `text`, which a later question can follow, and the rest of the turn."""
    body = turn.begin(text)
    # The saved text's last token may have merged with what now follows it.
    if saved and (len(saved) < 2 or body[: len(saved) - 1] != saved[:-1] or len(body) < len(saved)):
        if _repeats(turn.tokenizer.decode(saved), turn.tokenizer.decode(turn.encode(text))):
            raise ValueError(
                "the prompt starts with the saved text, but --load-cache was saved after another start: the chat"
                " template has changed (some print the date), or only one run had --raw. Give the question alone"
            )
        body = saved + turn.encode("\n\n" + text)
    return body, turn.encode(question and "\n\n" + question) + turn.encode(turn.tail)


def _room_for_answer(config: Any, prompt_tokens: int, arguments: argparse.Namespace) -> int:
    """How many tokens may be generated before the model runs out of positions."""
    limit = position_limit(config)
    if limit is None or arguments.stream_window is not None:
        return int(arguments.max_new_tokens)
    if prompt_tokens + (arguments.max_new_tokens > 0) > limit:
        raise ValueError(
            f"the prompt has {prompt_tokens} tokens, but the model takes {limit} with its answer: shorten it, or read"
            " it through --stream-window"
        )
    return int(min(arguments.max_new_tokens, limit - prompt_tokens))


def answer(arguments: argparse.Namespace, options: dict[str, Any], text: str, question: str = "") -> None:
    """Stream the answer to standard output, and the figures to standard error. `options` are `patch`'s."""
    config, turn = load_config(arguments), load_turn(arguments, arguments.system)
    body, ending = _split_prompt(turn, text, question, [])
    if not body:
        raise ValueError(f"the tokenizer of {arguments.model} made no tokens of the prompt: are its files there?")
    room = _room_for_answer(config, len(body + ending), arguments)
    meter = _RecallMeter()
    model = patch(load_model(config, arguments), **options, on_attend=meter if arguments.report_recall else None)
    if arguments.load_cache is None:
        cache = PagedCache(model)
    else:
        cache = PagedCache.load(arguments.load_cache, model)
        if (saved := cache.token_ids) is None or len(saved) != 1 or len(saved[0]) != cache.get_seq_length():
            raise ValueError(f"{arguments.load_cache} must hold one text, with its token ids")
        start_ids = turn.begin("")[:-1]  # the last may have merged with the text
        if arguments.system is not None and saved[0][: len(start_ids)] != start_ids:
            raise ValueError(f"{arguments.load_cache} was saved after another start than this --system gives")
        body, ending = _split_prompt(turn, text, question, saved[0])
        room = _room_for_answer(config, len(body + ending), arguments)

    prompt, loaded = body + ending, cache.get_seq_length()
    seconds, streamer = 0.0, TimedStreamer(turn.tokenizer)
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
    """Make the cache hold `ids`."""
    if ids:
        cache.prefill(model, ids)
    else:
        cache.reset()


def _generate(
    model: Any,
    cache: PagedCache,
    prompt: list[int],
    room: int,
    arguments: argparse.Namespace,
    streamer: TimedStreamer,
    meter: _RecallMeter,
) -> None:
    def start_measuring(ids: torch.Tensor, _scores: Any, **_: Any) -> torch.Tensor:
        meter.active = True  # the first token ends the prompt
        return ids.new_zeros(1, dtype=torch.bool)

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
        stopping_criteria=[start_measuring],  # a logits processor would have its signature parsed for each token
        streamer=streamer,
    )


def _summarize(model: Any, cache: PagedCache, read: int, loaded: int, seconds: float, streamer: TimedStreamer) -> None:
    stats, speed = cache.stats(), streamer.tokens_per_second()
    formats = "/".join(dict.fromkeys(cache.runner.store.caches[0].formats))
    lines = [
        f"prompt: {read} tokens, {read / seconds:.1f} tokens/s"
        + (f", after {loaded} loaded" if loaded else "")
        + (f", {stats.prompt_read_share:.1%} of the keys read" if stats.prompt_read_share < 1 else ""),
        f"decode: {len(streamer.times)} tokens" + (f", {speed:.1f} tokens/s" if speed else ""),
        f"cache: {stats.used_bytes:,} bytes in {formats}"
        + (f", and {stats.original_bytes:,} of originals" if stats.original_bytes else "")
        + (f", {stats.read_share:.1%} of the keys read" if stats.read_share < 1 else ""),
        f"back end: {back_end(model)}",
    ]
    print("\n".join(lines), file=sys.stderr)

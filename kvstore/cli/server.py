"""`kvstore serve`: loading the model, sizing its cache, and the life of the process."""

import argparse
import contextlib
import gc
import logging
import os
import shutil
import signal
import socket
import threading
from typing import Any

import torch
import transformers

from kvstore.bench.machine import available_bytes
from kvstore.cli.loading import load_config, load_model, load_tokenizer, position_limit
from kvstore.gpu.pinned import PinnedPool
from kvstore.hf import PagedCache, PrefixCache, patch
from kvstore.server.access import AccessRules
from kvstore.server.app import ApiServer
from kvstore.server.errors import log
from kvstore.server.service import ServedModel
from kvstore.server.worker import ModelWorker

_BLOCK_TOKENS = 32
_MOST_TOKENS = 2**24  # for a default: the block tables of more would cost more than a small model


def _load_processor(name: str, config: Any, tokenizer: Any) -> Any:
    """None unless the model takes images and its libraries are installed. Gives `tokenizer` its chat template."""
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    with contextlib.suppress(OSError):
        template = transformers.ProcessorMixin.get_processor_dict(name)[0].get("chat_template")
        # A processor adds the first token that its template leaves out.
        if isinstance(template, str) and tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]:
            template = (
                "{{ bos_token }}" * ("bos_token" not in template and tokenizer.bos_token not in template) + template
            )
        tokenizer.chat_template = template or tokenizer.chat_template
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
    except (ImportError, OSError, ValueError, TypeError) as error:
        log.warning("serving text alone: %s", " ".join(str(error).split())[:200])
        return None
    processor.chat_template = tokenizer.chat_template
    return processor if hasattr(processor, "image_processor") else None


def default_max_tokens(model: Any, options: dict[str, Any], host_bytes: int, prefix_bytes: int) -> int | None:
    """What fits beside the weights and the prefixes. `host_bytes` were free before the weights were loaded."""
    offload = options.get("offload")
    if (on_disk := offload not in (None, "cpu")) and not options.get("refine"):
        return None  # a cap would claim all its room on the disk at once
    one_block: dict[str, Any] = {"block_size": _BLOCK_TOKENS, "exact_tokens": 0, "compile": False}
    patch(model, **options | one_block)
    cache = PagedCache(model).prefill(model, [0])
    stats = cache.stats()
    whole = stats.used_bytes + stats.original_bytes
    # The free bytes of each memory, with a block's bytes there.
    if model.device.type == "cpu":
        memories = [(host_bytes - model.get_memory_footprint(), stats.used_bytes if on_disk else whole)]
        if on_disk:  # the cap claims its room there at once, so it takes a quarter
            memories.append((shutil.disk_usage(str(offload)).free // 3, stats.original_bytes))
    else:
        if not offload:
            on_gpu, on_host = whole, 0
        elif stats.original_bytes:
            on_gpu, on_host = stats.used_bytes, stats.original_bytes
        else:  # copies of local tokens do not grow with the length
            pools = [part.pool for part in cache.runner.store.pools.parts]
            on_gpu = sum(pool.gpu_block_bytes for pool in pools if isinstance(pool, PinnedPool))
            on_host = whole - on_gpu - sum(pool.copies.block_bytes for pool in pools if pool.copies)
        memories = [(torch.cuda.mem_get_info(model.device)[0], on_gpu), (host_bytes, on_host)]
    # A quarter is left for activations, and the prefixes count for at most half.
    blocks = min(int(max(0.75 * free - prefix_bytes, 0.25 * free)) // size for free, size in memories if size)
    if blocks < 1:
        raise MemoryError("the weights leave no memory for a cache: give --max-tokens to try anyway")
    return min(blocks * _BLOCK_TOKENS, _MOST_TOKENS)


def load_server(
    arguments: argparse.Namespace, options: dict[str, Any], rules: AccessRules, prefixes: PrefixCache
) -> ApiServer:
    """`options` are `patch`'s."""
    config, tokenizer = load_config(arguments), load_tokenizer(arguments)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"the tokenizer of {arguments.model} cannot decode a stream: it needs a tokenizer.json")
    host_bytes = available_bytes() or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    processor = _load_processor(arguments.model, config, tokenizer)
    model = load_model(config, arguments, text_only=False)
    max_tokens = arguments.max_tokens or default_max_tokens(model, options, host_bytes, arguments.max_bytes)
    patch(model, **options, max_tokens=max_tokens, prefix_cache=prefixes)
    positions = None if arguments.stream_window else position_limit(config)
    server = ApiServer(ServedModel(arguments.model, model, tokenizer, processor, positions), ModelWorker(model), rules)
    if max_tokens:
        log.info("the cache holds %s tokens", f"{max_tokens:,}")
    return server


def serve(arguments: argparse.Namespace, options: dict[str, Any], rules: AccessRules, listener: socket.socket) -> None:
    """Answer requests until Ctrl-C or SIGTERM."""
    directory = arguments.prefix_cache_dir
    prefixes = PrefixCache(arguments.max_bytes, directory=directory, max_disk_bytes=arguments.max_disk_bytes)
    if directory is not None and not os.access(directory, os.W_OK | os.X_OK):
        raise ValueError(f"--prefix-cache-dir is {directory!r}, but it must be a folder that can be written")
    logging.basicConfig(format="kvstore: %(message)s")
    log.setLevel(logging.INFO)
    server, signals = load_server(arguments, options, rules, prefixes), list[int]()
    gc.collect()
    gc.freeze()  # or each full collection would walk all of transformers between two tokens

    def stop(number: int, _frame: Any) -> None:
        if signals and number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        signals.append(number)
        server.stop()

    signal.signal(signal.SIGTERM, stop), signal.signal(signal.SIGINT, stop)
    (saver := threading.Thread(target=_keep_saved, args=(prefixes, server, signals), daemon=True)).start()
    host, port = listener.getsockname()[:2]
    log.info("serving http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run(listener)
    if not signals:
        raise OSError("the HTTP server has stopped")
    server.answered.set()
    saver.join()
    prefixes.flush()
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


def _keep_saved(prefixes: PrefixCache, server: ApiServer, signals: list[int]) -> None:
    """Write prefixes out after each answer, so that a crash loses few and stopping is quick."""
    warm_up = prefixes.stats()
    while server.answered.wait() and not signals:
        server.answered.clear()
        prefixes.flush()
        stats = prefixes.stats()
        reused, read = stats.hit_tokens - warm_up.hit_tokens, stats.missed_tokens - warm_up.missed_tokens
        log.info(
            f"prompt tokens so far: {reused} reused, {read} read;"
            f" {stats.used_bytes:,} bytes in memory, {stats.disk_bytes:,} on disk"
        )

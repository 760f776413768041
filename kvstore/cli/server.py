"""`kvstore serve`: transformers' server, whose model is patched and has a prefix cache."""

import argparse
import os
import signal
import socket
import sys
import threading
from functools import partial
from typing import Any

from kvstore.cli.loading import checked_device, load_config, load_model, load_tokenizer
from kvstore.engine.prefixes.cache import PrefixCache
from kvstore.hf import compat
from kvstore.hf.model.state import patch_of
from kvstore.hf.patch import patch


def serve(arguments: argparse.Namespace, options: dict[str, Any], listener: socket.socket) -> None:
    """Answer requests until Ctrl-C or SIGTERM. `options` are `patch`'s."""
    directory = arguments.prefix_cache_dir
    prefixes = PrefixCache(arguments.max_bytes, directory=directory, max_disk_bytes=arguments.max_disk_bytes)
    if directory is not None and not os.access(directory, os.W_OK | os.X_OK):
        raise ValueError(f"--prefix-cache-dir is {directory!r}, but it must be a folder that can be written")
    run_server = compat.server_around(partial(_load, arguments, options, prefixes))
    # A mistake that is found here gets one line. In the model's process it would also get a traceback.
    load_config(arguments), load_tokenizer(arguments), checked_device(arguments.device)
    host, port = listener.getsockname()[:2]
    print(f"kvstore: loading the model for http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # an orderly exit waits for the model's process
    try:
        run_server(arguments.model, listener)
    except RuntimeError as error:  # that process has failed
        raise ValueError(str(error)) from error


def _load(arguments: argparse.Namespace, options: dict[str, Any], prefixes: PrefixCache, *_: Any, **__: Any) -> Any:
    """Runs in the model's process, and gets the server's own arguments too."""
    model = patch(load_model(load_config(arguments), arguments, text_only=False), **options, prefix_cache=prefixes)
    patch_of(model).identity(0)  # reads every weight, which the first request would wait for
    generate, answered = model.generate, threading.Event()

    def generate_and_tell(*args: Any, **kwargs: Any) -> Any:
        try:
            return generate(*args, **kwargs)
        finally:
            answered.set()

    def stop(*_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        prefixes.flush()
        os._exit(0)

    model.generate = generate_and_tell
    threading.Thread(target=_keep_saved, args=(prefixes, answered), daemon=True).start()
    signal.signal(signal.SIGTERM, stop)
    return model


def _keep_saved(prefixes: PrefixCache, answered: threading.Event) -> None:
    """Write prefixes out after each answer: the server allows its model's process only seconds to stop."""
    while answered.wait():
        answered.clear()
        prefixes.flush()
        stats = prefixes.stats()
        print(
            f"kvstore: prompt tokens so far: {stats.hit_tokens} reused, {stats.missed_tokens} read;"
            f" {stats.used_bytes:,} bytes in memory, {stats.disk_bytes:,} on disk",
            file=sys.stderr,
        )

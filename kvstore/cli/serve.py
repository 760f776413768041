"""`kvstore serve`: its flags, and what can be checked before transformers is loaded."""

import argparse
import socket
from typing import Any

from .arguments import at_least
from .model_flags import add_cache_flags, add_model_flags, cache_options

HELP = "answer OpenAI-compatible requests, reading every prefix once"
_DISK_BYTES = 20 * 10**9
_LAST_PORT = 65535


def _gigabytes(text: str) -> int:
    try:
        if 0 <= (size := float(text) * 1e9) < 2**63:
            return round(size)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, makes_prompts=False)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, which only this machine reaches")
    parser.add_argument("--port", type=at_least(0), default=8000, help="default: 8000; 0 takes a free one")
    add_cache_flags(parser)
    own = parser.add_argument_group("prefix cache")
    size: dict[str, Any] = {"type": _gigabytes, "metavar": "GB"}
    own.add_argument("--prefix-cache-gb", dest="max_bytes", default="4", help="in memory (default: 4)", **size)
    own.add_argument("--prefix-cache-dir", metavar="FOLDER", help="also keep prefixes there, across restarts")
    own.add_argument("--prefix-cache-disk-gb", dest="max_disk_bytes", help="in that folder (default: 20)", **size)


def _listener(host: str, port: int) -> socket.socket:
    if port > _LAST_PORT:
        raise ValueError(f"--port is {port}, but it must be at most {_LAST_PORT}")
    if not host:  # the system would take it for every address
        raise ValueError("--host is empty")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a streamed token waits for the next
    return listener


def run(arguments: argparse.Namespace) -> int:
    options = cache_options(arguments)
    if arguments.prefix_cache_dir is None:
        if arguments.max_disk_bytes is not None:
            raise ValueError("--prefix-cache-disk-gb needs --prefix-cache-dir")
    elif arguments.max_disk_bytes is None:
        arguments.max_disk_bytes = _DISK_BYTES
    with _listener(arguments.host, arguments.port) as listener:
        from .server import serve  # transformers takes seconds to import

        serve(arguments, options, listener)
    return 0

"""`kvstore serve`: its flags, and what can be checked before transformers is loaded."""

import argparse
import os
import socket
from typing import TYPE_CHECKING, Any

from .arguments import at_least
from .model_flags import add_cache_flags, add_model_flags, cache_options

if TYPE_CHECKING:
    from ..server.access import AccessRules

HELP = "answer OpenAI-compatible requests in batches, reading every prefix once"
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
    access = parser.add_mutually_exclusive_group()
    access.add_argument("--api-key", metavar="KEY", help="that clients must send (default: $KVSTORE_API_KEY)")
    access.add_argument("--no-api-key", action="store_true", help="serve anyone who reaches --host, by any name")
    count: dict[str, Any] = {"type": at_least(1), "metavar": "N"}
    parser.add_argument("--max-body-bytes", default=4_000_000, help="besides images (default: 4000000)", **count)
    parser.add_argument("--max-queue", default=512, help="answers that may wait or run (default: 512)", **count)
    cache = add_cache_flags(parser)
    cache.add_argument("--max-tokens", help="of all running answers (default: from the free memory)", **count)
    own = parser.add_argument_group("prefix cache")
    size: dict[str, Any] = {"type": _gigabytes, "metavar": "GB"}
    own.add_argument("--prefix-cache-gb", dest="max_bytes", default="4", help="in memory (default: 4)", **size)
    own.add_argument("--prefix-cache-dir", metavar="FOLDER", help="also keep prefixes there, across restarts")
    own.add_argument("--prefix-cache-disk-gb", dest="max_disk_bytes", help="in that folder (default: 20)", **size)


def _listener(host: str, port: int) -> socket.socket:
    if port > _LAST_PORT:
        raise ValueError(f"--port is {port}, but it must be at most {_LAST_PORT}")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a streamed token waits for the next
    return listener


def access_rules(arguments: argparse.Namespace) -> "AccessRules":
    from ..server.access import AccessRules, is_loopback  # these need the extra

    key = arguments.api_key
    if key is None and not arguments.no_api_key:
        key = os.environ.get("KVSTORE_API_KEY")
    if key is not None and (not key or key != key.strip()):
        raise ValueError("the API key is empty, or has spaces around it")
    if not arguments.host:  # the system would take it for every address
        raise ValueError("--host is empty")
    if key is None and not arguments.no_api_key and not is_loopback(arguments.host):
        raise ValueError(f"other machines reach --host {arguments.host}: give --api-key, or --no-api-key")
    return AccessRules(key, arguments.no_api_key, arguments.max_body_bytes, arguments.max_queue)


def run(arguments: argparse.Namespace) -> int:
    options, rules = cache_options(arguments), access_rules(arguments)
    if arguments.prefix_cache_dir is None:
        if arguments.max_disk_bytes is not None:
            raise ValueError("--prefix-cache-disk-gb needs --prefix-cache-dir")
    elif arguments.max_disk_bytes is None:
        arguments.max_disk_bytes = _DISK_BYTES
    with _listener(arguments.host, arguments.port) as listener:
        from .server import serve  # transformers takes seconds to import

        serve(arguments, options, rules, listener)
    return 0

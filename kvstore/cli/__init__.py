"""The `kvstore` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from ..errors import CacheFullError
from . import bench, check, evaluate, generate, info, serve

_COMMANDS = {"generate": generate, "serve": serve, "eval": evaluate, "bench": bench, "info": info, "check": check}
_EXPECTED = (OSError, ValueError, ImportError, MemoryError, CacheFullError)
_INTERRUPTED = 130  # as a shell reports SIGINT


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvstore", description="A paged, quantized, retrieval-sparse KV cache.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        own = commands.add_parser(name, help=module.HELP)
        own.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(own)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = make_parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        print("\nkvstore: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except _EXPECTED as error:
        named = isinstance(error, OSError) and error.filename and error.strerror
        message = f"{error.filename}: {error.strerror}" if named and isinstance(error, OSError) else str(error)
        print(f"kvstore: error: {' '.join(message.split())}", file=sys.stderr)
        return 1

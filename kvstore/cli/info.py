"""`kvstore info`."""

import argparse
import sys

from ..native.backends import info, load_cuda

HELP = "show the version and the back ends"


def run(_: argparse.Namespace) -> int:
    for name, value in info().items():
        print(f"{name}: {', '.join(value) if isinstance(value, list | tuple) else value}")
    if (why := load_cuda()) is not None:
        print(why, file=sys.stderr)
    return 0

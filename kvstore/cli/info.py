"""`kvstore info`."""

import argparse

from ..native.backends import info

HELP = "show the version and the back ends"


def run(_: argparse.Namespace) -> int:
    for name, value in info().items():
        print(f"{name}: {', '.join(value) if isinstance(value, list | tuple) else value}")
    return 0

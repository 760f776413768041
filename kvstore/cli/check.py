"""`kvstore check`."""

import argparse

import torch

from ..native import backends
from ..native.selfcheck import HOST, checks, failures

HELP = "test the kernels on the CPU and on each GPU"


def run(_: argparse.Namespace) -> int:
    """Check the CPU and every GPU, print the outcome for each, and return an exit status."""
    status = 0
    for device in [HOST, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]:
        if device != HOST and (obstacle := backends.obstacle(device)):
            print(f"{device}: not checked, as {obstacle}")
            continue
        try:
            wrong = list(failures(device))
        except RuntimeError as error:  # a kernel could not start
            wrong = [str(error)]
        print(f"{device}: {'FAILED' if wrong else f'all {len(checks(False))} checks passed'}")
        for failure in wrong:
            print(f"  {failure}")
        status |= bool(wrong)
    return status

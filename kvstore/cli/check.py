"""`kvstore check`."""

import argparse

import torch

from ..native import backends
from ..native.selfcheck import HOST, checks, fault_of

HELP = "test the kernels on the CPU and on each GPU"


def _passes(device: torch.device) -> bool:
    """Each check is named before it starts, so that a slow or stuck one shows."""
    named, failed = checks(short=False, gpu=device != HOST), []
    for number, (name, check) in enumerate(named.items(), 1):
        print(f"{device}: {number}/{len(named)} {name} ...", end=" ", flush=True)
        fault = fault_of(check, device)
        print(f"FAILED: {fault}" if fault else "ok", flush=True)
        failed += [name] * bool(fault)
    print(f"{device}: FAILED ({'; '.join(failed)})" if failed else f"{device}: all {len(named)} checks passed")
    return not failed


def run(_: argparse.Namespace) -> int:
    """Check the CPU and every GPU, print the outcome for each, and return an exit status."""
    status = 0
    for device in [HOST, *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]:
        if device != HOST and (obstacle := backends.obstacle(device)):
            print(f"{device}: not checked, as {obstacle}")
        else:
            status |= not _passes(device)
    return status

"""Ranks in real processes on the loopback interface, started once and given one function after another."""

import contextlib
import io
import multiprocessing.connection
import os
import runpy
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

TIMEOUT_S = 120
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def _serve(rank, count, rendezvous, backend, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = timedelta(seconds=TIMEOUT_S)
    dist.init_process_group(backend, f"file://{rendezvous}", timeout, world_size=count, rank=rank)
    groups = {size: dist.new_group(range(count - size, count), timeout) for size in range(1, count)}
    while True:
        function, size, args = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((None, function(groups.get(size), *args)))
        except BaseException:
            pipe.send((f"on rank {rank}:\n{traceback.format_exc()}", None))


def example_output(_, name, function, *args):
    """What a function of an example prints on this rank."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))[function](*args)
    return printed.getvalue()


class Processes:
    def __init__(self, count, directory, backend="gloo"):
        self.count, self.directory, self.backend = count, directory, backend
        self.processes, self.pipes, self.starts = [], [], 0

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self.starts += 1
        for rank in range(self.count):
            here, there = context.Pipe()
            arguments = rank, self.count, self.directory / f"rendezvous{self.starts}", self.backend, there
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(here)
            there.close()

    def run(self, function, *args, ranks=None):
        """Return `function(group, *args)` from each of the last `ranks` processes; None from one that died."""
        if not self.processes:
            self._start()
        pipes = self.pipes[-(ranks or self.count) :]
        for pipe in pipes:
            pipe.send((function, len(pipes), args))
        results = dict.fromkeys(pipes)
        while pipes:
            ready = multiprocessing.connection.wait(pipes, 2 * TIMEOUT_S)
            failure = None if ready else "a rank hangs"
            for pipe in ready:
                pipes.remove(pipe)
                try:
                    error, results[pipe] = pipe.recv()
                    failure = failure or error
                except EOFError:
                    failure = failure or (None if getattr(function, "kills", False) else "a rank died")
            if failure:
                self.stop()  # the others may be waiting for that rank
                pytest.fail(failure, pytrace=False)
        return list(results.values())

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

"""Time kvstore beside its peers and the machine's limits, and print each target beside its figure."""

import argparse
import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import (
    dense,
    disk,
    engine,
    first_token,
    footprint,
    growth,
    indexers,
    interfaces,
    model_peers,
    model_suites,
    overhead,
    plot,
    refine,
    servers,
    shapes,
    users,
    variants,
)
from benchmarks.peers import ggml, vllm
from benchmarks.suite import Suite
from kvstore.bench import machine
from kvstore.bench.timing import Timing

SUITES = {
    run.__name__: run
    for run in (
        dense.decode,
        dense.formats,
        dense.pairs,
        dense.prefill,
        shapes.shapes,
        interfaces.interfaces,
        interfaces.model_interfaces,
        overhead.overhead,
        overhead.threads,
        variants.options,
        variants.windows,
        variants.latent,
        variants.sparse,
        variants.million,
        footprint.memory,
        disk.disk,
        refine.refine,
        growth.growth,
        engine.scheduler_step,
        engine.token_overhead,
        engine.sampled_batch,
        engine.prefix_hit,
        model_suites.generate,
        model_suites.model_decode,
        model_suites.model_prefill,
        model_suites.bf16_prefill,
        model_suites.batch,
        model_suites.beams,
        model_suites.load,
        model_suites.stream,
        indexers.indexers,
        model_peers.llama_cpp,
        model_peers.quantized_cache,
        first_token.first_token,
        servers.prefixes,
        servers.agent,
        users.users,
        users.large_requests,
    )
}
# Suites whose cases take minutes each, with their plots. Under --match they keep the saved timings of the other cases.
IN_PIECES = {"first_token": first_token.save_plot}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<17}{run.__doc__}" for name, run in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: all of them")
    parser.add_argument("--threads", type=int, default=2, help="the targets are stated for 2, the default")
    parser.add_argument("--match", default="", metavar="REGEX", help="time only the cases whose name matches")
    parser.add_argument("--rounds", type=int, help="timed rounds; default: each suite's own")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"), help="for JSON and plots")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    return arguments


def saved_timings(path: Path, setup: dict[str, Any]) -> list[Timing]:
    if not path.exists():
        return []
    record = json.loads(path.read_text())
    if differing := [key for key in ("cpu", "cpu_isa", "threads") if record["machine"][key] != setup[key]]:
        raise SystemExit(f"{path} has timings with another {differing[0]}: remove it, or choose another --out")
    return [Timing(**timing) for timing in record["timings"]]


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    os.environ["OMP_NUM_THREADS"] = str(arguments.threads)  # for the servers, which are processes of their own
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.out.mkdir(parents=True, exist_ok=True)
    versions = {"transformers": transformers.__version__, "ggml": ggml.version(), "vllm": vllm.version()}
    setup = machine.description() | versions
    print(", ".join(f"{key}: {value}" for key, value in setup.items()))

    results = []
    for name in arguments.suites or SUITES:
        suite, about = Suite(name, arguments.match, arguments.rounds), SUITES[name].__doc__
        print(f"\n{name}: {about}", flush=True)
        path = arguments.out / f"{name}.json"
        if name in IN_PIECES and arguments.match:
            suite.timings = saved_timings(path, setup)
        torch.manual_seed(0)
        start = time.perf_counter()
        with torch.no_grad():
            SUITES[name](suite)
        print(f"  took {time.perf_counter() - start:.0f} s")
        results += [target.met for target in suite.targets]
        record = {"about": about, "machine": setup, **dataclasses.asdict(suite)}
        path.write_text(json.dumps(record, indent=1) + "\n")
        if 0 < len(suite.timings) <= plot.MOST_BARS:
            hardware = f"{setup['cpu']}, {setup['cpu_isa']}, {arguments.threads} threads"
            IN_PIECES.get(name, plot.save)(suite, f"{about}\n{hardware}", path.with_suffix(".png"))
    print(f"\n{results.count(True)} targets met, {results.count(False)} missed, {results.count(None)} not run.")
    print(f"JSON and plots are in {arguments.out}")


if __name__ == "__main__":
    main()

"""Time kvstore's kernels beside their peers and the machine's limits, and print each target beside its figure."""

import argparse
import dataclasses
import json
from pathlib import Path

import torch

from benchmarks import dense, disk, footprint, machine, peers, plot, variants
from benchmarks.suite import Suite

SUITES = {
    run.__name__: run
    for run in (
        dense.decode,
        dense.formats,
        dense.pairs,
        dense.prefill,
        dense.shapes,
        dense.overhead,
        variants.options,
        variants.windows,
        variants.latent,
        variants.sparse,
        variants.million,
        footprint.memory,
        disk.disk,
    )
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<10}{run.__doc__}" for name, run in SUITES.items()),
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


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    arguments.out.mkdir(parents=True, exist_ok=True)
    setup = machine.description() | {"ggml": peers.ggml_version()}
    print(", ".join(f"{key}: {value}" for key, value in setup.items()))
    if setup["ggml"] is None:
        print("ggml-python is not installed, so its cases are left out; `make bench` builds it for this machine.")

    results = []
    for name in arguments.suites or SUITES:
        suite, about = Suite(name, arguments.match, arguments.rounds), SUITES[name].__doc__
        print(f"\n{name}: {about}", flush=True)
        SUITES[name](suite)
        results += [target.met for target in suite.targets]
        record = {"about": about, "machine": setup, **dataclasses.asdict(suite)}
        (arguments.out / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        if suite.timings:
            hardware = f"{setup['cpu']}, {setup['cpu_isa']}, {arguments.threads} threads"
            plot.save(suite, f"{about}\n{hardware}", arguments.out / f"{name}.png")
    print(f"\n{results.count(True)} targets met, {results.count(False)} missed, {results.count(None)} not run.")
    print(f"JSON and plots are in {arguments.out}")


if __name__ == "__main__":
    main()

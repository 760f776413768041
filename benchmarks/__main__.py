"""Time kvstore beside its peers and the machine's limits, and print each target beside its figure."""

import argparse
import dataclasses
import json
import time
from pathlib import Path

import torch
import transformers

from benchmarks import dense, disk, footprint, growth, model_peers, model_suites, overhead, plot, shapes, variants
from benchmarks.peers import ggml, vllm
from benchmarks.suite import Suite
from kvstore.bench import machine

SUITES = {
    run.__name__: run
    for run in (
        dense.decode,
        dense.formats,
        dense.pairs,
        dense.prefill,
        shapes.shapes,
        overhead.overhead,
        overhead.threads,
        variants.options,
        variants.windows,
        variants.latent,
        variants.sparse,
        variants.million,
        footprint.memory,
        disk.disk,
        growth.growth,
        model_suites.generate,
        model_suites.model_decode,
        model_suites.model_prefill,
        model_suites.batch,
        model_suites.beams,
        model_suites.load,
        model_suites.stream,
        model_peers.llama_cpp,
        model_peers.quantized_cache,
    )
}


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


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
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
        torch.manual_seed(0)
        start = time.perf_counter()
        with torch.no_grad():
            SUITES[name](suite)
        print(f"  took {time.perf_counter() - start:.0f} s")
        results += [target.met for target in suite.targets]
        record = {"about": about, "machine": setup, **dataclasses.asdict(suite)}
        (arguments.out / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
        if 0 < len(suite.timings) <= plot.MOST_BARS:
            hardware = f"{setup['cpu']}, {setup['cpu_isa']}, {arguments.threads} threads"
            plot.save(suite, f"{about}\n{hardware}", arguments.out / f"{name}.png")
    print(f"\n{results.count(True)} targets met, {results.count(False)} missed, {results.count(None)} not run.")
    print(f"JSON and plots are in {arguments.out}")


if __name__ == "__main__":
    main()

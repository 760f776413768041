"""The CUDA kernels beside SDPA, FlashInfer and a device copy, and a whole model: `python -m benchmarks.gpu`."""

import argparse
import json
import math
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch

import kvstore
from benchmarks import gpu_model
from benchmarks.gpu_cases import PEERS, Workload
from benchmarks.suite import Suite

FORMATS = ("bf16", "f16", "q8_0", "q5_1", "q4_0", "rot4", "rot3", "rot2")
LEAST_GAINS = {"q8_0": 1.7, "q4_0": 2.8, "rot4": 2.4}


def least(times: list[float]) -> float:
    return min((ms for ms in times if not math.isnan(ms)), default=math.nan)


def decode(work: Workload) -> None:
    copy, sdpa = work.copy(), least([work.sdpa(name, folded) for name in PEERS for folded in (False, True)])
    flashinfer, _ = (work.flashinfer(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
    ours = {kv_dtype: work.ours(kv_dtype) for kv_dtype in FORMATS}
    work.ours("rot4", exact_tokens=128)
    if work.batch == 8:
        work.suite.at_least("bf16's share of copy bandwidth", copy / ours["bf16"], 0.92)
        work.suite.at_least("bf16's speed over the fastest SDPA", sdpa / ours["bf16"], 1)
        work.suite.at_least("bf16's speed over FlashInfer", flashinfer / ours["bf16"], 1)
        for name, gain in LEAST_GAINS.items():
            work.suite.at_least(f"{name}'s speed over bf16", ours["bf16"] / ours[name], gain)


def sparse(work: Workload) -> None:
    speed = work.ours("bf16") / work.ours("bf16", sparse=kvstore.Sparse(min(4096, work.length // 2), dense_layers=0))
    work.suite.at_least("sparse decode's speed over dense", speed, 5)


def prefill(work: Workload) -> None:
    sdpa = least([work.sdpa(name) for name in PEERS])
    ours = {kv_dtype: work.ours(kv_dtype) for kv_dtype in ("bf16", "q8_0", "rot4")}
    work.ours("bf16", window=work.length)  # any option brings our own kernel
    work.suite.at_most("bf16 prefill's time over the fastest SDPA", ours["bf16"] / sdpa, 1.1)


def latent(work: Workload) -> None:
    work.copy()
    for kv_dtype in ("bf16", "q8_0"):
        work.ours(kv_dtype)


# Each one's batch, length and queries, and for a latent cache its heads.
KERNELS: list[tuple[Callable[[Workload], None], tuple[int, ...]]] = [
    (decode, (8, 32_768, 1)),
    (sparse, (8, 131_072, 1)),
    (sparse, (1, 131_072, 1)),
    (prefill, (1, 4096, 4096)),
    (prefill, (1, 32_768, 32_768)),
    (decode, (1, 32_768, 1)),
    (decode, (64, 4096, 1)),
    (latent, (32, 8192, 1, 16)),
    (latent, (32, 8192, 1, 128)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["kernels", "model"], help="kernels, model, or both (the default)")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/gpu.json"))
    options = parser.parse_args()
    if unknown := {*options.parts} - {"kernels", "model"}:
        parser.error(f"there is no part {unknown.pop()!r}")
    if not (torch.cuda.is_available() and kvstore.info()["cuda"]):
        raise SystemExit("this benchmark needs a GPU, and kvstore built with nvcc")
    print(machine := {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__})
    options.out.parent.mkdir(parents=True, exist_ok=True)
    suites: list[Suite] = []
    failed = []

    def run(name: str, measure: Callable[[Suite], None]) -> None:
        """One that fails or is cut off costs none of the others."""
        print(name, flush=True)
        suites.append(Suite(name))
        try:
            measure(suites[-1])
        except Exception:
            traceback.print_exc()
            failed.append(name)
        options.out.write_text(json.dumps({**machine, "suites": [asdict(suite) for suite in suites]}, indent=1))

    for kind, shape in KERNELS if "kernels" in options.parts else ():
        name = f"{kind.__name__}: batch {shape[0]}, {shape[1]} tokens" + "".join(f", {n} heads" for n in shape[3:])
        run(name, lambda suite, kind=kind, shape=shape: kind(Workload(suite, *shape)))
    if "model" in options.parts:
        run("model: Llama 8B's shape", gpu_model.measure)
    if failed:
        raise SystemExit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()

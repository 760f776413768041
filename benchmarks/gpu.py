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
# On an H100, by batch: the microseconds of a decode kernel written for this one shape, with no option or check.
SINGLE_SHAPE_US = {
    1: {"bf16": 49, "q8_0": 31, "q4_0": 21, "rot4": 23},
    8: {"bf16": 350, "q8_0": 193, "q4_0": 108, "rot4": 114},
    64: {"bf16": 349, "q8_0": 192, "q4_0": 107, "rot4": 116},
}
BUDGET = 4096


def least(times: list[float]) -> float:
    return min((ms for ms in times if not math.isnan(ms)), default=math.nan)


def h100_us(ms: float) -> float:
    """NaN on other cards, for which a time in microseconds is no target."""
    return 1000 * ms if torch.cuda.is_available() and "H100" in torch.cuda.get_device_name() else math.nan


def decode(work: Workload) -> None:
    copy, sdpa = work.copy(), least([work.sdpa(name, folded) for name in PEERS for folded in (False, True)])
    flashinfer, fp8 = (work.flashinfer(dtype) for dtype in (torch.bfloat16, torch.float8_e4m3fn))
    ours = {kv_dtype: work.ours(kv_dtype) for kv_dtype in FORMATS}
    work.ours("rot4", exact_tokens=128)
    for name, us in SINGLE_SHAPE_US[work.batch].items():
        work.suite.at_most(f"{name}'s time over the single-shape kernel's", h100_us(ours[name]) / us, 1.1)
    if work.batch > 1:
        work.suite.at_least("rot4's speed over FlashInfer's fp8", fp8 / ours["rot4"], 1.8)
    if work.batch == 8:
        work.suite.at_least("bf16's share of copy bandwidth", copy / ours["bf16"], 0.92)
        work.suite.at_least("bf16's speed over the fastest SDPA", sdpa / ours["bf16"], 1)
        work.suite.at_least("bf16's speed over FlashInfer", flashinfer / ours["bf16"], 1)
        for name, gain in LEAST_GAINS.items():
            work.suite.at_least(f"{name}'s speed over bf16", ours["bf16"] / ours[name], gain)


def refined(work: Workload) -> None:
    work.plant_heavy_keys()
    cudnn = least([work.sdpa("cuDNN", folded) for folded in (False, True)])
    work.ours("rot4")
    work.ours("rot4", refine=True)
    pinned = work.ours("rot4", refine=True, offload="cpu")
    for exact_tokens in (32, 16):  # they cross the bus in every call
        work.ours("rot4", refine=True, offload="cpu", exact_tokens=exact_tokens)
    if work.batch == 8:
        work.suite.at_least("refined rot4's speed over cuDNN, with pinned originals", cudnn / pinned, 2)


def sparse(work: Workload) -> None:
    """Also the reading alone, over lists of the caller's, and the whole from pinned host memory."""
    settings = kvstore.Sparse(min(BUDGET, work.length // 2), dense_layers=0)
    speed = work.ours("bf16") / work.ours("bf16", sparse=settings)
    work.suite.at_least("sparse decode's speed over dense", speed, 3 if work.batch == 1 else 4)
    draws = torch.rand(work.batch, work.kv_heads, work.length, device=work.device)
    work.ours("bf16", call={"visible": draws.topk(settings.budget).indices.sort().values.int()})
    if work.batch == 1:
        work.ours("bf16", sparse=settings, offload="cpu")


def few_queries(work: Workload) -> None:
    work.suite.at_most("microseconds for a few queries after a long cache", h100_us(work.ours("bf16")), 400)
    work.ours("rot4")


def mixed(work: Workload) -> None:
    """The last sequence has a chunk of a prompt, and the others decode."""
    decodes, chunk = [1] * (work.batch - 1), [work.queries]
    parts = work.ours("bf16", decodes) + work.ours("bf16", chunk)
    work.suite.at_most("a mixed step's time over its parts'", work.ours("bf16", decodes + chunk) / parts, 1.15)


def prefill_options(work: Workload) -> None:
    """A prompt that is plain, in a window, under `prefill_mass`, and with an option that needs our own kernel."""
    work.ours("bf16")
    work.ours("bf16", call={"window": work.length // 4})
    work.ours("bf16", sparse=kvstore.Sparse(dense_layers=0, prefill_mass=0.25))
    work.ours("bf16", call={"softcap": 50.0})


def ragged(work: Workload) -> None:
    """Many short prompts, beside one alone."""
    work.ours("bf16")
    work.ours("bf16", [work.queries])


def prefill(work: Workload) -> None:
    sdpa = least([work.sdpa(name) for name in PEERS])
    ours = {kv_dtype: work.ours(kv_dtype) for kv_dtype in ("bf16", "q8_0", "rot4")}
    work.suite.at_most("bf16 prefill's time over the fastest SDPA", ours["bf16"] / sdpa, 1.1)


def latent(work: Workload) -> None:
    work.copy()
    for kv_dtype in ("bf16", "q8_0"):
        work.ours(kv_dtype)


# Each one's batch, length and queries, and for a latent cache its heads.
KERNELS: list[tuple[Callable[[Workload], None], tuple[int, ...]]] = [
    (decode, (8, 32_768, 1)),
    (refined, (8, 32_768, 1)),
    (sparse, (8, 131_072, 1)),
    (sparse, (1, 131_072, 1)),
    (few_queries, (1, 32_768, 100)),
    (mixed, (32, 8192, 512)),
    (prefill_options, (1, 16_384, 16_384)),
    (ragged, (64, 200, 200)),
    (prefill, (1, 4096, 4096)),
    (prefill, (1, 32_768, 32_768)),
    (decode, (1, 32_768, 1)),
    (refined, (1, 32_768, 1)),
    (decode, (64, 4096, 1)),
    (sparse, (1, 1_048_576, 1)),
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

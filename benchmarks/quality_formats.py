"""What each storage format costs a real model in accuracy, with `patch`'s default of exact tokens."""

import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import kvstore
from benchmarks import plot
from benchmarks.peers import llama_cpp
from benchmarks.quality import load, make_parser, save, text
from benchmarks.suite import AbsentError, Suite
from kvstore.blocks.pool import Pool
from kvstore.evaluation.measure import Measurement, measure
from kvstore.evaluation.scores import compare
from kvstore.evaluation.trial import Trial

SETTINGS = ["bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "rot4", "rot3", "rot2", "q8_0/rot4", "rot4/rot2"]
MOST_KL = {"q8_0/rot4": 0.005, "rot4": 0.004, "rot3": 0.02, "rot4/rot2": 0.025}
IN_BYTES = ["q4_0", "rot4", "rot3", "rot2"]  # their 8-bit arithmetic is compared with float32
BLOCK_TOKENS = 32  # the document. All later tokens are scored.


def patched(model: Any, setting: str, **options: Any) -> Any:
    keys, _, values = setting.partition("/")
    return kvstore.patch(model, kv_dtype=(keys, values or keys), **options)


def bytes_a_token(model: Any, setting: str) -> int:
    """Without the exact copies, which do not grow with the sequence."""
    cache = kvstore.hf.PagedCache(patched(model, setting, exact_tokens=0)).prefill(model, [0] * BLOCK_TOKENS)
    return cache.stats().used_bytes // BLOCK_TOKENS


def measure_precisely(model: Any, trial: Trial) -> Measurement:
    attend = Pool.attend
    with mock.patch.object(Pool, "attend", lambda *given: attend(*given[:-1], {**given[-1], "precise": True})):
        return measure(model, trial)


def llama_cpp_kl(model: Any, tokenizer: Any, tokens: int) -> float:
    llama_cpp.require()
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp.convert(kvstore.unpatch(model), tokenizer, path := Path(folder, "model.gguf"))
        return llama_cpp.cache_kl(path, tokenizer.decode(text(tokenizer, 3 * tokens)), tokens, "q4_0")


def main() -> None:
    parser = make_parser(__doc__, tokens=4096)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=SETTINGS)
    options = parser.parse_args()
    model, tokenizer, tokens = load(options)
    ids = text(tokenizer, tokens).tolist()
    trial = Trial(ids[:BLOCK_TOKENS], ids[BLOCK_TOKENS:])
    suite, exact = Suite("quality_formats"), measure(kvstore.patch(model), trial)
    print(f"{options.model} in float32, {len(ids)} tokens, against an f32 cache: {compare(exact, exact)}")
    rows: dict[str, dict[str, float]] = {}
    for name in options.only:
        scores = compare(measure(patched(model, name), trial), exact)
        late = statistics.fmean(scores.kl_by_token[len(ids) // 2 - BLOCK_TOKENS :])
        rows[name] = row = {"kl": scores.kl, "second_half_kl": late, "bytes": bytes_a_token(model, name)}
        print(f"  {name:<10} {scores}  second half {late:.5f}  {row['bytes']} bytes a token", flush=True)
        if name in MOST_KL:
            suite.at_most(f"{name}: KL", scores.kl, MOST_KL[name])
        if name in IN_BYTES:
            row["precise_kl"] = compare(measure_precisely(patched(model, name), trial), exact).kl
            suite.at_most(f"{name}: KL over that of float32 arithmetic", scores.kl / row["precise_kl"], 1.05)
    save(options, suite.name, {"tokens": len(ids), "settings": rows})
    plot.save_kl(sorted(options.out.glob(f"{suite.name}_*.json")), options.out / f"{suite.name}.png")
    try:
        theirs = llama_cpp_kl(model, tokenizer, len(ids))
        print(f"  llama.cpp {llama_cpp.version()}, q4_0 against its f16 cache: second half {theirs:.5f}")
    except AbsentError as error:
        suite.note_absent("llama.cpp", error)


if __name__ == "__main__":
    main()

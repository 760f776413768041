"""What each storage format costs a real model in accuracy."""

import json
from pathlib import Path
from typing import Any

import torch

import kvstore
from benchmarks.quality import Scores, arguments, load, text
from benchmarks.suite import Suite
from kvstore.hf import PagedCache

SETTINGS = [
    *("bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "rot4"),
    *(("q8_0", values) for values in ("q5_1", "q4_0", "rot4")),
    ("rot4", "q8_0"),
]


def run(model: Any, ids: torch.Tensor, kv_dtype: str | tuple[str, str]) -> tuple[torch.Tensor, int]:
    """Return the last hidden states and the cache's bytes. Every query reads stored values, its own token's too."""
    cache = PagedCache(kvstore.patch(model, kv_dtype=kv_dtype))
    return model.get_decoder()(input_ids=ids[None], cache=cache).last_hidden_state[0], cache.stats().used_bytes


@torch.no_grad()
def main() -> None:
    options = arguments(__doc__, tokens=4096)
    model, tokenizer = load(options.model)
    ids = text(tokenizer, min(options.tokens, model.config.max_position_embeddings))
    exact, _ = run(model, ids, "f32")
    print(f"{options.model} in float32, {len(ids)} tokens, against an f32 cache")
    rows: dict[str, dict[str, float]] = {}
    for setting in SETTINGS:
        name = setting if isinstance(setting, str) else "/".join(setting)
        hidden, used_bytes = run(model, ids, setting)
        scores = Scores.of(model, hidden, exact, ids)
        rows[name] = scores._asdict() | {"bytes_per_token": used_bytes / len(ids)}
        print(f"  {name:<10} {scores}  {used_bytes / len(ids):.0f} bytes a token", flush=True)

    suite = Suite("quality_formats")
    suite.at_most("KL with q8_0 keys and rot4 values", rows["q8_0/rot4"]["kl"], 0.005)
    suite.at_most("rot4's KL over q4_0's", rows["rot4"]["kl"] / rows["q4_0"]["kl"], 1.0)
    suite.at_most("rot4's rise in perplexity, %", rows["rot4"]["perplexity_rise_percent"], 1.0)
    record = {"model": options.model, "tokens": len(ids), "settings": rows}
    (options.out / f"quality_formats_{Path(options.model).name}.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()

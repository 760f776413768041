"""What each storage format costs a real model in accuracy."""

from dataclasses import asdict

import kvstore
from benchmarks.quality import load, make_parser, save, text
from benchmarks.suite import Suite
from kvstore.evaluation.measure import measure
from kvstore.evaluation.scores import compare
from kvstore.evaluation.trial import Trial

SETTINGS = [
    *("bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "rot4"),
    *(("q8_0", values) for values in ("q5_1", "q4_0", "rot4")),
    ("rot4", "q8_0"),
]
DOCUMENT_TOKENS = 32  # one whole block, whose bytes give those of a token. All later tokens are scored.


def main() -> None:
    options = make_parser(__doc__, tokens=4096).parse_args()
    model, tokenizer, tokens = load(options)
    ids = text(tokenizer, tokens).tolist()
    trial = Trial(ids[:DOCUMENT_TOKENS], ids[DOCUMENT_TOKENS:])
    exact = measure(kvstore.patch(model), trial)
    print(f"{options.model} in float32, {len(ids)} tokens, against an f32 cache")
    print(f"  {'f32':<10} {compare(exact, exact)}")
    rows = {}
    for setting in SETTINGS:
        name = setting if isinstance(setting, str) else "/".join(setting)
        rows[name] = scores = compare(measure(kvstore.patch(model, kv_dtype=setting), trial), exact)
        print(f"  {name:<10} {scores}  {scores.used_bytes / DOCUMENT_TOKENS:.0f} bytes a token", flush=True)

    suite = Suite("quality_formats")
    suite.at_most("KL with q8_0 keys and rot4 values", rows["q8_0/rot4"].kl, 0.005)
    suite.at_most("rot4's KL over q4_0's", rows["rot4"].kl / rows["q4_0"].kl, 1.0)
    suite.at_most("rot4's rise in perplexity, %", rows["rot4"].perplexity_rise_percent, 1.0)
    save(options, suite.name, {"tokens": len(ids), "settings": {name: asdict(row) for name, row in rows.items()}})


if __name__ == "__main__":
    main()

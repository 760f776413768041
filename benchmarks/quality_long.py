"""What sparsity and small formats cost a real model over a long context, against dense attention on an exact cache."""

from dataclasses import asdict

import kvstore
from benchmarks.quality import load, make_parser, save
from benchmarks.suite import Suite
from kvstore.evaluation.chat import ChatTurn
from kvstore.evaluation.measure import measure
from kvstore.evaluation.plot import save_plot
from kvstore.evaluation.scores import compare
from kvstore.evaluation.trial import language_reference, make_trial

MODEL = "ibm-granite/granite-4.0-350m"
SETTINGS = {
    "prefill": {"sparse": kvstore.Sparse(1.0, prefill_mass=0.95)},
    "decode-bf16": {"sparse": kvstore.Sparse(1 / 16, compensate=False), "kv_dtype": "bf16"},
    "decode-rot4": {"sparse": kvstore.Sparse(1 / 16, compensate=False), "kv_dtype": "rot4"},
    **{name: {"kv_dtype": name} for name in ("q8_0", "q4_0", "rot4", "rot3", "rot2")},
    "q8_0-rot4": {"kv_dtype": ("q8_0", "rot4")},
    "rot4-rot2": {"kv_dtype": ("rot4", "rot2")},
}


def main() -> None:
    parser = make_parser(__doc__, tokens=32_768, model=MODEL)
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="dense always runs")
    options = parser.parse_args()
    model, tokenizer, tokens = load(options, "auto")
    trial = make_trial(ChatTurn.of(tokenizer), language_reference(), tokens)
    title = f"{options.model} in {model.dtype}, {trial.tokens:,} tokens, {len(trial.questions)} facts"
    print(title, flush=True)

    suite, scores, dense = Suite("quality_long"), {}, measure(kvstore.patch(model), trial)
    for name in ("dense", *options.only):
        run = dense if name == "dense" else measure(kvstore.patch(model, **SETTINGS[name]), trial)
        scores[name] = own = compare(run, dense)
        print(
            f"  {name:<12}{own}\n  {'':<12}prompt {own.prompt_seconds:.1f} s, {own.prompt_read_share:.1%} of the keys;"
            f" decode {own.decode_tokens_per_second:.1f} tokens/s, {own.decode_read_share:.1%} of the keys",
            flush=True,
        )
        # Each setting takes minutes, so what is known is saved at once.
        settings = {setting: asdict(row) for setting, row in scores.items()}
        path = save(options, suite.name, {"tokens": trial.tokens, "depths": trial.depths, "settings": settings})
        save_plot(trial, scores, title, path.with_suffix(".png"))

    if "prefill" in scores:
        suite.at_most("prefill: KL", scores["prefill"].kl, 0.01)
    for name in options.only:
        fewer = scores["dense"].facts_found - scores[name].facts_found
        if "sparse" in SETTINGS[name]:
            suite.at_most(f"{name}: fewer facts than dense", fewer, 2)
        elif name == "rot4":
            suite.at_most(f"{name}: facts more or fewer than with an exact cache", abs(fewer), 1)


if __name__ == "__main__":
    main()

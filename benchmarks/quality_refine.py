"""What `refine` and `compensate` give back, over several seeds of hidden facts.

Each document and question is read once, exactly. So they are under `refine` and `sparse`, but that flatters plain
`q8_0` and `rot4`. The document is read in the model's dtype, and the rest in float32: the rounding of bf16 activations
would hide the differences.
"""

import copy
from dataclasses import replace
from statistics import mean

import torch

import kvstore
from benchmarks.documents import followed_by, keys_after, read_document, stored_anew
from benchmarks.quality import load, make_parser, save
from benchmarks.quality_long import MODEL
from benchmarks.suite import Suite
from kvstore.evaluation.measure import answer_logits, measure_after
from kvstore.evaluation.scores import Scores, compare

SETTINGS = {
    "refined-rot4": {"kv_dtype": "rot4", "refine": True},
    "refined-rot4-rot2": {"kv_dtype": ("rot4", "rot2"), "refine": True},
    "q8_0": {"kv_dtype": "q8_0"},
    "rot4": {"kv_dtype": "rot4"},
    "sparse": {"sparse": kvstore.Sparse(1 / 16, compensate=False)},
    "compensated": {"sparse": kvstore.Sparse(1 / 16)},
}
MOST_KL = {"refined-rot4": (0.0005, 0.002), "refined-rot4-rot2": (0.002, 0.01)}  # on the text, and on the answers


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__, tokens=16_384, model=MODEL)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=SETTINGS, default=list(SETTINGS), help="exact always runs")
    options = parser.parse_args()
    reader, tokenizer, tokens = load(options, "auto")
    model = copy.deepcopy(reader).float()
    scores: dict[str, list[Scores]] = {name: [] for name in ("exact", *options.only)}
    for seed in options.seeds:
        trial, document = read_document(reader, tokenizer, tokens, seed, options.out)
        runs, asked = {}, []
        for name, found in scores.items():
            cache = stored_anew(kvstore.patch(model, **SETTINGS.get(name, {})), trial, document)
            asked = asked or [(each, keys_after(model, cache, each.prompt)) for each in trial.questions]
            answers = [answer_logits(model, followed_by(cache, each.prompt, keys), each) for each, keys in asked]
            text = measure_after(model, replace(trial, questions=[]), cache, timed_steps=1, progress=False)
            runs[name] = replace(text, trial=trial, answer_logits=answers)
            found.append(own := compare(runs[name], runs["exact"]))
            print(f"  seed {seed}  {name:<20}KL {own.kl:.5f}, {own.answer_kl:.5f}  facts {own.marks}", flush=True)

    totals = {
        name: {
            "kl": mean(own.kl for own in found),
            "answer_kl": mean(own.answer_kl for own in found),
            "facts": sum(own.facts_found for own in found),
        }
        for name, found in scores.items()
    }
    save(options, f"quality_refine_{tokens}", {"seeds": options.seeds, "settings": totals})
    suite, facts = Suite("quality_refine"), totals["exact"]["facts"]
    for name, own in totals.items():
        print(
            f"  {name:<20}KL {own['kl']:.5f} on the text, {own['answer_kl']:.5f} on the answers; {own['facts']} facts"
        )
        if name in MOST_KL:
            suite.at_most(f"{name}: KL on the text", own["kl"], MOST_KL[name][0])
            suite.at_most(f"{name}: KL on the answers", own["answer_kl"], MOST_KL[name][1])
            suite.at_most(f"{name}: facts more or fewer than with an exact cache", abs(own["facts"] - facts), 1)
    if {"sparse", "compensated"} <= totals.keys():
        without, own = totals["sparse"], totals["compensated"]
        suite.at_most("compensate: KL over that without it", own["kl"] / without["kl"], 0.5)
        suite.at_most("compensate: fewer facts than without it", without["facts"] - own["facts"], 0)


if __name__ == "__main__":
    main()

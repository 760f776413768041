"""Which settings are worth trying on a model, and which of them to use."""

from typing import Any, NamedTuple

from kvstore.evaluation.scores import Scores
from kvstore.retrieval.settings import Sparse

EXACT = "exact"
# In nats a token. On granite-4.0-350m `q8_0` stays below both, and `rot4`, which loses facts, does not.
MOST_KL, MOST_ANSWER_KL = 0.003, 0.01
_FACTS_FOR_ONE_FLIP = 40  # facts that the model barely finds go either way
_BUDGET_SHARES = (4, 16)
_FEWEST_KEYS = 1024  # with fewer, a third of the budget is the first and the latest tokens


class Setting(NamedTuple):
    kv_dtype: str | None = None
    budget: int | None = None
    refine: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """For `patch`."""
        named = {"kv_dtype": self.kv_dtype, "sparse": self.budget and Sparse(self.budget), "refine": self.refine}
        return {name: value for name, value in named.items() if value}

    @property
    def call(self) -> str:
        parts = [
            f', kv_dtype="{self.kv_dtype}"' * bool(self.kv_dtype),
            f", sparse=kvstore.Sparse({self.budget})" * bool(self.budget),
            ", refine=True" * self.refine,
        ]
        return f"kvstore.patch(model{''.join(parts)})"

    @property
    def flags(self) -> str:
        named = {"--kv-dtype": self.kv_dtype, "--sparse-budget": self.budget}
        return (
            " ".join([f"{flag} {value}" for flag, value in named.items() if value] + ["--refine"] * self.refine)
            or EXACT
        )


def settings_for(tokens: int) -> list[Setting]:
    """The exact one comes first."""
    budgets = dict.fromkeys(
        max(tokens // share, _FEWEST_KEYS) for share in _BUDGET_SHARES if tokens >= 4 * _FEWEST_KEYS
    )
    sparse = [Setting(None, budget) for budget in budgets] + [Setting("q8_0", budget) for budget in list(budgets)[:1]]
    return [Setting(), Setting("q8_0"), Setting("rot4"), Setting("rot4", refine=True), *sparse]


def loses_nothing(own: Scores, exact: Scores) -> bool:
    keeps_facts = own.facts_found >= exact.facts_found - len(exact.found) // _FACTS_FOR_ONE_FLIP
    return keeps_facts and own.kl <= MOST_KL and own.answer_kl <= MOST_ANSWER_KL


def is_faster(own: Scores, other: Scores) -> bool:
    """By more than their spread."""
    return own.decode_spread[0] > other.decode_spread[1]


def advise(scores: dict[Setting, Scores]) -> dict[str, Setting]:
    """The fastest and the smallest that lose nothing. Of those that are as fast, the most exact is the fastest."""
    good = {setting: own for setting, own in scores.items() if loses_nothing(own, scores[Setting()])}
    unbeaten = [setting for setting, own in good.items() if not any(is_faster(other, own) for other in good.values())]
    return {
        "fastest": min(unbeaten, key=lambda setting: good[setting].kl),
        "smallest": min(good, key=lambda setting: good[setting].used_bytes + good[setting].original_bytes),
    }

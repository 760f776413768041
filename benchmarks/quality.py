"""A real model, real text, and how far one set of predictions is from another."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORED_AT_ONCE = 256  # logits for a whole text would take gigabytes


def arguments(about: str | None, tokens: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=tokens, help="or the model's limit, if that is less")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"), help="for JSON and plots")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    return options


def load(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def text(tokenizer: Any, tokens: int) -> torch.Tensor:
    """That many tokens of Python's language reference, without the paragraphs that it repeats."""
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    return tokenizer("\n\n".join(paragraphs), return_tensors="pt", verbose=False).input_ids[0, :tokens]


class Scores(NamedTuple):
    kl: float  # nats a token, from the exact distribution
    perplexity: float
    perplexity_rise_percent: float
    top1_agreement: float

    @classmethod
    def of(cls, model: Any, hidden: torch.Tensor, exact: torch.Tensor, ids: torch.Tensor) -> "Scores":
        """Compare two sets of last hidden states [tokens, channels] for `ids` [tokens]."""
        sums = torch.zeros(4, dtype=torch.float64)
        parts = (x.split(SCORED_AT_ONCE) for x in (hidden[:-1], exact[:-1], ids[1:, None]))
        for ours, theirs, targets in zip(*parts, strict=True):
            q, p = (model.get_output_embeddings()(x).log_softmax(-1) for x in (ours, theirs))
            terms = p.exp() * (p - q), -q.gather(1, targets), -p.gather(1, targets), q.argmax(1) == p.argmax(1)
            sums += torch.tensor([float(term.sum()) for term in terms])
        kl, loss, exact_loss, agreement = (sums / (len(ids) - 1)).tolist()
        return cls(kl, math.exp(loss), 100 * math.expm1(loss - exact_loss), agreement)

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.5f}  perplexity {self.perplexity:.3f} ({self.perplexity_rise_percent:+.2f}%)  "
            f"top-1 {self.top1_agreement:.1%}"
        )

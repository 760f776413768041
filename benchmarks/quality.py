"""What the quality benchmarks share: their flags, a real model, and where their results go."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from kvstore.evaluation.trial import language_reference

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def make_parser(about: str | None, tokens: int, model: str = MODEL) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--model", default=model, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=int, default=tokens, help="or the model's limit, if that is less")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"), help="for JSON and plots")
    return parser


def load(options: argparse.Namespace, dtype: torch.dtype | str = torch.float32) -> tuple[Any, Any, int]:
    """Return the model, its tokenizer, and as many of `--tokens` as it takes."""
    options.out.mkdir(parents=True, exist_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    tokens = min(options.tokens, model.config.max_position_embeddings)
    return model, transformers.AutoTokenizer.from_pretrained(options.model), tokens


def text(tokenizer: Any, tokens: int) -> torch.Tensor:
    """That many tokens of Python's language reference."""
    return tokenizer(language_reference(), return_tensors="pt", verbose=False).input_ids[0, :tokens]


def save(options: argparse.Namespace, suite: str, record: dict[str, Any]) -> Path:
    path = options.out / f"{suite}_{Path(options.model).name}.json"
    path.write_text(json.dumps({"model": options.model, **record}, indent=1) + "\n")
    return path

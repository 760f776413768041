"""`kvstore generate`: its flags, and what can be checked before transformers is loaded."""

import argparse
import io
import os
import sys

from .arguments import at_least
from .prompt_file import read_prompt

HELP = "answer a prompt through the paged cache"
_LEAST_TEMPERATURE = 1e-6  # dividing logits by much less overflows
_SEEDS = 2**64


def _budget(text: str) -> int | float:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of tokens nor a share such as 0.125") from None


def _formats(text: str) -> str | tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if "," in text else text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face model")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--prompt-file", metavar="FILE", help="a text file, or - for standard input")
    parser.add_argument("--encoding", help="of the prompt file (default: UTF-8, UTF-16 or UTF-32, as found)")
    parser.add_argument("--raw", action="store_true", help="leave out the model's chat template")
    parser.add_argument("--max-new-tokens", type=at_least(0), default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, help="sample above 0 (default: 0, greedy)")
    parser.add_argument("--seed", type=at_least(0), help="for sampling")
    parser.add_argument("--device", help="default: cuda if kvstore was built for it and there is one, else cpu")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="of the weights (default: the model's own)",
    )
    cache = parser.add_argument_group("cache")
    cache.add_argument(
        "--kv-dtype", type=_formats, default="auto", metavar="FORMAT[,FORMAT]", help="one format, or keys,values"
    )
    reach = cache.add_mutually_exclusive_group()
    reach.add_argument("--sparse-budget", type=_budget, metavar="N", help="keys read per new token, or their share")
    reach.add_argument("--stream-window", type=at_least(1), metavar="N", help="keep 4 first and N latest tokens")
    cache.add_argument("--report-recall", action="store_true", help="print the attention mass that the budget keeps")
    cache.add_argument("--offload", metavar="cpu|FOLDER", help="keep the blocks in host memory or in a file there")
    cache.add_argument("--save-cache", metavar="FILE", help="save the prompt's keys and values")
    cache.add_argument("--load-cache", metavar="FILE", help="put the prompt after a saved one")


def run(arguments: argparse.Namespace) -> int:
    if arguments.report_recall and arguments.sparse_budget is None:
        raise ValueError("--report-recall needs --sparse-budget")
    if arguments.encoding and arguments.prompt_file is None:
        raise ValueError("--encoding needs --prompt-file")
    if not (arguments.temperature == 0 or arguments.temperature >= _LEAST_TEMPERATURE):
        raise ValueError(f"--temperature is {arguments.temperature}, but it must be 0 or at least {_LEAST_TEMPERATURE}")
    if (arguments.seed or 0) >= _SEEDS:
        raise ValueError(f"--seed is {arguments.seed}, but it must be below 2^64")
    text = arguments.prompt if arguments.prompt_file is None else read_prompt(arguments.prompt_file, arguments.encoding)
    if not text.strip():
        raise ValueError(f"{arguments.prompt_file or 'the prompt'} is empty")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("the prompt holds bytes that are not text in this locale: pass it with --prompt-file")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack characters that the model writes
    # What would otherwise fail only after minutes of loading and reading.
    if arguments.load_cache is not None:
        open(arguments.load_cache, "rb").close()
    if (target := arguments.save_cache) is not None:
        folder = os.path.dirname(target) or "."
        if not target or os.path.isdir(target) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise ValueError(f"--save-cache is {target!r}, but it must name a file in a folder that can be written")

    from .answer import answer  # transformers takes seconds to import

    answer(arguments, text)
    return 0

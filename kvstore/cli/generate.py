"""`kvstore generate`: its flags, and what can be checked before transformers is loaded."""

import argparse
import io
import sys

from .arguments import at_least, require_writable
from .model_flags import add_cache_flags, add_model_flags, cache_options
from .prompt_file import read_prompt

HELP = "answer a prompt through the paged cache"
_LEAST_TEMPERATURE = 1e-6  # dividing logits by much less overflows
_SEEDS = 2**64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--prompt-file", metavar="FILE", help="a text file, or - for standard input")
    parser.add_argument("--encoding", help="of the prompt file (default: UTF-8, UTF-16 or UTF-32, as found)")
    parser.add_argument("--max-new-tokens", type=at_least(0), default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, help="sample above 0 (default: 0, greedy)")
    parser.add_argument("--seed", type=at_least(0), help="for sampling")
    cache = add_cache_flags(parser)
    cache.add_argument("--report-recall", action="store_true", help="print the attention mass that the budget keeps")
    cache.add_argument("--save-cache", metavar="FILE", help="save the prompt's keys and values")
    cache.add_argument("--load-cache", metavar="FILE", help="put the prompt after a saved one")


def run(arguments: argparse.Namespace) -> int:
    options = cache_options(arguments)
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
    if arguments.save_cache is not None:
        require_writable("--save-cache", arguments.save_cache)

    from .answer import answer  # transformers takes seconds to import

    answer(arguments, text, options)
    return 0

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
    parser.add_argument("--prompt", metavar="TEXT", help="the prompt, or with --prompt-file a question about that")
    parser.add_argument("--prompt-file", metavar="FILE", help="a text file, or - for standard input")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.set_defaults(usage_error=parser.error)
    parser.add_argument("--encoding", help="of the prompt file (default: UTF-8, UTF-16 or UTF-32, as found)")
    parser.add_argument("--max-new-tokens", type=at_least(0), default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, help="sample above 0 (default: 0, greedy)")
    parser.add_argument("--seed", type=at_least(0), help="for sampling")
    cache = add_cache_flags(parser)
    cache.add_argument("--report-recall", action="store_true", help="print the attention mass that the budget keeps")
    cache.add_argument("--save-cache", metavar="FILE", help="save the prompt's keys and values")
    cache.add_argument("--load-cache", metavar="FILE", help="put the prompt after a saved one")


def _checked_text(name: str, text: str) -> str:
    if not text.strip():
        raise ValueError(f"{name} is empty")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError(f"{name} holds bytes that are not text in this locale; --prompt-file takes any encoding")
    return text


def run(arguments: argparse.Namespace) -> int:
    if arguments.prompt is None and arguments.prompt_file is None:
        arguments.usage_error("give --prompt, --prompt-file or both")
    options = cache_options(arguments)
    if arguments.report_recall and arguments.sparse_budget is None:
        raise ValueError("--report-recall needs --sparse-budget")
    if arguments.report_recall and arguments.compile:
        raise ValueError("--report-recall and --compile exclude each other")
    if arguments.encoding and arguments.prompt_file is None:
        raise ValueError("--encoding needs --prompt-file")
    if not (arguments.temperature == 0 or arguments.temperature >= _LEAST_TEMPERATURE):
        raise ValueError(f"--temperature is {arguments.temperature}, but it must be 0 or at least {_LEAST_TEMPERATURE}")
    if (arguments.seed or 0) >= _SEEDS:
        raise ValueError(f"--seed is {arguments.seed}, but it must be below 2^64")
    if arguments.system is not None:
        _checked_text("--system", arguments.system)
        if arguments.raw:
            raise ValueError("--system needs the chat template, which --raw leaves out")
    texts = [] if arguments.prompt is None else [_checked_text("the prompt", arguments.prompt)]
    if (path := arguments.prompt_file) is not None:
        texts.insert(0, _checked_text(path, read_prompt(path, arguments.encoding)))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack characters that the model writes
    # What would otherwise fail only after minutes of loading and reading.
    if arguments.load_cache is not None:
        open(arguments.load_cache, "rb").close()
    if arguments.save_cache is not None:
        require_writable("--save-cache", arguments.save_cache)

    from .answer import answer  # transformers takes seconds to import

    answer(arguments, options, *texts)
    return 0

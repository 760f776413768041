"""`kvstore eval`: its flags, and what can be checked before transformers is loaded."""

import argparse
import importlib.util
from pathlib import Path

from ..evaluation.facts import MOST_FACTS
from ..evaluation.trial import FACTS, LEAST_TOKENS, language_reference
from .arguments import at_least, require_writable
from .model_flags import add_cache_flags, add_model_flags, cache_options
from .prompt_file import read_prompt
from .questions_file import read_questions

HELP = "measure what cache settings cost and save on a model"
_TOKENS = 8192  # long enough for sparse settings to matter, and minutes for a small model on a CPU
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument(
        "--text", metavar="FILE", help="a text file, or - for standard input (default: Python's language reference)"
    )
    parser.add_argument("--encoding", help="of the text file (default: UTF-8, UTF-16 or UTF-32, as found)")
    parser.add_argument(
        "--tokens",
        type=at_least(LEAST_TOKENS),
        metavar="N",
        help=f"the context, questions included (default: {_TOKENS}, or what the model and the text allow)",
    )
    parser.add_argument(
        "--facts",
        type=at_least(0),
        metavar="N",
        help=f"default: {FACTS}, or 0 with --questions; a short text holds fewer",
    )
    parser.add_argument(
        "--questions", metavar="FILE", help='JSON Lines of your own "question" and "answer" on the text'
    )
    parser.add_argument("--compare", action="store_true", help="try the settings worth trying, and name the best")
    parser.add_argument("--seed", type=at_least(0), default=0, help="for the facts (default: 0)")
    parser.add_argument("--json", action="store_true", help="print JSON, and the table to standard error")
    parser.add_argument("--plot", metavar="FILE", help="draw the facts by depth, and KL along the text")
    add_cache_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = cache_options(arguments)
    if arguments.compare and options.keys() - {"compile"}:
        raise ValueError("--compare chooses the cache's settings itself: leave out the cache flags")
    if arguments.plot is not None and (arguments.compare or arguments.questions):
        raise ValueError("--plot draws one setting's hidden facts, so it excludes --compare and --questions")
    if arguments.questions is not None and arguments.text is None:
        raise ValueError("--questions needs the --text that they are about")
    if arguments.facts is None:
        arguments.facts = 0 if arguments.questions else FACTS
    if arguments.facts > MOST_FACTS:
        raise ValueError(f"--facts is {arguments.facts}, but it must be at most {MOST_FACTS}")
    if arguments.encoding and arguments.text is None:
        raise ValueError("--encoding needs --text")
    if arguments.plot is not None:
        require_writable("--plot", arguments.plot)
        if Path(arguments.plot).suffix.lower() not in _PLOT_SUFFIXES:
            raise ValueError(f"--plot is {arguments.plot!r}, but it must end in one of {', '.join(_PLOT_SUFFIXES)}")
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("--plot needs matplotlib: pip install matplotlib")
    text = language_reference() if arguments.text is None else read_prompt(arguments.text, arguments.encoding)
    if not text.strip():
        raise ValueError(f"{arguments.text} is empty")
    questions = [] if arguments.questions is None else read_questions(arguments.questions)

    from .report import report  # transformers takes seconds to import

    report(arguments, text, questions, arguments.tokens or _TOKENS, options)
    return 0

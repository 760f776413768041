"""The `kvstore` command."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence

import kvstore
from kvstore.errors import CacheFullError, CorruptFileError, UnsupportedModelError
from kvstore.prompt_file import read_prompt

_EXPECTED = (OSError, ValueError, ImportError, CacheFullError, CorruptFileError, UnsupportedModelError)
_LEAST_TEMPERATURE = 1e-6  # dividing logits by much less overflows
_SEEDS = 2**64
_INTERRUPTED = 130  # as a shell reports SIGINT


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is below {least}")
        return int(text)

    return integer


def _budget(text: str) -> int | float:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of tokens nor a share such as 0.125") from None


def _formats(text: str) -> str | tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if "," in text else text


def _add_generate_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face model")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--prompt-file", metavar="FILE", help="a text file, or - for standard input")
    parser.add_argument("--encoding", help="of the prompt file (default: UTF-8, UTF-16 or UTF-32, as found)")
    parser.add_argument("--raw", action="store_true", help="leave out the model's chat template")
    parser.add_argument("--max-new-tokens", type=_at_least(0), default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, help="sample above 0 (default: 0, greedy)")
    parser.add_argument("--seed", type=_at_least(0), help="for sampling")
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
    reach.add_argument("--stream-window", type=_at_least(1), metavar="N", help="keep 4 first and N latest tokens")
    cache.add_argument("--report-recall", action="store_true", help="print the attention mass that the budget keeps")
    cache.add_argument("--offload", metavar="cpu|FOLDER", help="keep the blocks in host memory or in a file there")
    cache.add_argument("--save-cache", metavar="FILE", help="save the prompt's keys and values")
    cache.add_argument("--load-cache", metavar="FILE", help="put the prompt after a saved one")


def _generate(arguments: argparse.Namespace) -> int:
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

    from kvstore.hf.command import run  # transformers takes seconds to import

    run(arguments, text)
    return 0


def _add_bench_options(parser: argparse.ArgumentParser) -> None:
    def number(flag: str, least: int, default: int | None, about: str) -> None:
        about += "" if default is None else f" (default: {default})"
        parser.add_argument(flag, type=_at_least(least), default=default, metavar="N", help=about)

    number("--heads", 1, 32, "query heads")
    number("--kv-heads", 1, 8, "key and value heads")
    number("--head-dim", 1, 128, "channels of a head")
    number("--length", 0, 32_768, "tokens for decode; 0 leaves it out")
    number("--sparse-length", 0, 131_072, "tokens for sparse decode; 0 leaves it out")
    number("--prefill-length", 0, None, "tokens for prefill; 0 leaves it out (default: 4096, fewer on a slow CPU)")
    number("--threads", 1, None, "default: torch's")
    parser.add_argument("--json", action="store_true", help="print JSON, and the tables to standard error")


def _bench(arguments: argparse.Namespace) -> int:
    from kvstore.bench.command import run

    return run(arguments)


def _info(_: argparse.Namespace) -> int:
    for name, value in kvstore.info().items():
        print(f"{name}: {', '.join(value) if isinstance(value, list | tuple) else value}")
    return 0


def _check(_: argparse.Namespace) -> int:
    from kvstore.selfcheck import report

    return report()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvstore", description="A paged, quantized, retrieval-sparse KV cache.")
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", help="answer a prompt through the paged cache")
    _add_generate_options(generate)
    generate.set_defaults(run=_generate)
    bench = commands.add_parser("bench", help="time the CPU kernels beside torch's SDPA, within about a minute")
    _add_bench_options(bench)
    bench.set_defaults(run=_bench)
    commands.add_parser("info", help="show the version and the back ends").set_defaults(run=_info)
    commands.add_parser("check", help="test the kernels on the CPU and on each GPU").set_defaults(run=_check)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        print("\nkvstore: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except _EXPECTED as error:
        named = isinstance(error, OSError) and error.filename and error.strerror
        message = f"{error.filename}: {error.strerror}" if named and isinstance(error, OSError) else str(error)
        print(f"kvstore: error: {' '.join(message.split())}", file=sys.stderr)
        return 1

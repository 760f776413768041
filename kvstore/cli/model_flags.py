"""The flags that choose a model and its cache, for every command that runs one."""

import argparse
import importlib.util
import math
import os
import sys
from typing import Any

from ..blocks.geometry import heavy_share
from ..native.formats import FLOAT_DTYPES, parse_kv_dtype
from ..options import Streaming
from ..retrieval.settings import Sparse, budget_at, share_of
from .arguments import at_least

_BLOCK_TOKENS = 32  # `patch`'s default


def _budget(text: str) -> int | float:
    try:
        return int(text) if text.isdigit() else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of tokens nor a share such as 0.125") from None


def _formats(text: str) -> str | tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",")) if "," in text else text


def add_model_flags(parser: argparse.ArgumentParser, makes_prompts: bool = True) -> None:
    parser.add_argument("--model", required=True, metavar="NAME_OR_FOLDER", help="a Hugging Face model")
    if makes_prompts:
        parser.add_argument("--raw", action="store_true", help="leave out the model's chat template")
    parser.add_argument("--device", help="default: cuda if kvstore was built for it and there is one, else cpu")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="of the weights (default: the model's own)",
    )
    parser.add_argument("--quantize", choices=["int8"], help="the weights of linear layers, through torchao")
    parser.add_argument("--compile", action="store_true", help="compile decode steps, which first takes a minute")


def add_cache_flags(parser: argparse.ArgumentParser) -> Any:
    """Return their group, for a command's own."""
    cache = parser.add_argument_group("cache")
    cache.add_argument(
        "--kv-dtype", type=_formats, default="auto", metavar="FORMAT[,FORMAT]", help="one format, or keys,values"
    )
    cache.add_argument(
        "--exact-tokens",
        type=at_least(0),
        metavar="N",
        help="latest tokens that are read unquantized (default: 128 below 8 bits, else 0)",
    )
    cache.add_argument(
        "--refine",
        type=float,
        nargs="?",
        const=True,
        metavar="SHARE",
        help="keep the originals, and read from them the keys with over this share of attention (default: 1/128)",
    )
    reach = cache.add_mutually_exclusive_group()
    reach.add_argument("--sparse-budget", type=_budget, metavar="N", help="keys read per new token, or their share")
    reach.add_argument("--stream-window", type=at_least(1), metavar="N", help="keep 4 first and N latest tokens")
    cache.add_argument(
        "--prefill-mass", type=float, metavar="M", help="read long prompts sparsely, keeping this share of attention"
    )
    cache.add_argument(
        "--offload",
        metavar="cpu|FOLDER",
        help="keep the blocks, or with --refine the originals, in host memory or a file",
    )
    return cache


def cache_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `patch` that the flags change, checked as far as they can be without the model."""
    budget, mass, window = arguments.sparse_budget, arguments.prefill_mass, arguments.stream_window
    if mass is not None and window is not None:
        raise ValueError("--prefill-mass and --stream-window exclude each other")
    reads_in_place = arguments.offload == "cpu" and (arguments.refine or budget or mass)
    if arguments.compile and arguments.offload is not None and not reads_in_place:
        raise ValueError("--compile and --offload exclude each other")
    if arguments.quantize and importlib.util.find_spec("torchao") is None:
        raise ImportError("--quantize needs torchao: pip install 'kvstore[quantize]'")
    options: dict[str, Any] = {"compile": True} if arguments.compile else {}
    if str(arguments.kv_dtype).lower() != "auto":
        parse_kv_dtype(arguments.kv_dtype)
        options["kv_dtype"] = arguments.kv_dtype
    if arguments.exact_tokens is not None:
        options["exact_tokens"] = arguments.exact_tokens
    if arguments.refine is not None:
        heavy_share(arguments.refine)
        if budget is not None:
            raise ValueError("--refine reads every key, so it excludes --sparse-budget: use one of them")
        if "kv_dtype" not in options or FLOAT_DTYPES.keys() >= set(parse_kv_dtype(arguments.kv_dtype)):
            raise ValueError("--refine needs a quantized cache: add --kv-dtype rot4")
        options["refine"] = arguments.refine
    if budget is not None or mass is not None:
        options["sparse"] = Sparse(1.0 if budget is None else budget, prefill_mass=mass)
    if window is not None:
        options["streaming"] = Streaming(window)
    if arguments.offload is not None:
        if arguments.offload != "cpu" and not os.path.isdir(arguments.offload):
            raise ValueError(f"--offload is {arguments.offload!r}, but it must be cpu or a folder that exists")
        options["offload"] = arguments.offload
    if budget is not None:
        _report_raised(options["sparse"])
    return options


def _report_raised(sparse: Sparse) -> None:
    least, share = budget_at(sparse, 0, _BLOCK_TOKENS), share_of(sparse)
    if share < 1 and sparse.budget < least:
        until = f" until {math.ceil(least / share):,} tokens" if share else ""
        print(
            f"--sparse-budget {sparse.budget} is raised to {least} keys{until}: the first {sparse.sink_tokens}, the"
            f" latest {sparse.local_tokens} and one block are always read",
            file=sys.stderr,
        )

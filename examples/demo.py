"""A small chat model reads a long document with facts hidden in it: as it comes, patched, in 4 bits, and refined."""

import argparse
import copy
import sys
import time
from typing import Any

import torch
import transformers

import kvstore
from kvstore.cli.answer import TimedStreamer
from kvstore.evaluation.chat import ChatTurn
from kvstore.evaluation.facts import Question
from kvstore.evaluation.trial import Trial, language_reference, make_trial

REQUEST = "Say in three sentences what the text above is about."
SETTINGS: dict[str, dict[str, Any] | None] = {
    "stock": None,
    "patched": {},
    "rot4": {"kv_dtype": "rot4"},
    "rot4, refined": {"kv_dtype": "rot4", "refine": True},
}
COLUMNS = ["first token, s", "tokens/s", "cache MB", "originals MB", "facts found"]


def finds(model: Any, cache: Any, question: Question) -> bool:
    """Whether greedy decoding gives the fact's code: each of its tokens is the likeliest after those before it."""
    ids = torch.tensor([question.prompt + question.lead + question.code[:-1]])
    logits = model(ids, cache=copy.deepcopy(cache), logits_to_keep=len(question.code)).logits
    return logits[0].argmax(dim=1).tolist() == question.code


def cache_bytes(cache: Any) -> tuple[int, int]:
    """Those that each new token reads, and the originals of a refined cache, of which it reads a few."""
    if isinstance(cache, kvstore.hf.PagedCache):
        return cache.stats().used_bytes, cache.stats().original_bytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers), 0


@torch.no_grad()
def run(model: Any, turn: ChatTurn, trial: Trial, new_tokens: int) -> list[str]:
    """Print the model's answer, and return a figure for each of the `COLUMNS`."""
    prompt = torch.tensor([trial.document + turn.encode(f"\n\n{REQUEST}{turn.tail}")])
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False}
    streamer, start = TimedStreamer(turn.tokenizer), time.perf_counter()
    cache = model.generate(prompt, **options, streamer=streamer, return_dict_in_generate=True).cache

    cache.crop(len(trial.document) - cache.get_seq_length())
    if isinstance(cache, kvstore.hf.PagedCache):
        cache.prompt_length = len(trial.document)  # all later tokens are read as decode steps read them
    megabytes = [f"{size / 1e6:.2f}" if size else "" for size in cache_bytes(cache)]
    found = sum(finds(model, cache, question) for question in trial.questions)
    speeds = [f"{streamer.times[0] - start:.1f}", f"{streamer.tokens_per_second() or 0:.1f}"]
    return [*speeds, *megabytes, f"{found} of {len(trial.questions)}"]


def main(command_line: list[str] | None = None) -> None:
    # Without bf16 instructions, the stock model is several times faster in float32, and still slow on a long prompt.
    about = kvstore.info()
    dtype, tokens = ("bfloat16", 8192) if about["cpu_variant"] in ("avx512_bf16", "avx512_amx") else ("float32", 4096)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m", help="a chat model's name or folder")
    parser.add_argument("--tokens", type=int, default=tokens, help="the context's length (here: %(default)s)")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    arguments = parser.parse_args(command_line)
    transformers.logging.set_verbosity_error()
    try:
        turn = ChatTurn.of(transformers.AutoTokenizer.from_pretrained(arguments.model))
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    except OSError as error:
        sys.exit(f"cannot load {arguments.model}: {str(error).splitlines()[0]}")
    trial = make_trial(turn, language_reference(), arguments.tokens, scored_tokens=arguments.max_new_tokens)
    print(f"{arguments.model} reads {len(trial.document):,} tokens of Python's language reference, with secret codes")
    print(f'hidden in them. It is told "{REQUEST}", and then asked for {len(trial.questions)} codes.')

    table = {"": COLUMNS}
    for name, options in SETTINGS.items():
        if options is not None:
            kvstore.patch(model, **options)
        model.generate(torch.tensor([trial.document[:64]]), max_new_tokens=2)  # starts the threads and kernels
        print(f"\n{name}: ", end="", flush=True)
        table[name] = run(model, turn, trial, arguments.max_new_tokens)
    print()
    for name, cells in table.items():
        print(f"{name:14}" + "".join(f"{cell:>16}" for cell in cells))
    print(f"\nOne run each, in {dtype}, where rounding alone can change an answer's words.")
    print("With offload=FOLDER the originals lie in a file, and not in memory.")
    print("back end: {cpu_variant}, {threads} threads".format(**about))


if __name__ == "__main__":
    main()

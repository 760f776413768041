"""A small chat model answers a question about a long document, as it comes, patched, and compiled."""

import argparse
import sys
import time
from pydoc_data.topics import topics

import torch
import transformers

import kvstore
from kvstore.cli.answer import TimedStreamer

QUESTION = "According to the text above, what does the break statement do?"


def chat_prompt(tokenizer: transformers.PreTrainedTokenizerBase, document_tokens: int) -> dict[str, torch.Tensor]:
    """The question, after that many tokens of Python's own language reference."""
    names = ["if", "while", "for", "try", "with", "function", "class", "import", "assignment", "calls", "types"]
    ending = tokenizer(topics["continue"] + topics["break"], add_special_tokens=False).input_ids
    filler = tokenizer("\n".join(topics[name] for name in names), add_special_tokens=False, verbose=False).input_ids
    document = tokenizer.decode(filler[: max(document_tokens - len(ending), 0)]) + "\n\n" + tokenizer.decode(ending)
    messages = [{"role": "user", "content": f"{document}\n\n{QUESTION}"}]
    return dict(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder")
    parser.add_argument("--tokens", type=int, default=4000, help="the length of the document")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        # In float32 both runs give the same words, and a CPU without bf16 instructions reads the prompt faster.
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except OSError as error:
        sys.exit(f"cannot load {arguments.model}: {str(error).splitlines()[0]}")
    inputs = chat_prompt(tokenizer, arguments.tokens)
    length = inputs["input_ids"].shape[1]
    print(f"{arguments.model} reads {length:,} tokens of the Python reference.\nQuestion: {QUESTION}")

    rows = []
    settings = {
        "stock": None,
        "kvstore": {},
        "kvstore q8_0": {"kv_dtype": "q8_0"},
        "kvstore compiled": {"compile": True},
    }
    for name, own in settings.items():
        if own is not None:
            kvstore.patch(model, **own)
        if own and own.get("compile"):
            print("\ncompiling the decode step, which takes about a minute the first time", end="", flush=True)
            model.generate(**{key: x[:, :8] for key, x in inputs.items()}, min_new_tokens=3, max_new_tokens=3)
        print(f"\n{name}: ", end="", flush=True)
        streamer, start = TimedStreamer(tokenizer), time.perf_counter()
        options = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False, "return_dict_in_generate": True}
        cache = model.generate(**inputs, **options, streamer=streamer).cache
        used = sum(x.keys.nbytes + x.values.nbytes for x in cache.layers) if own is None else cache.stats().used_bytes
        rows.append((name, length / (streamer.times[0] - start), streamer.tokens_per_second() or 0.0, used / 1e6))

    about = kvstore.info()
    print(f"\n{'':18}{'prompt tokens/s':>17}{'decode tokens/s':>17}{'cache MB':>10}")
    for name, prompt_speed, decode_speed, megabytes in rows:
        print(f"{name:18}{prompt_speed:17.0f}{decode_speed:17.1f}{megabytes:10.0f}")
    print(f"back end: {about['cpu_isa']}, {about['threads']} threads")


if __name__ == "__main__":
    main()

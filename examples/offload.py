"""Generate with the cache off the model's device: in host memory, or in a file from which only a part is read.

python examples/offload.py                                  # blocks in a temporary directory
python examples/offload.py --device-map auto --offload cpu  # the model on GPUs, its cache on the host
python examples/offload.py --device-map auto --offload none # each layer's cache on that layer's GPU
"""

import argparse
import tempfile

import torch
import transformers

import kvstore


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or folder")
    parser.add_argument("--offload", default=tempfile.gettempdir(), help="cpu, none, or a directory")
    parser.add_argument("--device-map", help="as from_pretrained takes it; needs accelerate")
    parser.add_argument("--lines", type=int, default=100, help="the length of the prompt")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, device_map=arguments.device_map
    )

    offload = None if arguments.offload == "none" else arguments.offload
    kvstore.patch(model, kv_dtype="q8_0", sparse=kvstore.Sparse(budget=512), offload=offload)

    prompt = "".join(f"Line {number} is even.\n" for number in range(0, 2 * arguments.lines, 2))
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    cache = kvstore.hf.PagedCache(model)
    output = model.generate(ids, cache=cache, max_new_tokens=16, do_sample=False)
    print(tokenizer.decode(output[0, ids.shape[1] :]))
    stats = cache.stats()
    print(f"{stats.tokens} tokens, {stats.used_bytes / 2**20:.1f} MiB with offload={offload!r}")
    print(f"decoding read {stats.read_share:.0%} of the keys")


if __name__ == "__main__":
    main()

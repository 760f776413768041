"""Patch a model that transformers has split over processes. Each caches only its own heads.

torchrun --standalone --nproc-per-node 3 examples/tensor_parallel.py
"""

import argparse

import torch
import torch.distributed as dist
import transformers

import kvstore


def generate(name: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, distributed_config=transformers.DistributedConfig(tp_plan="auto")
    )
    kvstore.patch(model)
    ids = tokenizer("The three primary colours are", return_tensors="pt").input_ids.to(model.device)
    cache = kvstore.hf.PagedCache(model)
    text = tokenizer.decode(model.generate(ids, cache=cache, max_new_tokens=12, do_sample=False)[0])
    print(f"rank {dist.get_rank()} caches {cache.stats().used_bytes} bytes: {text!r}\n", end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the default has 3 KV heads")
    generate(parser.parse_args().model)
    dist.destroy_process_group()

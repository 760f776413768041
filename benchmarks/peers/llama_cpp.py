"""llama.cpp end to end: the `llama-completion` on the PATH, on a GGUF copy of a transformers Llama."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch

from benchmarks.suite import AbsentError

PROGRAM = "llama-completion"


class Answer(NamedTuple):
    text: str
    prompt_ms: float
    token_ms: float  # for each new token after the first


def require() -> None:
    if shutil.which(PROGRAM) is None:
        raise AbsentError(f"llama.cpp's {PROGRAM} is not on the PATH")


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    tokens, special = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if id in special else "NORMAL"] for id in range(len(tokens))])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def convert(model: Any, tokenizer: Any, path: Path) -> None:
    """Write SmolLM2 with f16 matrices, which llama.cpp multiplies on any CPU with vector instructions."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.detach().to(torch.float16 if weight.dim() == 2 else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def generate(path: Path, prompt: str, prompt_tokens: int, new_tokens: int, flags: str) -> tuple[Answer, str]:
    """The greedy answer with llama.cpp's own timings, and the instruction sets that its build uses."""
    (prompt_file := path.with_name("prompt.txt")).write_text(prompt, encoding="utf-8")
    options = f"-n {new_tokens} -c {prompt_tokens + 256} -t {torch.get_num_threads()} {flags} --device none"
    options += " --temp 0 --ignore-eos --no-escape --no-display-prompt --perf --log-verbosity 3"
    command = [PROGRAM, "-m", path, "--binary-file", prompt_file, *options.split()]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    times = re.findall(r"eval time = *([\d.]+) ms / *(\d+)", result.stderr)
    if result.returncode or len(times) != 2:
        raise AbsentError(f"{PROGRAM} ended with status {result.returncode}: {result.stderr.strip()[-300:]}")
    (prompt_ms, read), (decode_ms, steps) = times
    assert (int(read), int(steps)) == (prompt_tokens, new_tokens - 1), f"{read} prompt tokens and {steps} steps"
    features = "".join(re.findall(r"system_info: .*CPU : (.*)", result.stderr))
    answer = Answer(result.stdout.removesuffix("\n\n"), float(prompt_ms), float(decode_ms) / int(steps))
    return answer, " ".join(re.findall(r"(\w+) = 1", features))

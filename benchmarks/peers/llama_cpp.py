"""llama.cpp end to end: its programs on the PATH, on a GGUF copy of SmolLM2 or of a dense Granite 4."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch

from benchmarks.suite import AbsentError

PROGRAM = "llama-completion"
_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class Answer(NamedTuple):
    text: str
    prompt_ms: float
    token_ms: float  # for each new token after the first


def require(program: str = PROGRAM) -> None:
    if shutil.which(program) is None:
        raise AbsentError(f"llama.cpp's {program} is not on the PATH")


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Any, splitting: str) -> None:
    tokens, special = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if id in special else "NORMAL"] for id in range(len(tokens))])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def _llama_weights(model: Any, head_dim: int) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights under a Llama's names, in llama.cpp's order of channels."""
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring channels, not halves
            yield name, weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif "shared_mlp.input_linear" in name:
            for part, half in zip(("mlp.gate_proj", "mlp.up_proj"), weight.chunk(2), strict=True):
                yield name.replace("shared_mlp.input_linear", part), half
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def convert(model: Any, tokenizer: Any, path: Path, dtype: torch.dtype = torch.float16) -> None:
    """Write the model with bf16 matrices, or f16 ones, which llama.cpp multiplies on any CPU with vectors."""
    config, is_granite = model.config, model.config.model_type == "granitemoehybrid"
    writer = gguf.GGUFWriter(path, "granite" if is_granite else "llama")
    head_dim = config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.shared_intermediate_size if is_granite else config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if is_granite:
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    _add_tokenizer(writer, tokenizer, "dbrx" if is_granite else "smollm")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in _llama_weights(model, head_dim):
        stored = weight.detach().to(dtype if weight.dim() == 2 else torch.float32)
        data, kind = stored.view(torch.uint8).numpy(), gguf.GGMLQuantizationType[_TYPES[stored.dtype]]
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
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


def _output(*command: Any) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        raise AbsentError(f"{command[0]} ended with status {result.returncode}: {result.stderr.strip()[-300:]}")
    return result.stdout + result.stderr


def version() -> str:
    return re.findall(r"version: (.*)", _output(PROGRAM, "--version"))[0]


def cache_kl(path: Path, text: str, tokens: int, cache_type: str) -> float:
    """The KL of a quantized cache from an f16 one, over the second half of the text's first `tokens`."""
    (text_file := path.with_name("text.txt")).write_text(text, encoding="utf-8")
    options = f"-c {tokens} --chunks 1 -t {torch.get_num_threads()} -fa on --device none --no-escape".split()
    command = "llama-perplexity", "-m", path, "--binary-file", text_file, *options
    logits = "--kl-divergence-base", path.with_name("logits")
    _output(*command, *logits)
    report = _output(*command, *logits, "--kl-divergence", "-ctk", cache_type, "-ctv", cache_type)
    return float(re.findall(r"Mean +KLD: +([\d.]+)", report)[0])

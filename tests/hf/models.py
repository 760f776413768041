"""Tiny random models of every supported family, each as a stock (eager) and a patched twin."""

import copy
import functools

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import kvstore
from kvstore.hf.model import structure

structure.KNOWN.append(__name__)  # the hook of `count_tokens` changes no key

VOCABULARY = 97
WINDOW = 8
IMAGE_TOKEN = 2
# Weights this large make attention sharp, so that a key wrongly seen or missed moves the logits.
_BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_MIXED = {**_GROUPED, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_QWEN_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
DECODERS = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "mixtral": {**_GROUPED, **_EXPERTS},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3": _GROUPED,
    "qwen2_moe": {**_MIXED, **_QWEN_EXPERTS, "use_sliding_window": True},
    "phi3": {"num_key_value_heads": 2, "sliding_window": WINDOW},
    "phimoe": {"num_key_value_heads": 2, "sliding_window": WINDOW, **_EXPERTS},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "n_positions": 2048},
    "gpt_neox": {},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": {**_MIXED, "query_pre_attn_scalar": 16},
    "gemma3n_text": {
        **_MIXED,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "altup_num_inputs": 2,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gpt_oss": {**_MIXED, **_EXPERTS},
    "llama4_text": {
        **_GROUPED,
        "num_local_experts": 2,
        "intermediate_size_mlp": 48,
        "attention_chunk_size": WINDOW,
        "no_rope_layers": [1, 0],
        "floor_scale": 4,
    },
    "lfm2": {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "qwen3_next": {
        **_GROUPED,
        **_QWEN_EXPERTS,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "jamba": {
        "num_key_value_heads": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "mamba_d_state": 4,
    },
    "falcon_h1": {
        **_GROUPED,
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 8,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "first_k_dense_replace": 1,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 16,
    },
}
# With many heads, an indexer's scores are seldom zero, and so seldom tied.
_INDEXED = {**DECODERS["deepseek_v3"], "index_topk": 6, "index_head_dim": 16, "index_n_heads": 24}
INDEXERS = {
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": {**_INDEXED, "indexer_types": ["full", "shared"]},
    "qwen4_text": {
        **{name: value for name, value in DECODERS["qwen3_next"].items() if name not in _QWEN_EXPERTS},
        "hc_lowrank": 8,
        "indexer_n_heads": 24,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "minimax_m3_vl_text": {
        **_GROUPED,
        **_EXPERTS,
        "dense_intermediate_size": 48,
        "shared_intermediate_size": 16,
        "rotary_dim": 8,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_block_size": 1,  # larger ones count padding in the stock model
        "index_topk_blocks": 6,
        "pad_token_id": None,  # its embedding of zeros would tie all scores
        "layer_types": ["minimax_m3_sparse", "full_attention"],
    },
}
DECODERS |= INDEXERS
DECODERS["gemma4_text"] = {
    **{name: value for name, value in DECODERS["gemma3n_text"].items() if not name.startswith(("laurel", "al", "ac"))},
    "global_head_dim": 32,
}
HYBRIDS = ["lfm2", "qwen3_next", "jamba", "falcon_h1"]
_ALTERNATING = {"layer_types": ["linear_attention", "full_attention"]}
# Their recurrent layers are of the kinds above, so they are not run in every mode.
LATER_HYBRIDS = {
    "qwen3_5_text": {name: value for name, value in DECODERS["qwen3_next"].items() if name not in _QWEN_EXPERTS},
    "nemotron_h": {
        **_GROUPED,
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "num_hidden_layers": 3,
        "ssm_state_size": 4,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "chunk_size": 16,
    },
    "granitemoehybrid": {
        **_ALTERNATING,
        **_EXPERTS,
        "num_key_value_heads": 2,
        "shared_intermediate_size": 16,
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
    },
    "kimi_linear": {
        **_ALTERNATING,
        **{name: value for name, value in DECODERS["deepseek_v3"].items() if name.endswith(("dim", "heads", "size"))},
        "kv_lora_rank": 32,
        "q_lora_rank": None,
        "num_experts": 2,
        "num_experts_per_token": 2,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
    },
}
_FIRST_NORMS = ("input_layernorm", "ln_1", "operator_norm", "layers.0.norm", "attn_hyper_connection")
SEQ2SEQ = ["t5", "whisper"]


def build(family, seed=0, **settings):
    """A new stock model."""
    torch.manual_seed(seed)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    if family == "t5":
        config = transformers.T5Config(
            vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, initializer_factor=2.0,
            **tokens,
        )  # fmt: skip
        return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()
    if family == "whisper":
        config = transformers.WhisperConfig(
            vocab_size=VOCABULARY, d_model=32, encoder_layers=1, decoder_layers=2, encoder_attention_heads=4,
            decoder_attention_heads=4, encoder_ffn_dim=48, decoder_ffn_dim=48, num_mel_bins=8, max_source_positions=10,
            init_std=0.2, begin_suppress_tokens=None, **tokens,
        )  # fmt: skip
        return transformers.AutoModelForSpeechSeq2Seq.from_config(config, attn_implementation="eager").eval()
    config = AutoConfig.for_model(family, **{**_BASE, **(DECODERS | LATER_HYBRIDS).get(family, {}), **settings})
    make = transformers.Mistral4ForCausalLM._from_config if family == "mistral4" else AutoModelForCausalLM.from_config
    return make(config, attn_implementation="eager").eval()


def build_vision(family):
    """A new stock model in which an image takes the place of four `IMAGE_TOKEN`s."""
    torch.manual_seed(0)
    text = {**_BASE, **_GROUPED}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    if family == "gemma3":
        text |= {**DECODERS["gemma3_text"], "sliding_window": 12}
        settings = {"mm_tokens_per_image": 4, "image_token_index": IMAGE_TOKEN}
    elif family == "paligemma":
        text |= {"model_type": "gemma"}
        settings = {"projection_dim": 32, "image_token_index": IMAGE_TOKEN}
    elif family in ("qwen3_vl", "qwen3_5"):
        axes = {"mrope_section": [4, 2, 2], "mrope_interleaved": True, "partial_rotary_factor": 1.0}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, **axes}
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_heads": 2}
        vision |= {"patch_size": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        text |= LATER_HYBRIDS["qwen3_5_text"] if family == "qwen3_5" else {}
        settings = {"image_token_id": IMAGE_TOKEN}
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        del text["head_dim"]
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
        settings = {"image_token_id": IMAGE_TOKEN}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if "projector" in name or "merger" in name:  # or every image would look alike
            torch.nn.init.normal_(weight, std=0.5)
    return model


@functools.cache
def stock(family):
    """The family's stock model, shared between tests: leave it unchanged."""
    with torch.random.fork_rng():
        return build(family)


def patched(family, **options):
    return kvstore.patch(copy.deepcopy(stock(family)), **options)


@functools.cache
def twins(family):
    """The stock model and a bare patch of it, both shared between tests."""
    return stock(family), patched(family)


def pretrained(name, loader=AutoModelForCausalLM, **options):
    """A real model in float32, or a skip where it cannot be fetched."""
    try:
        return loader.from_pretrained(name, dtype=torch.float32, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded here: {error}")


def tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(lengths, seed=0):
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return {"input_ids": tokens(*mask.shape, seed=seed) * mask, "attention_mask": mask}


def run(model, *args, max_new_tokens=6, **options):
    """`generate` from a fixed seed, with its logits and cache."""
    torch.manual_seed(1)
    return model.generate(
        *args, max_new_tokens=max_new_tokens, return_dict_in_generate=True, output_logits=True, **options
    )


def count_tokens(model):
    """A list that grows by the tokens of each pass."""
    counts = []
    first_norm = next(module for name, module in model.get_decoder().named_modules() if name.endswith(_FIRST_NORMS))
    first_norm.register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].shape[:2].numel()))
    return counts


def prompt_tokens(counts, rows=1, new_tokens=6):
    """How many of the counted tokens were a prompt's, after one `run`."""
    return sum(counts) - rows * (new_tokens - 1)


def assert_close(found, expected):
    """Equal but for the order of float32 sums; one wrong key moves these models' logits by 0.01 and more."""
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def assert_same_run(found, expected):
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_close(torch.stack(found.logits), torch.stack(expected.logits))

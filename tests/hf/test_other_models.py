"""Every causal language model in transformers either matches stock or is refused."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kvstore
from tests.hf.models import DECODERS, VOCABULARY, WINDOW, assert_close, left_padded, run

MOST_PARAMETERS = 30_000_000
SMALL = {
    VOCABULARY: ["vocab_size", "vocab_size_per_layer_input"],
    WINDOW: ["sliding_window", "attention_chunk_size"],
    64: ["hidden_size", "n_embd", "d_model", "mamba_d_ssm"],
    48: ["intermediate_size", "ffn_dim", "decoder_ffn_dim", "moe_intermediate_size", "ffn_hidden_size", "n_inner"],
    16: ["head_dim", "kv_lora_rank", "q_lora_rank", "shared_expert_intermediate_size", "v_head_dim", "mamba_d_state"],
    8: ["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "mamba_chunk_size"],
    4: [
        "num_hidden_layers",
        "num_layers",
        "n_layer",
        "decoder_layers",
        "num_attention_heads",
        "n_head",
        "decoder_attention_heads",
        "num_key_value_heads",
        "num_experts",
        "num_local_experts",
        "n_routed_experts",
    ],
    2: ["num_experts_per_tok", "moe_topk", "moe_k"],
    1: ["n_group", "topk_group", "bos_token_id", "H_cycles", "L_cycles"],
    0: ["pad_token_id"],
    0.2: ["initializer_range", "init_std"],
}


def small_settings(config):
    sizes = {name: value for value, names in SMALL.items() for name in names}
    settings = {name: sizes[name] for name, value in config.to_dict().items() if name in sizes and value is not None}
    if hasattr(config, "is_decoder"):
        settings["is_decoder"] = True
    if "text_config" in config.sub_configs and config.text_config is not None:
        settings["text_config"] = {"model_type": config.text_config.model_type, **small_settings(config.text_config)}
    return settings


def results(model):
    inputs = left_padded([19, 7])
    logits = model(**inputs).logits[inputs["attention_mask"].bool()]
    return logits, run(model, **inputs, max_new_tokens=3, num_beams=2, eos_token_id=None, do_sample=False).logits


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - set(DECODERS)))
@torch.no_grad()
def test_matches_stock_or_is_refused(family):
    try:
        config = AutoConfig.for_model(family, **small_settings(AutoConfig.for_model(family)))
        with torch.device("meta"):
            size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
        assert size < MOST_PARAMETERS, "too large"
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
        expected = results(model)
    except Exception as error:
        pytest.skip(f"the stock model does not run on a shrunken config: {type(error).__name__}")
    try:
        kvstore.patch(model)
    except kvstore.UnsupportedModelError as error:
        print(f"refused: {error}")
        torch.testing.assert_close(results(model), expected)
    else:
        assert_close(results(model), expected)

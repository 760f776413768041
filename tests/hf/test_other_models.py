"""The causal language models in transformers, by name: those that match stock, and those that are refused."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import kvstore
from tests.hf.models import DECODERS, VOCABULARY, WINDOW, assert_close, left_padded, run

ACCEPTED = """
    afmoe apertus apertus1p5_text arcee aria_text bart beam bert bert-generation bigbird_pegasus biogpt bitnet
    blenderbot-small camembert codegen cohere cohere2 cohere2_moe ctrl cwm data2vec-text electra emu3 ergo ernie
    ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon flex_olmo flint fuyu gemma gemma4 gemma4_text
    gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt-sw3 gpt_bigcode gptj granite granite_swa
    granitemoe granitemoe_swa granitemoeshared helium hrm_text hy_v3 hyperclovax inkling_text internlm3 iquestcoder
    jais2 kolibri1 laguna lara_mini lfm3 llama4 marian mbart mellum minicpm3 minicpm5_moe minimax_m2
    minimax_m3_vl_text ministral3 moshi nanochat nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt param2moe pegasus
    persimmon phi plbart qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe roberta roberta-prelayernorm
    roc_bert sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma whisper xlm-roberta
    xlm-roberta-xl axk2 hy_v4 qwen4 qwen4_moe qwen4_moe_text
"""
REFUSED = """
    big_bird bloom cpmant deepseek_v4 diffllama doge falcon_mamba gpt_neox_japanese jetmoe mamba megatron-bert
    minimax mllama modernbert-decoder mpt mvp openai-gpt prophetnet recurrent_gemma rembert roformer trocr xglm xlnet
"""
MOST_PARAMETERS = 30_000_000
SMALL = {
    VOCABULARY: ["vocab_size", "vocab_size_per_layer_input"],
    WINDOW: ["sliding_window", "attention_chunk_size"],
    24: ["index_n_heads", "indexer_n_heads"],  # so that an indexer's scores are seldom tied at zero
    12: ["index_topk", "indexer_budget"],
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


def small_model(family):
    config = AutoConfig.for_model(family, **small_settings(AutoConfig.for_model(family)))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    assert size < MOST_PARAMETERS, "too large"
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()


def sampled(families):
    """Every tenth runs by default."""
    return [name if n % 10 == 0 else pytest.param(name, marks=pytest.mark.slow) for n, name in enumerate(families)]


@pytest.mark.parametrize("family", sampled(ACCEPTED.split()))
@torch.no_grad()
def test_an_accepted_family_matches_stock(family):
    model = small_model(family)
    expected = results(model)
    assert_close(results(kvstore.patch(model)), expected)


@pytest.mark.parametrize("family", sampled(REFUSED.split()))
@torch.no_grad()
def test_a_refused_family_stays_as_it_was(family):
    model = small_model(family)
    expected = results(model)
    with pytest.raises(kvstore.UnsupportedModelError):
        kvstore.patch(model)
    torch.testing.assert_close(results(model), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - {*DECODERS, *(ACCEPTED + REFUSED).split()})
)
@torch.no_grad()
def test_any_other_family_matches_stock_or_is_refused(family):
    try:
        model = small_model(family)
        expected = results(model)
    except Exception as error:  # nothing of kvstore has run yet
        pytest.skip(f"the stock model does not run on a shrunken config: {type(error).__name__}")
    try:
        kvstore.patch(model)
    except kvstore.UnsupportedModelError as error:
        print(f"refused: {error}")
        torch.testing.assert_close(results(model), expected)
    else:
        assert_close(results(model), expected)

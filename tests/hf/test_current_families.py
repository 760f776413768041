"""Recent families, by name, with the features that their checkpoints use and that a shrunken default config lacks."""

import copy

import pytest

import kvstore
from kvstore.hf import generate_batch
from tests.hf.models import DECODERS, LATER_HYBRIDS, WINDOW, assert_same_run, build, build_vision, left_padded, run
from tests.hf.test_digests import about_an_image, with_images
from tests.hf.test_scheduler import alone

# Past 16 positions, these scale their queries by the position.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
GROUPED, LINEAR = DECODERS["llama"], LATER_HYBRIDS["qwen3_5_text"]
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 16}
FAMILIES = {
    **{name: {} for name in LATER_HYBRIDS},
    "qwen3_5_moe_text": DECODERS["qwen3_next"],
    "qwen4_moe_text": DECODERS["qwen3_next"] | DECODERS["qwen4_text"],
    "gemma4_text": {**GEMMA_EXPERTS, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "glm4_moe_lite": DECODERS["deepseek_v3"],
    "minimax_m2": DECODERS["mixtral"],
    "ministral3": {**GROUPED, "max_position_embeddings": 256, "rope_parameters": YARN},
    "mistral4": {
        **DECODERS["deepseek_v3"],
        "qk_nope_head_dim": 8,
        "max_position_embeddings": 256,
        "rope_parameters": {**YARN, "partial_rotary_factor": 0.5},
    },
    "olmo3": {**DECODERS["gemma3_text"], "sliding_window": WINDOW},
    "olmo_hybrid": LINEAR,
    "smollm3": {"num_key_value_heads": 2, "no_rope_layers": [1, 0]},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_stock_in_padded_beams_and_in_the_scheduler(family):
    reference, inputs = build(family, **copy.deepcopy(FAMILIES[family])), left_padded([40, 13])
    model = kvstore.patch(copy.deepcopy(reference))
    assert_same_run(run(model, **inputs, num_beams=2), run(reference, **inputs, num_beams=2))
    prompts = [row[row != 0].tolist() for row in inputs["input_ids"]]
    assert generate_batch(model, prompts, 5) == [alone(reference, prompt, max_new_tokens=5) for prompt in prompts]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_it_matches_stock_on_one_image_after_another(family, options):
    reference = build_vision(family)
    model = kvstore.patch(copy.deepcopy(reference))
    cache = run(model, **with_images(family, about_an_image(1), 1)).cache
    inputs = with_images(family, about_an_image(1), 2) | options
    assert_same_run(run(model, **inputs, cache=cache), run(reference, **inputs))

"""Models that choose their keys with an indexer of their own. test_families.py runs them in every mode too."""

import copy

import pytest
import torch

import kvstore
from kvstore import UnsupportedModelError
from kvstore.hf import PagedCache, generate_batch
from kvstore.hf.step import indexer
from tests.hf.models import INDEXERS, assert_close, assert_same_run, build, left_padded, patched, run, stock, tokens
from tests.hf.test_checkpoints import Asker, text
from tests.hf.test_prefix_cache import Served
from tests.hf.test_scheduler import alone
from tests.support.accuracy import FORMATS

indexers = pytest.mark.parametrize("family", INDEXERS)


@indexers
def test_attention_reads_only_what_the_indexer_chose(family):
    counts = []
    model = patched(family, on_attend=lambda *_, visible=None, **__: counts.append(visible))
    run(model, tokens(1, 100), max_new_tokens=2)
    read = [int((each >= 0).sum(-1).max()) for each in counts if each is not None]
    assert read and all(6 <= count <= 11 for count in read)


@indexers
@torch.no_grad()
def test_a_long_prompt_is_scored_in_pieces(family, monkeypatch):
    monkeypatch.setattr(indexer, "_MOST_PAIRS", 150 * 19)
    assert_close(patched(family)(tokens(2, 150)).logits, stock(family)(tokens(2, 150)).logits)


@indexers
@pytest.mark.parametrize("kept", [32, 61, 62, 63, 64])
def test_it_rolls_back_into_any_group_and_through_a_file(family, kept, tmp_path):
    ask = Asker(family)
    ask.cache.prefill(ask.model, text(kept)).prefill(ask.model, text(90)).save(tmp_path / "cache")
    for _ in range(2):
        assert ask(text(kept, 1)) == 20
        assert_same_run(ask.output, run(stock(family), text(kept, 1)))
        ask.cache = PagedCache.load(tmp_path / "cache", ask.model)


@indexers
def test_the_prefix_cache_keeps_its_keys_too(family, tmp_path):
    served = Served(family, kvstore.PrefixCache(0, directory=tmp_path))
    assert [served(text(130)), served(text(130, 1))] == [130, 20]


@indexers
@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_in_every_format_the_first_indexer_chooses_as_in_the_stock_model(family, kv_dtype):
    def first_choice_and_logits(**options):
        choices = []
        model = patched(family, on_attend=lambda *_, visible=None, **__: choices.append(visible), **options)
        logits = torch.stack(run(model, tokens(1, 60), max_new_tokens=1).logits)
        return next(each for each in choices if each is not None), logits

    expected, exact = first_choice_and_logits()
    found, rounded = first_choice_and_logits(kv_dtype=kv_dtype, exact_tokens=0)
    assert torch.equal(found, expected)
    assert rounded.isfinite().all() and torch.equal(rounded, exact) == (kv_dtype == "f32")


@indexers
@torch.no_grad()
def test_under_exact_tokens_a_short_text_loses_next_to_nothing(family):
    found, expected = (model(tokens(1, 60)).logits for model in (patched(family, kv_dtype="rot2"), stock(family)))
    assert (found - expected).norm(dim=-1).median() < 0.01 * expected.norm(dim=-1).median()


def test_sources_wider_than_a_head_roll_back_too():
    reference = build("qwen4_text", head_dim=256, indexer_head_dim=256)  # the default sizes
    model = kvstore.patch(copy.deepcopy(reference))
    cache = PagedCache(model).prefill(model, text(90))
    assert_same_run(run(model, text(62, 1), cache=cache), run(reference, text(62, 1)))


def test_blocks_start_at_a_rows_first_token_whatever_its_padding():
    reference = build("minimax_m3_vl_text", index_block_size=4, index_topk_blocks=3)
    model, inputs = kvstore.patch(copy.deepcopy(reference)), left_padded([50, 39, 5])
    prompts = [row[row != 0].tolist() for row in inputs["input_ids"]]
    expected = [alone(reference, prompt, max_new_tokens=6) for prompt in prompts]
    assert run(model, **inputs).sequences[:, -6:].tolist() == expected == generate_batch(model, prompts, 6)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text"])
def test_it_compiles_as_one_graph(family, monkeypatch, recwarn):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile(*args, **options, backend="aot_eager"))
    inputs, prompts = left_padded([30, 21]), [tokens(count).tolist() for count in (20, 9, 33)]
    model = patched(family, compile=True)
    assert_same_run(run(model, **inputs), run(stock(family), **inputs))
    assert generate_batch(model, prompts, 4) == [alone(stock(family), each, max_new_tokens=4) for each in prompts]
    assert not [warning for warning in recwarn if "one graph" in str(warning.message)]


def test_what_an_indexer_cannot_follow_is_refused():
    with pytest.raises(UnsupportedModelError, match=r"streaming .* indexer"):
        patched("deepseek_v32", streaming=kvstore.Streaming(20))
    with pytest.raises(ValueError, match="by its indexer"):
        patched("deepseek_v32", sparse=kvstore.Sparse())
    model = patched("deepseek_v32")
    cache = PagedCache(model).prefill(model, tokens(1, 9))
    with pytest.raises(UnsupportedModelError, match="hides cached tokens"):
        model(tokens(1, 1), attention_mask=(torch.arange(10) != 4).long()[None], cache=cache)
    with pytest.raises(ValueError, match="padding"):
        run(model, **left_padded([9, 4])).cache.to_dynamic()


def test_deepseek_v4_is_refused_with_its_reason():
    sizes = {"num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
    experts = {"moe_intermediate_size": 16, "n_routed_experts": 2, "num_experts_per_tok": 2}
    model = build("deepseek_v4", **sizes, **experts, index_head_dim=32, index_n_heads=2)
    with pytest.raises(UnsupportedModelError, match="compressed groups of tokens"):
        kvstore.patch(model)


@pytest.mark.parametrize(("lengths", "slots"), [([40, 40], 1), ([40, 30], 40)])
def test_gemma_4s_shared_layers_run_for_the_last_token_alone_where_they_can(lengths, slots):
    model, seen = patched("gemma4_text"), []
    model.model.layers[-1].register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[1]))
    inputs = left_padded(lengths)
    assert_same_run(run(model, **inputs), run(stock("gemma4_text"), **inputs))
    assert seen[0] == slots

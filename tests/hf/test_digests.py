"""A reused cache gives what a fresh one would, also where prompts differ in more than their token ids."""

import copy

import pytest
import torch

import kvstore
from kvstore.hf import PagedCache
from tests.hf.models import (
    IMAGE_TOKEN,
    assert_same_run,
    build_vision,
    count_tokens,
    patched,
    prompt_tokens,
    run,
    stock,
    tokens,
)

TEXT = tokens(1, 30)


def changed_from(slot, values, by=1):
    values = values.clone()
    values[:, slot:] += by
    return values


def embedded(family, ids):
    return stock(family).get_input_embeddings()(ids).detach()


def inputs_that_change_at(slot):
    """Inputs for TEXT, and others that differ from `slot` on."""
    embeddings, positions, types = embedded("gpt2", TEXT), torch.arange(30)[None], torch.zeros_like(TEXT)
    return {
        "token_type_ids": ({"input_ids": TEXT, "token_type_ids": x} for x in (types, changed_from(slot, types))),
        "position_ids": ({"input_ids": TEXT, "position_ids": x} for x in (positions, changed_from(slot, positions))),
        "inputs_embeds": ({"inputs_embeds": x} for x in (embeddings, changed_from(slot, embeddings, torch.randn(32)))),
    }


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("slot", [0, 12, 30])
@pytest.mark.parametrize("name", ["token_type_ids", "position_ids", "inputs_embeds"])
def test_a_prompt_is_read_again_from_the_first_input_that_differs(name, slot, saved, tmp_path):
    model, (first, second) = patched("gpt2"), inputs_that_change_at(slot)[name]
    cache = model(**{key: value[:, :20] for key, value in first.items()}).cache
    if saved:
        cache.save(tmp_path / "saved")
        cache = PagedCache.load(tmp_path / "saved", model)
    counts = count_tokens(model)
    assert_same_run(run(model, **second, cache=cache), run(stock("gpt2"), **second))
    assert counts[0] == 30 - min(slot, 20)


def test_no_token_types_differ_from_zeros():
    model = patched("gpt2")
    cache = model(TEXT[:, :20], token_type_ids=torch.zeros_like(TEXT[:, :20])).cache
    assert_same_run(run(model, TEXT, cache=cache), run(stock("gpt2"), TEXT))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_chat_may_go_on_in_ids_or_in_their_embeddings(family):
    model = patched(family)
    counts, cache, text = count_tokens(model), PagedCache(model), TEXT
    for name in ("inputs_embeds", "inputs_embeds", "input_ids", "inputs_embeds"):
        inputs, held = {name: text if name == "input_ids" else embedded(family, text)}, cache.get_seq_length()
        counts.clear()
        found = run(model, **inputs, cache=cache, suppress_tokens=[0])
        assert prompt_tokens(counts) == text.shape[1] - held
        assert_same_run(found, run(stock(family), **inputs, suppress_tokens=[0]))
        text = torch.cat((text, found.sequences[:, -6:], tokens(1, 3)), 1)


def test_ids_and_the_embeddings_of_other_ids_share_nothing():
    model, other = patched("llama"), tokens(1, 40, seed=1)
    by_ids, by_embeddings = model(TEXT).cache, model(inputs_embeds=embedded("llama", TEXT)).cache
    for cache, inputs in ((by_ids, {"inputs_embeds": embedded("llama", other)}), (by_embeddings, {"input_ids": other})):
        assert_same_run(run(model, **inputs, cache=cache), run(stock("llama"), **inputs))


def test_keys_made_under_another_mask_are_not_reused():
    model, expected = patched("llama"), run(stock("llama"), TEXT)
    both_ways = model(TEXT[:, :20], attention_mask=torch.ones(1, 1, 20, 20, dtype=torch.bool)).cache
    hiding = model(TEXT[:, :10]).cache
    model(TEXT[:, 10:20], attention_mask=(torch.arange(20) != 3)[None], cache=hiding)
    for cache in (both_ways, hiding):
        assert_same_run(run(model, TEXT, cache=cache), expected)


def with_images(family, ids, *seeds):
    """What a processor makes of `ids` and of one image for each seed."""
    images = (ids == IMAGE_TOKEN).long()
    inputs = {"input_ids": ids, "suppress_tokens": [0, IMAGE_TOKEN]}
    inputs["mm_token_type_ids" if "qwen" in family else "token_type_ids"] = images * (family != "paligemma")
    shape = (16, 24) if "qwen" in family else (1, 3, 8, 8)
    if seeds:
        inputs["pixel_values"] = torch.cat([torch.randn(shape, generator=torch.manual_seed(seed)) for seed in seeds])
    if seeds and "qwen" in family:
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * len(seeds))
    return inputs


def about_an_image(question):
    return torch.cat((TEXT[:, :5], torch.full((1, 4), IMAGE_TOKEN), tokens(1, 6, seed=question)), 1)


@pytest.fixture
def vision(family):
    reference = build_vision(family)
    return reference, kvstore.patch(copy.deepcopy(reference))


@pytest.mark.parametrize(("family", "fed"), [("gemma3", 10), ("qwen2_vl", 10), ("paligemma", 15)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_a_prompt_with_an_image_is_read_again_from_the_image(family, vision, fed, options):
    reference, model = vision
    counts, cache = count_tokens(model), run(model, **with_images(family, about_an_image(1), 1)).cache
    for question, image in ((1, 2), (2, 2)):
        inputs = with_images(family, about_an_image(question), image) | options
        counts.clear()
        assert_same_run(run(model, **inputs, cache=cache), run(reference, **inputs))
        assert counts[0] == fed * options.get("num_beams", 1)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_a_prompt_without_its_image_relies_on_the_cache_or_is_refused(family, vision):
    reference, model = vision
    cache = run(model, **with_images(family, about_an_image(1), 1)).cache
    expected = run(reference, **with_images(family, about_an_image(2), 1))
    assert_same_run(run(model, **with_images(family, about_an_image(2)), cache=cache), expected)
    held = cache.token_ids
    with pytest.raises(ValueError, match=r"from token 6.*images .* up to token 9"):
        run(model, **with_images(family, about_an_image(2)[:, :7]), cache=cache)
    assert cache.token_ids == held


@pytest.mark.parametrize("family", ["qwen2_vl"])
def test_a_prompt_without_its_image_is_refused_once_the_model_has_forgotten_the_images_size(family, vision):
    model = vision[1]
    cache = run(model, **with_images(family, about_an_image(1), 1)).cache
    run(model, **with_images(family, TEXT))
    with pytest.raises(ValueError, match="pass them all again"):
        run(model, **with_images(family, about_an_image(2)), cache=cache)


@pytest.mark.parametrize("family", ["paligemma"])
def test_an_image_that_has_seen_its_question_serves_no_other(family, vision):
    cache = run(vision[1], **with_images(family, about_an_image(1), 1)).cache
    with pytest.raises(ValueError, match="pass them all again"):
        run(vision[1], **with_images(family, about_an_image(2)), cache=cache)


@pytest.mark.parametrize("family", ["gemma3"])
def test_a_later_turn_may_bring_only_its_own_image(family, vision):
    reference, model = vision
    turn = run(model, **with_images(family, about_an_image(1), 1))
    chat = torch.cat((turn.sequences, about_an_image(2)), 1)
    for image in (2, 3):
        found = run(model, **with_images(family, chat, image), cache=turn.cache)
        assert_same_run(found, run(reference, **with_images(family, chat, 1, image)))

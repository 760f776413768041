"""The files and prefix directories that releases wrote open whole, and only in the model that made them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from kvstore.hf import PagedCache
from tests.hf.models import assert_same_run, count_tokens, prompt_tokens, run
from tests.hf.released import CASES, FORMAT_1, FORMAT_2, fill, fill_forks, model_for, prompt, text, with_prefixes

SAVED = Path(__file__).parents[1] / "saved"


def assert_same_answer(name, found, expected):
    if "kv_dtype" in CASES[name][1]:  # another CPU may round a key to the neighbouring step
        torch.testing.assert_close(found.logits[0], expected.logits[0], atol=0.01, rtol=0)
    else:
        assert_same_run(found, expected)


@pytest.mark.parametrize("name", FORMAT_1)
def test_a_released_file_goes_on_as_a_new_cache_does(name):
    model = model_for(name)
    loaded, made = PagedCache.load(SAVED / f"format1-paged-{name}.safetensors", model), fill(name, model)
    assert (loaded.token_ids, loaded.prompt_length, loaded.stats()) == (made.token_ids, 40, made.stats())
    counts, options = count_tokens(model), CASES[name][1]
    found = run(model, **prompt(), cache=loaded)
    # Retrieval observes a prompt's last queries anew.
    assert prompt_tokens(counts, rows=2) == 2 * (45 if "sparse" in options else 5)
    assert_same_answer(name, found, run(model, **prompt(), cache=made))


def test_a_released_file_is_refused_by_other_weights():
    model = model_for("plain")
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[7, 3] += 1e-3
    with pytest.raises(ValueError, match="its weights"):
        PagedCache.load(SAVED / "format1-paged-plain.safetensors", model)


def test_a_released_file_opens_under_a_config_with_a_new_field_on_request():
    model, path = model_for("plain"), SAVED / "format1-paged-plain.safetensors"
    model.config.added_later = 1
    with pytest.raises(ValueError, match="check_config=False"):
        PagedCache.load(path, model)
    assert PagedCache.load(path, model, check_config=False).get_seq_length() == 40


@pytest.mark.parametrize("name", FORMAT_2)
def test_a_file_of_format_2_keeps_its_shared_blocks_and_rolls_back_to_its_prompt(name):
    model = model_for(name)
    loaded, made = PagedCache.load(SAVED / f"format2-paged-{name}.safetensors", model), fill_forks(model)
    assert loaded.token_ids == made.token_ids
    assert name == "streaming" or loaded.stats().used_bytes == made.stats().used_bytes  # rows keep their own sinks
    counts, found = count_tokens(model), run(model, text(60), cache=loaded)
    assert prompt_tokens(counts) == (60 if name == "sparse" else 10)
    assert_same_answer(name, found, run(model, text(60)))


@pytest.mark.parametrize("name", FORMAT_2)
def test_a_released_prefix_directory_still_hits(name, tmp_path, monkeypatch):
    directory = shutil.copytree(SAVED / "format2-prefixes" / name, tmp_path / name)
    model, prefixes = with_prefixes(name, directory)
    settings = json.loads((directory / "config.json").read_text())  # a later transformers may have more
    monkeypatch.setattr(type(model.config), "to_dict", lambda _: settings)
    found = run(model, text(300))
    assert prefixes.stats().hit_tokens == {"sparse": 170, "hybrid": 70}.get(name, 64)
    assert_same_answer(name, found, run(model, text(300), cache=PagedCache(model)))

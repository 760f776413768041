"""`PagedCache` files of the first release open whole, and only in the model that made them."""

import pickle
import re
from pathlib import Path

import pytest
import torch

from kvstore.hf import PagedCache
from kvstore.hf.model import linears
from kvstore.hf.model.layout import patch_of
from tests.hf.models import assert_same_run, count_tokens, prompt_tokens, run
from tests.hf.released import CASES, fill, model_for, prompt

SAVED = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize("name", CASES)
def test_a_released_file_goes_on_as_a_new_cache_does(name):
    model = model_for(name)
    loaded, made = PagedCache.load(SAVED / f"format1-paged-{name}.safetensors", model), fill(name, model)
    assert (loaded.token_ids, loaded.prompt_length, loaded.stats()) == (made.token_ids, 40, made.stats())
    counts, options = count_tokens(model), CASES[name][1]
    found = run(model, **prompt(), cache=loaded)
    # Retrieval observes a prompt's last queries anew.
    assert prompt_tokens(counts, rows=2) == 2 * (45 if "sparse" in options else 5)
    expected = run(model, **prompt(), cache=made)
    if "kv_dtype" in options:  # another CPU may round a key to the neighbouring step
        torch.testing.assert_close(found.logits[0], expected.logits[0], atol=0.01, rtol=0)
    else:
        assert_same_run(found, expected)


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


@pytest.mark.parametrize(("name", "old"), [("sparse", "sparse"), ("streaming", "streaming"), ("latent", "hf.latent")])
def test_a_patched_model_that_the_first_release_pickled_runs(name, old):
    """A real one would be tied to one transformers, so a new pickle gets the old names and loses the new fields."""
    model = model_for(name)
    expected = run(model, **prompt())
    del vars(patch_of(model).options)["compile"], model.forward.compiles
    linears.remove(model)
    data = re.sub(rb"kvstore\.hf\.(model|step)\.", b"kvstore.hf.", pickle.dumps(model, protocol=3))
    data = data.replace(b"kvstore.retrieval.settings\n", b"kvstore.sparse\n")
    data = data.replace(b"kvstore.options\n", b"kvstore.streaming\n")
    assert f"kvstore.{old}\n".encode() in data
    assert_same_run(run(pickle.loads(data), **prompt()), expected)

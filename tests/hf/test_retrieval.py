"""Sparse attention under `patch`: all that follows the prompt is sparse, however it is generated."""

import copy

import pytest
import torch

import kvstore
from kvstore import Sparse
from kvstore.hf import PagedCache, Scheduler
from tests.hf.models import assert_close, assert_same_run, left_padded, patched, run, stock, tokens
from tests.hf.test_scheduler import alone, drain

SMALL = {"budget": 80, "sink_tokens": 4, "local_tokens": 8, "dense_layers": 0}
SETTINGS = {
    "auto": Sparse(**SMALL),
    "preselect": Sparse(**SMALL, selector="minmax", preselect=1),
    "important": Sparse(**SMALL, selector="important"),
}
settings = pytest.mark.parametrize("sparse", SETTINGS.values(), ids=SETTINGS)
PROMPT = tokens(1, 300)


def test_the_prompt_is_dense_and_the_answer_reads_its_budget():
    found, dense = run(patched("llama", sparse=SETTINGS["auto"]), PROMPT), run(stock("llama"), PROMPT)
    assert_close(found.logits[0], dense.logits[0])
    assert (found.logits[1] - dense.logits[1]).abs().max() > 1e-3
    assert found.cache.stats().read_share == pytest.approx(5 * 80 / sum(range(301, 306)), rel=0.02)


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_a_budget_that_covers_the_text_is_dense(family):
    found = run(patched(family, sparse=Sparse(512, dense_layers=0)), PROMPT)
    assert_same_run(found, run(stock(family), PROMPT))
    assert found.cache.stats().read_share == 1.0


@settings
def test_chunks_speculation_and_reuse_change_nothing(sparse):
    model = patched("llama", sparse=sparse)
    expected = run(model, PROMPT, max_new_tokens=12)
    used = run(model, torch.cat((PROMPT[:, :280], tokens(1, 30, seed=1)), 1)).cache
    for options in [
        {"prefill_chunk_size": 299},
        {"prefill_chunk_size": 64},
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": stock("llama")},
        {"cache": PagedCache(model).prefill(model, PROMPT[:, :290])},
        {"cache": used},
    ]:
        assert_same_run(run(model, PROMPT, max_new_tokens=12, **options), expected)


@settings
def test_a_padded_row_and_a_beam_retrieve_as_they_do_alone(sparse):
    model, inputs = patched("llama", sparse=sparse), left_padded([300, 200])
    together, single = run(model, **inputs), run(model, inputs["input_ids"][1:, 100:])
    assert_close(torch.stack(together.logits)[:, 1:], torch.stack(single.logits))

    beams = run(model, PROMPT, num_beams=3, num_return_sequences=3, output_scores=True, length_penalty=0.0)
    cache = PagedCache(model)
    cache.prompt_length = 300
    scores = model(beams.sequences, cache=cache).logits[:, 299:-1].log_softmax(-1)
    assert_close(beams.sequences_scores, scores.gather(2, beams.sequences[:, 300:, None]).sum((1, 2)))


@settings
def test_scheduled_requests_retrieve_as_they_do_alone(sparse):
    prompts = [PROMPT[0].tolist(), PROMPT[0, :250].tolist() + [5] * 20, tokens(120, seed=2).tolist()]
    model = patched("llama", sparse=sparse, max_tokens=576)
    scheduler = Scheduler(model, chunk_tokens=100)
    for prompt in prompts:
        scheduler.add(prompt, max_new_tokens=130)
    assert drain(scheduler) == [alone(model, prompt, max_new_tokens=130) for prompt in prompts]
    assert scheduler.stats().preemptions > 0 and scheduler.stats().shared_tokens > 0


def test_one_prefill_serves_other_budgets():
    model = patched("llama", sparse=SETTINGS["auto"])
    cache = PagedCache(model).prefill(model, PROMPT[:, :-1])
    for sparse in (Sparse(**{**SMALL, "budget": 160}), None):
        kvstore.patch(model, sparse=sparse)
        assert_same_run(run(model, PROMPT, cache=copy.deepcopy(cache)), run(model, PROMPT))
    plain = PagedCache(model)
    with pytest.raises(ValueError, match="without `sparse`"):
        run(kvstore.patch(model, sparse=SETTINGS["auto"]), PROMPT, cache=plain)


def test_on_attend_measures_recall_and_chooses_keys():
    recalls = []

    def measure(cache, layer, step, q, **options):
        if len(q) == 1:
            recalls.append(cache.recall(layer, step, q, **options))

    run(patched("llama", sparse=SETTINGS["auto"], on_attend=measure), PROMPT)
    assert torch.stack(recalls).shape == (5 * 2, 1, 4)
    assert torch.stack(recalls).min() > 0 and torch.stack(recalls).mean() < 1

    def last_three(cache, layer, step, q, **options):
        places = torch.arange(int(step.cache_seqlens) - len(q), int(step.cache_seqlens), dtype=torch.int32)
        return (places[:, None, None] - torch.arange(3, dtype=torch.int32)).clamp(min=-1)

    band = torch.ones(20, 20).tril().triu(-2).log()[None, None]
    found = patched("llama", on_attend=last_three)(PROMPT[:, :20]).logits
    assert_close(found, stock("llama")(PROMPT[:, :20], attention_mask=band).logits)


def test_sparse_on_a_model_of_sliding_layers_alone_is_refused():
    with pytest.raises(ValueError, match="nothing to do"):
        patched("mistral", sparse=Sparse())

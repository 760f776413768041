"""Recurrent layers and sliding windows roll back, to the nearest checkpoint."""

import copy
from dataclasses import astuple

import pytest
import torch

import kvstore
from kvstore.engine import checkpoints
from kvstore.hf import PagedCache
from tests.hf.models import (
    HYBRIDS,
    LATER_HYBRIDS,
    assert_same_run,
    count_tokens,
    left_padded,
    patched,
    prompt_tokens,
    run,
    stock,
    tokens,
)

DOCUMENT = tokens(1, 2300)


def text(length, *endings):
    """That much of the document, and then 20 other tokens for each ending."""
    return torch.cat([DOCUMENT[:, :length], *(tokens(1, 20, seed=seed) for seed in endings)], 1)


class Asker:
    def __init__(self, family, **options):
        self.model, self.reference = patched(family, **options), patched(family, **options)
        self.cache, self.counts = PagedCache(self.model), count_tokens(self.model)

    def __call__(self, prompt, **options):
        """Check the answer against a fresh cache's, and return how many of the prompt's tokens were read."""
        self.counts.clear()
        self.output = run(self.model, prompt, cache=self.cache, **options)
        assert_same_run(self.output, run(self.reference, prompt, **options))
        return prompt_tokens(self.counts)


@pytest.mark.parametrize("family", [*HYBRIDS, *LATER_HYBRIDS])
def test_a_hybrid_reads_one_document_once_for_many_questions(family):
    ask = Asker(family)
    ask.cache.prefill(ask.model, text(150))
    assert [ask(text(150, seed)) for seed in (1, 2, 3, 3)] == [20, 20, 20, 1]
    assert_same_run(ask.output, run(stock(family), text(150, 3)))
    assert ask(text(150)) == 1


@pytest.mark.parametrize(("family", "read"), [("lfm2", 1500 - 1024), ("gemma2", 1500 - 1024), ("llama", 0)])
def test_a_text_that_parts_anywhere_goes_back_to_a_spaced_checkpoint_and_only_once(family, read):
    ask = Asker(family)
    ask.cache.prefill(ask.model, DOCUMENT)
    assert ask(text(1500, 1)) == read + 20
    assert ask(torch.cat([text(1500, 2), tokens(1, 600)], 1)) == 620
    assert ask(text(1500, 3)) == 20
    assert ask(text(99, 4)) == (99 if read else 0) + 20


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma2"])
@pytest.mark.parametrize(("opening", "read_again"), [(0, 0), (1, 0), (3, 5)])
def test_a_chat_that_drops_earlier_reasoning_reads_on_from_the_end_of_the_last_prompt(family, opening, read_again):
    """The template's last `opening` tokens begin the reasoning, which outlasts what a window can roll back."""
    ask, history = Asker(family), text(200)
    for turn in (1, 2):
        history = torch.cat([history, tokens(1, 30, seed=turn + 4)], 1)
        prompt = torch.cat([history, torch.full((1, opening), 2)], 1)
        reasoned = torch.cat([prompt, torch.full((1, 1), 2), tokens(1, 400, seed=9)], 1)
        run(ask.model, prompt, cache=ask.cache, max_new_tokens=1)
        with torch.no_grad():
            for part in reasoned[:, prompt.shape[1] :].split(100, 1):
                ask.model(part, cache=ask.cache)
        history = torch.cat([history, tokens(1, 20, seed=turn)], 1)
        assert ask(history) == 20 + (read_again if family != "gemma2" else 0)


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 7}], ids=str
)
@pytest.mark.parametrize("family", ["lfm2", "qwen3_next", "falcon_h1"])
def test_checkpoints_serve_every_mode(family, options):
    ask = Asker(family)
    for prompt in (text(60, 1, 1), text(60, 2, 2), text(60, 2, 2), text(60, 1)):
        ask(prompt, **options)
    assert ask(text(60, 3)) <= 20 + 7


def test_padding_is_never_left_alone_in_a_pass():
    """Recurrent layers take a pass of one slot for a decode step, and mask nothing in it."""
    model, inputs = patched("lfm2"), left_padded([9, 8])  # a checkpoint would be due after the first slot
    assert_same_run(run(model, **inputs), run(stock("lfm2"), **inputs))


def test_a_stream_rolls_back_to_its_prompt():
    ask = Asker("llama", streaming=kvstore.Streaming(40))
    ask.cache.prefill(ask.model, text(600))
    assert ask(torch.cat([text(600), tokens(1, 900, seed=1)], 1)) == 900
    assert ask(text(600, 2)) == 20


def test_checkpoints_are_bounded_in_number_and_bytes(monkeypatch):
    ask = Asker("lfm2")
    for length in range(30, 400, 30):
        ask.cache.prefill(ask.model, text(length))
    kept = ask.cache.runner.rows[0].checkpoints
    assert len(kept) == checkpoints.MOST_CHECKPOINTS
    monkeypatch.setattr(checkpoints, "MOST_BYTES", 3 * kept[0].size_bytes(only_windows=True))
    assert ask(text(390, 1)) == 20
    assert len(ask.cache.runner.rows[0].checkpoints) == 3
    assert ask(text(390, 2)) == 20


@pytest.mark.parametrize("family", ["lfm2", "gemma2"])
def test_checkpoints_follow_a_copy_and_go_with_their_cache(family):
    ask = Asker(family)
    original = PagedCache(ask.model).prefill(ask.model, text(1600))
    assert original.stats().checkpoint_bytes > 0
    ask.cache, pools = copy.deepcopy(original), original.runner.store.pools
    original.reset()
    assert original.stats().checkpoint_bytes == 0
    assert ask(text(1024, 1)) == 20
    ask.cache.reset()
    assert [kind.cache.pool.allocator.used for kind in pools.kinds] == [0] * len(pools.kinds)


@pytest.mark.parametrize("family", ["lfm2", "gemma2", "qwen3_5_text"])
def test_a_saved_cache_still_rolls_back_to_its_prompt(family, tmp_path):
    ask = Asker(family)
    ask(text(500))
    with torch.no_grad():
        for part in tokens(1, 400, seed=9).split(100, 1):
            ask.model(part, cache=ask.cache)
    ask.cache.save(tmp_path / "cache")
    ask.cache = PagedCache.load(tmp_path / "cache", ask.model)
    assert ask(text(500, 1)) == 20


def test_a_failed_call_leaves_the_checkpoints_as_they_were():
    ask = Asker("qwen3_next")
    ask.cache.prefill(ask.model, text(200))
    before = ask.cache.stats()
    with pytest.raises(ZeroDivisionError):
        run(ask.model, text(80, 1), cache=ask.cache, logits_processor=[lambda *_: 1 / 0])
    assert astuple(ask.cache.stats()) == astuple(before)
    assert ask(text(199, 1)) == 20

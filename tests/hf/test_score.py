"""`kvstore.hf.score` reads a context once, and its continuations as decoding does."""

import pytest
import torch

import kvstore
from kvstore.hf import PagedCache, score
from tests.hf.models import assert_close, count_tokens, patched, stock, tokens
from tests.hf.test_scheduler import alone

CONTEXT = tokens(400).tolist()
ENDINGS = [tokens(1 + n % 7, seed=n + 1).tolist() for n in range(50)]


def expected_logprobs(logits, ending):
    return logits.log_softmax(-1)[range(len(ending)), ending]


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm2"])
@torch.no_grad()
def test_many_continuations_read_their_context_once_and_get_stock_log_probabilities(family):
    model, greedy = patched(family), alone(stock(family), CONTEXT, max_new_tokens=4)
    counts, endings = count_tokens(model), [*ENDINGS, greedy, [*greedy[:3], greedy[3] ^ 1], []]
    found = score(model, [CONTEXT] * len(endings), endings)
    assert sum(counts) == 384 + 16 * len(endings) + sum(map(len, endings))  # each has its own last block
    for own, ending in zip(found, endings, strict=True):
        logits = stock(family)(torch.tensor([CONTEXT + ending])).logits[0, 399:-1]
        assert_close(torch.tensor(own.logprobs), expected_logprobs(logits, ending))
        assert own.is_greedy == (logits.argmax(-1).tolist() == ending)
    assert [own.is_greedy for own in found[-3:]] == [True, False, True]


@torch.no_grad()
def test_a_sparse_model_is_scored_as_it_decodes():
    model, ending = (
        patched("llama", sparse=kvstore.Sparse(48, sink_tokens=4, local_tokens=8, dense_layers=0)),
        ENDINGS[6],
    )
    cache = PagedCache(model)
    logits = [model(torch.tensor([part]), cache=cache).logits[0, -1] for part in [CONTEXT, *([x] for x in ending)]]
    (sparse,), (dense,) = (score(own, [CONTEXT], [ending]) for own in (model, patched("llama")))
    assert_close(torch.tensor(sparse.logprobs), expected_logprobs(torch.stack(logits), ending))
    assert abs(sum(sparse.logprobs) - sum(dense.logprobs)) > 0.05


def test_a_later_call_starts_from_the_prefix_cache():
    model = patched("llama", prefix_cache=(prefixes := kvstore.PrefixCache(1e8)))
    first, second = (score(model, [CONTEXT], ENDINGS[3:4])[0] for _ in range(2))
    assert prefixes.stats().hit_tokens == 399
    assert_close(torch.tensor(second.logprobs), torch.tensor(first.logprobs))


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [([[3]], [], "1 contexts, but 0"), ([[3], []], [[4], [4]], r"contexts\[1\] is empty"), ([[3]], [[97]], "97")],
)
def test_bad_pairs_are_named(contexts, continuations, message):
    with pytest.raises(ValueError, match=message):
        score(patched("llama"), contexts, continuations)

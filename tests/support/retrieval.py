"""Set-ups shared by the tests of retrieval."""

import torch

import kvstore
from kvstore.cache import sparsity_of
from kvstore.retrieval.selection import Queries
from tests.support.batch import Batch
from tests.support.block_rules import BLOCK_SELECTORS

SELECTORS = ("sketch", *BLOCK_SELECTORS)
GRANULARITIES = ("layer", "kv_head", "q_head")


def small_sparse(budget=200, **fields):
    return kvstore.Sparse(budget, **{"sink_tokens": 4, "local_tokens": 40, "dense_layers": 0, **fields})


def sparse_batch(backend, lengths=(), kv_dtype="f32", *, layers=1, **fields):
    return Batch(backend, lengths, kv_dtype, layers=layers, sparse=small_sparse(**fields))


def decode_step(batch, counts, seqs=None):
    return batch.cache.view(seqs or batch.seqs, counts, decode=[True] * len(counts))


def key_lists(visible):
    """[token][choice] -> its keys, having checked that they ascend and that padding only trails."""
    lists = [[[key for key in row if key >= 0] for row in token] for token in visible.tolist()]
    for token, rows in zip(lists, visible.tolist(), strict=True):
        for keys, row in zip(token, rows, strict=True):
            assert row == sorted(set(keys)) + [-1] * (len(row) - len(keys))
    assert visible.dtype == torch.int32
    return lists


def chosen(batch, seq, q, layer=0, **options):
    """The key lists of the last of the queries q."""
    return key_lists(batch.cache.select(layer, decode_step(batch, [len(q)], [seq]), q, **options))[-1]


def reading(cache, layer, step, q, **options):
    """The reference's options for what `attend` reads: the selected keys, and any floors that the kernels find."""
    found, sparse = {"visible": cache.select(layer, step, q, **options)}, sparsity_of(cache, options)
    if sparse is None or layer < sparse.dense_layers:
        return found
    own = cache.retrieval.step_under(step, sparse)
    if own.sparse_sequences is None:
        return found
    _, queries, arguments = cache._checked_queries(layer, step, q, options)
    _, logits, keys = cache.retrieval.choose(Queries(layer, own, queries, sparse, arguments), remember=False)
    if logits is None:
        return found
    floors = torch.cat([logits[..., None].double(), keys[:, None].expand(*logits.shape, 2)], 2)
    return found | {"floors": floors.to(q.device)}

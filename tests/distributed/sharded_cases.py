"""What each rank runs in test_distributed.py. Every rank also keeps an ordinary cache, to compare with."""

import os
import random
import signal
import time
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import kvstore
from kvstore.distributed import ShardedKVCache
from kvstore.retrieval.settings import budget_at
from tests.support import reference
from tests.support.accuracy import FORMATS, assert_attention, assert_same, relative_rms
from tests.support.backends import DEFAULT
from tests.support.batch import Batch, ExactBatch
from tests.support.random_options import NAMES, RandomOptions

FIXED = {"sink_tokens": 4, "local_tokens": 40, "dense_layers": 0}


@dataclass
class Sharded:
    group: object
    shard: str

    def cache(self, *args, **options):
        return ShardedKVCache(*args, shard=self.shard, group=self.group, **options)


def twins(group, shard, lengths=(), kv_dtype="f32", **options):
    """A sharded batch and an ordinary one, with the same tokens."""
    options = {"heads": 10, "kv_heads": 5, "head_dim": 32, **options}
    sharded, plain = (Batch(backend, [], kv_dtype, **options) for backend in (Sharded(group, shard), DEFAULT))
    for length in lengths:
        tokens = plain.tokens(length)
        assert sharded.add(*tokens) == plain.add(*tokens)
    return sharded, plain


def formats(group, shard):
    for kv_dtype in (*FORMATS, ("rot4", "q8_0")):
        sharded, plain = twins(group, shard, [0, 3, 257, 790, 513], kv_dtype)
        assert_same(sharded.stored(), plain.stored())
        for counts in ([1, 1, 1, 1, 1], [0, 3, 2, 30, 1]):
            q = plain.queries(sum(counts))
            found = sharded.check(counts, q)
            if shard == "heads":
                assert_same(found, plain.check(counts, q))


def shapes(group, shard):
    for options in (
        {"kv_heads": 1, "heads": 3, "head_dim": 96, "v_head_dim": 64, "v_from_k": True},
        {"kv_heads": 2, "heads": 2, "v_head_dim": 7, "block_size": 256},
        {"kv_heads": 4, "heads": 4, "block_size": 64, "offload": "cpu"},
    ):
        sharded, _ = twins(group, shard, [900, 2], "bf16", **options)
        sharded.check([1, 0])
        sharded.check([0, 0])
        sharded.check([900, 5])
        sharded.check([3, 5], causal=False)


def options(group, shard):
    sharded, _ = twins(group, shard, [530, 9, 775])
    rng = random.Random(0)
    for seed, names in enumerate([[name] for name in NAMES] + [rng.sample(NAMES, 5) for _ in range(25)] + [NAMES]):
        counts = [[1, 1, 1], [20, 4, 9], [0, 9, 8]][seed % 3 if len(names) > 1 else 1]
        sharded.check(counts, **RandomOptions(sharded, counts, seed).draw(names))


def random_calls(group, shard):
    """Lengths gather round the ends of runs, where a rank holds no key of a run or just one."""
    rng, (sharded, plain) = random.Random(1), twins(group, shard, [0, 0], "rot4", kv_heads=3, heads=3)
    seqs = list(plain.seqs)
    for _ in range(80):
        seq, action = rng.choice(seqs), rng.choice(["extend", "extend", "fork", "truncate", "overwrite", "free"])
        length = plain.cache.length(seq)
        cut = min(length, max(256 * rng.randrange(4) + rng.choice([-1, 0, 1, 1, 2, 40]), 0))
        counts = [rng.choice([0, 1, 30, 300]) for _ in seqs[:3]]
        k, v = plain.tokens(sum(counts))
        for cache in (sharded.cache, plain.cache):
            if action == "extend":
                cache.update(0, cache.extend(seqs[-3:], counts), k, v)
            elif action == "overwrite":
                cache.overwrite(0, seq, cut, k[: length - cut], v[: length - cut])
            elif action == "truncate":
                cache.truncate(seq, cut)
            elif action == "fork":
                child = cache.fork(seq, cut)
            elif len(seqs) > 2:
                cache.free(seq)
        assert sharded.cache.stats() == plain.cache.stats()
        if action == "fork":
            seqs.append(child)
        elif action == "free" and len(seqs) > 2:
            seqs.remove(seq)
        for seq in seqs[-3:]:
            start = rng.randint(0, plain.cache.length(seq)) // 2
            assert_same(sharded.cache.get(0, seq, start), plain.cache.get(0, seq, start))


def lone_keys(group):
    """A rank's first key is no attention sink unless it is the sequence's, so it keeps the centre that it set."""
    sharded, plain = twins(group, "tokens", [600], "rot4")
    for length in (513, 257, 1):
        tokens = plain.tokens(40)
        for batch in (sharded, plain):
            batch.cache.truncate(0, length)
            batch.append(0, *tokens)
        assert_same(sharded.stored(), plain.stored())


def held_bytes(group, shard, lengths):
    sharded, plain = twins(group, shard, lengths, kv_heads=6, heads=6)
    return sharded.cache.local_stats().used_bytes / plain.cache.stats().used_bytes


def sent_bytes(group, shard, length):
    sharded, _ = twins(group, shard, [length], sparse=kvstore.Sparse(256, **FIXED))
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        with mock.patch.object(dist, "all_gather_object", None):
            sharded.cache.attend(0, sharded.append(sharded.seqs[0], *sharded.tokens(1)), sharded.queries(1))
        return [call.args[1].nbytes for call in gather.call_args_list]


def windows(group):
    sharded, plain = twins(group, "heads", [600], window=20, sink_tokens=2)
    tokens, q = plain.tokens(1), plain.queries(1)
    assert_same(*(batch.cache.attend(0, batch.append(0, *tokens), q) for batch in (sharded, plain)))
    assert sharded.cache.stats() == plain.cache.stats()
    assert plain.cache.stats().used_blocks < 600 // 32


def retrieval_by_heads(group, directory):
    prompts = twins(group, "heads", [1024], "q8_0", sparse=kvstore.Sparse(prefill_mass=0.5, dense_layers=0))
    q = torch.randn(100, prompts[0].heads, prompts[0].head_dim, generator=torch.Generator().manual_seed(2))
    assert_same(*(batch.attend(0, q) for batch in prompts))
    assert (prompts[0].cache.select(0, prompts[0].cache.view([0], [100]), q)[-1] < 0).any()
    for settings in ({}, {"selector": "minmax", "preselect": 1, "reuse_tokens": 4, "granularity": "q_head"}):
        results = []
        for batch in twins(group, "heads", [700, 30], "rot4", sparse=kvstore.Sparse(200, **FIXED, **settings)):
            torch.manual_seed(1)
            cache, q = batch.cache, batch.queries(2)
            cache.observe(0, cache.view([0], [2]), q)
            cache.set_importance(0, 0, cache.importance(0, 0).sqrt())
            if settings:
                cache.set_anchors(0, 0, -cache.anchors(0, 0))
            step = cache.view([0, 1], [1, 1])
            results.append([method(0, step, q) for method in (cache.select, cache.recall, cache.attend)])
            path = directory / f"{type(cache).__name__}{'' if batch.cache.__class__ is ShardedKVCache else os.getpid()}"
            cache.save(path, 0)
            results[-1].append(cache.attend(0, cache.view([cache.load(path)], [1]), -q[:1]))
            results[-1].append(torch.tensor(list(path.read_bytes()[:4096])))  # with the checksum
        torch.testing.assert_close(*results, rtol=0, atol=1e-6)


def retrieval_by_tokens(group, settings):
    sparse = kvstore.Sparse(**{"budget": 300, **FIXED, **settings})
    sharded, plain = twins(group, "tokens", [], kv_heads=2, heads=4, sparse=sparse)
    needles, counts, q = [100, 300, 600, 1000], [3, 1, 1, 2], torch.randn(1, 1, 32).expand(7, 4, 32)
    for length in (1538, 1100, 50, 700):
        k, v = plain.tokens(length)
        for needle in needles * (length > 1000):
            k[needle] = 50 * q[0, 0] / q[0, 0].norm() ** 2 * 32**0.5
        sharded.add(k, v), plain.add(k, v)
    cache, step = sharded.cache, sharded.cache.view(sharded.seqs, counts, decode=[True, True, True, False])
    chosen = cache.select(0, step, q)
    for keys, position in zip(chosen, [1535, 1536, 1537, 1099, 49, 698, 699], strict=True):
        for listed in (row[row >= 0].tolist() for row in keys):
            assert listed == sorted(set(listed))
            if position < 1000:
                assert listed == list(range(position + 1))
                continue
            assert {*range(4), *needles, *range(position - 39, position + 1)} <= set(listed)
            assert listed[-1] == position and len(listed) <= budget_at(sparse, position + 1, 32)
    whole = plain.cache.view(plain.seqs, counts)
    torch.testing.assert_close(cache.recall(0, step, q), plain.cache.recall(0, whole, q, visible=chosen))
    q, drawn = plain.queries(7), RandomOptions(sharded, counts)
    for names in ([], ["bool_mask", "alibi_slopes"], ["additive_mask", "window", "sink_logits"]):
        given = drawn.draw(names)
        listed_only = {**given, "sparse": replace(sparse, compensate=False)}
        chosen = cache.select(0, step, q, **listed_only)
        torch.testing.assert_close(
            cache.attend(0, step, q, **listed_only), plain.cache.attend(0, whole, q, visible=chosen, **given)
        )
        seen = plain.cache.select(0, whole, q, sparse=False, **given)
        assert all(
            torch.isin(a[a >= 0], b).all() for a, b in zip(chosen.flatten(0, 1), seen.flatten(0, 1), strict=True)
        )
    if sparse.selector in ("auto", "sketch"):  # each rank gives back the mass that it skipped, to its retrieved keys
        flat = torch.zeros_like(q)
        lse, dense = (cache.attend(0, step, flat, return_lse=True, sparse=own)[1] for own in (None, False))
        torch.testing.assert_close(lse, dense, rtol=0, atol=1e-3)


def files(group, shard, directory):
    own = directory / f"plain{dist.get_rank(group)}"
    for length in (0, 1, 257, 800):
        sharded, plain = twins(group, shard, [5, length], "rot4", layers=2, sparse=kvstore.Sparse())
        sharded.cache.save(directory / "sharded", 1)
        plain.cache.save(own, 1)
        assert (directory / "sharded").read_bytes() == own.read_bytes()
        with pytest.raises(FileNotFoundError):
            sharded.cache.load(own if dist.get_rank(group) else directory / "missing")
        with pytest.raises(FileNotFoundError):
            sharded.cache.save(directory / "no" / "such", 1)
        assert sharded.cache.stats() == plain.cache.stats()
        seq, tokens = sharded.cache.load(own), plain.tokens(300)
        assert seq == 2
        sharded.append(seq, *tokens), plain.append(1, *tokens)
        assert_same(sharded.cache.get(1, seq), plain.cache.get(1, 1))


def exact_tokens(group, shard, directory):
    own, shape = directory / f"exact{dist.get_rank(group)}", {"heads": 6, "kv_heads": 3, "head_dim": 32}
    sharded, plain = (ExactBatch(backend, exact_tokens=100, **shape) for backend in (Sharded(group, shard), DEFAULT))
    for length in (2, 300, 1100):
        tokens = plain.tokens(length)
        sharded.add(*tokens), plain.add(*tokens)
    for seed, name in enumerate(NAMES):
        counts = [[1, 1, 1], [2, 60, 90]][seed % 2]
        sharded.check(counts, **RandomOptions(sharded, counts, seed).draw([name, "precise"]))
    for seq in range(3):
        sharded.cache.save(directory / "sharded", seq)
        plain.cache.save(own, seq)
        assert (directory / "sharded").read_bytes() == own.read_bytes()
        sharded.seqs[seq] = loaded = sharded.cache.load(own)
        sharded.given[loaded] = sharded.given[seq]
        sharded.append(loaded, *plain.tokens(10))
    sharded.check([12, 200, 200], precise=True)


def refine(group, shard, directory):
    """Token shards each count their own mass, which is less than the whole. So they miss no heavy key either."""
    own, shape = directory / f"refined{dist.get_rank(group)}", {"heads": 6, "kv_heads": 3, "refine": True}
    sharded, plain = (Batch(backend, [], "rot2", **shape) for backend in (Sharded(group, shard), DEFAULT))
    (k, v), q = plain.tokens(1100), plain.queries(60)
    k[[100, 400, 700]] += 14 / 8 * q[-1].unflatten(0, (3, 2)).sum(1)
    sharded.add(k, v), plain.add(k, v)
    assert_attention(*sharded.attend(0, q), q, [(k, v)], [60], "f32")
    true = reference.attention(q[-1:], k, v)[0]
    rough = relative_rms(reference.attention(q[-1:], *plain.stored()[0])[0], true)
    assert 1e-6 < relative_rms(sharded.attend(0, q[-1:])[0], true) < rough / 20
    assert sharded.cache.stats().original_bytes >= plain.cache.stats().original_bytes > 0
    sharded.cache.save(directory / "sharded", 0)
    plain.cache.save(own, 0)
    assert (directory / "sharded").read_bytes() == own.read_bytes()
    torch.testing.assert_close(sharded.attend(sharded.cache.load(own), q[-1:]), sharded.attend(0, q[-1:]))


def on_disk(group, shard, directory):
    with pytest.raises(ValueError, match="a directory that exists"):
        Sharded(group, shard).cache(1, 3, 32, offload=directory / ("missing" if dist.get_rank(group) == 1 else ""))
    sparse = kvstore.Sparse(200, compensate=False, **FIXED)  # a list of the caller's gets no compensation
    sharded, plain = twins(group, shard, [900], offload=directory, sparse=sparse)
    q = plain.queries(1)
    chosen = sharded.cache.select(0, sharded.cache.view([0], [1]), q)
    with mock.patch("kvstore.blocks.disk._pages_read", return_value=2**40):
        torch.testing.assert_close(sharded.attend(0, q), plain.attend(0, q, visible=chosen))


def one_rank_is_full(group, shard):
    last = dist.get_rank(group) == dist.get_world_size(group) - 1
    batch = Batch(Sharded(group, shard), [768], kv_heads=3, heads=3, max_tokens=768 if last else 10_000)
    cache, fork = batch.cache, batch.cache.fork(0)
    step, stats, stored = cache.view([0], [1]), cache.local_stats(), batch.stored()
    with pytest.raises(kvstore.CacheFullError, match="more blocks"):
        cache.extend([0, fork], [768, 768])
    with pytest.raises(kvstore.CacheFullError):
        cache.overwrite(0, fork, 0, *batch.tokens(768))
    assert (cache.length(0), cache.local_stats()) == (768, stats)
    assert_same(batch.stored(), stored)
    cache.attend(0, step, batch.queries(1))
    cache.free(fork)
    cache.truncate(0, 500)
    batch.append(0, *batch.tokens(268))
    batch.check([2])


def wrong_calls(group, shard):
    batch = Batch(Sharded(group, shard), [600], kv_heads=3, heads=6, sparse=kvstore.Sparse(200, **FIXED))
    cache, q, (k, v) = batch.cache, batch.queries(1), batch.tokens(1)
    stale = cache.view([0], [1])
    step = cache.extend([0], [1])
    for error, message, call in (
        (ValueError, "stale", lambda: cache.attend(0, stale, q)),
        (IndexError, "layer", lambda: cache.update(1, step, k, v)),
        (KeyError, "no such sequence", lambda: cache.extend([7], [1])),
        (IndexError, "length is 602", lambda: cache.truncate(0, 602)),
        (ValueError, "k has shape", lambda: cache.update(0, step, k.repeat(1, 2, 1), v)),
        (ValueError, "multiple of kv_heads", lambda: cache.attend(0, step, q[:, :4])),
        (ValueError, "sink_logits", lambda: cache.attend(0, step, q, sink_logits=torch.zeros(7))),
        (ValueError, "mask", lambda: cache.attend(0, step, q, mask=torch.ones(600, dtype=torch.bool))),
        (ValueError, "visible", lambda: cache.attend(0, step, q, visible=torch.tensor([[[601]]]))),
        (ValueError, "twice", lambda: cache.attend(0, step, q, visible=torch.tensor([[[0, 1], [0, 1], [300, 300]]]))),
        (RuntimeError, "inference only", lambda: cache.attend(0, step, q.clone().requires_grad_()).sum().backward()),
    ):
        with pytest.raises(error, match=message):
            call()
    batch.check([2])
    refused = {
        "heads": [("granularity", {"sparse": kvstore.Sparse(granularity="layer")})],
        "tokens": [
            ("window", {"window": 8}),
            *(
                (name, {"sparse": kvstore.Sparse(**{name: 2})})
                for name in ("reuse_tokens", "reuse_layers", "preselect")
            ),
            ("prefill_mass", {"sparse": kvstore.Sparse(prefill_mass=0.9)}),
            ("important", {"sparse": kvstore.Sparse(selector="important")}),
        ],
    }
    for name, given in [*refused[shard], ("block_size is 32 on rank 0", {"block_size": 32 << dist.get_rank(group)})]:
        with pytest.raises(ValueError, match=name):
            Sharded(group, shard).cache(1, 3, 32, **given)
    if shard == "tokens":
        with pytest.raises(ValueError, match="observe cannot"):
            cache.observe(0, step, q)
        with pytest.raises(ValueError, match="tree_mask cannot"):
            cache.attend(0, step, q, tree_mask=torch.ones(1, 1, dtype=torch.bool))


def differing_calls(group, shard):
    cache, rank = ShardedKVCache(2, 2, 32, shard=shard, group=group), dist.get_rank(group)
    seq, q = cache.new_sequence(), torch.zeros(1, 2, 32)
    cache.extend([seq], [600])
    step = cache.view([seq], [1])
    for call in (
        lambda: cache.extend([seq], [600 + rank]),
        lambda: cache.extend([seq], [-rank]),
        lambda: cache.attend(0, cache.view([seq], [1 + rank]), q.repeat(1 + rank, 1, 1)),
        lambda: cache.get(0, seq, rank),
        lambda: cache.attend(rank % 2, step, q),
        lambda: cache.attend(0, step, q, window=5 + rank),
        lambda: cache.extend([cache.fork(seq, 500 + rank)], [1]),
    ):
        with pytest.raises(ValueError, match=r"rank|counts"):
            call()
    assert cache.length(seq) == 600
    assert cache.attend(0, cache.view([seq], [1]), q).shape == (1, 2, 32)


def saved_in_pieces(group, shard, directory):
    cache, (k, v) = ShardedKVCache(2, 2, 32, shard=shard, group=group), torch.arange(2 * 700 * 64.0).view(2, 700, 2, 32)
    seq = cache.new_sequence()
    cache.update(1, cache.extend([seq], [700]), k, v)
    with (
        mock.patch("kvstore.distributed.ranks.PIECE_BYTES", 30_000),
        mock.patch.object(dist, "gather_object", wraps=dist.gather_object) as gathers,
    ):
        cache.save(directory / "saved", seq)
    assert max(
        call.args[0].untyped_storage().nbytes() for call in gathers.call_args_list
    ) <= 30_000 // dist.get_world_size(group)
    whole = kvstore.KVCache(2, 2, 32)
    assert_same(whole.get(1, whole.load(directory / "saved")), cache.get(1, seq))


def last_rank_dies(group):
    batch = Batch(Sharded(group, "tokens"), [800])
    dist.barrier(group)
    if dist.get_rank(group) == dist.get_world_size(group) - 1:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        batch.cache.extend([0], [1])
    assert batch.cache.length(0) == 800
    return time.monotonic() - start


last_rank_dies.kills = True


def on_gpus(group, shard, offload):
    device = torch.device("cuda", dist.get_rank(group))
    cache = ShardedKVCache(1, 3, 64, kv_dtype="f32", device=device, offload=offload, shard=shard, group=group)
    plain = Batch(DEFAULT, [], heads=6, kv_heads=3)
    (k, v), q = plain.tokens(700), plain.queries(700)
    step = cache.extend([cache.new_sequence()], [700])
    cache.update(0, step, k.to(device), v.to(device))
    expected = plain.attend(plain.add(k, v), q)[0]
    torch.testing.assert_close(
        cache.attend(0, step, q.to(device), precise=True), expected.to(device), atol=1e-4, rtol=0
    )
    assert_same(cache.get(0, 0), (k.to(device), v.to(device)))

"""Where `offload="cpu"` with `sparse` keeps blocks on the pretended device, and what reads them. Run as a module."""

import dataclasses
import math
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kvstore
from kvstore.cli.server import default_max_tokens
from kvstore.gpu import pinned, prompts
from kvstore.hf.step import inputs
from tests.backends.cuda import fused_stand_in, pretend_device
from tests.backends.cuda.pretend_device import DEVICE
from tests.hf.models import build, count_tokens, run, tokens
from tests.support.accuracy import assert_same
from tests.support.retrieval import small_sparse

SPARSE = dataclasses.replace(small_sparse(), dense_layers=1)


def is_pinned(tensor):
    return DRIVER.is_pinned(tensor.held.data_ptr())


class InPlace(TorchDispatchMode):
    """Lists the operators that attend over pinned keys."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        named = {each.name: value for each, value in zip(op._schema.arguments, args, strict=False)}
        if "q" in named and "k_pool" in named and is_pinned(named["k_pool"]):
            self.names.append(op._opname)
        return op(*args, **kwargs or {})


def filled(lengths=(3000,), **options):
    torch.manual_seed(0)
    cache = kvstore.KVCache(2, 2, 64, **{"kv_dtype": "f32", "device": DEVICE, "sparse": SPARSE, **options})
    seqs = [cache.new_sequence() for _ in lengths]
    append(cache, seqs, lengths)
    return cache, seqs


def append(cache, seqs, counts):
    step = cache.extend(seqs, counts)
    for layer in range(2):
        cache.update(layer, step, *torch.randn(2, sum(counts), 2, 64).to(DEVICE))
    return step


def queries(count):
    return torch.randn(count, 4, 64, generator=torch.Generator().manual_seed(count)).to(DEVICE)


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-4, atol=1e-5)


def only_the_keys_and_values_of_sparse_layers_are_on_the_host():
    cache, _ = filled(offload="cpu")
    assert cache.device == DEVICE
    assert [[is_pinned(x) for x in cache.storage(layer)] for layer in range(2)] == [[False] * 3, [True, True, False]]
    assert not any(is_pinned(x) for x in cache.storage(1, exact=True)[:2])


def local_tokens_are_read_from_the_gpu():
    (cache, seqs), q = filled(offload="cpu"), queries(1)
    step = cache.view(seqs, [1])
    expected = cache.attend(1, step, q)
    blocks = step.block_table[0].long()
    v_pool = cache.storage(1).v_pool
    for token in (*range(4), *range(3000 - SPARSE.local_tokens, 3000)):
        v_pool[blocks[token // 32], token % 32] = torch.nan
    assert_same(cache.attend(1, step, q).cpu(), expected.cpu())


def results_are_those_without_offload_and_only_decoding_reads_in_place():
    cases = [(1, {}, ["_retrieve"]), (100, {}, []), (300, {}, []), (300, {"softcap": 9.0}, [])]
    for options in ({}, {"kv_dtype": "rot4", "exact_tokens": 16}, {"kv_dtype": "q8_0"}):
        (cache, seqs), (plain, _) = (filled((3000, 700), offload=offload, **options) for offload in ("cpu", None))
        for count, call, in_place in cases:
            q = queries(2 * count)
            with fused_stand_in.active(DEVICE.type):
                with InPlace() as read:
                    out = cache.attend(1, cache.view(seqs, [count] * 2), q, **call)
                assert_close(out, plain.attend(1, plain.view(seqs, [count] * 2), q, **call))
            assert read.names == in_place, (count, call, read.names)


def a_prompt_crosses_in_spans_and_each_key_once():
    (cache, seqs), gather, lent = filled(offload="cpu"), prompts.Lender.gather, []
    with (
        fused_stand_in.active(DEVICE.type),
        mock.patch.object(prompts, "SPAN_BYTES", 512 * 2 * 128 * 2),
        mock.patch.object(prompts.Lender, "gather", lambda *call: lent.extend(map(len, call[2])) or gather(*call)),
    ):
        cache.attend(1, cache.view(seqs, [440]), queries(440))
    assert lent == [14] + [16] * 5


def options_may_stay_on_the_host():
    (cache, seqs), mask = filled(offload="cpu"), torch.rand(1, 1, 3000) < 0.5
    step, q = cache.view(seqs, [1]), queries(1)
    assert_same(cache.attend(1, step, q, mask=mask).cpu(), cache.attend(1, step, q, mask=mask.to(DEVICE)).cpu())


def a_long_step_takes_no_copies_on_the_gpu():
    outs = []
    for offload in ("cpu", None):
        with mock.patch.object(pinned, "MOST_COPIED_TOKENS", 1000):
            cache, seqs = filled((50, 70), offload=offload)
            append(cache, seqs, [5000, 3])
        assert not offload or cache.pool.copies.allocator.used <= 4
        outs.append([cache.attend(1, cache.view(seqs, [1, 1]), queries(2))])
        for count in (1, 30, 1):
            outs[-1].append(cache.attend(1, append(cache, seqs, [count] * 2), queries(2 * count)))
        cache.truncate(seqs[0], 4000)
        outs[-1].append(cache.attend(1, append(cache, seqs, [1, 1]), queries(2)))
    assert_close(*map(torch.cat, outs))


def files_move_between_pinned_and_other_caches():
    for saves, loads in (("cpu", None), (None, "cpu"), ("cpu", "cpu")):
        with tempfile.TemporaryDirectory() as folder:
            (cache, seqs), (other, _) = filled(offload=saves), filled((), offload=loads)
            cache.save(path := Path(folder, "cache"), seqs[0])
            outs, (k, v) = [], torch.randn(2, 1, 2, 64).bfloat16().to(DEVICE)
            for each, seq in ((cache, seqs[0]), (other, other.load(path))):
                each.update(1, step := each.extend([seq], [1]), k, v)
                outs.append(each.attend(1, step, queries(1)))
            assert_close(*outs)
            saver, loader = (kvstore.patch(model(), sparse=SPARSE, offload=offload) for offload in (saves, loads))
            ids = tokens(1, 260).to(DEVICE)
            kvstore.hf.PagedCache(saver).prefill(saver, ids[:, :250]).save(path)
            found = run(loader, ids, cache=kvstore.hf.PagedCache.load(path, loader))
            assert_same(found.sequences.cpu(), run(saver, ids).sequences.cpu())


def model(family="llama"):
    return build(family).to(DEVICE)


def a_prefix_cache_hits():
    prefixes, ids = kvstore.PrefixCache(1 << 28), tokens(1, 400).to(DEVICE)
    patched = kvstore.patch(model(), sparse=SPARSE, offload="cpu", prefix_cache=prefixes)
    first, second = (run(patched, ids) for _ in range(2))
    assert_same(first.sequences.cpu(), second.sequences.cpu())
    assert prefixes.stats().hit_tokens >= 384, prefixes.stats()


def a_gpu_reads_prompts_in_longer_passes():
    patched = kvstore.patch(model())
    counts = count_tokens(patched)
    with mock.patch.object(inputs, "MOST_PASS_SLOTS", 25):
        run(patched, tokens(1, 250).to(DEVICE), max_new_tokens=1)
    assert counts == [100, 100, 50], counts


def the_servers_default_cache_fits_both_memories():
    def most_tokens(gpu_bytes, host_bytes, **options):
        with mock.patch.object(torch.cuda, "mem_get_info", return_value=(gpu_bytes, gpu_bytes)):
            return default_max_tokens(model(), options, host_bytes, 0)

    little, much, layers = 2**24, 2**40, model().config.num_hidden_layers
    dense, with_summaries = (little / most_tokens(little, 0, **own) for own in ({}, {"sparse": SPARSE}))
    on_host = little / most_tokens(much, little, sparse=SPARSE, offload="cpu")
    on_gpu = little / most_tokens(little, much, sparse=SPARSE, offload="cpu")
    assert math.isclose(on_host, dense * (layers - 1) / layers, rel_tol=0.01), (on_host, dense)
    assert math.isclose(on_gpu + on_host, with_summaries, rel_tol=0.01), (on_gpu, on_host, with_summaries)


CHECKS = [
    only_the_keys_and_values_of_sparse_layers_are_on_the_host,
    local_tokens_are_read_from_the_gpu,
    results_are_those_without_offload_and_only_decoding_reads_in_place,
    a_prompt_crosses_in_spans_and_each_key_once,
    options_may_stay_on_the_host,
    a_long_step_takes_no_copies_on_the_gpu,
    files_move_between_pinned_and_other_caches,
    a_prefix_cache_hits,
    a_gpu_reads_prompts_in_longer_passes,
    the_servers_default_cache_fits_both_memories,
]

if __name__ == "__main__":
    DRIVER, failed = pretend_device.admit(), []
    for check in CHECKS:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="error", category=UserWarning):
                check()
        except Exception:
            failed.append(check.__name__)
            print(f"{check.__name__}:\n{traceback.format_exc()}")
    sys.exit(f"failed: {failed}" if failed else 0)

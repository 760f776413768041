"""`refine` in the lean kernel. The main pools hold other values than the originals, which shows what was read where."""

import dataclasses

import pytest
import torch

from tests.backends.simt.gpu import PLAIN
from tests.support import reference
from tests.support.accuracy import QUANTIZED_FORMATS, assert_same, format_pair, relative_rms
from tests.support.backends import DEFAULT
from tests.support.batch import Batch
from tests.support.op_calls import ints, ops

EXACT_FIRST, EXACT_LAST = 4, 16


@pytest.fixture
def kernels(gpu):
    with gpu.active():
        yield gpu


class Refined:
    """Every query has 4 in its first channel, so that a key's first channel sets its score, give or take 1."""

    def __init__(self, backend, lengths, kv_dtype="rot4", *, dtype=torch.bfloat16, heads=4, head_dim=128):
        self.batch = Batch(backend, (), kv_dtype, heads=heads, kv_heads=1, head_dim=head_dim)
        self.tokens = [torch.randn(2, length, 1, head_dim).to(dtype) for length in lengths]

    def plant(self, keys, scores, seq=0):
        k = self.tokens[seq][0]
        k[torch.as_tensor(keys), :, 0] = (torch.as_tensor(scores) * k.shape[-1] ** 0.5 / 4).to(k.dtype)[..., None]

    def attend(self, counts=(1,), *, refine=1 / 128, exact=EXACT_LAST, marked=False, **options):
        """With `marked`, values are 0 in the main pools and 1 as originals: the output is the originals' share."""
        batch, counts = self.batch, list(counts)
        for k, v in self.tokens[len(batch.seqs) :]:
            batch.add(k, v * (not marked))
        step, pools = batch.cache.view(batch.seqs, counts), batch.cache.storage(0)[:2]
        originals = self.tokens[0].new_full((2, len(pools[0]), 32, 1, batch.head_dim), torch.nan)
        for tokens, table in zip(self.tokens, step.block_table, strict=True):
            keys = torch.arange(tokens.shape[1])
            originals[:, table[keys // 32], keys % 32] = tokens
        if marked:
            originals[1] = 1
        self.q = batch.queries(sum(counts), torch.float32).index_fill(-1, torch.tensor(0), 4)
        paging = step.block_table, step.cache_seqlens, step.cu_seqlens_q, *format_pair(batch.kv_dtype), batch.head_dim
        exact = {"exact_tokens": ints(exact), "exact_bounds": ints(*[[EXACT_FIRST, 0, 0]] * len(counts))}
        exact |= {"exact_k_pool": originals[0], "exact_v_pool": originals[1]}
        return ops.attend(self.q, *pools, *paging, **exact, refine=refine, **options)

    def error(self, counts=(1,), *, refine=1 / 128, exact=EXACT_LAST, **options):
        """Against float64 attention over the originals."""
        out, lse = self.attend(counts, refine=refine, exact=exact, **options)
        expected, expected_lse = reference.packed_attention(self.q, list(map(tuple, self.tokens)), counts, **options)
        return max(relative_rms(out, expected), (lse - expected_lse).abs().max().item())


def peaked(backend, lengths, kv_dtype="rot4", **shape):
    case = Refined(backend, lengths, kv_dtype, **shape)
    for seq, length in enumerate(lengths):
        case.plant(torch.randperm(length)[:10], 12.0, seq)
    return case


@pytest.mark.parametrize("kv_dtype", [*QUANTIZED_FORMATS, ("rot4", "rot2"), ("bf16", "q4_0"), ("rot3", "f16")], ids=str)
def test_peaked_attention_is_nearly_that_over_the_originals(kernels, kv_dtype):
    case = peaked(kernels, [1500, 70, 3], kv_dtype)
    assert case.error([1, 1, 1]) < 0.006 < case.error([1, 1, 1], refine=0.0)


@pytest.mark.parametrize(("heads", "head_dim"), [(1, 64), (7, 64), (20, 128), (3, 256), (2, 512)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_shapes_and_originals(kernels, dtype, heads, head_dim):
    assert peaked(kernels, [700], dtype=dtype, heads=heads, head_dim=head_dim).error() < 0.006


def test_options_apply_to_the_heavy_keys(kernels):
    assert peaked(kernels, [700]).error(softcap=30.0, sink_logits=torch.full((4,), 12.0)) < 0.006


def test_each_speculated_token_reads_a_heavy_key_once_and_only_if_it_sees_it(kernels):
    case = Refined(kernels, [600])
    case.plant([9, 50, 296, 297, 298, 299, 300, 580, 581, 582, 583, 584, 598], 12.0)
    assert case.error([4], window=300, sink_tokens=10) < 0.006


def test_a_heavy_key_that_is_nearly_all_the_mass_leaves_the_rest_intact(kernels):
    case = Refined(kernels, [900])
    case.plant([333], 200.0)
    assert case.error() < 0.004


@pytest.mark.parametrize("probed", [False, True])
def test_flat_attention_reads_few_originals(kernels, probed):
    case = Refined(kernels, [8000], "q4_0")
    case.plant([0], 14.0 * probed)
    share = case.attend(marked=True)[0][..., 0]
    if probed:  # beside a sink, no other key is heavy
        k = case.tokens[0][0, :, 0].double()
        weights = (case.q[0].double() @ k.T / 128**0.5).softmax(-1)
        exact = weights[:, :EXACT_FIRST].sum(-1) + weights[:, -EXACT_LAST:].sum(-1)
        torch.testing.assert_close(1 - share[0].double(), 1 - exact, rtol=0.02, atol=0)
    else:
        assert 0 < share.max() < 0.05


def test_a_far_heavier_key_is_read_after_many_heavy_ones():
    """One worker has all the tiles, and each of its warps meets more heavy keys than it can list."""
    with dataclasses.replace(PLAIN, processors=1, shared_bytes=99 * 1024).active():
        case = Refined(DEFAULT, [4000], "q8_0")
        case.plant(torch.arange(100, 3000, 3), torch.linspace(10, 16, 967))
        case.plant(torch.arange(3100, 3356, 32), 27.0)
        assert case.attend(marked=True)[0].min() > 0.99


def test_the_order_of_the_threads_changes_no_bit():
    def result(seed):
        torch.manual_seed(0)
        with dataclasses.replace(PLAIN, seed=seed).active():
            return peaked(DEFAULT, [1500]).attend()

    assert_same(result(1), result(2))


def test_a_short_prompt_reads_only_originals(kernels):
    assert Refined(kernels, [1200]).error([3], exact=1200) < 0.006


@pytest.mark.parametrize(
    ("head_dim", "count", "refine"), [(96, 1, 1 / 128), (128, 40, 1 / 128), (128, 1, 1e-6)], ids=str
)
def test_other_calls_read_only_originals(kernels, head_dim, count, refine):
    assert Refined(kernels, [300], head_dim=head_dim).error([count], refine=refine) < 0.006

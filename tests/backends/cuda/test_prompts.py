"""Prompts through torch's fused attention. Without a GPU, the CPU's fused kernel stands in."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvstore.blocks import prompts
from tests.support import backends
from tests.support.accuracy import FLOAT_DTYPES, FORMATS, assert_attention
from tests.support.batch import Batch, ExactBatch
from tests.support.retrieval import small_sparse


@pytest.fixture(params=["cpu", "cuda", "cuda, offloaded"])
def place(request):
    """The back end, and the options of a cache."""
    backend = backends.DEFAULT if request.param == "cpu" else request.getfixturevalue("real_gpu")
    with backend.active():
        yield backend, {"offload": "cpu"} if "offloaded" in request.param else {}


@pytest.fixture(params=[prompts.SPAN_BYTES, 150_000], ids=["one span", "many spans"])
def spans(request, monkeypatch):
    monkeypatch.setattr(prompts, "SPAN_BYTES", request.param)


def check(batch, counts, scale=None, **options):
    q = batch.queries(sum(counts), FLOAT_DTYPES.get(batch.kv_dtype, torch.bfloat16))
    if q.is_cuda and q.dtype == torch.float32:
        pytest.skip("torch has no fused kernel with grouped heads in float32")
    out, lse = prompts.attend_prompts(batch.cache.pool, 0, batch.cache.view(batch.seqs, counts), q, scale)
    assert out.is_contiguous() and lse.is_contiguous()
    assert_attention(out, lse, q, batch.stored(), counts, batch.kv_dtype, scale=scale, **options)


@pytest.mark.parametrize("kv_dtype", [*FORMATS, ("bf16", "q4_0")], ids=str)
def test_whole_prompts_and_later_chunks_equal_the_reference(place, spans, kv_dtype):
    check(Batch(place[0], [300, 1001], kv_dtype, **place[1]), [300, 410], scale=0.1)


@pytest.mark.parametrize(("length", "count"), [(300, 300), (300, 280), (300, 278), (1001, 410)])
def test_each_query_reads_its_own_window_exactly(place, spans, length, count):
    batch = ExactBatch(place[0], kv_dtype="rot2", exact_tokens=20, **place[1])
    k, v = batch.tokens(length)
    k[:4] *= 3
    batch.append(batch.add(k[: length - count], v[: length - count]), k[length - count :], v[length - count :])
    check(batch, [count], exact=[batch.copies(batch.seqs[0])])


def test_an_offset_in_the_keys_costs_no_accuracy(place, spans):
    batch = Batch(place[0], kv_dtype="rot4", **place[1])
    k, v = batch.tokens(700)
    k[..., 10:14] += 200
    batch.add(k, v)
    check(batch, [300])


def test_no_span_is_larger_than_the_workspace(monkeypatch):
    sizes, fused = [], prompts.fused_attention
    monkeypatch.setattr(prompts, "SPAN_BYTES", 100_000)
    monkeypatch.setattr(prompts, "fused_attention", lambda q, k, *rest: sizes.append(k.nbytes) or fused(q, k, *rest))
    check(Batch(backends.DEFAULT, [3000], "bf16"), [300])
    assert 45_000 < max(sizes) <= 50_000


def test_it_is_left_to_the_operator_where_torch_has_no_fused_kernel_or_the_scale_is_negative():
    batch = Batch(backends.DEFAULT, [300], "bf16")
    call = batch.cache.pool, 0, batch.cache.view(batch.seqs, [300]), batch.queries(300)
    assert prompts.attend_prompts(*call, -0.1) is None
    with sdpa_kernel(SDPBackend.MATH):
        assert prompts.attend_prompts(*call, None) is None


@pytest.mark.parametrize(
    ("expected", "changes"),
    [
        (True, {}),
        (True, {"options": {"scale": 0.5, "mask": None}}),
        (True, {"cache": {"sparse": small_sparse(), "kv_dtype": "rot4", "exact_tokens": 9}}),
        (False, {"counts": [300, 1]}),
        (False, {"counts": [300, 401]}),
        (False, {"options": {"softcap": 5.0}}),
        (False, {"cache": {"window": 1000}}),
        (False, {"cache": {"kv_dtype": "f16"}}),
        (False, {"cache": {"v_from_k": True}}),
        (False, {"cache": {"sparse": small_sparse(prefill_mass=0.9)}}),
        (False, {"q": {"requires_grad": True}}),
        (False, {"q": {"device": "cpu"}}),
    ],
    ids=str,
)
def test_only_plain_prompts_on_a_gpu_go_there(expected, changes):
    batch = Batch(backends.DEFAULT, [400, 400], **{"kv_dtype": "bf16", **changes.get("cache", {})})
    step = batch.cache.view(batch.seqs, changes.get("counts", [300, 256]))
    q = torch.empty(step.shape.tokens, 4, 64, dtype=torch.bfloat16, **{"device": "meta", **changes.get("q", {})})
    assert prompts.suits(batch.cache.pool, 0, step, q, changes.get("options", {})) == expected

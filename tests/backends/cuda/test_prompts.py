"""Prompts through torch's fused attention. Without a GPU, its kernels have stand-ins, which list their calls."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvstore.gpu import prompts
from kvstore.native import fused
from kvstore.options import operator_arguments
from tests.backends.cuda import fused_stand_in
from tests.support import backends
from tests.support.accuracy import FLOAT_DTYPES, FORMATS, assert_attention
from tests.support.batch import Batch, ExactBatch
from tests.support.retrieval import small_sparse


@pytest.fixture(params=["cpu", "cuda", "cuda, offloaded"])
def place(request):
    """The back end, and the options of a cache."""
    backend = backends.DEFAULT if request.param == "cpu" else request.getfixturevalue("real_gpu")
    with backend.active(), fused_stand_in.active() if request.param == "cpu" else contextlib.nullcontext():
        yield backend, {"offload": "cpu"} if "offloaded" in request.param else {}


@pytest.fixture(params=[prompts.SPAN_BYTES, 150_000], ids=["one span", "many spans"])
def spans(request, monkeypatch):
    monkeypatch.setattr(prompts, "SPAN_BYTES", request.param)


@pytest.fixture
def calls():
    with fused_stand_in.active() as made:
        yield made


def call_of(batch, counts, q, **options):
    step = batch.cache.view(batch.seqs, counts)
    return batch.cache.pool, 0, step, q, step.with_defaults(operator_arguments(options, batch.cache.device))


def check(batch, counts, own=None, exact=None, q=None, **options):
    q = batch.queries(sum(counts), FLOAT_DTYPES.get(batch.kv_dtype, torch.bfloat16)) if q is None else q
    if q.is_cuda and q.dtype == torch.float32:
        pytest.skip("torch has no fused kernel with grouped heads in float32")
    host_options = {name: x.to(batch.cache.device) if torch.is_tensor(x) else x for name, x in options.items()}
    call = call_of(batch, counts, q, **host_options)
    assert prompts.suits(*call)
    out, lse = prompts.attend_prompts(*call, own)
    assert out.is_contiguous() and lse.is_contiguous()
    assert_attention(out, lse, q, batch.stored(), counts, batch.kv_dtype, exact=exact, **options)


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


@pytest.mark.parametrize("kv_dtype", ["bf16", "q8_0"])
@pytest.mark.parametrize("window", [1, 50, 190])
def test_a_window_and_sink_logits(place, spans, kv_dtype, window):
    batch = Batch(place[0], [300, 1001, 700], kv_dtype, head_dim=32, **place[1])
    check(batch, [300, 410, 256], window=window, sink_logits=torch.tensor([-torch.inf, 0, 2, 5]))


@pytest.mark.parametrize("kv_dtype", ["f16", "rot4"])
@pytest.mark.parametrize("sequences", [1, 2])
def test_a_cache_whose_window_has_released_blocks(place, kv_dtype, sequences):
    batch, whole = (Batch(place[0], kv_dtype=kv_dtype, window=window, **place[1]) for window in (100, None))
    for _ in range(sequences):
        k, v = batch.tokens(1300)
        for each in (batch, whole):
            each.append(each.add(k[:1000], v[:1000]), k[1000:], v[1000:])
    assert batch.cache.stats().used_blocks < whole.cache.stats().used_blocks
    call = call_of(batch, counts := [300] * sequences, q := batch.queries(300 * sequences, torch.float16))
    assert prompts.suits(*call) and not prompts.suits(*call_of(batch, counts, q, window=900))
    assert_attention(*prompts.attend_prompts(*call), q, whole.stored(), counts, kv_dtype, window=100)


@pytest.mark.parametrize(("head_dim", "v_head_dim"), [(20, 20), (7, 33), (192, 128)])
def test_head_sizes_are_padded(place, head_dim, v_head_dim):
    check(Batch(place[0], [300, 5, 700], "bf16", head_dim=head_dim, v_head_dim=v_head_dim, **place[1]), [300, 5, 256])
    check(Batch(place[0], [700], "bf16", head_dim=head_dim, v_head_dim=v_head_dim, **place[1]), [256])


@pytest.mark.parametrize("kv_dtype", ["bf16", "q8_0"])
def test_short_and_empty_rows_go_along_with_long_ones(place, kv_dtype):
    batch, counts = Batch(place[0], [1, 1, 900, 50, 70, 900, 3], kv_dtype, **place[1]), [1, 1, 900, 0, 9, 800, 3]
    q, step = batch.queries(sum(counts), torch.bfloat16), batch.cache.view(batch.seqs, counts, decode=[False] * 7)
    assert prompts.suits(batch.cache.pool, 0, step, q, {})
    assert_attention(*prompts.attend_prompts(batch.cache.pool, 0, step, q, {}), q, batch.stored(), counts, kv_dtype)


def test_queries_may_start_anywhere(place):
    batch = Batch(place[0], [300], "bf16", **place[1])
    check(batch, [300], q=torch.randn(300, 4, 67).bfloat16()[..., 3:])


@pytest.mark.parametrize("kv_dtype", ["bf16", "rot4"])
def test_a_prompt_in_sizes_for_cudnn(place, kv_dtype):
    batch = ExactBatch(place[0], [7000], kv_dtype, heads=2, kv_heads=1, head_dim=32, **place[1])
    q = batch.queries(4500, torch.bfloat16)
    out, lse = prompts.attend_prompts(*call_of(batch, [4500], q))
    for stop in (40, 2070, 4120, 4500):  # around each cut
        ((k, v),), copies = batch.stored(), batch.copies(batch.seqs[0])
        exact = [copies._replace(k=copies.k[: 2500 + stop], v=copies.v[: 2500 + stop])] if kv_dtype == "rot4" else None
        rows, stored = slice(stop - 40, stop), [(k[: 2500 + stop], v[: 2500 + stop])]
        assert_attention(out[rows], lse[rows], q[rows], stored, [40], kv_dtype, exact=exact)


def test_no_span_is_larger_than_the_workspace(monkeypatch, calls):
    monkeypatch.setattr(prompts, "SPAN_BYTES", 100_000)
    check(Batch(backends.DEFAULT, [3000, 300], "bf16"), [300, 300])
    assert max(call.keys for call in calls) == 100_000 // (2 * 2 * 64 * 2)


@pytest.mark.parametrize(
    ("lengths", "counts", "options", "expected"),
    [
        ([512], [512], {}, [("cudnn", 512, 512, True, 0)]),
        (
            [500],
            [500],
            {"window": 500},
            [("cudnn", 256, 256, True, 0), ("flash", 244, 244, True, 0), ("flash", 244, 256, False, 0)],
        ),
        (
            [1280],
            [512],
            {},
            [("cudnn", 512, 512, True, 0), ("cudnn", 512, 512, False, 0), ("cudnn", 512, 256, False, 0)],
        ),
        ([1024], [512], {"window": 64}, [("flash", 512, 575, True, 64)]),
        ([3, 200, 90], [3, 200, 90], {}, [("flash", [3, 200, 90], [3, 200, 90], True, 0)]),
        ([9, 7, 256], [9, 7, 256], {}, [("flash", [9, 7], [9, 7], True, 0), ("cudnn", 256, 256, True, 0)]),
    ],
    ids=["whole", "an odd size", "a later pass", "window", "ragged", "ragged and long"],
)
def test_cudnn_gets_powers_of_two_and_flash_the_rest(monkeypatch, calls, lengths, counts, options, expected):
    for module in (fused, prompts):
        monkeypatch.setattr(module, "FEWEST_PLANNED", 256)
    check(Batch(backends.DEFAULT, lengths, "bf16"), counts, **options)
    assert calls == expected


@pytest.mark.parametrize(
    ("lengths", "counts", "gathered"), [([300], [300], []), ([300, 9], [300, 9], []), ([940], [300], [20])]
)
def test_a_steps_own_keys_are_not_gathered(monkeypatch, calls, lengths, counts, gathered):
    batch, gather, blocks = Batch(backends.DEFAULT, lengths, "bf16"), prompts.Lender.gather, []
    monkeypatch.setattr(prompts.Lender, "gather", lambda *call: blocks.extend(map(len, call[2])) or gather(*call))
    own = [torch.cat([kv[side][-count:] for kv, count in zip(batch.stored(), counts, strict=True)]) for side in (0, 1)]
    check(batch, counts, [x.bfloat16() for x in own])
    assert blocks == gathered
    check(batch, counts, [torch.zeros_like(x) for x in own])  # in another dtype, they are not what is stored


def test_quantized_blocks_on_the_device_are_decoded_where_they_lie(monkeypatch, calls):
    monkeypatch.delattr(prompts.Lender, "gather")
    check(Batch(backends.DEFAULT, [700], "q8_0"), [300])


def test_it_is_left_to_the_operator_where_torch_has_no_fused_kernel(calls):
    batch = Batch(backends.DEFAULT, [300], "bf16")
    with sdpa_kernel(SDPBackend.MATH):
        assert not prompts.suits(*call_of(batch, [300], batch.queries(300)))


@pytest.mark.parametrize(
    ("expected", "changes"),
    [
        (True, {}),
        (True, {"options": {"scale": 0.5, "mask": None}}),
        (True, {"cache": {"sparse": small_sparse(), "kv_dtype": "rot4", "exact_tokens": 9}}),
        (True, {"cache": {"window": 100}, "options": {"sink_logits": torch.zeros(4)}}),
        (True, {"cache": {"window": 400, "sink_tokens": 4}}),
        (False, {"cache": {"window": 100, "sink_tokens": 4}}),
        (False, {"cache": {"window": 100, "kv_dtype": "rot4", "exact_tokens": 9}}),
        (True, {"counts": [300, 0]}),
        (True, {"counts": [400, 112]}),
        (False, {"counts": [300, 1]}),
        (False, {"counts": [300, 100]}),
        (False, {"counts": [300, 401]}),
        (False, {"options": {"softcap": 5.0}}),
        (False, {"options": {"scale": -0.1}}),
        (False, {"options": {"sink_logits": torch.zeros(1)}}),
        (False, {"cache": {"kv_dtype": "f16"}}),
        (False, {"cache": {"v_from_k": True}}),
        (False, {"cache": {"v_head_dim": 288}}),
        (False, {"q": {"requires_grad": True}}),
        (False, {"q": {"device": "cpu"}}),
    ],
    ids=str,
)
def test_only_plain_prompts_on_a_gpu_go_there(expected, changes):
    batch = Batch(backends.DEFAULT, [400, 400], **{"kv_dtype": "bf16", **changes.get("cache", {})})
    counts = changes.get("counts", [300, 256])
    q = torch.empty(sum(counts), 4, 64, dtype=torch.bfloat16, **{"device": "meta", **changes.get("q", {})})
    with fused_stand_in.active("meta"):
        assert prompts.suits(*call_of(batch, counts, q, **changes.get("options", {}))) == expected

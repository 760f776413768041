"""Plain attention, decode and prefill, against the reference."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import kvstore
from tests.support import reference
from tests.support.accuracy import FLOAT_DTYPES, FLOAT_FORMATS, FORMATS, GGML_FORMATS, assert_same, largest_error
from tests.support.batch import Batch, assert_mean_positions, ramp


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_new_tokens_see_the_stored_ones_and_themselves(backend, kv_dtype):
    assert_mean_positions(ramp(backend, 5, kv_dtype), [1.5, 2.0])


@pytest.mark.parametrize("kv_dtype", FLOAT_FORMATS + GGML_FORMATS)
@pytest.mark.emulated
def test_a_very_low_score_is_not_a_hidden_key(backend, kv_dtype):
    batch = ramp(backend, 64, kv_dtype, key=-8192.0)
    for count in (1, 64):
        out, _ = batch.attend(batch.seqs[0], torch.ones(count, 4, 64))
        torch.testing.assert_close(out[-1], torch.full((4, 64), 31.5), rtol=5e-3, atol=0)


@pytest.mark.parametrize("kv_dtype", FORMATS)
def test_a_score_of_zero_is_not_an_empty_state(backend, kv_dtype):
    batch = Batch(backend, [1], kv_dtype)
    _, lse = batch.check([1], torch.zeros(1, 4, 64))
    torch.testing.assert_close(lse, torch.zeros(1, 4), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q4_0", "rot4"])
def test_a_batch_with_lengths_zero_one_and_twenty_thousand(backend, kv_dtype):
    out, lse = Batch(backend, [0, 1, 20_000], kv_dtype, heads=2, kv_heads=1).check([1, 1, 1])
    assert not out[0].any()
    assert (lse[0] == -torch.inf).all()


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q8_0"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (4, 2), (9, 3), (28, 4), (40, 8), (16, 2), (71, 1)])
def test_any_number_of_query_heads_share_a_kv_head(backend, kv_dtype, heads, kv_heads):
    Batch(backend, [150, 70, 40], kv_dtype, heads=heads, kv_heads=kv_heads).check([1, 3, 21])


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize(
    ("head_dim", "v_head_dim"), [(1, 1), (7, 33), (40, 72), (80, 112), (59, 59), (192, 128), (256, 256), (576, 576)]
)
@pytest.mark.emulated
def test_head_sizes_from_1_to_576(backend, kv_dtype, head_dim, v_head_dim):
    Batch(backend, [100, 45], kv_dtype, head_dim=head_dim, v_head_dim=v_head_dim).check([1, 37])


@pytest.mark.parametrize("kv_dtype", FORMATS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.emulated
def test_a_ragged_batch_mixes_prefill_and_decode(backend, kv_dtype, causal):
    Batch(backend, [300, 1, 1100, 64, 33, 200], kv_dtype).check([300, 1, 1, 0, 2, 70], causal=causal)


@pytest.mark.parametrize("kv_dtype", ["f16", "q5_1", "rot4"])
@pytest.mark.parametrize("block_size", [32, 64, 128, 256])
def test_lengths_on_either_side_of_a_block_boundary(backend, kv_dtype, block_size):
    batch = Batch(backend, [block_size - 1, block_size, 2 * block_size + 1], kv_dtype, block_size=block_size)
    batch.check([1, 1, 1])
    batch.check([20, 20, 20])


@pytest.mark.parametrize("kv_dtype", [*FLOAT_FORMATS, "q8_0"])
@pytest.mark.parametrize("q_dtype", FLOAT_FORMATS)
def test_the_output_has_the_dtype_of_the_query(backend, kv_dtype, q_dtype):
    batch = Batch(backend, [90, 50], kv_dtype)
    batch.check([1, 40], batch.queries(41, FLOAT_DTYPES[q_dtype]))


@pytest.mark.parametrize("kv_dtype", FLOAT_FORMATS)
def test_causal_prefill_is_as_close_to_the_reference_as_sdpa(backend, kv_dtype):
    batch = Batch(backend, [200], kv_dtype)
    q, (k, v) = batch.queries(200), batch.stored()[0]
    by_head = [x.to(q.dtype).transpose(0, 1)[None] for x in (q, k, v)]
    sdpa = scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
    expected, _ = reference.attention(q, k, v)
    assert largest_error(batch.check([200], q)[0], expected) <= 2 * largest_error(sdpa, expected) + 1e-5


@pytest.mark.parametrize("kv_dtype", ["f32", "bf16", "q8_0"])
@pytest.mark.parametrize("slope", [0.1, -0.1])
@pytest.mark.emulated
def test_scores_far_beyond_the_range_of_exp(backend, kv_dtype, slope):
    batch = Batch(backend, kv_dtype=kv_dtype)
    k, v = batch.tokens(3000)
    k[..., 0] = slope * torch.arange(3000.0)[:, None]
    batch.add(k, v)
    for count in (1, 20):
        q = batch.queries(count)
        q[..., 0] = 8
        batch.check([count], q)


def test_tensors_may_have_any_strides(backend):
    fused = torch.randn(8, 40, 128).transpose(0, 1)
    q, k, v = fused[:, :4, ::2], fused[:, 4:6, 64:], fused[:, 6:, 1::2]
    batch = Batch(backend)
    batch.add(k, v)
    assert_same(batch.stored()[0], (k, v))
    assert_same(batch.check([40], q), batch.check([40], q.contiguous()))


def test_each_layer_has_its_own_tokens(backend):
    cache = backend.cache(3, 2, 16, kv_dtype="f32")
    seqs = [cache.new_sequence(), cache.new_sequence()]
    step = cache.extend(seqs, [40, 3])
    k, v, q = torch.randn(3, 43, 2, 16), torch.randn(3, 43, 2, 16), torch.randn(43, 2, 16)
    for layer in range(3):
        cache.update(layer, step, k[layer], v[layer])
    for layer in range(3):
        stored = [(k[layer, :40], v[layer, :40]), (k[layer, 40:], v[layer, 40:])]
        torch.testing.assert_close(
            cache.attend(layer, step, q), reference.packed_attention(q, stored, [40, 3])[0].float()
        )


def test_a_step_without_tokens_gives_an_empty_result(backend):
    batch = Batch(backend, [10])
    step = batch.cache.extend(batch.seqs, [0])
    batch.cache.update(0, step, *batch.tokens(0))
    assert batch.cache.attend(0, step, batch.queries(0)).shape == (0, 4, 64)


@pytest.mark.parametrize("with_sink", [False, True])
@pytest.mark.emulated
def test_merged_parts_equal_attention_over_all_their_keys(backend, with_sink):
    batch = Batch(backend, [100])
    q, part = batch.queries(60), torch.arange(100) // 34  # The last part is empty for the first queries.
    sinks = [torch.randn(4) if with_sink else None, None, None]
    outs, lses = zip(*(batch.check([60], q, mask=part == i, sink_logits=sinks[i]) for i in range(3)), strict=True)
    torch.testing.assert_close(kvstore.merge_states(outs, lses), batch.check([60], q, sink_logits=sinks[0]))


@pytest.mark.parametrize("marker", [torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES.values())
def test_an_infinite_lse_marks_an_empty_part(backend, marker, dtype):
    out, lse = torch.randn(3, 2, 5).to(dtype), torch.zeros(3, 2)
    junk, empty = torch.full_like(out, torch.nan), torch.full_like(lse, marker)
    torch.testing.assert_close(kvstore.merge_states([junk, out], [empty, lse]), (out, lse))
    assert_same(kvstore.merge_states([junk, junk], [empty, empty]), (torch.zeros_like(out), -empty.abs()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_cache_filled_in_one_grad_mode_is_extended_in_another(default_backend, mode):
    with mode():
        batch = Batch(default_backend, [40])
    batch.cache.fork(batch.seqs[0])
    batch.append(batch.seqs[0], *(x.requires_grad_() for x in batch.tokens(5000)))
    with mode():
        batch.check([1])


def test_a_backward_pass_raises(default_backend):
    batch = Batch(default_backend, [40])
    out, _ = batch.attend(batch.seqs[0], batch.queries(1).requires_grad_())
    with pytest.raises(RuntimeError, match=r"(?i)inference|backward"):
        out.sum().backward()

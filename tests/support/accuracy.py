"""The formats, and how close to the float64 reference each must come."""

import torch

from tests.support import reference

FLOAT_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FLOAT_FORMATS = tuple(FLOAT_DTYPES)
GGML_FORMATS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
QUANTIZED_FORMATS = (*GGML_FORMATS, "rot4")
FORMATS = (*FLOAT_FORMATS, *QUANTIZED_FORMATS)

# The limit where queries or weights are quantized for integer dot products.
INTEGER_RMS_ERROR = 0.02


def format_pair(kv_dtype):
    return (kv_dtype, kv_dtype) if isinstance(kv_dtype, str) else kv_dtype


def relative_rms(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def largest_error(actual, expected):
    return (actual.double() - expected).abs().max().item() if expected.numel() else 0.0


def assert_attention(out, lse, q, stored, counts, kv_dtype, precise=False, **options):
    """Hold a result to the accuracy promise, against float64 attention over the stored values."""
    expected, expected_lse = reference.packed_attention(q, stored, counts, **options)
    assert (out.dtype, out.shape) == (q.dtype, expected.shape)
    assert (lse.dtype, lse.shape) == (torch.float32, expected_lse.shape)
    empty = expected_lse.isinf()
    assert torch.equal(lse == -torch.inf, empty), "the LSE is -inf exactly where a query sees no key"
    assert not out[empty].any(), "a query that sees no key gives zeros"
    lse, expected_lse = lse[~empty], expected_lse[~empty]

    formats = () if precise or options.get("rope") is not None else format_pair(kv_dtype)
    if any(name in QUANTIZED_FORMATS for name in formats):
        assert relative_rms(out, expected) <= INTEGER_RMS_ERROR
        assert (lse - expected_lse).norm() <= INTEGER_RMS_ERROR * len(lse) ** 0.5
        return
    dtype = max([q.dtype, *(FLOAT_DTYPES[name] for name in formats)], key=lambda each: torch.finfo(each).eps)
    plain, plain_lse = reference.packed_attention(q, stored, counts, dtype=dtype, **options)
    assert largest_error(out, expected) <= 2 * largest_error(plain, expected) + 1e-5
    assert largest_error(lse, expected_lse) <= 2 * largest_error(plain_lse[~empty], expected_lse) + 1e-5


def assert_same(actual, expected):
    """Tensors, or tuples of them, are equal to the last bit and hold no NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

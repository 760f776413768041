"""The formats, and how close to the float64 reference each must come."""

import torch

from tests.support import reference

FLOAT_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
FLOAT_FORMATS = tuple(FLOAT_DTYPES)
GGML_FORMATS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0")
ROTATED_FORMATS = ("rot4", "rot3", "rot2")
QUANTIZED_FORMATS = (*GGML_FORMATS, *ROTATED_FORMATS)
FORMATS = (*FLOAT_FORMATS, *QUANTIZED_FORMATS)

# The limit where queries or weights are quantized for integer dot products.
INTEGER_RMS_ERROR = 0.02
# In the rotated formats it is this share of the format's own error, where that is more.
SHARE_OF_FORMAT_ERROR = 0.2


def format_pair(kv_dtype):
    return (kv_dtype, kv_dtype) if isinstance(kv_dtype, str) else kv_dtype


def relative_rms(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def largest_error(actual, expected):
    return (actual.double() - expected).abs().max().item() if expected.numel() else 0.0


def assert_attention(out, lse, q, stored, counts, kv_dtype, precise=False, given=None, **options):
    """Hold a result to the accuracy promise, against float64 attention over the stored values.

    With the tokens that the cache was `given`, a rotated format gets the whole allowance of its promise.
    """
    expected, expected_lse = reference.packed_attention(q, stored, counts, **options)
    assert (out.dtype, out.shape) == (q.dtype, expected.shape)
    assert (lse.dtype, lse.shape) == (torch.float32, expected_lse.shape)
    empty = expected_lse.isinf()
    assert torch.equal(lse == -torch.inf, empty), "the LSE is -inf exactly where a query sees no key"
    assert not out[empty].any(), "a query that sees no key gives zeros"
    lse, expected_lse = lse[~empty], expected_lse[~empty]

    formats = () if precise or options.get("rope") is not None else format_pair(kv_dtype)
    if any(name in QUANTIZED_FORMATS for name in formats):
        most, most_in_lse = INTEGER_RMS_ERROR, INTEGER_RMS_ERROR * len(lse) ** 0.5
        if given is not None and any(name in ROTATED_FORMATS for name in formats):
            true, true_lse = reference.packed_attention(q, given, counts, **options)
            most = max(most, SHARE_OF_FORMAT_ERROR * relative_rms(expected, true))
            most_in_lse = max(most_in_lse, SHARE_OF_FORMAT_ERROR * (expected_lse - true_lse[~empty]).norm())
        assert relative_rms(out, expected) <= most
        assert (lse - expected_lse).norm() <= most_in_lse
        return
    dtype = max([q.dtype, *(FLOAT_DTYPES[name] for name in formats)], key=lambda each: torch.finfo(each).eps)
    plain, plain_lse = reference.packed_attention(q, stored, counts, dtype=dtype, **options)
    assert largest_error(out, expected) <= 2 * largest_error(plain, expected) + 1e-5
    assert largest_error(lse, expected_lse) <= 2 * largest_error(plain_lse[~empty], expected_lse) + 1e-5


def assert_same(actual, expected):
    """Tensors, or tuples of them, are equal to the last bit and hold no NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

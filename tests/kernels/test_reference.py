"""The reference is itself checked, against SDPA and against the options' definitions as scalar loops."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support import reference
from tests.support.random_options import rope_tables, tree_mask


@pytest.mark.parametrize("causal", [False, True])
def test_reference_equals_sdpa(causal):
    q, k, v = (torch.randn(9, heads, 16, dtype=torch.float64) for heads in (6, 2, 2))
    by_head = [x.transpose(0, 1)[None] for x in (q, k, v)]
    expected = scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=True)[0].transpose(0, 1)
    torch.testing.assert_close(reference.attention(q, k, v, causal=causal)[0], expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation_is_a_complex_product(interleaved):
    x, (cos, sin) = torch.randn(5, 2, 10), rope_tables(5, 8)

    def as_complex(y):
        return torch.complex(y[..., 0:8:2], y[..., 1:8:2]) if interleaved else torch.complex(y[..., :4], y[..., 4:8])

    turned = reference.rotate(x, cos, sin, interleaved)
    torch.testing.assert_close(as_complex(turned), as_complex(x) * torch.complex(cos, sin)[:, None])
    assert torch.equal(turned[..., 8:], x[..., 8:])


def test_reference_equals_the_definitions_one_score_at_a_time():
    q, k, v = (torch.randn(n, heads, 4, dtype=torch.float64) for n, heads in [(3, 4), (10, 2), (10, 2)])
    slopes, sinks, mask = torch.rand(4).double(), torch.randn(4).double(), torch.randn(3, 4, 10).double()
    bias = SimpleNamespace(buckets=torch.tensor([2, 0, 1]), table=torch.randn(3, 4).double())
    shaw = SimpleNamespace(keys=torch.randn(4, 1, 4).double(), values=torch.randn(4, 1, 4).double())
    options = {
        "scale": 0.7,
        "softcap": 2.0,
        "window": 3,
        "sink_tokens": 1,
        "tree_mask": tree_mask([-1, 0, 0]),
        "mask": mask,
    }
    options.update(alibi_slopes=slopes, relative_bias=bias, relative_kv=shaw, sink_logits=sinks)
    out, lse = reference.attention(q, k, v, **options)

    position = [0, 1, 2, 3, 4, 5, 6, 7, 8, 8]  # The last two tokens are siblings.
    seen = [[0, 5, 6, 7], [0, 6, 7, 8], [0, 6, 7, 9]]
    for i, h in itertools.product(range(3), range(4)):
        total, weighted = sinks[h].exp(), 0
        for j in seen[i]:
            distance = position[7 + i] - position[j]
            score = 2.0 * math.tanh(0.7 * q[i, h] @ (k[j, h // 2] + shaw.keys[min(distance, 3), 0]) / 2.0)
            weight = (
                score - slopes[h] * distance + bias.table[bias.buckets[min(distance, 2)], h] + mask[i, h, j]
            ).exp()
            total, weighted = total + weight, weighted + weight * (v[j, h // 2] + shaw.values[min(distance, 3), 0])
        torch.testing.assert_close((out[i, h], lse[i, h]), (weighted / total, total.log()))

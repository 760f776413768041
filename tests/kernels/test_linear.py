"""The kernel for a bf16 linear layer with few tokens."""

import pytest
import torch

from kvstore.native.operators import call

linear = torch.ops.kvstore._linear.default


@pytest.fixture
def cpu_only(backend):
    if backend.device != "cpu":
        pytest.skip("a GPU multiplies with its own library")


def integers(*shape):
    """Sums of their products are exact in float32, whatever the order."""
    return torch.randint(-20, 21, shape).bfloat16()


@pytest.mark.emulated
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(13, 96, 131), (1, 32, 1), (7, 576, 64), (64, 64, 6)])
def test_the_result_is_the_exact_one_rounded_once(backend, cpu_only, tokens, inputs, outputs):
    x, weight, bias = (
        integers(tokens, inputs + 3)[:, 3:],
        integers(outputs, inputs + 1)[:, 1:],
        integers(2 * outputs)[::2],
    )
    assert torch.equal(linear(x, weight), (x.double() @ weight.double().T).bfloat16())
    assert torch.equal(linear(x, weight, bias), (x.double() @ weight.double().T + bias).bfloat16())


def test_a_tokens_result_does_not_depend_on_the_others(backend, cpu_only):
    x, weight = torch.randn(20, 256).bfloat16(), torch.randn(200, 256).bfloat16()
    x[3] = torch.nan
    torch.testing.assert_close(
        linear(x, weight), torch.cat([linear(row[None], weight) for row in x]), atol=0, rtol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    "wrong",
    [
        {"x": integers(0, 32)},
        {"weight": integers(5, 64)},
        {"x": integers(2, 32).float()},
        {"x": integers(2, 16), "weight": integers(5, 16)},
        {"weight": integers(32, 5).T},
        {"bias": integers(4)},
    ],
)
def test_a_wrong_argument_is_refused_by_name(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        call(linear, **{"x": integers(2, 32), "weight": integers(5, 32)} | wrong)


def test_opcheck():
    torch.library.opcheck(linear, (integers(2, 32), integers(5, 32), integers(5)))


@pytest.mark.parametrize("shape", [(3, 1), (1, 3), (2, 3)])
def test_rows_of_slots_need_no_view(shape):
    x, weight = integers(*shape, 32), integers(5, 32)
    assert torch.equal(linear(x, weight), linear(x.flatten(0, 1), weight).view(*shape, 5))
    with pytest.raises(ValueError, match="x must be contiguous"):
        call(linear, integers(2, 4, 32)[:, :3], weight)

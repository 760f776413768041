"""Where torch's 16-bit matrix product is slow, a many-token pass multiplies in float32, and nothing else changes."""

import copy
import gc
import os
import pickle
import platform
import subprocess
import sys
import weakref

import accelerate
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile

import kvstore
from kvstore.hf.model import linears
from tests.hf.models import build, patched, run, tokens
from tests.hf.test_compiled_steps import use_backend
from tests.hf.test_identity import projection, quantize_with_torchao, with_adapter

DTYPES = [torch.bfloat16, torch.float16]
MANY = linears.FEWEST_TOKENS
LLAMA_LAYERS = 2 * 7 + 1


@pytest.fixture(autouse=True)
def slow_cpu(monkeypatch):
    monkeypatch.setattr(linears, "SLOW_DTYPES", set(DTYPES))
    monkeypatch.setattr(linears, "FEW_TOKENS", 0)
    torch.compiler.reset()


def routed(function, *args, operator="kvstore_hf::linear", **kwargs):
    """How many products of this call take that route, by default the float32 one."""
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function(*args, **kwargs)
    named = [event for event in profiler.events() if event.name == operator]
    return sum(event.cpu_parent not in named for event in named)


def integers(*shape, dtype=torch.bfloat16):
    """Sums of their products are exact in float32, whatever the order, and too long for 16 bits."""
    return torch.randint(-20, 21, shape).to(dtype)


def layer_pair(kind, dtype=torch.bfloat16, inputs=48, outputs=40):
    """A stock layer, and a copy that can take the route."""
    stock = linears.Conv1D(outputs, inputs) if kind == "Conv1D" else torch.nn.Linear(inputs, outputs, kind == "bias")
    for weight in stock.parameters():
        weight.data = integers(*weight.shape, dtype=dtype)
    linears.install(ours := copy.deepcopy(stock))
    return stock, ours


def inputs_of_projection(dtype=torch.bfloat16):
    return torch.ones(MANY, 32, dtype=dtype)


@pytest.mark.parametrize("shape", [(MANY,), (MANY, 1), (3, linears.TILE_TOKENS // 2 + 1)])
@pytest.mark.parametrize("kind", ["bias", "no bias", "Conv1D"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_result_is_the_exact_one_rounded_once(dtype, kind, shape):
    stock, ours = layer_pair(kind, dtype, outputs=2 * linears.TILE_OUTPUTS + 3)
    x = integers(*shape, 96, dtype=dtype)[..., ::2]
    assert routed(ours, x) == 1
    torch.testing.assert_close(ours(x), stock.double()(x.double()).to(dtype), atol=0, rtol=0)


@pytest.mark.parametrize(("family", "layers"), [("llama", LLAMA_LAYERS), ("gpt2", 2 * 4 + 1)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_only_a_16_bit_pass_over_many_tokens_takes_the_route(dtype, family, layers):
    model = patched(family)
    assert routed(model, tokens(1, MANY)) == 0
    model.to(dtype)
    assert [routed(model, tokens(*shape)) for shape in ((1, MANY), (MANY, 1), (1, MANY - 1))] == [layers, layers, 0]
    assert routed(run, model, tokens(1, 20)) == layers - 1  # the prompt alone, whose last token gives the logits
    assert {weight.dtype for weight in model.state_dict().values()} == {dtype}
    assert routed(model.float(), tokens(1, MANY)) == 0


@pytest.mark.parametrize(
    ("kind", "inputs", "shape", "taken"),
    [
        ("bias", 64, (1, 1), True),
        ("no bias", 64, (4, 4), True),
        ("bias", 64, (17,), False),
        ("bias", 64, (0,), False),
        ("bias", 48, (2,), False),
        ("Conv1D", 64, (2,), False),
    ],
)
def test_few_bf16_tokens_take_our_kernel_unless_they_need_gradients(monkeypatch, kind, inputs, shape, taken):
    monkeypatch.setattr(linears, "FEW_TOKENS", 16)
    (stock, ours), x = layer_pair(kind, inputs=inputs), integers(*shape, 2 * inputs)[..., ::2]
    assert routed(ours, x, operator="kvstore::_linear") == 0
    with torch.no_grad():
        assert routed(ours, x, operator="kvstore::_linear") == taken
        assert torch.equal(ours(x), stock.double()(x.double()).bfloat16())


def test_a_compiled_step_takes_our_kernel(monkeypatch):
    monkeypatch.setattr(linears, "FEW_TOKENS", 16)
    use_backend(monkeypatch, counter := CompileCounterWithBackend("aot_eager"))
    models = [kvstore.patch(build("llama", intermediate_size=64).bfloat16(), compile=own) for own in (True, False)]
    assert torch.equal(*(torch.stack(run(model, tokens(2, 9)).logits) for model in models))
    (graph,) = counter.graphs
    assert sum("kvstore._linear" in str(node.target) for node in graph.graph.nodes) == LLAMA_LAYERS


def test_a_cpu_with_the_instructions_keeps_torchs_kernel(monkeypatch):
    monkeypatch.setattr(linears, "SLOW_DTYPES", {torch.float16})
    assert routed(patched("llama").bfloat16(), tokens(1, MANY)) == 0
    monkeypatch.setattr(linears, "SLOW_DTYPES", set())
    assert "forward" not in vars(projection(patched("llama")))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the limits name x86 instruction sets")
@pytest.mark.slow
@pytest.mark.parametrize("limit", ["AVX2", "AVX512_CORE"])
def test_a_limit_on_onednn_counts_as_missing_instructions(limit):
    code = "from kvstore.hf.model import linears; assert len(linears.SLOW_DTYPES) == 2, linears.SLOW_DTYPES"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "ONEDNN_MAX_CPU_ISA": limit}, check=True)


def test_temporary_memory_grows_with_neither_the_tokens_nor_the_outputs():
    def temporary_bytes(tiles):
        layer = layer_pair("bias", outputs=tiles * linears.TILE_OUTPUTS)[1]
        x = integers(tiles * linears.TILE_TOKENS, 48)
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            out = layer(x)
        events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        held = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0)
        assert held[-1] == out.nbytes  # so autograd has kept no float32 copy
        return held.max() - out.nbytes

    assert 0 < temporary_bytes(4) <= temporary_bytes(2)


@pytest.mark.parametrize("frozen", [None, "x", "weight", "bias"])
@pytest.mark.parametrize("kind", ["bias", "Conv1D"])
def test_gradients_are_the_stock_layers(kind, frozen):
    values, outer, gradients = integers(2, MANY, 48), integers(2, MANY, 40), []
    for layer in layer_pair(kind):
        leaves = {"x": values.clone(), **dict(layer.named_parameters())}
        wanted = [leaf for name, leaf in leaves.items() if leaf.requires_grad_(name != frozen).requires_grad]
        gradients.append(torch.autograd.grad(layer(leaves["x"]), wanted, outer))
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_forward_mode_and_function_transforms_work():
    (stock, ours), x, tangent = layer_pair("no bias"), integers(MANY, 48), integers(MANY, 48)
    assert torch.equal(torch.func.jvp(ours, (x,), (tangent,))[1], stock(tangent))
    assert torch.equal(*(torch.func.grad(lambda x, layer=layer: layer(x).sum())(x) for layer in (stock, ours)))
    with torch.autograd.forward_ad.dual_level():
        dual = ours(torch.autograd.forward_ad.make_dual(x, tangent))
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, stock(tangent))


def test_autocast_other_devices_and_bad_inputs_are_left_to_torch():
    layer, x = layer_pair("bias")[1], integers(MANY, 48)
    with torch.autocast("cpu", dtype=torch.float16):
        assert layer(x).dtype == torch.float16
    with pytest.raises(RuntimeError, match="dtype"):
        layer(x.half())
    with pytest.raises(RuntimeError, match="shapes"):
        layer(x[:, 1:])
    assert torch.equal(layer(input=x), layer(x))
    assert routed(layer.to("meta"), x.to("meta")) == 0


def subclass(model):
    projection(model).__class__ = type("Subclass", (torch.nn.Linear,), {})


def hook(model):
    accelerate.hooks.add_hook_to_module(projection(model), accelerate.hooks.ModelHook())


@pytest.mark.parametrize(
    ("before", "after"), [(subclass, None), (None, subclass), (hook, None), (None, quantize_with_torchao)]
)
def test_a_layer_that_is_not_plain_keeps_its_own_forward(before, after):
    model = build("llama").bfloat16()
    for change in filter(None, (before, kvstore.patch, after)):
        change(model)
    assert routed(projection(model), inputs_of_projection()) == 0


def test_unpatch_undoes_it_even_beneath_a_later_hook():
    model = patched("llama").bfloat16()
    hook(model)
    assert routed(model, tokens(1, MANY)) == LLAMA_LAYERS
    assert routed(kvstore.unpatch(model), tokens(1, MANY)) == 0
    assert [layer for layer in model.modules() if "forward" in vars(layer)] == [projection(model)]
    accelerate.hooks.remove_hook_from_module(projection(model))
    assert routed(kvstore.patch(model), tokens(1, MANY)) == LLAMA_LAYERS


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_a_copy_uses_its_own_weights_and_is_unpatched_alone(duplicate):
    model = kvstore.patch(build("llama")).bfloat16()  # a shared model may have hooks that cannot be pickled
    twin = duplicate(model)
    projection(twin).weight.zero_()
    assert [bool(projection(each)(inputs_of_projection()).any()) for each in (model, twin)] == [True, False]
    assert routed(twin, tokens(1, MANY)) == LLAMA_LAYERS
    assert [routed(each, tokens(1, MANY)) for each in (kvstore.unpatch(twin), model)] == [0, LLAMA_LAYERS]


def test_a_model_that_was_pickled_without_the_route_can_be_patched_again(monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(linears, "SLOW_DTYPES", set())
        data = pickle.dumps(kvstore.patch(build("llama")).bfloat16())
    assert routed(kvstore.patch(pickle.loads(data)), tokens(1, MANY)) == LLAMA_LAYERS


def test_a_replaced_layer_is_freed():
    model = patched("llama")
    old = weakref.ref(model.lm_head.weight)
    model.lm_head = torch.nn.Linear(32, 5)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize("steps", [(kvstore.patch, with_adapter), (with_adapter, kvstore.patch)])
def test_the_base_layers_of_an_adapter_take_the_route(steps):
    model = steps[1](steps[0](build("llama").bfloat16()))
    assert routed(model, tokens(1, MANY)) == LLAMA_LAYERS  # PEFT keeps the adapter itself in float32


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@torch.no_grad()
def test_one_full_graph_takes_the_route_at_any_length(compiler):
    model, counter = patched("llama").bfloat16(), CompileCounterWithBackend(compiler)
    model.forward = torch.compile(model.forward, backend=counter, fullgraph=True)
    for length in (20, 30):
        model(tokens(1, length))
    graphs = counter.frame_count
    assert routed(model, tokens(1, linears.TILE_TOKENS + 1)) == LLAMA_LAYERS
    assert 0 < graphs == counter.frame_count


@pytest.mark.filterwarnings("error:this decode step does not fit one graph")
@pytest.mark.parametrize("rows", [1, MANY])
def test_a_compiled_step_takes_the_route_only_with_many_rows(rows, monkeypatch):
    use_backend(monkeypatch, counter := CompileCounterWithBackend("eager"))
    found, expected = (run(patched("llama", compile=own).bfloat16(), tokens(rows, 9)) for own in (True, False))
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    (graph,) = counter.graphs
    assert sum("kvstore_hf.linear" in str(node.target) for node in graph.graph.nodes) == LLAMA_LAYERS * (rows > 1)

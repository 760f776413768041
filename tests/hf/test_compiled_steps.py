"""`patch(compile=True)`: a decode step is one graph of native operators, which a recording can replay."""

import warnings

import pytest
import torch

import kvstore
from kvstore.hf import PagedCache, Scheduler
from kvstore.hf.step import graphs
from tests.hf.models import DECODERS, assert_same_run, build, left_padded, patched, run, stock, tokens
from tests.hf.test_scheduler import drain

# Inductor rounds otherwise, so no key of these runs may be within rounding of the budget's edge, as one is at 48.
SPARSE = kvstore.Sparse(44, sink_tokens=4, local_tokens=8, dense_layers=1)
OPTIONS = {"plain": {}, "sparse": {"sparse": SPARSE}, "streaming": {"streaming": kvstore.Streaming(12, 3)}}


class Recorder:
    """A compiler that does what a CUDA graph does.

    It records a graph once for each set of shapes, with the numbers and the very tensors that it was first given.
    A replay copies the token ids and positions into those, and uses all others as they are.
    """

    def __init__(self):
        self.graphs, self.recordings, self.replays = [], 0, 0

    def __call__(self, graph, _):
        self.graphs.append(graph)
        names, recorded = [node.name for node in graph.graph.find_nodes(op="placeholder")], {}

        def replay(*inputs):
            key = tuple(getattr(value, "shape", None) for value in inputs)
            self.recordings += key not in recorded
            self.replays += key in recorded
            for name, fixed, value in zip(names, recorded.setdefault(key, inputs), inputs, strict=True):
                if name.endswith(("inputs_input_ids_", "inputs_position_ids_")):
                    fixed.copy_(value)
            return graph(*recorded[key])

        return replay

    def operators(self):
        targets = {str(node.target) for graph in self.graphs for node in graph.graph.nodes}
        return {target for target in targets if "kvstore" in target}


def use_backend(monkeypatch, backend):
    real = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(graphs.torch, "compile", lambda f, mode=None, **more: real(f, backend=backend, **more))
    return backend


@pytest.fixture
def recorder(monkeypatch):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not fit one graph")
        yield use_backend(monkeypatch, Recorder())


def beams(model, device="cpu"):
    inputs = {name: tensor.to(device) for name, tensor in left_padded([60, 25]).items()}
    return run(model, **inputs, num_beams=2, max_new_tokens=40)


def joining_requests(model):
    """Three run, a fourth joins them, and then the first ends."""
    scheduler, results = Scheduler(model), {}
    for length, new in ((60, 20), (9, 40), (31, 40)):
        scheduler.add(tokens(length, seed=length).tolist(), new)
    for _ in range(10):
        for request, new, _ in scheduler.step():
            results.setdefault(request, []).extend(new)
    scheduler.add(tokens(50).tolist(), 30)
    return drain(scheduler, results)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_one_recording_serves_beams_across_block_edges(recorder, options):
    model, expected = patched("llama", compile=True, **options), beams(patched("llama", **options))
    for _ in range(2):  # the second cache finds the first one's recording
        found = beams(model)
        assert_same_run(found, expected)
    assert (len(recorder.graphs), recorder.recordings, recorder.replays) == (1, 1, 2 * 39 - 1)
    assert recorder.operators() and all(name.startswith("kvstore.") for name in recorder.operators())
    assert found.cache.stats() == expected.cache.stats()


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_one_recording_serves_requests_that_join_and_leave(recorder, options):
    assert joining_requests(patched("llama", compile=True, **options)) == joining_requests(patched("llama", **options))
    assert (recorder.recordings, recorder.replays) == (1, 37)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_cuda_graph_equals_eager(real_gpu, options):
    model, eager = (kvstore.patch(build("llama").cuda(), compile=flag, **options) for flag in (True, False))
    torch._dynamo.utils.counters.clear()
    assert_same_run(beams(model, "cuda"), beams(eager, "cuda"))
    assert joining_requests(model) == joining_requests(eager)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_text_that_outgrows_its_table_and_its_pool_needs_no_new_graph(recorder):
    model, text = patched("llama", compile=True), tokens(1, 2040)
    assert_same_run(run(model, text, max_new_tokens=20), run(stock("llama"), text, max_new_tokens=20))
    assert (len(recorder.graphs), recorder.recordings) == (1, 2)


QUICK = ("gemma2", "lfm2", "deepseek_v3", "llama4_text")


@pytest.mark.filterwarnings("ignore:.*does not fit one graph")
@pytest.mark.parametrize("family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in DECODERS])
def test_a_padded_chat_in_every_family(monkeypatch, family):
    use_backend(monkeypatch, "eager")
    inputs = left_padded([19, 7])
    inputs["attention_mask"][0, 15:17] = 0
    assert_same_run(run(patched(family, compile=True), **inputs), run(stock(family), **inputs))


def test_a_copied_stock_cache_with_padding(monkeypatch):
    use_backend(monkeypatch, "eager")
    model, inputs = patched("llama", compile=True), left_padded([20, 14])
    theirs = run(stock("llama"), **{name: x[:, :-3] for name, x in inputs.items()}, max_new_tokens=1).cache
    assert_same_run(run(model, **inputs, cache=PagedCache.from_dynamic(theirs, model)), run(stock("llama"), **inputs))


def test_a_step_that_cannot_be_one_graph_says_so(monkeypatch):
    use_backend(monkeypatch, "eager")
    with pytest.warns(UserWarning, match="does not fit one graph"):
        assert_same_run(run(patched("t5", compile=True), tokens(2, 9)), run(stock("t5"), tokens(2, 9)))


@pytest.mark.parametrize("name", ["plain", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sparse", "streaming"))])
def test_inductor(name):
    torch.compiler.reset()
    model, eager = patched("llama", compile=True, **OPTIONS[name]), patched("llama", **OPTIONS[name])
    assert_same_run(beams(model), beams(eager))
    assert joining_requests(model) == joining_requests(eager)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"on_attend": print}, "on_attend"),
        ({"offload": "cpu"}, "offload"),
        ({"sparse": kvstore.Sparse(reuse_tokens=2)}, "reuse_tokens"),
        ({"sparse": kvstore.Sparse(selector="important")}, "important"),
    ],
)
def test_settings_that_need_python_are_refused_by_name(options, name):
    with pytest.raises(ValueError, match=f"compile=True.*{name}"):
        patched("llama", compile=True, **options)


class Counting(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls % 3)


def test_a_compiled_step_follows_attributes_weights_and_modules_that_change_themselves(monkeypatch):
    use_backend(monkeypatch, "eager")
    models, prompt = (patched("llama", compile=True), build("llama")), tokens(1, 9)
    for change in (
        lambda _: None,
        lambda own: setattr(own.layers[0].self_attn, "scaling", 1.0),
        lambda own: setattr(own.norm, "weight", torch.nn.Parameter(-own.norm.weight)),
        lambda own: setattr(own, "norm", torch.nn.Sequential(own.norm, Counting())),
    ):
        for model in models:
            change(model.model)
        assert_same_run(*(run(model, prompt) for model in models))

"""A compiled forward pass serves every length from the same graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import kvstore
from tests.hf.models import DECODERS, assert_close, assert_same_run, left_padded, patched, run, stock, tokens
from tests.hf.test_reuse import adapted


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(family, backend="eager", fullgraph=True, **options):
    model, counter = patched(family, **options), CompileCounterWithBackend(backend)
    model.forward = torch.compile(model.forward, backend=counter, fullgraph=fullgraph)
    return model, counter


def test_one_full_graph_decodes_at_any_length_and_calls_on_attend():
    lengths = []
    model, counter = compiled("llama", on_attend=lambda _, __, step, q, **___: lengths.append(int(step.cache_seqlens)))
    run(model, tokens(1, 20), max_new_tokens=4)
    graphs = counter.frame_count
    lengths.clear()
    assert_same_run(run(model, tokens(1, 20), max_new_tokens=50), run(stock("llama"), tokens(1, 20), max_new_tokens=50))
    assert 0 < graphs == counter.frame_count
    assert lengths[::2] == list(range(20, 70))


@pytest.mark.parametrize(
    "family",
    [name if name in ("gemma3n_text", "gpt2") else pytest.param(name, marks=pytest.mark.slow) for name in DECODERS],
)
def test_compiled_beams_on_a_padded_batch(family):
    inputs = {**left_padded([30, 7]), "num_beams": 2}
    assert_same_run(run(compiled(family, fullgraph=False)[0], **inputs), run(stock(family), **inputs))


def test_a_compiled_encoder_decoder():
    assert_same_run(run(compiled("t5", fullgraph=False)[0], tokens(2, 9)), run(stock("t5"), tokens(2, 9)))


def test_a_compiled_module_runs_with_gradients_on_and_refuses_backward():
    counter = CompileCounterWithBackend("aot_eager")
    logits = torch.compile(patched("llama"), backend=counter)(tokens(1, 9)).logits
    assert_close(logits, stock("llama")(tokens(1, 9)).logits)
    assert any("kvstore_hf.attend" in str(graph.graph) for graph in counter.graphs)
    with pytest.raises(RuntimeError, match="inference only"):
        logits.sum().backward()


@pytest.mark.slow
def test_inductor():
    inputs = {**left_padded([30, 7]), "num_beams": 2}
    assert_same_run(run(compiled("llama", "inductor")[0], **inputs), run(stock("llama"), **inputs))


def test_a_compiled_base_model_under_an_adapter():
    reference, model = adapted(), kvstore.patch(adapted())
    base = model.get_base_model()
    base.forward = torch.compile(base.forward, backend="eager")
    assert_close(model(tokens(1, 9)).logits, reference(tokens(1, 9)).logits)


def test_retrieval_and_streaming_in_a_full_graph():
    sparse = kvstore.Sparse(80, sink_tokens=4, local_tokens=8, dense_layers=0, selector="minmax", preselect=1)
    for options in ({"sparse": sparse, "kv_dtype": "f16"}, {"streaming": kvstore.Streaming(12, 3)}):
        torch.compiler.reset()
        found, expected = compiled("llama", **options)[0], patched("llama", **options)
        assert_same_run(run(found, tokens(1, 200)), run(expected, tokens(1, 200)))

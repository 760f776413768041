"""`cuda_graphs`: decode steps are recorded and replayed, and where that would be wrong they stay eager and say why."""

import warnings
from types import SimpleNamespace

import pytest
import torch

import kvstore
from kvstore.hf import generate_batch
from kvstore.hf.model import structure
from kvstore.native import graphs
from tests.hf.models import DECODERS, INDEXERS, assert_same_run, build, left_padded, patched, run, stock, tokens
from tests.hf.test_compiled_steps import OPTIONS, beams, joining_requests
from tests.hf.test_identity import with_second_adapter
from tests.support.tape import TapeRecorder

EAGER = "decode steps run eagerly"


@pytest.fixture
def recorder(monkeypatch):
    monkeypatch.setitem(graphs.RECORDERS, "cpu", lambda _: own)
    own = TapeRecorder()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", EAGER)
        yield own


@pytest.mark.parametrize(
    "options",
    [
        *OPTIONS.values(),
        {"kv_dtype": "rot4", "exact_tokens": 0},
        {"kv_dtype": "rot4", "exact_tokens": 2, "refine": 0.1},
    ],
    ids=str,
)
def test_one_recording_serves_beams_and_requests_that_join_and_leave(recorder, options):
    eager = patched("llama", cuda_graphs=False, **options)
    found, expected = beams(patched("llama", **options)), beams(eager)
    assert_same_run(found, expected)
    assert found.cache.stats() == expected.cache.stats()
    assert (recorder.recordings, recorder.replays) == (1, 39 - 3)
    assert joining_requests(patched("llama", **options)) == joining_requests(eager)
    assert (recorder.recordings, recorder.replays) == (2, 39 - 3 + 38 - 3)


QUICK = ("gemma2", "lfm2", "qwen3_next", "falcon_h1", "deepseek_v3", "gpt2", "llama4_text")


@pytest.mark.filterwarnings(f"ignore:{EAGER}")
@pytest.mark.parametrize("family", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in DECODERS])
def test_every_family_gets_the_stock_answer(recorder, family):
    inputs = left_padded([19, 7]) | {"max_new_tokens": 20}
    inputs["attention_mask"][0, 15:17] = 0
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert_same_run(run(patched(family), **inputs), run(stock(family), **inputs))
    assert bool(recorder.replays) != any(EAGER in str(own.message) for own in warned)
    # Experts may be chosen on the host, and GPT-2 looks for padding among its ids.
    assert recorder.replays or family in (*INDEXERS, "gpt2") or "expert" in str(DECODERS[family])


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_a_hybrids_requests_and_beams_keep_their_own_states(recorder, family):
    eager = patched(family, cuda_graphs=False)
    assert joining_requests(patched(family)) == joining_requests(eager)
    assert_same_run(beams(patched(family)), beams(eager))
    assert recorder.replays > 60


def test_a_text_that_outgrows_its_table_and_its_pool_is_recorded_again(recorder):
    text = tokens(1, 2040)
    assert_same_run(run(patched("llama"), text, max_new_tokens=20), run(stock("llama"), text, max_new_tokens=20))
    assert recorder.recordings == 2


def scale_attention(model):
    model.get_decoder().layers[0].self_attn.scaling *= 3


def move_a_weight(model):
    weight = model.get_decoder().norm.weight
    weight.data = -weight.data


def edit_config(model):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize(
    "change", [scale_attention, edit_config, move_a_weight, lambda model: model.set_adapter("default")]
)
def test_a_changed_model_is_recorded_again(recorder, change):
    model, reference = with_second_adapter(patched("llama")), with_second_adapter(build("llama"))
    kept = run(model, tokens(1, 9), max_new_tokens=9)  # its cache keeps the pools, and so the graph
    for each in (model, reference):
        change(each)
    found = run(model, tokens(1, 9), max_new_tokens=9)
    assert_same_run(found, run(reference, tokens(1, 9), max_new_tokens=9))
    assert recorder.recordings == 2 and not torch.equal(found.logits[-1], kept.logits[-1])


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scales = {"out": [1.0]}

    def forward(self, x):
        return x * self.scales["out"][0]


def test_a_list_that_is_edited_in_place_makes_for_a_new_recording(recorder, monkeypatch):
    monkeypatch.setattr(structure, "KNOWN", [*structure.KNOWN, __name__])
    model, reference = build("llama"), build("llama")
    for each in (model, reference):
        each.model.norm = torch.nn.Sequential(each.model.norm, Scaled())
    kept = run(kvstore.patch(model), tokens(1, 9), max_new_tokens=9)
    for each in (model, reference):
        each.model.norm[1].scales["out"][0] = -1.0
    found = run(model, tokens(1, 9), max_new_tokens=9)
    assert_same_run(found, run(reference, tokens(1, 9), max_new_tokens=9))
    assert recorder.recordings == 2 and not torch.equal(found.logits[-1], kept.logits[-1])


@pytest.mark.parametrize("by_streamer", [False, True])
def test_a_hook_that_is_added_in_mid_answer_acts_at_once(recorder, by_streamer):
    def steered(model):
        def steer(ids, scores):
            if ids.shape[1] == 15:
                model.model.layers[0].register_forward_hook(lambda _, __, hidden: -hidden)
            return scores

        lengths = iter(range(8, 99))
        streamer = SimpleNamespace(put=lambda _: steer(torch.empty(1, next(lengths)), None), end=list)
        own = {"streamer": streamer} if by_streamer else {"logits_processor": [steer]}
        return run(model, tokens(1, 9), max_new_tokens=12, **own)

    with pytest.warns(UserWarning, match=f"{EAGER}.*a hook on model.layers.0") as warned:
        assert_same_run(steered(patched("llama")), steered(build("llama")))
    assert recorder.replays == 3 and len(warned) == 1


class Counting(torch.nn.Module):
    """Its result depends on a number that only Python knows."""

    def __init__(self):
        super().__init__()
        self.calls = iter(range(1000))

    def forward(self, x):
        return x + next(self.calls)


class Waiting(torch.nn.Module):
    def forward(self, x):
        return x * (1 + float(x.sum() > 0))


@pytest.mark.parametrize(("module", "reason"), [(Counting, "other logits"), (Waiting, "waits for the GPU")])
def test_a_step_that_a_graph_cannot_hold_stays_eager(recorder, module, reason, monkeypatch):
    monkeypatch.setattr(structure, "KNOWN", [*structure.KNOWN, __name__])  # or they would not even be tried
    model = build("lfm2")
    model.model.embedding_norm = torch.nn.Sequential(model.model.embedding_norm, module())
    expected = run(model, tokens(1, 9), max_new_tokens=9)
    with pytest.warns(UserWarning, match=f"{EAGER}.*{reason}") as warned:
        found = run(kvstore.patch(model), tokens(1, 9), max_new_tokens=9)
    assert len(warned) == 1 and recorder.replays == (module is Counting)
    if module is Waiting:
        assert_same_run(found, expected)


@pytest.mark.parametrize(
    ("family", "options", "call", "reason"),
    [
        ("llama", {"on_attend": lambda *_, **__: None}, {}, "on_attend"),
        ("llama", {"sparse": kvstore.Sparse(reuse_tokens=2)}, {}, "reuse_tokens"),
        ("llama", {}, {"output_hidden_states": True}, "output_hidden_states"),
        ("t5", {}, {}, "cross-attention"),
    ],
)
def test_a_setting_that_needs_python_is_named_once(recorder, family, options, call, reason):
    with pytest.warns(UserWarning, match=f"{EAGER}.*{reason}") as warned:
        assert_same_run(run(patched(family, **options), tokens(1, 9), **call), run(stock(family), tokens(1, 9)))
    assert (len(warned), recorder.recordings) == (1, 0)


@pytest.mark.parametrize("family", DECODERS)
def test_no_stock_model_counts_as_hooked(family):
    assert structure.foreign_code(list(patched(family).named_modules())) is None


@pytest.mark.filterwarnings(f"error:{EAGER}")
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_on_a_gpu_replays_equal_eager_steps(real_gpu, options, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model, eager = (kvstore.patch(build("llama").cuda(), cuda_graphs=flag, **options) for flag in (True, False))
    assert_same_run(beams(model, "cuda"), beams(eager, "cuda"))
    assert joining_requests(model) == joining_requests(eager)
    sampled = {"max_new_tokens": 20, "do_sample": True, "top_p": 0.9, "seed": 1, "repetition_penalty": 1.2}
    assert generate_batch(model, [[3], [4, 5]], **sampled) == generate_batch(eager, [[3], [4, 5]], **sampled)
    assert len(replays) > 70

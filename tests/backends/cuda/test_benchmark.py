"""The GPU benchmark's own code, at small sizes on the CPU. A mistake there would cost a run on a borrowed GPU."""

import re
from unittest import mock

import pytest

import kvstore
from benchmarks import gpu, gpu_cases, gpu_model
from benchmarks.suite import Suite
from tests.backends.emulated.runners import ROOT


@pytest.mark.parametrize(("kind", "shape"), gpu.KERNELS, ids=lambda each: getattr(each, "__name__", str(each)))
def test_every_suite_checks_its_cases(monkeypatch, kind, shape):
    monkeypatch.setattr(gpu_cases, "COLD_BYTES", 1)
    monkeypatch.setattr(gpu_cases, "times_ms", lambda calls, *_: [float(calls[-1]() is not None)])
    suite, length = Suite("small"), 2048 if kind is gpu.sparse else 256
    kind(gpu_cases.Workload(suite, min(shape[0], 8), length, min(shape[2], length), *shape[3:], device="cpu"))
    errors = [timing.error for timing in suite.timings if timing.name.startswith("kvstore")]
    assert len(errors) >= 2 and all(0 < error <= 0.02 for error in errors)


def test_the_model_runs_in_every_form(monkeypatch):
    pytest.importorskip("transformers")
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 99}
    monkeypatch.setattr(gpu_model, "SHAPE", small)
    patch, suite = kvstore.patch, Suite("small")
    with mock.patch.object(kvstore, "patch", lambda model, compile=False, **options: patch(model, **options)):
        gpu_model.measure(suite, 100, "cpu")
    assert (len(suite.timings), len(suite.targets)) == (10, 3)


def test_the_stages_of_the_whole_check_end_within_nine_minutes():
    limits = re.findall(r"\bstage \w+ (\d+) ", (ROOT / "benchmarks/gpu_check.sh").read_text())
    assert len(limits) == 7 and sum(map(int, limits)) < 530

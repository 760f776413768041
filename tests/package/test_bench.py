"""`kvstore bench` at small sizes, and the timing and checking that the benchmarks share with it."""

import json
import subprocess
import sys

import pytest
import torch

from kvstore import KVCache
from kvstore.bench import machine, timing, workload
from kvstore.bench.timing import Case, measure
from kvstore.bench.workload import Shape, joined
from kvstore.cli import bench as command
from kvstore.cli import main
from tests.support import reference
from tests.support.accuracy import INTEGER_RMS_ERROR

SMALL = ["--heads", "4", "--kv-heads", "2", "--head-dim", "32"]
DECODE_ONLY = ["--length", "100", "--sparse-length", "0", "--prefill-length", "0"]


@pytest.fixture(autouse=True)
def small_machine(monkeypatch):
    monkeypatch.setattr(workload, "cold_bytes", lambda: machine.MIB)
    monkeypatch.setattr(workload, "MOST_COPIES", 2)
    monkeypatch.setattr(workload, "MATMUL_SIZE", 64)
    monkeypatch.setattr(command, "ROUNDS", 2)


@pytest.fixture
def bench(capsys):
    def call(*arguments, status=0):
        code = main(["bench", *SMALL, *arguments])
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return call


def test_every_case_is_timed_checked_and_shown(bench):
    out, tables = bench("--length", "100", "--sparse-length", "9000", "--prefill-length", "70", "--json")
    record = json.loads(out)
    assert list(record) == ["machine", "decode", "sparse", "prefill"]
    assert [record[name]["shape"]["length"] for name in command.SECTIONS] == [100, 9000, 70]
    timings = [each for name in command.SECTIONS for each in record[name]["timings"]]
    assert {"kvstore rot4", "kvstore bf16, budget 4,096", "SDPA f32", command.READ} <= {x["name"] for x in timings}
    for each in timings:
        assert f"  {each['name']:<32}{each['median_ms']:10.3f}" in tables
        assert each["name"] in (command.READ, command.ARITHMETIC) or 0 < each["error"] <= INTEGER_RMS_ERROR


def test_the_table_holds_speeds_over_the_fastest_sdpa_and_the_share_of_the_limit(bench, monkeypatch):
    ms = {command.READ: 1.0, command.ARITHMETIC: 1.5, "SDPA bf16, enable_gqa": 9.0, "SDPA bf16, folded heads": 6.0}
    monkeypatch.setattr(
        command, "measure", lambda cases, *_, **__: [timing.Timing.of(x, [ms.get(x, 2.0)], 0.001) for x in cases]
    )
    lines = [" ".join(line.split()) for line in bench(*DECODE_ONLY)[0].splitlines()]
    assert "kvstore q8_0 2.000 3.00 1.0e-03" in lines
    assert "kvstore bf16 runs at 75% of the limit" in lines
    assert not any("prefill" in line or "sparse" in line for line in lines)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_answer_fails_the_run(bench, monkeypatch, factor):
    attend = KVCache.attend

    def wrong(*arguments, return_lse=False, **options):
        out, lse = attend(*arguments, return_lse=True, **options)
        return (factor * out, lse) if return_lse else factor * out

    monkeypatch.setattr(KVCache, "attend", wrong)
    assert "wrong answers from kvstore bf16 in decode" in bench(*DECODE_ONLY, status=1)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--heads", "5"], "multiple of --kv-heads"),
        (["--head-dim", "1000"], "head_dim"),
        (["--length", "0", "--sparse-length", "0", "--prefill-length", "0"], "nothing to time"),
        (["--sparse-length", str(10**12)], "lower --sparse-length"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_is_timed(bench, monkeypatch, arguments, message):
    monkeypatch.setattr(machine, "available_bytes", lambda: 10**10)
    out, err = bench(*arguments, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("kvstore: error: ") and message in err


def test_the_default_prefill_is_shortened_on_a_slow_machine(bench, monkeypatch):
    monkeypatch.setattr(command, "PREFILL_ROUND_SECONDS", 0)
    assert "causal prefill, 256 tokens" in bench("--length", "0", "--sparse-length", "0")[0]


def test_it_runs_without_the_checkout_or_an_extra(tmp_path):
    absent = "benchmarks", "tests", "transformers", "matplotlib", "psutil"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from kvstore.cli import main; sys.exit(main())"
    arguments = ["bench", *SMALL, "--length", "0", "--sparse-length", "0", "--prefill-length", "8", "--threads", "1"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "threads: 1" in result.stdout and "causal prefill, 8 tokens" in result.stdout


def test_cases_take_turns_until_each_has_had_its_time(monkeypatch):
    now, order = [0.0], []

    def work(name, seconds):
        order.append(name)
        now[0] += seconds

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(machine, "evict_caches", lambda: work(".", 100))
    cases = {"a": Case([lambda: work("a", 1)] * 2, repeats=4), "b": Case([lambda: work("b", 4)])}
    a, b = measure(cases, range(3), cold=True, case_seconds=5)
    assert "".join(order) == ".aa.b.aa.b.aa"
    assert (a.median_ms, a.rounds, b.median_ms, b.rounds) == (250, 3, 4000, 2)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("batch", [1, 3])
def test_errors_are_taken_against_the_reference(monkeypatch, queries, batch):
    monkeypatch.setattr(workload, "CHUNK_TOKENS", 16)
    shape = Shape(50, queries, heads=6, kv_heads=2, head_dim=8, batch=batch)
    exact = reference.attention(shape.q(torch.float32)[-queries:], *joined(shape.chunks()))[0]
    assert shape.error(exact) < 1e-12
    assert shape.error(1.25 * exact) == pytest.approx(0.25)

"""What shows only in a fresh interpreter: imports, the choice of back end, OpenMP and fork."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

import kvstore


def run_python(source, **environment):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300)


def test_info_describes_this_machine(restore_threads):
    torch.set_num_threads(3)
    info = kvstore.info()
    assert {"version", "cpu_isa", "cpu_isas", "threads", "cuda"} <= set(info)
    assert {"portable", info["cpu_isa"]} <= set(info["cpu_isas"])
    assert info["threads"] == 3


def test_the_environment_forces_a_back_end_and_transformers_stays_unloaded():
    source = "import sys, kvstore; print(kvstore.info()['cpu_isa'], 'transformers' in sys.modules)"
    result = run_python(source, KVSTORE_ISA="portable")
    assert result.stdout.split() == ["portable", "False"], result.stderr


def test_a_back_end_that_cannot_run_here_is_refused_by_name():
    foreign = "avx2" if "neon" in kvstore.info()["cpu_isas"] else "neon"
    result = run_python("import kvstore; kvstore.info()", KVSTORE_ISA=foreign)
    assert result.returncode == 1
    assert all(word in result.stderr.splitlines()[-1] for word in ("KVSTORE_ISA", foreign, "portable"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
def test_a_forked_child_gets_the_same_bits_from_one_openmp_runtime():
    result = run_python("""
        import os, re, signal, torch, kvstore

        torch.set_num_threads(2)
        cache = kvstore.KVCache(1, 2, 64)
        seq = cache.new_sequence()
        cache.update(0, cache.extend([seq], [9000]), torch.randn(9000, 2, 64), torch.randn(9000, 2, 64))
        q, step = torch.randn(1, 4, 64), cache.view([seq], [1])
        expected = cache.attend(0, step, q)
        if os.fork() == 0:
            signal.alarm(60)
            same = torch.equal(cache.attend(0, step, q), expected)
            torch.set_num_threads(1)
            same &= torch.equal(cache.attend(0, step, q), expected)
            cache.overwrite(0, seq, 0, torch.ones(50, 2, 64), torch.ones(50, 2, 64))
            os._exit(0 if same else 1)
        assert os.wait()[1] == 0, "the child hung or got other bits"
        assert torch.equal(cache.attend(0, step, q), expected), "the child's write reached the parent"
        runtimes = set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read()))
        assert len(runtimes) == 1, runtimes
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("version", "refused"), [("5.25.1", True), ("4.57.1", True), ("5.100.0.dev0", False)])
def test_an_old_transformers_is_refused_by_its_version(version, refused):
    source = f"import transformers; transformers.__version__ = {version!r}; import kvstore; kvstore.patch"
    last_line = "".join(run_python(source).stderr.splitlines()[-1:])
    assert (f"transformers {version}: pip install 'transformers>=5.26'" in last_line) == refused

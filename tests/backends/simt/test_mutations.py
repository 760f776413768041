"""The simulation notices the mistakes that it is there for. Each case makes one in a copy of the real source."""

import dataclasses
import shutil

import pytest
import torch

from kvstore.native import selfcheck
from tests.backends.emulated.runners import ROOT
from tests.backends.simt import gpu
from tests.support.batch import Batch
from tests.support.retrieval import chosen, small_sparse

TILE_BARRIER = "sync_threads();  // the tile has landed"


def mutant(backend, folder, unit, file, right, wrong):
    """`backend`, with the file of kernels `unit` compiled against a `file` that has `wrong` in place of `right`."""
    shutil.copytree(ROOT / "csrc/cuda", folder / "cuda", ignore=shutil.ignore_patterns("device.h"))
    source = (folder / "cuda" / file).read_text()
    assert source.count(right) == 1
    (folder / "cuda" / file).write_text(source.replace(right, wrong))
    gpu.make(backend.sanitized, f"MUTANT={folder}", f"UNIT={unit}", folder / "runner")
    return dataclasses.replace(backend, runner=folder / "runner")


@pytest.mark.parametrize(
    ("unit", "file", "right", "wrong"),
    [
        pytest.param("kernels/prefill.cu", "attention.h", TILE_BARRIER, "//", id="no barrier"),
        pytest.param("kernels/decode.cu", "products.h", "{row, t + 4}", "{row, t + 3}", id="a wrong fragment"),
        pytest.param(
            "kernels/decode.cu",
            "tasks.h",
            "list[index * list_stride]",
            "list[index * list_stride] + 1",
            id="the next key",
        ),
    ],
)
def test_a_mistake_gives_wrong_answers(tmp_path, unit, file, right, wrong):
    with mutant(gpu.PLAIN, tmp_path, unit, file, right, wrong).active(), pytest.raises(selfcheck.WrongAnswerError):
        selfcheck.checks(short=True, gpu=True)["rot4 at head size 80"](selfcheck.HOST)


@pytest.mark.parametrize(
    ("unit", "file", "removed"),
    [
        ("lean/size_512.cu", "lean/kernel.h", "wait_for_groups<2 * kStages - 1>();  // the keys have landed"),
        ("lean/size_512.cu", "lean/kernel.h", "wait_for_groups<2 * kStages - 1>();  // the values have landed"),
        ("lean/size_512.cu", "lean/kernel.h", "sync_threads();  // every warp has left its results"),
        ("lean/lean.cu", "lean/lean.cu", "wait_for_previous_kernel();"),
    ],
    ids=lambda text: text.rpartition("// ")[2],
)
def test_a_removed_wait_or_barrier_is_noticed(tmp_path, capfd, unit, file, removed):
    backend = mutant(gpu.PLAIN, tmp_path, unit, file, removed, "")
    with pytest.raises((RuntimeError, AssertionError)) as failure, backend.active():
        selfcheck.checks(short=True, gpu=True)["rot4 at head size 512"](selfcheck.HOST)
    assert failure.type is selfcheck.WrongAnswerError or "never waited" in capfd.readouterr().err


@pytest.mark.parametrize(("unit", "head_dim"), [("select/sift.cu", 64), ("select/plain_scan.cu", 128)])
def test_a_removed_barrier_changes_the_chosen_keys(tmp_path, unit, head_dim):
    def choice(backend):
        torch.manual_seed(0)
        with backend.active():
            batch = Batch(backend, [9000], head_dim=head_dim, sparse=small_sparse())
            return chosen(batch, batch.seqs[0], batch.queries(1))

    broken = mutant(gpu.PLAIN, tmp_path, unit, unit, "sync_threads();  // the keys are counted", "")
    assert choice(dataclasses.replace(gpu.PLAIN, seed=5)) == choice(gpu.PLAIN) != choice(broken)


def test_a_harmless_change_gives_right_answers(tmp_path):
    with mutant(gpu.PLAIN, tmp_path, "kernels/prefill.cu", "attention.h", TILE_BARRIER, "sync_threads(); //").active():
        selfcheck.checks(short=True, gpu=True)["rot4 at head size 80"](selfcheck.HOST)


@pytest.mark.slow
def test_a_read_one_past_the_end_is_reported(tmp_path, capfd):
    loop = "part < parts.tokens(); ++part) state.merge"
    backend = mutant(gpu.SANITIZED, tmp_path, "merge.cu", "merge.cu", loop, loop.replace("<", "<="))
    with pytest.raises((RuntimeError, AssertionError)), backend.active():
        torch.ops.kvstore.merge(torch.zeros(2, 3, 8), torch.zeros(2, 3))
    assert "heap-buffer-overflow" in capfd.readouterr().err

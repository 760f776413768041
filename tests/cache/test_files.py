"""The file itself: damage is found, and a save that fails leaves the previous file whole."""

import errno
import json
import os
import random
import resource
import signal
import stat
import struct
import sys
import time
import zlib

import pytest
import safetensors.torch
import torch

import kvstore
from kvstore.files import container as files
from tests.backends.test_process import run_python
from tests.support.accuracy import assert_same
from tests.support.batch import Batch


@pytest.fixture
def saved(default_backend, tmp_path):
    batch = Batch(default_backend, [40, 3], "rot4", kv_heads=1, head_dim=32, sparse=kvstore.Sparse())
    batch.cache.set_importance(0, batch.seqs[1], torch.rand(3, 1))
    batch.cache.save(tmp_path / "cache", batch.seqs[1])
    return batch, tmp_path / "cache"


def test_tensors_and_metadata_come_back(tmp_path):
    base = torch.randn(4, 6)
    tensors = {"a": base, "same": base, "strided": base.T, "none": base[:0], "scalar": torch.tensor(3).bfloat16()}
    files.write_file(tmp_path / "f", tensors, {"note": "é"})
    read, metadata = files.read_file(tmp_path / "f")
    assert_same(read, tensors)
    assert metadata == {"note": "é"}


def test_the_checksum_is_the_documented_one(tmp_path):
    files.write_file(tmp_path / "f", {"b": torch.tensor([1], dtype=torch.int16), "a": torch.ones(1, 1)}, {"k": "v"})
    with safetensors.safe_open(tmp_path / "f", "pt") as file:
        entry = json.loads(file.metadata()["kvstore"])
    covered = b'[{"k":"v"},[["a","float32",[1,1]],["b","int16",[1]]]]' + struct.pack("<fh", 1, 1)
    assert entry == {"version": 1, "checksum": f"{zlib.crc32(covered):08x}", "metadata": {"k": "v"}}


def damaged_copies(whole):
    rng = random.Random(0)
    yield from (whole[:size] for size in (0, 1, 7, 8, 9, len(whole) // 2, len(whole) - 1))
    yield whole + b"\0"
    yield from (struct.pack("<Q", size) + whole[8:] for size in (0, 99_000_000, 2**40, 2**64 - 1))
    for at in range(len(whole)):
        yield whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :]
    for _ in range(100):
        at = rng.randrange(len(whole) - 8)
        yield whole[:at] + rng.randbytes(8) + whole[at + 8 :]
    for header in (
        {"a": {"dtype": "U8", "shape": [2**50], "data_offsets": [0, 2**50]}},
        {"a": {"dtype": "U8", "shape": [2**63, 0], "data_offsets": [0, 0]}},
        {"__metadata__": {"kvstore": "[" * 100_000}},
        {"__metadata__": {"kvstore": "[1]"}},
    ):
        yield struct.pack("<Q", len(json.dumps(header))) + json.dumps(header).encode()


def test_every_damaged_file_is_refused_and_changes_nothing(saved):
    batch, path = saved
    stats, stored = batch.cache.stats(), batch.stored()
    for contents in damaged_copies(path.read_bytes()):
        path.unlink()
        path.write_bytes(contents)
        with pytest.raises(kvstore.CorruptFileError, match=str(path)):
            batch.cache.load(path)
    assert batch.cache.stats() == stats
    assert_same(batch.stored(), stored)


def test_other_files_are_told_apart(saved):
    batch, path = saved
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(kvstore.CorruptFileError, match="not a saved cache"):
        batch.cache.load(path)
    files.write_file(path, {}, {"paged_cache": ""})
    with pytest.raises(ValueError, match=r"not written by KVCache\.save"):
        batch.cache.load(path)
    files.write_file(path, batch.cache.export_sequence(batch.seqs[0]), {}, version=4)
    with pytest.raises(kvstore.CorruptFileError, match="format version 4"):
        batch.cache.load(path)


def test_wrong_paths_raise_the_usual_errors(saved, tmp_path):
    cache, seq = saved[0].cache, saved[0].seqs[0]
    os.mkfifo(tmp_path / "pipe")
    for path, error in (
        (tmp_path / "no" / "file", FileNotFoundError),
        (tmp_path, IsADirectoryError),
        (tmp_path / "pipe", OSError),
        (3, TypeError),
    ):
        with pytest.raises(error):
            cache.save(path, seq)
        with pytest.raises(error):
            cache.load(path)


def test_saving_follows_links_and_keeps_the_mode(saved, tmp_path):
    batch, path = saved
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o640)
    (tmp_path / "link").symlink_to(path)
    batch.cache.save(tmp_path / "link", batch.seqs[0])
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert batch.cache.length(batch.cache.load(path)) == 40


def test_a_save_that_runs_out_of_room_leaves_the_previous_file(saved):
    batch, path = saved
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            batch.cache.save(path, batch.seqs[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_save_leaves_the_previous_file_and_the_next_one_tidies_up(saved):
    batch, path = saved
    before = path.read_bytes()
    written, tell = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.fsync = lambda _: (os.write(tell, b"."), time.sleep(60))
            files.write_file(path, {"a": torch.ones(8)}, {})
        finally:
            os._exit(1)
    os.close(tell)
    try:
        assert os.read(written, 1) == b"."
        assert path.read_bytes() == before
        batch.cache.save(path, batch.seqs[1])
        assert len(list(path.parent.iterdir())) == 2, "a save in progress is left alone"
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(written)
    assert path.read_bytes() == before
    batch.cache.save(path, batch.seqs[0])
    assert list(path.parent.iterdir()) == [path]


def test_a_directory_that_cannot_be_synced_does_not_fail_the_save(saved, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    batch, path = saved
    monkeypatch.setattr(os, "fsync", fsync)
    batch.cache.save(path, batch.seqs[0])
    assert batch.cache.length(batch.cache.load(path)) == 40


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_good_file_needs_no_memory_and_is_never_called_damaged(tmp_path):
    result = run_python(f"""
        import resource, pytest, kvstore

        def allow(limit, field, megabytes):
            used = int(next(line for line in open("/proc/self/status") if line.startswith(field)).split()[1]) << 10
            resource.setrlimit(limit, (used + (megabytes << 20), resource.RLIM_INFINITY))

        cache, path = kvstore.KVCache(4, 8, 128, max_tokens=24576), "{tmp_path}/saved"
        cache.extend([cache.new_sequence()], [8192])  # 128 MB
        cache.save(path, 0)
        allow(resource.RLIMIT_DATA, "VmData", 60)  # counts writable maps, as the system's overcommit rule does
        assert cache.length(cache.load(path)) == 8192
        allow(resource.RLIMIT_AS, "VmSize", 60)
        with pytest.raises(MemoryError, match="saved"):
            cache.load(path)
    """)
    assert result.returncode == 0, result.stderr

"""A `PrefixCache`'s directory: across restarts, among processes, and when things go wrong."""

import os
import random
import resource
import signal
import stat

import pytest
import torch

import kvstore
from kvstore import PrefixCache, Sparse
from kvstore.files import container
from kvstore.hf import generate_batch
from tests.hf.models import build, patched, run, tokens
from tests.hf.test_checkpoints import text
from tests.hf.test_prefix_cache import BLOCK_BYTES, ROOMY, Served
from tests.hf.test_reuse import adapted
from tests.support.processes import Processes


def restarted(family, directory, max_bytes=ROOMY, max_disk_bytes=None, **options):
    return Served(family, PrefixCache(max_bytes, directory=directory, max_disk_bytes=max_disk_bytes), **options)


def files(directory):
    return sorted(directory.glob("*.kvprefix"))


def contents(directory):
    return sorted(path for path in directory.iterdir() if path.name != ".kvprefix.lock")


def bytes_in(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "rot4", "block_size": 64}], ids=["exact", "rot4"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma2", "falcon_h1"])
def test_prefixes_outlive_the_process(family, options, tmp_path):
    first = restarted(family, tmp_path, **options)
    for seed in (1, 2):
        first(text(1100, seed))
    assert first.prefixes.stats().disk_bytes == 0
    assert first.prefixes.flush() and first.prefixes.stats().disk_bytes == bytes_in(tmp_path) > 0
    later = torch.cat([first.output.sequences, tokens(1, 9)], 1)
    assert restarted(family, tmp_path, **options)(later) == 10
    for prompt, new in ((text(1100, 3), 20), (text(1100, 1), 1), (text(1024, 4), 20)):
        # A text that parts inside a block may have to read all of that.
        assert new <= restarted(family, tmp_path, **options)(prompt) < new + options.get("block_size", 32)


def test_a_stream_outlives_the_process(tmp_path):
    for seed, read in ((1, 720), (2, 20)):
        assert restarted("llama", tmp_path, 0, streaming=kvstore.Streaming(40))(text(700, seed)) == read


def test_a_document_is_on_disk_once_and_is_loaded_once(tmp_path):
    for seed in range(1, 11):
        restarted("llama", tmp_path, 0)(text(2048, seed))
    assert 64 * BLOCK_BYTES < bytes_in(tmp_path) < (64 + 10 * 2) * BLOCK_BYTES  # each ends a prompt and an answer
    served = restarted("llama", tmp_path)
    assert [served(text(2048, seed, 1)) for seed in range(1, 11)] == [20] * 10
    assert served.prefixes.stats().used_bytes == (64 + 10 * 2) * BLOCK_BYTES


def written_to(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight[0, 0] += 1
    return model


OTHERS = {
    "nothing": lambda: (build("llama"), {"max_tokens": 512}),
    "weights": lambda: (written_to(build("llama")), {}),
    "dtype": lambda: (build("llama").bfloat16(), {"kv_dtype": "f32"}),
    "adapter": lambda: (adapted(), {}),
    "config": lambda: (build("llama", rms_norm_eps=0.1), {}),
    "kv_dtype": lambda: (build("llama"), {"kv_dtype": ("f32", "f16")}),
    "sparse": lambda: (build("llama"), {"sparse": Sparse(1.0, prefill_mass=0.9)}),
    "streaming": lambda: (build("llama"), {"streaming": kvstore.Streaming(64)}),
}


@pytest.mark.parametrize("change", OTHERS)
def test_only_the_same_model_and_settings_hit(change, tmp_path):
    restarted("llama", tmp_path, 0)(text(300))
    prefixes, (model, options) = PrefixCache(0, directory=tmp_path), OTHERS[change]()
    run(kvstore.patch(model, prefix_cache=prefixes, **options), text(300, 1))
    assert prefixes.stats().hit_tokens == (300 if change == "nothing" else 0)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 0x55
    path.write_bytes(data)


DAMAGE = {
    "header": lambda path, _: flip(path, 3),
    "tokens": lambda path, _: flip(path, 8 + int.from_bytes(path.read_bytes()[:8], "little")),
    "last byte": lambda path, _: flip(path, -1),
    "cut short": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path, _: os.truncate(path, 0),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("family", "which"), [("llama", "largest"), ("lfm2", "last used")])
def test_a_damaged_file_is_a_warning_and_costs_no_other_entry(family, which, damage, tmp_path):
    other = tokens(1, 97, seed=7)
    restarted(family, tmp_path, 0)(other)
    intact = files(tmp_path)
    restarted(family, tmp_path, 0)(text(100))
    own = sorted(set(files(tmp_path)) - set(intact), key=lambda path: path.stat().st_size)
    if which == "last used":  # the one with the recurrent states
        for path in own:
            os.utime(path, (0, 0))
        run(patched(family, prefix_cache=PrefixCache(ROOMY, directory=tmp_path)), text(100, 1))
        own = [path for path in own if path.stat().st_mtime and b"recurrent." in path.read_bytes()]
    DAMAGE[damage](own[-1], max(intact, key=lambda path: path.stat().st_size))
    with pytest.warns(UserWarning, match=f"damaged file .*{own[-1].name}"):
        assert restarted(family, tmp_path, 0)(text(100, 1)) == (120 if which == "largest" else 21)
    assert [restarted(family, tmp_path)(prompt) for prompt in (other, text(100, 1, 2))] == [1, 20]


def test_a_full_disk_is_a_warning_and_costs_no_other_entry(tmp_path):
    restarted("llama", tmp_path, 0)(other := tokens(1, 97, seed=7))
    before, evicting, holding = files(tmp_path), restarted("llama", tmp_path, 0), restarted("llama", tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="cannot write to .*: File too large"):
        try:  # writes then stop partway, as on a full disk
            resource.setrlimit(resource.RLIMIT_FSIZE, (BLOCK_BYTES, limits[1]))
            read, flushed = [evicting(text(192)), holding(text(192))], holding.prefixes.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (read, flushed, contents(tmp_path)) == ([192, 192], False, before)
    assert holding.prefixes.flush()
    assert [restarted("llama", tmp_path)(prompt) for prompt in (other, text(192, 1))] == [1, 20]


def test_files_are_private_and_nothing_else_is_deleted(tmp_path):
    directory, kept = tmp_path / "new" / "prefixes", tmp_path / "kept"
    served = restarted("llama", directory, 0, 8 * BLOCK_BYTES)
    served(text(100))
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(directory)} == {0o600}
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    link = max(files(directory), key=lambda path: path.stat().st_size)
    link.unlink()
    link.symlink_to(kept)
    others = [kept, directory / "notes.txt", directory / "mine.kvprefix"]
    for path in others:
        path.write_text("mine")
    for seed in range(5):
        served(tokens(1, 100, seed=seed))
    served.prefixes.clear()
    assert contents(directory) == sorted([link, *others[1:]])
    assert [path.read_text() for path in others] == ["mine"] * 3


def test_the_least_recently_used_files_go_first(tmp_path):
    served, (a, b, c) = restarted("llama", tmp_path, 0, 7 * BLOCK_BYTES), (tokens(1, 96, seed=n) for n in (1, 2, 3))
    assert [served(prompt) for prompt in (a, b, a, c, a, b)] == [96, 96, 1, 96, 1, 96]


@pytest.mark.parametrize("requests", [100, pytest.param(2500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_both_limits_hold_through_many_requests(family, requests, tmp_path):
    rng, most = random.Random(0), 12 * BLOCK_BYTES
    served, documents = restarted(family, tmp_path, most, 3 * most), tokens(12, 160).tolist()
    pool = kvstore.hf.PagedCache(served.model).runner.store.pools.kinds[0].cache.pool
    for _ in range(requests // 5):
        prompts = [rng.choice(documents)[: rng.randrange(1, 160)] + rng.sample(range(3, 97), 4) for _ in range(5)]
        assert generate_batch(served.model, prompts, 2) == generate_batch(served.fresh, prompts, 2)
        stats = served.prefixes.stats()
        assert pool.allocator.used * pool.block_bytes <= stats.used_bytes <= most
        assert stats.disk_bytes == bytes_in(tmp_path) <= 3 * most
    assert stats.hit_tokens > 0 and stats.used_bytes > most // 2 and stats.disk_bytes > 2 * most


def ask_and_evict(_, directory):
    rank = torch.distributed.get_rank()
    served = restarted("lfm2", directory, 0, 40 * BLOCK_BYTES)
    for seed in range(12):
        served(text(192, 2 * seed + rank + 1))
        served(tokens(1, 150, seed=100 + seed))
    return served.prefixes.stats().hit_tokens


def die_while_writing(_, directory):
    """In a child, halfway through the second file."""
    served, written, save_file = restarted("lfm2", directory, 0), [], container.save_file

    def save_half(tensors, path, metadata):
        save_file(tensors, path, metadata)
        written.append(path)
        if len(written) == 2:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        container.save_file = save_half
        try:
            served(tokens(1, 200, seed=50 + torch.distributed.get_rank()))
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("error:the prefix cache")
def test_processes_share_a_directory_and_survive_one_that_is_killed_while_writing(tmp_path):
    processes, shared, abandoned = Processes(2, tmp_path), tmp_path / "shared", tmp_path / "abandoned"
    restarted("lfm2", abandoned, 0)(text(100))
    try:
        assert processes.run(die_while_writing, abandoned) == [-signal.SIGKILL] * 2
        assert all(hits >= 10 * 192 for hits in processes.run(ask_and_evict, shared))
    finally:
        processes.stop()
    assert bytes_in(shared) <= 40 * BLOCK_BYTES
    assert restarted("lfm2", shared)(text(192, 99)) == 20

    assert len(list(abandoned.glob(".*.partial"))) == 1  # the second writer removed what the first left
    served = restarted("lfm2", abandoned, 0)
    assert [served(prompt) for prompt in (text(100), tokens(1, 200, seed=50), tokens(1, 200, seed=50))] == [1, 200, 1]
    assert contents(abandoned) == files(abandoned)

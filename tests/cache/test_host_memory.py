"""A pool on the host asks the system for little more than it needs."""

import sys

import pytest

from tests.backends.test_process import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_small_caches_leave_a_limit_on_data_to_the_program_and_a_large_one_can_use_it():
    result = run_python("""
        import resource, pytest, torch, kvstore

        def used():
            return int(next(line for line in open("/proc/self/status") if line.startswith("VmData")).split()[1]) << 10

        keys, first = torch.randn(1024, 8, 128).bfloat16(), kvstore.KVCache(1, 8, 128, kv_dtype="rot4")
        first.update(0, first.extend([first.new_sequence()], [1024]), keys, keys)  # torch's threads start
        before = used()
        caches = [kvstore.KVCache(8, 8, 128, kv_dtype=name, exact_tokens=128) for name in ["bf16", "rot4"] * 4]
        for cache in caches:
            cache.update(0, cache.extend([cache.new_sequence()], [1]), keys[:1], keys[:1])
        assert used() - before < 4 * sum(cache.stats().used_bytes for cache in caches), used() - before

        cache = caches[0]
        cache.update(7, cache.extend([0], [1024]), keys, keys)
        resource.setrlimit(resource.RLIMIT_DATA, (used() + (400 << 20), resource.RLIM_INFINITY))
        with pytest.raises(kvstore.CacheFullError):
            while True:
                cache.extend([0], [256])
        assert cache.stats().used_bytes > 190 << 20, cache.stats()  # moving needs the old pages and the new
        assert torch.equal(cache.get(7, 0, 1, 1025, dtype=keys.dtype)[0], keys)
    """)
    assert result.returncode == 0, result.stderr

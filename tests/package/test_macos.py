"""What can be checked of macOS on Apple silicon without a Mac."""

import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
import pytest
import torch

from tests.backends.emulated.runners import ROOT, product_flags
from tests.backends.test_process import run_python

LIBCXX = Path("/usr/include/c++/v1")
SOURCES = ["cpu/**/*.cpp", "ops/*.cpp", "bindings/cpu_library.cpp", "bindings/module.cpp"]


@pytest.mark.skipif(
    not (shutil.which("clang++") and shutil.which("aarch64-linux-gnu-g++") and LIBCXX.is_dir()),
    reason="needs clang, libc++-dev and g++-aarch64-linux-gnu",
)
def test_the_source_compiles_for_arm_with_clang_libcxx_and_apples_integers(tmp_path):
    (tmp_path / "bits").mkdir()
    for name, sign, prefix in (("intn", "signed", ""), ("uintn", "unsigned", "u")):  # in place of glibc's
        types = {8: "char", 16: "short", 32: "int", 64: "long long"}
        lines = "".join(f"typedef {sign} {own} {prefix}int{bits}_t;\n" for bits, own in types.items())
        (tmp_path / f"bits/stdint-{name}.h").write_text(f"#include <bits/types.h>\n{lines}")
    (proof := tmp_path / "proof.cpp").write_text("#include <cstdint>\nstatic_assert(__is_same(int64_t, long long));")
    folders = [tmp_path, sysconfig.get_path("include"), pybind11.get_include(), Path(torch.__file__).parent / "include"]
    command = ["clang++", "--target=aarch64-linux-gnu", "-fsigned-char", "-fsyntax-only", *product_flags(), "-Icsrc"]
    command += ["-nostdinc++", f"-isystem{LIBCXX}", *(f"-isystem{folder}" for folder in folders)]

    def errors(source):
        result = subprocess.run([*command, source], cwd=ROOT, capture_output=True, text=True)
        return result.stderr[:3000] if result.returncode else ""

    with ThreadPoolExecutor(2) as pool:
        found = "".join(pool.map(errors, [proof, *(path for own in SOURCES for path in ROOT.glob(f"csrc/{own}"))]))
    assert not found, found


def test_pools_grow_shrink_and_spill_without_the_calls_that_only_linux_has(tmp_path):
    result = run_python(f"""
        import mmap, os, sys, torch, kvstore
        from kvstore.blocks import host

        sys.platform, host._has_huge_pages, host.FIRST_RESERVED_BYTES = "darwin", lambda: False, 1
        host._libc().mremap = None
        del os.posix_fallocate, mmap.MADV_HUGEPAGE, mmap.MADV_NOHUGEPAGE
        k = torch.randn(20_000, 2, 64)
        for offload in (None, {str(tmp_path)!r}):
            cache = kvstore.KVCache(1, 2, 64, kv_dtype="f32", offload=offload)
            seq = cache.new_sequence()
            for part in k.split(500):
                cache.update(0, cache.extend([seq], [500]), part, part)
            assert torch.equal(cache.get(0, seq)[0], k)
            cache.save({str(tmp_path / "saved")!r}, seq)
            cache.free(seq)
    """)
    assert result.returncode == 0, result.stderr

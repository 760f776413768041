"""The files of a prefix cache, under a limit on their bytes. Writers take turns, and readers never wait."""

import contextlib
import heapq
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import filelock
import numpy as np
from safetensors import SafetensorError, safe_open

from kvstore.errors import CorruptFileError
from kvstore.files.container import Tensors, read_file, write_file

Result = TypeVar("Result")

_SUFFIX, _ENTRY, _VERSION = ".kvprefix", "prefix", 2
_FILE = re.compile(rf"[0-9a-f]{{32}}\{_SUFFIX}")
_REMAINS = re.compile(rf"\.{_FILE.pattern}\.\w{{8}}\.partial")  # of a writer that was killed
_LOCK = ".kvprefix.lock"
_HEADER_BYTES = 256  # at most, for the file and for each of its tensors


class Directory:
    """A file's time of modification is that of its last use, less a nanosecond for each token before its own.

    So the oldest file is never one that another needs.
    """

    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self.path = path.absolute()
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._owner = os.geteuid()
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=self.path) as probe:
            self._owner = os.fstat(probe.fileno()).st_uid  # some mounts give new files another
        # What the last writer of this process left, which holds while the folder has that time of modification:
        self._left_at, self._used = 0, 0
        self._oldest: list[tuple[int, int, str]] = []  # a heap of `_files`, whose times may since have moved on
        if max_bytes is None:
            max_bytes = max(used := self.used_bytes(), (used + shutil.disk_usage(self.path).free) // 2)
        self.max_bytes = max_bytes

    def _is_own(self, status: os.stat_result) -> bool:
        """A link or another user's file is neither trusted nor touched."""
        return stat.S_ISREG(status.st_mode) and status.st_uid == self._owner

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}{_SUFFIX}"

    def has(self, name: str) -> bool:
        try:
            return self._is_own(os.lstat(self._path_of(name)))
        except OSError:
            return False

    def symbols(self, name: str) -> np.ndarray | None:
        """A file's tensor of that name, unchecked and at next to no cost."""

        def peek(path: str) -> np.ndarray:
            with safe_open(path, "numpy") as file:
                return file.get_tensor("symbols").ravel()

        return self._reading(name, peek)

    def read(self, name: str) -> Tensors | None:
        def checked(path: str) -> Tensors:
            tensors, metadata = read_file(path)
            if metadata != {_ENTRY: name}:
                raise CorruptFileError("it was written under another name")
            return tensors

        return self._reading(name, checked)

    def _reading(self, name: str, read: Callable[[str], Result]) -> Result | None:
        try:
            return read(self._path_of(name)) if self.has(name) else None
        except FileNotFoundError:  # another process has just removed it
            return None
        except (CorruptFileError, SafetensorError, TypeError) as error:
            self.discard(name, str(error))
        except (OSError, MemoryError) as error:
            warnings.warn(f"the prefix cache cannot read {self._path_of(name)}: {error}", stacklevel=1)
        return None

    def discard(self, name: str, reason: str) -> None:
        warnings.warn(f"the prefix cache drops the damaged file {self._path_of(name)}: {reason}", stacklevel=1)
        with contextlib.suppress(OSError):
            os.unlink(self._path_of(name))

    def touch(self, positions: Mapping[str, int]) -> None:
        """Note the use of these files, each given with the position of its first token."""
        now = time.time_ns()
        for name, position in positions.items():
            with contextlib.suppress(OSError):
                os.utime(self._path_of(name), ns=(now, now - position), follow_symlinks=False)

    def _files(self) -> list[tuple[int, int, str]]:
        """The time, size and name of each, the oldest first."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _FILE.fullmatch(entry.name) and self._is_own(status := entry.stat(follow_symlinks=False)):
                        found.append((status.st_mtime_ns, status.st_size, entry.name.removesuffix(_SUFFIX)))
        return sorted(found)

    def used_bytes(self) -> int:
        """The folder is listed only if someone else has changed it."""
        with contextlib.suppress(FileNotFoundError):
            if self.path.stat().st_mtime_ns == self._left_at:
                return self._used
        return sum(size for _, size, _ in self._files())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer, among threads and processes. The system unlocks if the process is killed."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self.path / _LOCK, mode=0o600):
            left_at, self._left_at = self._left_at, 0
            if self.path.stat().st_mtime_ns != left_at:
                for name in filter(_REMAINS.fullmatch, os.listdir(self.path)):
                    shutil.rmtree(self.path / name, ignore_errors=True)
                self._oldest = self._files()
                self._used = sum(size for _, size, _ in self._oldest)
            yield
            with contextlib.suppress(OSError):  # to the nanosecond, which no other change will match
                os.utime(self.path, ns=(now := time.time_ns(), now))
                self._left_at = now

    def write(self, files: Iterator[tuple[str, int, Tensors]], kept: Mapping[str, int]) -> bool:
        """While `locked`, add files, each with its name and position. False if not all fit beside the `kept` ones."""
        kept, started = dict(kept), time.time_ns()
        try:
            for name, position, tensors in files:
                most = _HEADER_BYTES + sum(tensor.nbytes + _HEADER_BYTES for tensor in tensors.values())
                if (os.path.lexists(path := self._path_of(name)) and not self.has(name)) or not self._make_room(
                    most, kept
                ):
                    return False
                write_file(path, tensors, {_ENTRY: name}, _VERSION, mode=0o600, tidy=False)
                kept[name] = position
                heapq.heappush(self._oldest, (started - position, size := os.lstat(path).st_size, name))
                self._used += size
            return True
        finally:
            self.touch(kept)

    def _make_room(self, size_bytes: int, kept: Mapping[str, int]) -> bool:
        spared = []
        while self._used + size_bytes > self.max_bytes and self._oldest:
            used_at, size, name = entry = heapq.heappop(self._oldest)
            path = Path(self._path_of(name))
            if name in kept:
                spared.append(entry)
            elif self.has(name) and (latest := path.lstat().st_mtime_ns) > used_at:
                heapq.heappush(self._oldest, (latest, size, name))
            else:
                path.unlink(missing_ok=True)
                self._used -= size
        for entry in spared:
            heapq.heappush(self._oldest, entry)
        return self._used + size_bytes <= self.max_bytes

    def clear(self) -> None:
        with self.locked():
            for _, _, name in self._files():
                Path(self._path_of(name)).unlink(missing_ok=True)
            self._oldest, self._used = [], 0

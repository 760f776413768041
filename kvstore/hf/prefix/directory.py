"""The files of a prefix cache, under a limit on their bytes. Writers take turns, and readers never wait."""

import contextlib
import fcntl
import os
import re
import shutil
import stat
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from safetensors import SafetensorError, safe_open

from kvstore.errors import CorruptFileError
from kvstore.files.container import Tensors, read_file, write_file

Result = TypeVar("Result")

_SUFFIX, _ENTRY, _VERSION = ".kvprefix", "prefix", 2
_FILE = re.compile(rf"[0-9a-f]{{32}}\{_SUFFIX}")
_REMAINS = re.compile(rf"\.{_FILE.pattern}\.\w{{8}}\.partial")  # of a writer that was killed
_HEADER_BYTES = 256  # at most, for the file and for each of its tensors


def _is_own(status: os.stat_result) -> bool:
    """A link or another user's file is neither trusted nor touched."""
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


class Directory:
    """A file's time of modification is that of its last use, less a nanosecond for each token before its own.

    So the oldest file is never one that another needs.
    """

    def __init__(self, path: Path, max_bytes: int | None) -> None:
        self.path, self.max_bytes = path.absolute(), max_bytes
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}{_SUFFIX}"

    def has(self, name: str) -> bool:
        try:
            return _is_own(os.lstat(self._path_of(name)))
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
        """The time, size and name of each, the newest first."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    if _FILE.fullmatch(entry.name) and _is_own(status := entry.stat(follow_symlinks=False)):
                        found.append((status.st_mtime_ns, status.st_size, entry.name.removesuffix(_SUFFIX)))
        return sorted(found, reverse=True)

    def used_bytes(self) -> int:
        return sum(size for _, size, _ in self._files())

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer, among threads and processes. The system unlocks if the process is killed."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for name in filter(_REMAINS.fullmatch, os.listdir(self.path)):
                shutil.rmtree(self.path / name, ignore_errors=True)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile has the descriptor too
            os.close(descriptor)

    def write(self, files: Iterator[tuple[str, int, Tensors]], kept: Mapping[str, int]) -> None:
        """While `locked`, add files, each with its name and position, as far as they fit beside the `kept` ones."""
        kept, present = dict(kept), [] if self.max_bytes is None else self._files()
        used, others = sum(size for _, size, _ in present), [each for each in present if each[2] not in kept]
        try:
            for name, position, tensors in files:
                if os.path.lexists(self._path_of(name)) and not self.has(name):
                    continue
                most = _HEADER_BYTES + sum(tensor.nbytes + _HEADER_BYTES for tensor in tensors.values())
                while self.max_bytes is not None and used + most > self.max_bytes:
                    if not others:
                        return
                    _, size, oldest = others.pop()
                    Path(self._path_of(oldest)).unlink(missing_ok=True)
                    used -= size
                write_file(self._path_of(name), tensors, {_ENTRY: name}, _VERSION, mode=0o600)
                kept[name], used = position, used + most
        finally:
            self.touch(kept)

    def clear(self) -> None:
        with self.locked():
            for _, _, name in self._files():
                Path(self._path_of(name)).unlink(missing_ok=True)

"""Named tensors as one checked, atomically replaced safetensors file."""

import contextlib
import errno
import fcntl
import glob
import json
import mmap
import os
import re
import shutil
import stat
import tempfile
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..errors import CorruptFileError

VERSIONS = (1, 2, 3)  # a file has the lowest that holds its contents
# The only safetensors metadata entry. Several would be written in a random order, and equal caches would differ.
_ENTRY = "kvstore"
_STAGING_SUFFIX = ".partial"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "U8": torch.uint8}

FilePath = str | os.PathLike[str]
Tensors = Mapping[str, torch.Tensor]


def _version_of(tensors: Tensors, least: int) -> int:
    """Version 3 adds originals, which an earlier kvstore would drop without a word."""
    return 3 if any(name.endswith("original_keys") for name in tensors) else least


def write_file(
    path: FilePath, tensors: Tensors, metadata: Mapping[str, str], version: int = 1, mode: int = 0, tidy: bool = True
) -> None:
    """Replace `path`. If this fails or is killed, the previous file stays whole. `mode` overrules the umask.

    With `tidy`, the folder is searched for what a writer of this file left when it was killed.
    """
    target = Path(os.path.realpath(checked_path("path", path)))
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError(f"metadata is {metadata!r}, but must map strings to strings")
    if target.exists():
        _require_regular(target)
    plain = _separate(tensors)
    entry = {
        "version": _version_of(tensors, version),
        "checksum": _checksum(plain, metadata),
        "metadata": dict(metadata),
    }
    with _staging_directory(target, tidy) as staging:
        staged = staging / "file"
        staged.touch()  # to learn the mode that the umask gives, which safetensors ignores
        mode = mode or stat.S_IMODE((target if target.exists() else staged).stat().st_mode)
        try:
            save_file(plain, staged, {_ENTRY: json.dumps(entry, sort_keys=True)})
        except SafetensorError as error:
            code = re.search(r"os error (\d+)|code: (\d+)", str(error))
            if code is None:
                raise
            number = int(code[1] or code[2])
            raise OSError(number, os.strerror(number), str(target)) from error
        _sync(staged)
        staged.chmod(mode)
        staged.replace(target)
    with contextlib.suppress(OSError):  # some file systems cannot sync a directory, and the file is in place
        _sync(target.parent)


def read_file(path: FilePath) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Return a file's tensors, which are mapped and must not be written, and its metadata."""
    source = checked_path("path", path)
    _require_regular(source)
    with source.open("rb") as file:  # safetensors reports every failure to open as a missing file
        try:
            with safe_open(source, "numpy") as checked:  # checks every size in the header against the file's
                entry = json.loads((checked.metadata() or {}).get(_ENTRY, "{}"))
            tensors = _mapped_tensors(file)
        except (OSError, MemoryError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOMEM:
                raise
            raise MemoryError(f"{source} cannot be mapped: the process has too few addresses left") from error
        except (SafetensorError, ValueError, TypeError, KeyError, RuntimeError) as error:
            raise CorruptFileError(f"{source} is damaged, or is not a saved cache: {error}") from error
    if not isinstance(entry, dict) or "version" not in entry:
        raise CorruptFileError(f"{source} is a safetensors file, but not a saved cache")
    if entry["version"] not in VERSIONS:
        raise CorruptFileError(
            f"{source} has format version {entry['version']!r}, but this kvstore reads versions up to {VERSIONS[-1]}"
        )
    metadata = entry.get("metadata")
    if not isinstance(metadata, dict) or entry.get("checksum") != _checksum(tensors, metadata):
        raise CorruptFileError(f"{source} is damaged: its contents do not match its checksum")
    return tensors, metadata


def _mapped_tensors(file: BinaryIO) -> dict[str, torch.Tensor]:
    """safetensors' own are writable, so the system refuses them for a file that is larger than its memory."""
    whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(whole[:8], "little")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        data = torch.frombuffer(whole, dtype=torch.uint8)[start:]
    return {
        name: data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).view(entry["shape"])
        for name, entry in json.loads(whole[8:start]).items()
        if name != "__metadata__"
    }


def expect_tensor(
    tensors: Tensors, name: str, dtype: torch.dtype | None, shape: tuple[int | None, ...]
) -> torch.Tensor:
    """`None` stands for any dtype, or any size."""
    tensor = tensors.get(name)
    if not isinstance(tensor, torch.Tensor):
        raise CorruptFileError(f"the saved sequence has no tensor {name!r}")
    fits = tensor.dim() == len(shape) and all(
        size in (None, got) for size, got in zip(shape, tensor.shape, strict=True)
    )
    if dtype not in (None, tensor.dtype) or not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise CorruptFileError(
            f"{name} is {tensor.dtype} {list(tensor.shape)}, but must be {dtype or tensor.dtype} [{wanted}]"
        )
    return tensor.detach()


def within(tensors: Tensors, prefix: str) -> dict[str, torch.Tensor]:
    """Those whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def checked_path(name: str, value: object) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"{name} is {value!r}, but must be a str or a path")
    return Path(os.fsdecode(value))


def _require_regular(path: Path) -> None:
    if not stat.S_ISREG(path.stat().st_mode):
        raise (IsADirectoryError if path.is_dir() else OSError)(f"{path} is not a regular file")


def _separate(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors as safetensors takes them: contiguous, on the host, and sharing no memory."""
    plain, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        address = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if address in storages else tensor
        storages.add(address)
    return plain


def _checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    names = sorted(tensors)
    listing = [[name, str(tensors[name].dtype).removeprefix("torch."), list(tensors[name].shape)] for name in names]
    crc = zlib.crc32(json.dumps([dict(metadata), listing], sort_keys=True, separators=(",", ":")).encode())
    for name in names:
        if tensors[name].numel():
            flat = tensors[name].as_strided([tensors[name].numel()], [1])
            crc = zlib.crc32(flat.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


@contextlib.contextmanager
def _staging_directory(target: Path, tidy: bool) -> Iterator[Path]:
    """A directory beside `target`, locked while in use, so that a later save can remove what a killed one left."""
    prefix = f".{target.name[:48]}."
    for other in target.parent.glob(f"{glob.escape(prefix)}{'?' * 8}{_STAGING_SUFFIX}") if tidy else ():
        with contextlib.suppress(OSError), _opened(other) as descriptor:
            if any(other.iterdir()):  # an empty one may be about to be locked
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(_STAGING_SUFFIX, prefix, target.parent) as staging,
        _opened(Path(staging)) as descriptor,
    ):
        with contextlib.suppress(OSError):  # on a file system without locks, nothing is removed either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Path(staging)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)

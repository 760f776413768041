"""Reading a prompt as editors save it."""

import io
import math
import sys
from pathlib import Path

import charset_normalizer

_UTF = ["utf_8", "utf_16", "utf_32"]
# Nearly any bytes are valid UTF-16, so without a byte order mark it is offered only for a file that has zero bytes.
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_CONTAINERS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip or Office file", b"\x1f\x8b": "gzipped", b"{\\rtf": "RTF"}


def read_prompt(path: str, encoding: str | None = None, *, has_encoding_flag: bool = True) -> str:
    """Return the text of `path` (`-` is standard input) with Unix line ends, or raise naming what is wrong with it."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    for magic, kind in _CONTAINERS.items():
        if data.startswith(magic):
            raise ValueError(f"{path} is {kind}, not plain text: save or extract its text first")
    remedy = "save it as UTF-8" + ", or name its encoding, as in --encoding cp1252" * has_encoding_flag
    if not encoding:
        offered = _UTF + _UNMARKED if 0 in data.rstrip(b"\0") else _UTF
        # Code and tables look like a mess to the library. A wrong reading is rather known by its longer UTF-8.
        readings = charset_normalizer.from_bytes(data, cp_isolation=offered, threshold=math.inf)
        found = min(readings, key=lambda reading: len(str(reading).encode()), default=None)
        encoding = "utf-8" if found is None else found.encoding
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding is {encoding!r}, which is not the name of a text encoding") from error
    except UnicodeDecodeError as error:
        line = io.StringIO(data[: error.start].decode(encoding, "replace"), newline=None).read().count("\n") + 1
        raise ValueError(
            f"{path} is not {encoding} text (byte 0x{data[error.start]:02x} on line {line}): {remedy}"
        ) from error
    # A DOS end-of-file mark and NUL padding are left by old tools, and are no part of the text.
    text = io.StringIO(text.lstrip("\ufeff").rstrip("\x1a\0"), newline=None).read()
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not {encoding} text: {remedy}")
    return text

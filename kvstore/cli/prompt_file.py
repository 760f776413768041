"""Reading a prompt as editors save it."""

import codecs
import io
import sys
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTAINERS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip or Office file", b"\x1f\x8b": "gzipped", b"{\\rtf": "RTF"}


def _guess_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of most characters, which no UTF-8 text has.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 4 and min(even, odd) < len(data) // 16 + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_prompt(path: str, encoding: str | None = None) -> str:
    """Return the text of `path` (`-` is standard input) with Unix line ends, or raise naming what is wrong with it."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    for magic, kind in _CONTAINERS.items():
        if data.startswith(magic):
            raise ValueError(f"{path} is {kind}, not plain text: save or extract its text first")
    encoding = encoding or _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"--encoding is {encoding!r}, which is not the name of a text encoding") from error
    except UnicodeDecodeError as error:
        line = io.StringIO(data[: error.start].decode(encoding, "replace"), newline=None).read().count("\n") + 1
        raise ValueError(
            f"{path} is not {encoding} text (byte 0x{data[error.start]:02x} on line {line}): save it as UTF-8, or"
            " name its encoding, as in --encoding cp1252"
        ) from error
    # A DOS end-of-file mark and NUL padding are left by old tools, and are no part of the text.
    text = io.StringIO(text.lstrip("\ufeff").rstrip("\x1a\0"), newline=None).read()
    if "\0" in text:
        raise ValueError(
            f"{path} holds NUL characters, so it is not {encoding} text: name its encoding with --encoding"
        )
    return text

"""Reading the user's own questions."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .prompt_file import read_prompt

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)  # an answer keeps its digits
_NOT_SPACE = re.compile(r"\S")


def _entries(text: str, path: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value of `text`, or each item of one that is an array, after its place."""
    start, end, line = 0, 0, 1
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise ValueError(f"{path}, line {line}: this is not valid JSON ({where})") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: this is nested too deeply") from None
        if isinstance(value, list):
            yield from ((f"line {line}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def read_questions(path: str) -> list[tuple[str, str]]:
    """Return each question with its answer, from JSON Lines or a JSON array, or raise naming the line that is wrong."""
    pairs = []
    for place, entry in _entries(read_prompt(path, has_encoding_flag=False), path):
        for name in ("question", "answer"):
            if not (isinstance(entry, dict) and isinstance(entry.get(name), str) and entry[name].strip()):
                raise ValueError(f'{path}, {place}: it must be an object with a text under "{name}"')
        pairs.append((entry["question"].strip(), entry["answer"].strip()))
    if not pairs:
        raise ValueError(f"{path} has no questions")
    return pairs

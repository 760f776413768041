"""Reading the user's own questions."""

import json

from .prompt_file import read_prompt


def read_questions(path: str, encoding: str | None) -> list[tuple[str, str]]:
    """Return each question with its answer, from JSON Lines, or raise naming the line that is wrong."""
    pairs = []
    for number, line in enumerate(read_prompt(path, encoding).split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line.strip(), parse_int=str, parse_float=str)  # an answer keeps its digits
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {number}: this is not one whole JSON object ({getattr(error, 'msg', error)})"
            ) from None
        for name in ("question", "answer"):
            if not (isinstance(entry, dict) and isinstance(entry.get(name), str) and entry[name].strip()):
                raise ValueError(f'{path}, line {number}: it must be an object with a text under "{name}"')
        pairs.append((entry["question"].strip(), entry["answer"].strip()))
    if not pairs:
        raise ValueError(f"{path} has no questions")
    return pairs

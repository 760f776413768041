"""The examples that need no model run."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_tree_speculation_equals_greedy_decoding_in_fewer_passes(capsys):
    tokens, passes = re.match(
        r"(\d+) tokens in (\d+) compiled passes", run_example("tree_speculation.py", capsys)
    ).groups()
    assert int(passes) < int(tokens) / 2


def test_the_raw_operators_match_sdpa(capsys):
    assert run_example("raw_operators.py", capsys).count("differs from SDPA") == 3

"""The examples run, and so does every Python block in the reference pages."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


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


@pytest.mark.parametrize("page", ["api.md", "flash-attn.md"])
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})

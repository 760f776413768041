"""The examples run, with no model or a tiny one."""

import re
import runpy
from pathlib import Path

from tests.hf.test_cli import save_model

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


def test_the_demo_has_a_row_for_each_setting_and_counts_their_bytes(tmp_path, capsys):
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    demo["main"](["--model", str(save_model(tmp_path)), "--tokens", "700", "--max-new-tokens", "4"])
    rows = re.findall(r"^(\S.{13}) +[\d.]+ +[\d.]+ +([\d.]+) +([\d.]*) +\d+ of \d+$", capsys.readouterr().out, re.M)
    assert [name.strip() for name, _, _ in rows] == list(demo["SETTINGS"])
    stock, patched, _, refined = (float(used) for _, used, _ in rows)
    assert stock <= patched < 1.2 * stock and refined < patched  # the last block is not full
    assert [float(originals or 0) for _, _, originals in rows] == [0, 0, 0, patched]

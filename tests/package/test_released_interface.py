"""Whatever a release offered is still there, with its order and its defaults."""

import json
from pathlib import Path

import pytest

from kvstore import cli
from tests.support.interface import describe

RELEASED = json.loads((Path(__file__).parents[1] / "saved" / "interface-0.1.json").read_text())
BY_KEYWORD = ("KEYWORD_ONLY", "VAR_KEYWORD")


def by_position(entries):
    return [entry for entry in entries if entry[1:2] not in ([kind] for kind in BY_KEYWORD)]


@pytest.fixture(scope="module")
def current():
    return json.loads(json.dumps(describe(cli.make_parser())))


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_name_has_only_gained_optional_arguments(current, name):
    old, new = RELEASED[name], current[name]
    assert [entry for entry in old if entry not in new] == []
    added = [entry for entry in new if entry not in old]
    if name.startswith("operator"):
        assert new[: len(old)] == old and all("=" in argument for (argument,) in added)
    elif old and len(old[0]) == 3:
        assert by_position(new)[: len(by_position(old))] == by_position(old)
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)

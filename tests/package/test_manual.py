"""Every Python block in the manual runs, in the order of its page, and every link leads somewhere."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import kvstore
from tests.hf.models import build, pretrained, tokens
from tests.hf.test_cli import save_model
from tests.hf.test_pretrained import CHAT_MODEL
from tests.support import backends
from tests.support.processes import Processes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE) for page in PAGES}


def source(page, on_ranks=False):
    """Either the page's blocks that need a process group, or the others."""
    return "\n".join(block for block in BLOCKS[page] if ("distributed" in block) == on_ranks)


def run(text, name):
    """A page that does not start with its imports may also take the reader's model and inputs for granted."""
    names = {}
    if not text.startswith("import torch"):
        names = {"torch": torch, "kvstore": kvstore, "name": name, "inputs": {"input_ids": tokens(1, 9)}}
        names["model"] = AutoModelForCausalLM.from_pretrained(name)
    exec(text.replace(CHAT_MODEL, name), names)
    return names


@pytest.fixture(autouse=True)
def in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    directory = save_model(tmp_path_factory.mktemp("model"))
    build("llama", vocab_size=98).save_pretrained(directory)  # two ranks can split this vocabulary
    return str(directory)


@pytest.mark.parametrize("page", [page for page in BLOCKS if source(page)])
def test_the_code_of_a_page_runs(page, small_model):
    run(source(page).replace("cuda", "cpu") if backends.NO_GPU else source(page), small_model)


@pytest.mark.slow
def test_the_code_for_models_runs_on_the_model_that_it_names():
    pretrained(CHAT_MODEL)
    assert [len(answer) for answer in run(source("models.md"), CHAT_MODEL)["answers"]] == [8, 8]


def run_on_a_rank(_, page, name):
    return run(source(page, on_ranks=True), name)["cache"].stats().tokens


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would split the model over the GPUs")
@pytest.mark.parametrize("page", [page for page in BLOCKS if source(page, on_ranks=True)])
def test_the_code_for_several_processes_runs(page, small_model, tmp_path):
    processes = Processes(2, tmp_path)
    try:
        assert processes.run(run_on_a_rank, page, small_model) == [0, 0]
    finally:
        processes.stop()


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []

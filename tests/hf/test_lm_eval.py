"""examples/lm_eval_task.py, on tasks that are defined in local files.

lm-eval takes seconds to import, so that waits until the test runs.
"""

import json
import runpy
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.hf.models import build
from tests.hf.test_cli import save_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "lm_eval_task.py"
POSITIONS = 700
TEXT = "".join(f"This is sentence {number}. " for number in range(60))  # a token for each character
CHOICES = ["one", "two and two", "three"]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": CHOICES, "doc_to_target": 1},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, and tasks on two texts that it can hold and one that it cannot."""
    folder = save_model(tmp_path_factory.mktemp("model"))
    build("llama", num_hidden_layers=4, max_position_embeddings=POSITIONS).save_pretrained(folder)
    AutoTokenizer.from_pretrained(folder, eos_token="<pad>").save_pretrained(folder)
    (data := folder / "texts.jsonl").write_text("\n".join(json.dumps({"text": TEXT[:n]}) for n in (30, 600, 900)))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "datasets")}
    for name, own in TASKS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test", **own}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return str(folder)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def run(folder, *arguments):
    return runpy.run_path(str(EXAMPLE))["main"]([*arguments, "--model", folder, "--task-folder", folder])["samples"]


def choice_logprobs(samples):
    return [logprob for sample in samples["choice"] for logprob, _ in sample["filtered_resps"]]


@pytest.fixture
def stock(folder):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(folder, device="cpu", max_length=POSITIONS - 1)
    tasks = TaskManager(include_path=folder, include_defaults=False)
    return simple_evaluate(model, tasks=list(TASKS), task_manager=tasks, bootstrap_iters=0)["samples"]


def test_the_example_gives_lm_evals_own_scores_and_others_under_sparse(folder, stock, capsys):
    dense, expected = run(folder, *TASKS), choice_logprobs(stock)
    assert "|choice" in capsys.readouterr().out
    assert len(expected) == 9 and choice_logprobs(dense) == pytest.approx(expected, abs=1e-3)
    ours, theirs = ([sample["filtered_resps"][0] for sample in own["perplexity"]] for own in (dense, stock))
    assert ours == pytest.approx(theirs, rel=1e-5)

    sparse = choice_logprobs(run(folder, "choice", "--sparse-budget", "352"))
    assert sparse[:3] == pytest.approx(expected[:3], abs=1e-3)  # the first text is within the budget
    assert all(abs(a - b) > 1e-3 for a, b in zip(sparse[3:], expected[3:], strict=True))

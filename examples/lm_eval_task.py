"""Runs lm-eval's tasks on a patched model, as in `python examples/lm_eval_task.py hellaswag --kv-dtype rot4`.

lm-eval's own `hf` model reads a context and its continuation as one prompt, so it scores a sparse model as if it were
dense. `kvstore.hf.score` reads continuations as decoding does, and shared contexts once. It needs the extra `lm-eval`.
"""

import argparse
from typing import Any

import lm_eval
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

import kvstore

PREFIX_CACHE_BYTES = 2e9


class PatchedLM(HFLM):
    """Only scoring differs: tasks that generate text go through the model's `generate`, which is patched already."""

    @property
    def max_length(self) -> int:
        return super().max_length - 1  # lm-eval leaves no position for a continuation's last token, which `score` reads

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        endings = [ending for _, _, ending in requests]
        if (longest := max(map(len, endings), default=0)) > self.max_length:
            raise ValueError(f"a continuation has {longest} tokens, but the model takes {self.max_length}")
        # A context that is too long loses its start, as in lm-eval.
        contexts = [context[len(ending) - self.max_length - 1 :] for _, context, ending in requests]
        scores = kvstore.hf.score(self.model, contexts, endings, progress=not disable_tqdm)
        return [(sum(score.logprobs), score.is_greedy) for score in scores]


def main(command_line: list[str] | None = None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", help="names of lm-eval's tasks, or of those in --task-folder")
    parser.add_argument("--task-folder", help="with your own tasks' YAML files, in place of lm-eval's")
    parser.add_argument("--limit", type=int, help="examples of each task")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--kv-dtype", default="auto")
    parser.add_argument("--refine", action="store_true")
    parser.add_argument("--sparse-budget", type=int)
    arguments = parser.parse_args(command_line)

    model = kvstore.patch(
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model),
        kv_dtype=arguments.kv_dtype,
        refine=arguments.refine,
        sparse=None if arguments.sparse_budget is None else kvstore.Sparse(arguments.sparse_budget),
        prefix_cache=kvstore.PrefixCache(PREFIX_CACHE_BYTES),
    )
    results = lm_eval.simple_evaluate(
        PatchedLM(model, tokenizer=arguments.model),
        tasks=arguments.tasks,
        task_manager=TaskManager(include_path=arguments.task_folder, include_defaults=not arguments.task_folder),
        limit=arguments.limit,
    )
    print(make_table(results))
    return results


if __name__ == "__main__":
    main()

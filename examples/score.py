"""Scores a model with lm-evaluation-harness: `pip install "lm-eval[hf]"`."""

import argparse
import json
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import ferrule


def evaluate(model: Any, tokenizer: Any, task: str, batch_size: int = 1, limit: int | None = None) -> dict[str, Any]:
    """`task` is one of the harness's names, or the path of a task's YAML file."""
    is_file = task.endswith((".yaml", ".yml"))
    tasks = TaskManager(include_defaults=not is_file)
    harness_model = HFLM(model, tokenizer=tokenizer, batch_size=batch_size)
    report = lm_eval.simple_evaluate(
        harness_model, tasks=[str(Path(task).resolve()) if is_file else task], task_manager=tasks, limit=limit
    )
    return report["results"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id, a checkpoint's folder, or a .gguf file")
    parser.add_argument("task", help="such as gsm8k, or examples/tasks/capitals.yaml")
    parser.add_argument("--quantize", metavar="TYPE")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--limit", type=int, help="score only so many questions")
    options = parser.parse_args()
    model, tokenizer = ferrule.load(options.model, quantize=options.quantize)
    print(json.dumps(evaluate(model, tokenizer, options.task, options.batch_size, options.limit), indent=2))


if __name__ == "__main__":
    main()

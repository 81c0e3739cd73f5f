"""Which tasks to run: one on the user's file, or the bundled suite on each modality that the model has."""

import pkgutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from jaxmodels.errors import InputError
from jaxmodels.evaluation.task import EvalOptions, Task
from jaxmodels.inputs.rows import read_rows

# By name, so that the command line can list them without importing JAX.
TASKS = {
    "perplexity": "jaxmodels.evaluation.likelihood:Perplexity",
    "multiple-choice": "jaxmodels.evaluation.likelihood:MultipleChoice",
    "exact-match": "jaxmodels.evaluation.answers:ExactMatch",
    "wer": "jaxmodels.evaluation.answers:WordErrorRate",
}

BUNDLED = Path(__file__).with_name("bundled")


@dataclass(frozen=True)
class _Entry:
    name: str
    part: str
    task: str
    file: str
    max_new_tokens: int = 1


_SUITE = (
    _Entry("text", "decoder", "perplexity", "text.txt"),
    _Entry("digits", "vision", "exact-match", "digits.jsonl", max_new_tokens=8),
    _Entry("speech", "audio", "wer", "speech.jsonl", max_new_tokens=32),
)


def own_task(name: str | None, data: Path, options: EvalOptions, limit: int | None) -> Task:
    if name is None and data.suffix.lower() != ".txt":
        raise InputError(f"Say how to score {data} with --task: {', '.join(TASKS)}.")
    return pkgutil.resolve_name(TASKS[name or "perplexity"])(read_rows(data)[:limit], options)


def bundled_tasks(
    name: str | None, parts: Collection[str], options: EvalOptions, limit: int | None, max_new_tokens: int | None
) -> dict[str, Task]:
    entries = [entry for entry in _SUITE if entry.part in parts and name in (None, entry.task)]
    if not entries:
        raise InputError(f"No bundled {name} data suits this model. Give your own with --data.")
    # The answers are digits, and "7" is as right as "seven".
    options = replace(options, spell_digits=True)
    return {
        entry.name: own_task(
            entry.task,
            BUNDLED / entry.file,
            replace(options, max_new_tokens=max_new_tokens or entry.max_new_tokens),
            limit,
        )
        for entry in entries
    }

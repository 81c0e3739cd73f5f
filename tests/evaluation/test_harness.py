"""The back end against the harness's own for transformers. Both run in the references' environment."""

import json
import os
from importlib.util import find_spec

import pytest

from tests.support import FIXTURES, error, needs_references, run_reference, write_rows

# Set to HuggingFaceTB/SmolLM2-135M-Instruct for real weights.
MODEL = os.environ.get("HARNESS_MODEL", str(FIXTURES / "llama"))
ROWS = [
    {"question": "The capital of France is", "choices": ["Paris", "a loud noise", "Rome"], "answer": 0},
    {"question": "One, two, three,", "choices": ["ten", "four", "the river rises"], "answer": 1},
    {"question": "In the café by the river, " * 9 + "we drank", "choices": ["stones", "air", "coffee"], "answer": 2},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "greedy": {"output_type": "loglikelihood", "doc_to_target": " {{choices[answer]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "reply": {
        **{"output_type": "generate_until", "doc_to_target": " {{choices[answer]}}"},
        "generation_kwargs": {"until": [".", "e"], "max_gen_toks": 8, "do_sample": False},
    },
}


@pytest.fixture
def tasks(tmp_path):
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(write_rows(tmp_path / "rows.jsonl", ROWS))}},
    }
    for name, task in TASKS.items():
        whole = {"task": f"local_{name}", **data, "test_split": "test", "doc_to_text": "question", **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(whole))
    return tmp_path


@needs_references
def test_scores_equal_those_of_the_transformers_back_end(tasks, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tasks / "cache"))
    run_reference("harness.py", {"model": MODEL, "folder": tasks, "tasks": [f"local_{name}" for name in TASKS]})
    ours, theirs = (json.loads((tasks / f"{name}.json").read_text()) for name in ("jaxmodels", "hf"))
    assert ours["local_reply"] == theirs["local_reply"]
    for name in ("local_choice", "local_greedy", "local_rolling"):
        assert error(ours[name], theirs[name]) < 1e-5
    command = json.loads((tasks / "command.json").read_text())["metrics"]
    assert command["local_choice/acc_norm"]["value"] == theirs["acc_norm"]
    assert command["local_choice/acc_norm"]["samples"] == len(ROWS)


@pytest.mark.skipif(find_spec("lm_eval") is not None, reason="the harness is installed")
def test_without_the_harness_its_extra_is_named(run):
    run("eval", "--ckpt", FIXTURES / "llama", "--task", "hellaswag").assert_refused("hellaswag", "`harness` extra")

"""`eval --metric`, and a selection that is scored again and again."""

import json

import numpy as np
import pytest

import jaxmodels
from jaxmodels.evaluation.selection import Selection
from tests.inference.scripted import script
from tests.support import FIXTURES, tiny, write_rows

CHECKS = """
def length(completions):
    return [len(reply) for reply in completions]

def over_budget(completions, budget, **columns):
    return [None if most is None else len(reply) - most for reply, most in zip(completions, budget)]

def needs_gold(completions, gold):
    return []
"""
ROWS = [{"prompt": "A", "budget": 1}, {"prompt": "B", "budget": 2}, {"prompt": "C"}, {"prompt": "D", "budget": 0}]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checks.py").write_text(CHECKS)
    (tmp_path / "broken.py").write_text("import absent_module")
    write_rows(tmp_path / "rows.jsonl", ROWS)
    return tmp_path


def test_functions_alone_need_no_answers_and_are_paired_between_checkpoints(run, files, monkeypatch):
    script(monkeypatch, tiny("llama"), "a", "bb", "ccc", "dddd", "aa", "bbbbb", "c", "dddddd")
    models = ["--ckpt", FIXTURES / "llama"] * 2
    metrics = ("--metric", "checks.py:length", "--metric", "checks.py:over_budget")
    outcome = run("eval", *models, *metrics, "--data", "rows.jsonl", "--batch-size", 1, "--out", "out.jsonl", "--json")
    first, second = (checkpoint["metrics"] for checkpoint in outcome.json["checkpoints"])
    assert (first["length"]["value"], first["length"]["samples"]) == (2.5, 4)
    assert first["length"]["stderr"] == pytest.approx(np.std([1, 2, 3, 4], ddof=1) / 2)
    assert (first["over_budget"]["value"], first["over_budget"]["samples"]) == (pytest.approx(4 / 3), 3)
    assert second["length"]["difference_stderr"] == pytest.approx(np.std([1, 3, -2, 2], ddof=1) / 2)
    assert second["over_budget"]["difference"] == pytest.approx(2)
    samples = map(json.loads, (files / "out.jsonl").read_text().splitlines())
    assert [sample["over_budget"] for sample in samples] == [0, 0, None, 4, 1, 3, None, 6]
    assert "is not used" not in outcome.err


def test_a_function_beside_a_task_gets_a_rewards_arguments_and_replaces_no_metric(monkeypatch):
    seen = {}

    async def exact_match(log_metric, log_extra, **arguments):
        seen.update(arguments)
        log_metric("calls", 1)
        log_extra("note", ["first", "second"])
        return np.array([0.25, 0.75])

    question = [{"role": "user", "content": "Two?"}]
    rows = [{"prompt": "One?", "response": "1"}, {"messages": [*question, {"role": "assistant", "content": "2"}]}]
    script(monkeypatch, tiny("llama"), "1", "2")
    result = jaxmodels.evaluate(tiny("llama"), "exact-match", data=rows, metric=exact_match, batch_size=1)
    values = {name: metric["value"] for name, metric in result["metrics"].items()}
    assert values == {"exact_match": 1, "exact_match_2": 0.5, "calls": 1}
    assert (seen["prompts"], seen["answer"]) == (["One?", question], ["1", "2"])
    assert seen["completions"] == ["1", [{"role": "assistant", "content": "2"}]]
    assert [sample["note"] for sample in result["samples"]] == ["first", "second"]


def test_a_scoring_gives_the_same_again_whatever_its_function_edits():
    prompts_seen = []

    def meddle(prompts, replies, tags):
        prompts_seen.append([reply.prompt_token_ids for reply in replies])
        prompts[0][0]["content"] += " And more."
        tags[0].append("seen")
        return [len(tags[0]), sum(replies[1].token_ids)]

    rows = [
        {"messages": [{"role": "user", "content": "Hi"}], "tags": ["a"]},
        {"text": "The river"},
        {"prompt": "a " * 2000},
    ]
    runner = tiny("llama")._runner
    selection = Selection(None, rows, metric=[meddle], max_new_tokens=2, batch_size=1, skip_bad_rows=True)
    scoring = selection.scoring(runner.checkpoint)
    results = scoring.run(runner)
    assert scoring.run(runner) == results == selection.scoring(runner.checkpoint).run(runner)
    assert [result.skipped_rows for result in results.values()] == [1]
    assert prompts_seen == [prompts_seen[0]] * 3
    assert list(prompts_seen[0][1]) == list(runner.tokenizer.encode("The river"))


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--data rows.jsonl --metric accuracy", "--metric is 'accuracy'"),
        ("--data rows.jsonl --metric absent.py:f", "absent.py does not exist"),
        ("--data rows.jsonl --metric checks.py:other", "Give --metric the name"),
        ("--data rows.jsonl --metric broken.py:f", "Cannot import broken.py for --metric"),
        ("--data rows.jsonl --metric checks.py:needs_gold", "takes `gold`, which is no column"),
        ("--data rows.jsonl --metric checks.py:length --task perplexity", "generates none"),
        ("--metric checks.py:length --task hellaswag", "--metric does not reach"),
        ("--metric checks.py:length", "Give --data"),
    ],
)
def test_a_bad_metric_is_refused_before_the_model_is_opened(run, files, flags, phrase):
    outcome = run("eval", "--ckpt", files / "absent", *flags.split())
    outcome.assert_refused(phrase)
    assert "--reward" not in outcome.err


@pytest.mark.parametrize(
    ("function", "phrase"),
    [(lambda: 1 / 0, "failed"), (lambda: [1, 2], "returned"), (lambda: [float("nan")], "gave nan")],
)
def test_a_function_that_goes_wrong_is_named(monkeypatch, function, phrase):
    script(monkeypatch, tiny("llama"), "a")
    with pytest.raises(jaxmodels.InputError, match=f"The metric <lambda> {phrase}"):
        jaxmodels.evaluate(tiny("llama"), data=ROWS[:1], metric=function)


def test_a_function_that_leaves_out_every_reply_has_no_value(monkeypatch):
    script(monkeypatch, tiny("llama"), "a")
    result = jaxmodels.evaluate(tiny("llama"), data=ROWS[:1], metric=[lambda: [None], lambda: [3]])
    assert {name: metric["value"] for name, metric in result["metrics"].items()} == {"<lambda>_2": 3}

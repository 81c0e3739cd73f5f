"""JSON is compared by its values, in `eval` and in GRPO's rewards."""

import csv
import json
from types import SimpleNamespace

import pytest

import jaxmodels
from jaxmodels.data.rows.forms import question_and_answers
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.evaluation.tasks.json_values import score_json
from jaxmodels.evaluation.tasks.normalization import is_exact_match
from jaxmodels.training.rollouts.rewards import Rollouts, open_reward
from tests.inference.scripted import script
from tests.support import tiny, write_rows

INVOICE = '{"vendor": "Zorg", "total": 12.3}'


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ('{ "total":12.30,\n"vendor":"Zorg" }', INVOICE),
        (f"```json\n{INVOICE}\n```\n", INVOICE),
        ("[1e2, 100.0, -0.0]", "[100, 100, 0]"),
        ('["\\u00e9"]', '["é"]'),
        (f"[{'9' * 5000}.0]", f"[{'9' * 5000}]"),
        ("[3.14159265358979323846]", json.dumps([3.14159265358979323846])),
        ('{"a": "```"}', '{"a":"```"}'),
    ],
    ids=range(7),
)
def test_spelling_does_not_count(reply, answer):
    assert score_json(reply, [answer]) == (True, True, 1)
    assert is_exact_match(reply, [answer])


@pytest.mark.parametrize(
    ("reply", "answer", "share"),
    [
        ("[true, false]", "[1, 0]", 0),
        ('["12"]', "[12]", 0),
        ("[9007199254740993.0]", "[9007199254740992]", 0),
        ("[1e-400]", "[0]", 0),
        ("[1, 2]", "[2, 1]", 0),
        ('{"0": 1}', "[1]", 0),
        ("{}", "[]", 0),
        ('{"a": 1, "b": null}', '{"a": 1}', 1 / 2),
        ('{"a": 1, "b": [2, 3]}', '{"a": 1, "b": [2], "c": 4}', 2 / 4),
        ('{"vendor": "zorg", "total": 12.3}', INVOICE, 1 / 2),
    ],
)
def test_other_values_earn_their_share_of_the_fields(reply, answer, share):
    assert score_json(reply, [answer]) == (False, True, share)
    assert not is_exact_match(reply, [answer])


@pytest.mark.parametrize(
    "reply",
    [
        "{vendor Zorg total 12.3}",
        f"Here it is: {INVOICE}",
        f"```json\n{INVOICE}\n```\nDone.",
        INVOICE.replace('"', "'"),
        '{"vendor": "Zorg", "total": 1, "total": 12.3}',
        "[NaN]",
        "[1,]",
        "[1e99999999999999999999999]",
        "[" * 100_000,
        "",
    ],
    ids=range(10),
)
def test_what_a_program_could_not_use_is_invalid(reply):
    assert score_json(reply, [INVOICE]) == (False, False, 0)
    assert not is_exact_match(reply, [INVOICE])


def test_exact_match_still_reads_prose():
    assert is_exact_match("**[0,1]**.", ["[0, 1]"])
    assert is_exact_match("paris.", [INVOICE, "Paris"])
    assert not is_exact_match("1.0", ["1"])


def test_each_form_of_an_answer(monkeypatch):
    cases = [
        ({"answer": json.loads(INVOICE)}, '{"total":12.30,"vendor":"Zorg"}'),
        ({"completion": INVOICE}, INVOICE),
        ({"answer": [1, 2]}, "[1,2]"),
        ({"answer": ["a", "b"]}, '["a","b"]'),
        ({"answer": []}, "[ ]"),
        ({"answer": {}}, "{ }"),
        ({"answer": {"from": "Ann", "to": "Bo"}}, '{"to":"Bo","from":"Ann"}'),
        ({"answer": [{"name": "Ann", "role": "CEO"}]}, '[{"role":"CEO","name":"Ann"}]'),
        ({"answer": ['{"a": 1}', '{"a": 2}']}, '{"a":2}'),
        ({"answer": [{"role": "assistant", "content": INVOICE}]}, INVOICE),
    ]
    script(monkeypatch, tiny("llama"), *(reply for _, reply in cases))
    rows = [{"prompt": "Extract", **cells} for cells, _ in cases]
    samples = jaxmodels.evaluate(tiny("llama"), "json", data=rows, batch_size=1)["samples"]
    assert [sample["exact_match"] for sample in samples] == [True] * len(cases)


def test_the_three_metrics_on_a_spreadsheet(monkeypatch, tmp_path):
    with (file := tmp_path / "rows.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows([("prompt", "answer"), *[("Extract", INVOICE)] * 4])
    replies = [INVOICE.replace("3", "30"), '{"vendor": "Zorg"}', "{vendor Zorg total 12.3}", "{}"]
    script(monkeypatch, tiny("llama"), *replies, *replies)
    metrics = jaxmodels.evaluate(tiny("llama"), "json", data=file, batch_size=1)["metrics"]
    values = {name: metric["value"] for name, metric in metrics.items()}
    assert values == {"exact_match": 1 / 4, "valid": 3 / 4, "field_accuracy": 1.5 / 4}
    matched = jaxmodels.evaluate(tiny("llama"), "exact-match", data=file, batch_size=1)
    assert [sample["correct"] for sample in matched["samples"]] == [True, False, False, False]


@pytest.mark.parametrize("answer", ["Zorg", "", {"total": float("nan")}, '{"a": 1, "a": 2}', None], ids=str)
def test_an_answer_that_is_no_json_is_refused_before_the_model_is_opened(run, tmp_path, answer):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "answer": INVOICE}, {"prompt": "?", "answer": answer}])
    outcome = run("eval", "--ckpt", tmp_path / "absent", "--task", "json", "--data", data)
    outcome.assert_refused("line 2", "JSON, which --task json needs")


def test_the_rewards_compare_values():
    def asked(answer):
        (row,) = open_rows([{"prompt": "Extract", "answer": answer}])
        return SimpleNamespace(row=row, answers=question_and_answers(row)[1])

    def rewards(name, answer, *texts):
        replies = [SimpleNamespace(answer=text) for text in texts]
        return open_reward(name)(Rollouts([asked(answer)] * len(texts), replies, texts))

    texts = (INVOICE.replace("3", "30"), '{"vendor": "Zorg"}', "{vendor Zorg total 12.3}")
    assert rewards("json", json.loads(INVOICE), *texts) == [1, 0.5, 0]
    assert rewards("exact-match", json.loads(INVOICE), *texts) == [1, 0, 0]
    assert rewards("json", [1, 2], "[1, 2]", "1") == [1, 0]
    with pytest.raises(jaxmodels.InputError, match="which --reward json needs"):
        open_reward("json").check(asked("Zorg"))

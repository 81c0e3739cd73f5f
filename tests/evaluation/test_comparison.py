import json
import weakref

import jax
import numpy as np
import pytest

from jaxmodels.evaluation.comparison import differences
from jaxmodels.evaluation.task import Result
from jaxmodels.inference import runner
from jaxmodels.metrics import Metric, mean_iou, perplexity, ratio
from tests.support import FIXTURES, edit_json, edit_tensors, write_rows

LLAMA = FIXTURES / "llama"
QUESTIONS = [{"prompt": f"The river {word}", "choices": ["bog", "map"], "answer": 0} for word in ("is", "has", "in a")]


def compared(first, second, rows="ab"):
    results = (
        {"data": Result({"m": metric}, [{"row": row} for row in own])}
        for metric, own in ((first, "ab"), (second, rows))
    )
    return differences(*results, "second").get("m")


@pytest.fixture
def tuned(copy_of):
    folder = copy_of("llama")
    edit_tensors(
        folder, lambda tensors: tensors.update({"model.norm.weight": tensors["model.norm.weight"][::-1].copy()})
    )
    return folder


def test_the_difference_of_two_means_has_the_error_of_a_paired_t_test():
    first, second = np.array([1, 0, 1, 1, 0, 0]), np.array([1, 1, 1, 0, 1, 1])
    assert compared(ratio(first), ratio(second)) == pytest.approx((2 / 6, np.std(second - first, ddof=1) / np.sqrt(6)))


@pytest.mark.parametrize("name", ["word error rate", "perplexity", "mean IoU"])
def test_a_paired_standard_error_matches_a_bootstrap(name):
    rng = np.random.default_rng(0)
    totals = rng.integers(1, 30, (300, 3))
    first = rng.binomial(totals, rng.random((300, 1)))
    second = first - rng.binomial(first, 0.2)
    metric = {
        "word error rate": lambda counts, totals: ratio(counts[:, 0], totals[:, 0]),
        "perplexity": lambda counts, totals: perplexity(counts[:, 0] / 10),
        "mean IoU": mean_iou,
    }[name]
    draws = rng.integers(300, size=(1000, 300))
    spread = np.std(
        [metric(second[each], totals[each]).value - metric(first[each], totals[each]).value for each in draws]
    )
    assert compared(metric(first, totals), metric(second, totals)).stderr == pytest.approx(spread, 0.08)


def test_what_cannot_be_paired_is_said(capsys):
    assert compared(Metric(0.5, None, 2), Metric(0.75, None, 2)) == (0.25, None)
    assert "has no standard error" in capsys.readouterr().err
    assert compared(ratio([0, 1]), ratio([1, 1]), rows="ac") is None
    assert "skipped different rows" in capsys.readouterr().err


@pytest.mark.slow
def test_several_checkpoints_are_loaded_in_turn_and_set_beside_the_first(run, tuned, tmp_path, monkeypatch):
    weights, load = [], runner.load_module

    def load_alone(*arguments, **options):
        assert not any(each() is not None for each in weights)
        module = load(*arguments, **options)
        weights.extend(map(weakref.ref, jax.tree.leaves(module)))
        return module

    file, out = (
        write_rows(tmp_path / "rows.jsonl", [{"text": "The river rises in a peat bog."}]),
        tmp_path / "out.jsonl",
    )
    command = ("eval", "--task", "perplexity", "--data", file, "--dtype", "float32")
    alone = run(*command, "--ckpt", tuned, "--json").json["metrics"]["perplexity"]
    monkeypatch.setattr(runner, "load_module", load_alone)
    found = run(*command, "--ckpt", LLAMA, "--ckpt", tuned, "--ckpt", LLAMA, "--json", "--out", out).json["checkpoints"]
    base, other, same = (each["metrics"]["perplexity"] for each in found)
    assert other.items() > alone.items()
    assert other["difference"] == other["value"] - base["value"] != 0 and other["difference_stderr"] > 0
    assert (base["difference"], same["difference"], same["difference_stderr"]) == (None, 0, 0)
    names = [str(LLAMA), str(tuned), str(LLAMA)]
    assert (
        [each["ckpt"] for each in found] == [json.loads(line)["ckpt"] for line in out.read_text().splitlines()] == names
    )
    header, _, last = run(*command, "--ckpt", LLAMA, "--ckpt", tuned).out.splitlines()
    assert header.endswith("difference  std. error")
    assert last.split()[-2:] == [f"{other['difference']:+.3f}", f"{other['difference_stderr']:.3f}"]


def test_perplexities_under_different_tokenizers_have_no_difference(run, tuned, tmp_path):
    edit_json(tuned / "tokenizer.json", lambda values: values["model"].update(merges=[]))
    file = write_rows(tmp_path / "rows.jsonl", [{"text": "The river rises."}])
    outcome = run(
        "eval", "--ckpt", LLAMA, "--ckpt", tuned, "--task", "perplexity", "--data", file, "--dtype", "float32", "--json"
    )
    assert outcome.json["checkpoints"][1]["metrics"]["perplexity"]["difference"] is None
    assert "depends on the tokenizer" in outcome.err


@pytest.mark.slow
def test_a_row_that_one_model_skips_is_still_scored_by_the_next(run, tuned, tmp_path):
    edit_json(tuned / "config.json", lambda values: values.update(max_position_embeddings=32))
    file = write_rows(tmp_path / "rows.jsonl", [*QUESTIONS, QUESTIONS[0] | {"prompt": "a b " * 20}])
    flags = ("--task", "multiple-choice", "--data", file, "--skip-bad-rows", "--json")
    short, long = (
        each["metrics"]["accuracy"]
        for each in run("eval", "--ckpt", tuned, "--ckpt", LLAMA, *flags).json["checkpoints"]
    )
    assert (short["samples"], long["samples"], long["difference"]) == (3, 4, None)


def test_every_checkpoint_is_checked_before_the_first_loads(run, tuned, monkeypatch):
    monkeypatch.setattr(runner, "load_module", lambda *arguments: pytest.fail("A model was loaded."))
    run("eval", "--ckpt", LLAMA, "--ckpt", tuned, "--out", tuned / "config.json").assert_refused("would be lost")
    edit_tensors(tuned, lambda tensors: tensors.pop("model.norm.weight"))
    run("eval", "--ckpt", LLAMA, "--ckpt", tuned).assert_refused("lacks the tensor")

"""The bundled models, on the bundled suite, none of whose pictures or voices they were trained on."""

import itertools

import pytest

from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.inputs.rows import read_rows
from jaxmodels.weights.catalogue import releases
from tests.support import write_rows

NANO = ["gemma3n-nano", "gemma4-nano"]


@pytest.mark.parametrize("name", NANO)
def test_it_reads_and_hears_digits_and_not_their_prompts(run, tmp_path, name):
    assert sum(file.stat().st_size for file in releases()[name].folder.iterdir()) < 5e6
    metrics = run("eval", "--ckpt", name, "--json").json["metrics"]
    assert metrics["exact_match"]["value"] >= 0.9
    assert metrics["word_error_rate"]["value"] <= 0.1

    for file, kind in (("digits.jsonl", "image"), ("speech.jsonl", "audio")):
        rows = [row.fields.values for row in read_rows(BUNDLED / file)][:9]
        swapped = [{**row, kind: BUNDLED / following[kind]} for row, following in itertools.pairwise(rows)]
        flags = ("--task", "exact-match", "--data", write_rows(tmp_path / file, swapped), "--json")
        assert run("eval", "--ckpt", name, *flags).json["metrics"]["exact_match"]["value"] <= 1 / 8


@pytest.mark.parametrize(("name", "metric", "least"), [("sapiens2-nano", "mean_iou", 0.9), ("unitok-nano", "psnr", 24)])
def test_the_picture_models_on_figures_that_they_were_not_trained_on(run, name, metric, least):
    assert run("eval", "--ckpt", name, "--data", BUNDLED / "figures", "--json").json["metrics"][metric]["value"] > least

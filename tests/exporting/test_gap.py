"""A lossy export reports how far its written weights are from its source."""

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.exporting import export as exporting
from jaxmodels.exporting import gap, loading
from jaxmodels.exporting.samples import Sample
from jaxmodels.training.callbacks import Validation
from jaxmodels.training.recorded_validation import validation_rows
from tests.support import FIXTURES, write_rows
from tests.training.rig import TEXT_ROWS, as_preferences

LLAMA = FIXTURES / "llama"
TEXT = "What follows one? Two does, and three."


def test_the_gap_is_that_of_the_whole_logits_of_the_written_file(wide, run, tmp_path, monkeypatch):
    loaded = []

    def load_alone(*arguments):
        held = (array for runner in loaded for array in jax.tree.leaves(runner.module))
        assert [array.shape for array in held] == [(512, 256)] * (2 * len(loaded))  # The head and the embeddings.
        loaded.append(Runner(*arguments))
        return loaded[-1]

    Runner = gap.Runner
    monkeypatch.setattr(gap, "Runner", load_alone)
    data = write_rows(tmp_path / "rows.jsonl", [{"text": TEXT}] * 3)
    command = ("export", "--ckpt", wide, "--to", "gguf", "--type", "q5_0", "--data", data, "--out")
    found = run(*command, tmp_path / "out", "--json").json["gap"]
    monkeypatch.undo()

    models = [jaxmodels.load(each, dtype="float32") for each in (wide, tmp_path / "out")]
    ids = np.array(models[0].tokenizer.encode(TEXT))
    forward = jax.jit(lambda module: jax.nn.log_softmax(module(ids[None])[0, :-1]))
    first, second = (np.asarray(forward(model.module)) for model in models)
    assert found == {
        "source": "the model that it came from",
        "data": "the given data",
        "tokens": 3 * (len(ids) - 1),
        "kl": pytest.approx((np.exp(first) * (first - second)).sum(axis=1).mean(), rel=1e-3),
        "top_token_agreement": pytest.approx(np.mean(first.argmax(axis=1) == second.argmax(axis=1))),
        "source_perplexity": pytest.approx(np.exp(-first[np.arange(len(first)), ids[1:]].mean()), rel=1e-4),
        "perplexity": pytest.approx(np.exp(-second[np.arange(len(first)), ids[1:]].mean()), rel=1e-4),
        "dtype": "float32",
    }
    assert found["kl"] > 1e-4 and found["tokens"] > 64
    assert f"| {found['kl']:.3g} |" in (tmp_path / "out/README.md").read_text()
    shown = run(*command, tmp_path / "short", "--gap-tokens", 1).out
    assert f"on {len(ids) - 1} tokens of the given data:\nKL {found['kl']:.3g}, " in shown


@pytest.fixture
def measured(monkeypatch):
    """The samples on which gaps would have been measured."""
    samples = []
    monkeypatch.setattr(exporting, "measure_gap", lambda model, written, sample, *_: samples.append(sample))
    return samples


@pytest.mark.parametrize(
    ("options", "is_lossy"),
    [
        ({"to": "safetensors"}, True),
        ({"to": "gguf", "type": "f16"}, True),
        ({"to": "safetensors", "dtype": "float32"}, False),
        ({"to": "gguf", "dtype": "float32"}, False),
        ({"to": "peft"}, False),
        ({"to": "safetensors", "gap_tokens": 0}, False),
    ],
    ids=str,
)
def test_only_a_lossy_export_is_measured(shaken, measured, tmp_path, options, is_lossy):
    jaxmodels.export(shaken(LLAMA), out=tmp_path / "out", **options)
    assert [sample.name for sample in measured] == ["the bundled text"] * is_lossy


@pytest.mark.parametrize("kind", ["file", "share", "mixture", "text"])
def test_a_run_is_measured_on_the_rows_that_it_was_validated_on(shaken, measured, monkeypatch, tmp_path, caplog, kind):
    files = [write_rows(tmp_path / f"{number}.jsonl", TEXT_ROWS[number::2]) for number in range(2)]
    if kind == "text":
        files = [tmp_path / "text.txt"]
        files[0].write_text("".join(f"Line {number}.\n" for number in range(40)))
    settings = {
        "file": {"data": files[0], "validation_data": files[-1]},
        "mixture": {"data": files, "mix": (1, 1), "validation_split": 0.3},
    }.get(kind, {"data": files, "validation_split": 0.3})
    validated = []

    def note_rows(self, state):
        rows = state.data.validation["held_out"].dataset.as_rows()
        validated[:] = map(rows.as_written, range(len(rows)))
        return {"loss": 1.25}

    monkeypatch.setattr(Validation, "measure", note_rows)
    folder = shaken(LLAMA, seed=5, **settings)
    (rows,) = validation_rows(open_checkpoint(folder))
    assert [rows.as_written(number) for number in range(len(rows))] == validated != []

    out = jaxmodels.export(folder, to="safetensors", out=tmp_path / "out")
    assert "| validation_loss | 1.25 |" in (out / "README.md").read_text()
    files[-1].unlink()
    jaxmodels.export(folder, to="safetensors", out=tmp_path / "later")
    assert [sample.name for sample in measured] == ["the run's validation rows", "the bundled text"]
    assert "validation rows cannot be read again" in caplog.text


@pytest.mark.parametrize("is_distilled", [False, True])
def test_a_shipped_run_keeps_its_levels_and_is_compared_with_floats(wide, shaken, tmp_path, is_distilled):
    folder = shaken(wide, ship="q4_0", **({"objective": "distill", "teacher": wide} if is_distilled else {}))
    out = jaxmodels.export(folder, to="gguf", out=tmp_path / "out", data=[{"text": TEXT}] * 2)
    plain = jaxmodels.export(folder, to="gguf", out=tmp_path / "plain", gap_tokens=0)
    assert (out / "model.gguf").read_bytes() == (plain / "model.gguf").read_bytes()
    assert out.gap["source"].endswith("distilled from" if is_distilled else "before rounding")
    assert out.gap["kl"] > 1e-4


def test_of_a_preference_the_chosen_reply_is_taken():
    ((_, turns),) = Sample.given(as_preferences(TEXT_ROWS[:1]), DataOptions()).examples
    assert (len(turns), turns[-1]["content"]) == (2, "1")


@pytest.mark.parametrize("cause", ["a full device", "too little memory"])
def test_a_failure_to_measure_leaves_the_export_whole(wide, run, tmp_path, monkeypatch, cause):
    def fail(*arguments):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(gap, "Runner", fail)
    if cause == "too little memory":
        monkeypatch.setattr(loading, "_LARGEST_IN_FLOAT32", 0)
        monkeypatch.setattr(loading, "_host_memory", lambda: 10**9)
    outcome = run("export", "--ckpt", wide, "--to", "gguf", "--type", "q8_0", "--out", tmp_path / "out", "--json")
    assert outcome.json["gap"] is None
    assert "its gap was not measured" in outcome.err
    assert ("RESOURCE_EXHAUSTED" if cause == "a full device" else "2 GB, and 1 GB are free") in outcome.err
    assert {"model.gguf", "README.md", "Modelfile"} <= {file.name for file in (tmp_path / "out").iterdir()}


def test_bad_data_is_refused_before_anything_is_written(run, tmp_path):
    command = ("export", "--ckpt", LLAMA, "--to", "gguf", "--type", "q4_0", "--out", tmp_path / "out")
    run(*command, "--data", write_rows(tmp_path / "rows.jsonl", [{"odd": 1}])).assert_refused("`prompt` is absent")
    run(*command, "--split", "test").assert_refused("--split goes with --data")
    assert not (tmp_path / "out").exists()

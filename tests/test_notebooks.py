import json
import re

import nbformat
import pytest

from notebooks.first_cell import choose_extras, find_source
from scripts.run_notebooks import FIRST_CELL, FOLDER, NOTEBOOKS, code_cells, executed
from tests.support import write_rows

every_notebook = pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")


def opened(file, **settings):
    """With its form filled in."""
    notebook = nbformat.read(file, as_version=4)
    for name, value in settings.items():
        form = code_cells(notebook)[1]
        form.source, count = re.subn(rf"^{name} = \S+", f"{name} = {value!r}", form.source, flags=re.MULTILINE)
        assert count == 1
    return notebook


def outputs(notebook):
    return [output for cell in code_cells(notebook) for output in cell.outputs]


@every_notebook
def test_it_starts_with_the_shared_cell_and_asks_nothing(file):
    first, form, *others = (cell.source for cell in code_cells(opened(file)))
    assert first == FIRST_CELL
    assert "RELEASED = False" in form
    assert not re.search(r"\binput\(|getpass|files\.upload", "\n".join([first, form, *others]))


@pytest.mark.parametrize(
    ("installed", "attached", "extras"),
    [
        ({"jax-cuda12-plugin": "0.7.2"}, "GPU", ["cuda12"]),
        ({"jax-cuda12-plugin": "0.7.2"}, None, ["cuda12"]),
        ({"jax-cuda13-plugin": "0.7.2"}, "GPU", ["cuda"]),
        ({"libtpu": "0.0.21"}, "TPU", ["tpu"]),
        ({}, "TPU", ["tpu"]),
        ({}, None, []),
    ],
)
def test_the_runtimes_plugin_is_upgraded_with_jax(installed, attached, extras):
    assert choose_extras({"jax": "0.7.2", **installed}, attached) == extras


def test_the_source_is_the_checkout_an_upload_or_a_url_and_never_an_index(tmp_path):
    assert find_source("", FOLDER) == FOLDER.parent.as_uri()
    assert find_source("https://example.org/jaxmodels", tmp_path) == "git+https://example.org/jaxmodels"
    for given in ("", "jaxmodels"):
        with pytest.raises(RuntimeError, match="Upload its wheel"):
            find_source(given, tmp_path)
    (upload := tmp_path / "jaxmodels-main.zip").touch()
    assert find_source("", tmp_path) == upload.as_uri()


@pytest.mark.slow
@every_notebook
def test_it_runs_on_a_bundled_model_and_draws(file, tmp_path):
    settings = {"fine_tune": {"STEPS": 20}, "ship": {"STEPS": 2, "GAP_TOKENS": 32}}.get(file.stem, {})
    shown = outputs(executed(opened(file, **settings), tmp_path))
    assert re.fullmatch(r"jax \S+ on cpu\n", shown[0].text)
    assert any("image/png" in output.get("data", {}) for output in shown)


@pytest.mark.slow
def test_fine_tuning_takes_the_users_rows_and_a_restart_finds_its_run(tmp_path):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Ahoy!"}]
    write_rows(
        tmp_path / "mine.jsonl", [{"messages": turns}, {"prompt": "Bye", "answer": "Farewell"}, {"text": "Land ho"}]
    )
    logs = []
    for _ in range(2):
        shown = outputs(executed(opened(FOLDER / "fine_tune.ipynb", DATA="mine.jsonl", STEPS=40), tmp_path))
        logs.append((tmp_path / "runs/first/run/metrics.jsonl").read_text())
    assert logs[0] == logs[1]  # They hold each step's seconds, so the run was not trained again.
    assert re.search(r"^Ahoy! +(?!Ahoy).* Ahoy! *$", "".join(output.get("text", "") for output in shown), re.MULTILINE)
    (adapter,) = tmp_path.glob("runs/first/peft-*/adapter_config.json")
    assert json.loads(adapter.read_text())["r"] == 8

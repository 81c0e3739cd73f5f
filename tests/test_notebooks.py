import pytest

from scripts.run_notebooks import NOTEBOOKS, executed


@pytest.mark.slow
@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_it_runs_on_a_bundled_model_and_draws(file, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    first, *others = (cell for cell in executed(file).cells if cell.cell_type == "code")
    assert "RELEASED = False" in first.source
    assert any("image/png" in output.get("data", {}) for cell in others for output in cell.outputs)

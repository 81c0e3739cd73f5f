from pathlib import Path

import pytest

import jaxmodels
from tests.checkpoint.test_gguf import wider_model
from tests.training.rig import TEXT_ROWS, with_noise_for_steps


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """A Llama whose rows are whole blocks."""
    return wider_model("llama", tmp_path_factory.mktemp("wide") / "model")


@pytest.fixture
def shaken(tmp_path, monkeypatch):
    """A run whose one step adds noise to what it trains."""

    def shaken(base, **settings):
        with_noise_for_steps(monkeypatch)
        usual = {"data": TEXT_ROWS, "out": tmp_path / "run", "lora_rank": 3, "lora_alpha": 5, "train": "decoder"}
        return Path(jaxmodels.finetune(base, steps=1, mesh="data=1", **usual | settings).out)

    return shaken

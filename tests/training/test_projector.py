"""`--train projector`."""

import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.errors import InputError
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.model_defaults import fit_to_model
from jaxmodels.training.parts import parts_without_input
from jaxmodels.training.trainable import make_trainable
from tests.support import FIXTURES, text_only, tiny, weights, write_rows
from tests.training.rig import MEDIA_ROWS, TEXT_ROWS

GEMMA4 = {"embedder.mm_input_projection", "embedder.audio_input_projection"}
PROJECTIONS = {
    "gemma3n": {"embed_vision.embedding_projection", "embed_audio.embedding_projection"},
    "gemma4": GEMMA4,
    "gemma4_moe": {"embedder.mm_input_projection"},
    "gemma4_unified": GEMMA4,
    "qwen3_5": {"vision_encoder.merger.up", "vision_encoder.merger.down"},
}
NORMS = {
    "gemma3n": {"embed_vision.soft_embedding_norm", "embed_audio.soft_embedding_norm"},
    "qwen3_5": {"vision_encoder.merger_norm"},
}
USUAL = {"batch_size": 2, "dtype": "float32", "mesh": "data=1", "train": "projector", "steps": 1}


def trained(folder, **settings):
    return make_trainable(*fit_to_model(open_checkpoint(folder), TrainingConfig.of(steps=1, **settings)), {}).trained


def modules_of(variables):
    return {name.rpartition(".")[0] for name in variables}


@pytest.mark.parametrize("family", PROJECTIONS)
def test_it_covers_the_modules_between_each_tower_and_the_decoder(family):
    folder = FIXTURES / family
    assert modules_of(trained(folder, train="projector")) == PROJECTIONS[family] | NORMS.get(family, set())
    assert modules_of(trained(folder, train="projector", lora_rank=2)) == PROJECTIONS[family]


def test_it_joins_other_parts():
    folder = FIXTURES / "gemma4"
    with_vision = trained(folder, train="vision,projector")
    assert with_vision == trained(folder, train="vision") | {"embedder.audio_input_projection.w": "projector"}


def test_a_model_without_towers_has_none(copy_of):
    for folder in (FIXTURES / "llama", FIXTURES / "sapiens2", text_only(copy_of("gemma4"), "model.")):
        with pytest.raises(InputError, match="has no projector"):
            trained(folder, train="projector")


def test_it_needs_input_for_one_of_the_models_towers(tmp_path):
    checkpoint = open_checkpoint(FIXTURES / "gemma4")
    assert parts_without_input(checkpoint, ["audio", "projector"], {"audio"}) == ["audio"]
    data = write_rows(tmp_path / "rows.jsonl", TEXT_ROWS)
    with pytest.raises(InputError, match="no input for the projector"):
        jaxmodels.finetune(FIXTURES / "qwen3_5", data=data, out=tmp_path / "run", **USUAL)


@pytest.mark.slow
def test_a_run_changes_nothing_else(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", MEDIA_ROWS[:1] * 2)
    run = jaxmodels.finetune(FIXTURES / "gemma4", data=data, out=tmp_path / "run", **USUAL)
    before = weights(tiny("gemma4"))
    after = weights(jaxmodels.load(run.out, dtype="float32"))
    assert modules_of(name for name in before if not np.array_equal(before[name], after[name])) == GEMMA4

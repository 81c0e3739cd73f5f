"""Helpers that tests share."""

import functools
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import jaxmodels

FIXTURES = Path(__file__).parent / "fixtures"
LISTINGS = Path(__file__).parents[1] / "checkpoints" / "listings"
SQUARE, WIDE, CLIP = (FIXTURES / "media" / name for name in ("square.png", "wide.png", "clip.flac"))
VIDEO = FIXTURES / "media/moving.gif"
MULTIMODAL = ["gemma3n", "gemma4"]
FAMILIES = [*MULTIMODAL, "llama"]
TEXT_PROMPT = "Where does the café's river rise?"


@functools.cache
def tiny(family, dtype="float32"):
    return jaxmodels.load(FIXTURES / family, dtype=dtype)


def recorded(family):
    return np.load(FIXTURES / f"{family}.npz")


def error(got, want):
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def edit_json(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def shard(folder, count=3):
    """Splits model.safetensors as the hub's large checkpoints are split."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def write_rows(file, rows):
    file.write_text("".join(f"{json.dumps(row, default=str)}\n" for row in rows))
    return file


def weights(model):
    from jaxmodels.weights.load import named_variables

    return {name: np.asarray(variable[...]) for name, variable in named_variables(model.module).items()}


def assert_same_weights(first, second):
    np.testing.assert_equal(weights(first), weights(second))

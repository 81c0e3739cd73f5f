"""Helpers that tests share."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxmodels
from jaxmodels.verification.compare import relative_error

FIXTURES = Path(__file__).parent / "fixtures"
LISTINGS = Path(__file__).parents[1] / "checkpoints" / "listings"
SQUARE, WIDE, CLIP = (FIXTURES / "media" / name for name in ("square.png", "wide.png", "clip.flac"))
TALL, VIDEO = FIXTURES / "media/tall.png", FIXTURES / "media/moving.gif"
MULTIMODAL = ["gemma3n", "gemma4"]
LARGE_GEMMAS = ["gemma4_moe", "gemma4_unified"]
QWENS = ["qwen3_5", "qwen3_5_moe"]
FAMILIES = [*MULTIMODAL, "llama", *QWENS]
TEXT_PROMPT = "Where does the café's river rise?"


REFERENCE_PYTHON = os.environ.get("REFERENCE_PYTHON")


def needs_references(test):
    reason = "`make test-reference` installs transformers, PEFT and MLX"
    return pytest.mark.reference(pytest.mark.skipif(not REFERENCE_PYTHON, reason=reason)(test))


def needs_libtpu(test):
    reason = "`make test-tpu` installs the TPU compiler"
    return pytest.mark.libtpu(pytest.mark.skipif(find_spec("libtpu") is None, reason=reason)(test))


def needs_gpu_compiler(test):
    reason = "`make test-gpu` installs XLA's GPU compiler"
    return pytest.mark.gpu_compiler(pytest.mark.skipif(find_spec("jax_cuda13_plugin") is None, reason=reason)(test))


def swept(values, *, but):
    """Marks the cases of a long test that CI leaves out, which are all but these."""
    return [pytest.param(each, marks=() if each in but else pytest.mark.sweep) for each in values]


def run_reference(script, jobs):
    script = Path(__file__).parent / "references" / script
    subprocess.run([REFERENCE_PYTHON, "-P", script, json.dumps(jobs, default=str)], check=True)


@functools.cache
def seeded_unitok():
    """A bare file, as released, of the weights that the recorded outputs came from."""
    tensors, fixed = {}, recorded("unitok")
    for line in (FIXTURES / "unitok/weights.tsv").read_text().splitlines():
        name, sizes, low, high = line.split("\t")
        shape = [int(size) for size in sizes.split(",") if size]
        unit = np.random.default_rng([5, zlib.crc32(name.encode())]).random(shape, np.float32)
        tensors[name] = fixed.get(name, np.asarray(unit * (float(high) - float(low)) + float(low), np.float32))
    file = Path(tempfile.mkdtemp(dir=os.environ["JAXMODELS_CACHE"]), "unitok.safetensors")
    save_file(tensors, file)
    return file


@functools.cache
def folder_of(family):
    """UniTok's takes pictures of 32 pixels, which is quicker."""
    if family != "unitok":
        return FIXTURES / family
    from jaxmodels.checkpoint.read.opening import open_checkpoint

    (folder := seeded_unitok().parent / "small").mkdir()
    (folder / "config.json").write_text(
        json.dumps({**open_checkpoint(seeded_unitok()).settings.values, "image_size": 32})
    )
    shutil.copy(seeded_unitok(), folder / "model.safetensors")
    shutil.copy(FIXTURES / "unitok/tokenizer.json", folder)
    return folder


@functools.cache
def tiny(family, dtype="float32"):
    return jaxmodels.load(folder_of(family), dtype=dtype)


def recorded(family):
    return np.load(FIXTURES / f"{family}.npz")


def traced(family):
    return dict(recorded(f"{family}.trace"))


error = relative_error


def edit_json(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def text_only(folder, prefix="model.language_model."):
    """Strips a model of its towers, and of all that the config and the other files say of them."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    kept = {name: each for name, each in tensors.items() if name.startswith(("model.language_model.", "lm_head."))}
    save_file(
        {name.replace("model.language_model.", prefix): each for name, each in kept.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    (folder / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content }}{% endfor %}")
    (folder / "processor_config.json").unlink()
    return folder


def shard(folder, count=3):
    """Splits model.safetensors as the hub's large checkpoints are split."""
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def write_shapes(folder, count, seed):
    """Pictures of a red or a blue box on noise, with masks (0 background, 1 red, 2 blue), captions and labels."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        kind, (top, left) = number % 2 + 1, rng.integers(2, 14, 2)
        pixels, mask = rng.integers(90, 160, (48, 32, 3), np.uint8), np.zeros((48, 32), np.uint8)
        box = np.s_[top : top + 26, left : left + 16]
        pixels[box], mask[box], mask[-1] = ((230, 30, 30), (30, 30, 230))[kind - 1], kind, 255
        name = f"{('red', 'blue')[kind - 1]}_box/{number}.png"
        for file, values in ((folder / "images" / name, pixels), (folder / "masks" / name, mask)):
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(file)
        (folder / "images" / name).with_suffix(".txt").write_text(f"a photo of a {('red', 'blue')[kind - 1]} box.")
    return folder


def write_rows(file, rows):
    file.write_text("".join(f"{json.dumps(row, default=str)}\n" for row in rows))
    return file


def weights(model):
    from jaxmodels.layers.variables import named_variables

    return {name: np.asarray(variable[...]) for name, variable in named_variables(model.module).items()}


def assert_same_weights(first, second):
    np.testing.assert_equal(weights(first), weights(second))

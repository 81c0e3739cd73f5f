"""Each head against transformers: its output, what is made of that, and the layouts of its files."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.heads import HEADS
from jaxmodels.heads.base import Subject
from jaxmodels.heads.heatmaps import heatmaps_of
from jaxmodels.heads.pose import Person
from jaxmodels.models.sapiens2.config import read_config
from jaxmodels.models.sapiens2.tables import original_table, transformers_table
from jaxmodels.settings import Settings
from tests.heads.support import TASKS, folder_of, recording, tiny
from tests.support import REFERENCE_PYTHON, WIDE, assert_same_weights, error, needs_references, swept


def picture_for(task):
    return Image.open(WIDE).convert("RGB").resize((96, 128 if task == "matting" else 75))


def task_of(name):
    return HEADS[name](open_checkpoint(folder_of(name)))


def test_heatmaps_and_keypoints_of_an_enlarged_and_a_reduced_box():
    expected = recording("pose")
    found = tiny("pose").predict(picture_for("pose"), boxes=expected["boxes"])
    assert error(found.raw, expected["raw"]) < 5e-5
    np.testing.assert_allclose(found.keypoints, expected["keypoints"], atol=5e-3)


def test_the_heatmaps_that_training_aims_at():
    expected, task = recording("pose"), task_of("pose")
    points = np.where(expected["points"][:, 2:] > 0, expected["points"][:, :2], np.nan)
    example = task.example(picture_for("pose"), Person(expected["boxes"][0], points, 1, None))
    drawn = heatmaps_of(example.targets[None], task.processor.output_size, task.processor.heatmap_sigma)[0]
    assert example.weights.tolist() == [True, True, False, True, False]
    np.testing.assert_allclose(drawn * example.weights, expected["targets"], atol=1e-5)


@pytest.mark.parametrize("task", TASKS[1:])
def test_maps_at_the_heads_resolution_and_at_the_pictures(task):
    expected, found = recording(task), tiny(task).predict(picture_for(task))
    assert error(found.raw[::5, ::5], expected["raw"]) < 5e-5
    assert found.scale == (pytest.approx(expected["scale"], rel=5e-5) if task == "pointmap" else None)

    raw = np.dstack([found.raw, np.full(found.raw.shape[:2], found.scale)]) if found.scale else found.raw
    small, wanted = task_of(task).finish(Subject(Image.new("RGB", (37, 23))), [raw]), expected["restored"]
    if task == "normal":  # transformers leaves them a little short after resizing.
        wanted = wanted / np.linalg.norm(wanted, axis=-1, keepdims=True)
    maps = [each for each in (small.normals, small.points, small.foreground, small.alpha) if each is not None]
    assert error(np.dstack(maps), wanted) < 5e-5


@pytest.mark.parametrize("task", TASKS)
def test_transformers_own_names(task):
    links = transformers_table(open_checkpoint(folder_of(task)).full_config)
    theirs = {name: each for name, each in json.loads(str(recording(task)["own_names"])).items() if "mask_" not in name}
    assert {link.name: list(link.stored_shape) for link in links if "periods" not in link.name} == theirs


@pytest.mark.parametrize("task", ["pose", "pointmap"])
@pytest.mark.parametrize("to", ["orbax", "safetensors", "mlx"])
def test_each_format_reads_back_equal(run, tmp_path, task, to):
    assert run("convert", "--ckpt", folder_of(task), "--to", to, "--out", tmp_path / to).status == 0
    converted = jaxmodels.load(tmp_path / to, dtype="float32")
    assert_same_weights(tiny(task), converted)
    np.testing.assert_equal(*(each._runner.prepare_media("image", WIDE).arrays for each in (tiny(task), converted)))


def test_a_config_that_names_another_head_is_refused(run, tmp_path):
    folder = shutil.copytree(folder_of("normal"), tmp_path / "model")
    shutil.copy(folder_of("matting") / "config.json", folder)
    run("predict", "--ckpt", folder, "--image", WIDE, "--out", tmp_path / "a.npy").assert_refused("conv_matting")


@pytest.mark.parametrize(
    "name", [name for name, each in releases().items() if re.search("|".join(TASKS), each.repository or "")]
)
def test_metas_bare_file_of_each_size_tells_its_head(tmp_path, name):
    config = read_config(Settings.read(releases()[name].config))
    shapes = {link.name: ",".join(map(str, link.stored_shape)) for link in original_table(config)}
    lines = ["name\tshape\tdtype", *(f"{name}\t{shape}\tfloat32" for name, shape in shapes.items())]
    (file := tmp_path / "bare.tsv").write_text("\n".join(lines))
    assert open_checkpoint(file, weights=False).full_config == config


@needs_references
@pytest.mark.parametrize("task", swept(TASKS, but=["pointmap"]))
def test_verify_runs_what_we_export_in_transformers(run, tmp_path, task):
    assert run("export", "--ckpt", folder_of(task), "--to", "safetensors", "--out", tmp_path / task).status == 0
    report = run(
        "verify", "--ckpt", tmp_path / task, "--reference-python", REFERENCE_PYTHON, "--tolerance", 1e-4, "--json"
    ).json
    assert report["agrees"] and list(report["parts"]) == ["vision", "head"]

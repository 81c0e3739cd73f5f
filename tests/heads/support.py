"""A tiny model of each head, and labelled pictures for it."""

import functools
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import jaxmodels
from tests.fixtures.seeded import seeded
from tests.support import recorded, write_shapes

TASKS = ["pose", "normal", "pointmap", "matting"]
CORNERS = ["left_shoulder", "right_shoulder", "left_hip", "right_hip"]


def recording(task):
    return {key.partition(".")[2]: each for key, each in recorded("sapiens2_heads").items() if key.startswith(task)}


@functools.cache
def folder_of(task):
    """The model that transformers ran for the recording."""
    config, shapes = (json.loads(str(recording(task)[key])) for key in ("config", "shapes"))
    folder = Path(tempfile.mkdtemp(dir=os.environ["JAXMODELS_CACHE"]))
    save_file({name: seeded(name, shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps({"keypoint_heatmap_sigma": 2}))
    return folder


@functools.cache
def tiny(task):
    return jaxmodels.load(folder_of(task), dtype="float32")


def write_labelled(folder, count, seed):
    """Boxes on noise, with labels for every head. The red box is tilted and near, and the blue one far."""
    write_shapes(folder, count, seed)
    images, people = [], []
    for number, file in enumerate(sorted((folder / "masks").rglob("*.png"))):
        mask, name = np.asarray(Image.open(file)) % 255, file.relative_to(folder / "masks")
        rows, columns = np.indices(mask.shape)
        rays = np.dstack([(columns - 16) / 288, (rows - 24) / 288, np.ones(mask.shape)])
        normals = np.array([[0, 0, 0], [0.6, 0, 0.8], [0, -0.6, 0.8]])[mask]
        for kind, values in (("normals", normals), ("pointmaps", rays * mask[..., None]), ("alphas", mask > 0)):
            (folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(folder / kind / name.with_suffix(".npy"), values.astype(np.float32))
        left, top, right, bottom = Image.fromarray(mask).getbbox()
        keypoints = [value for y in (top, bottom) for x in (right, left) for value in (x, y, 2)]
        images.append({"id": number, "file_name": name.as_posix()})
        people.append({"image_id": number, "category_id": 1, "keypoints": keypoints, "bbox": [0, 0, 32, 48]})
    coco = {"images": images, "annotations": people, "categories": [{"id": 1, "name": "person", "keypoints": CORNERS}]}
    (folder / "people.json").write_text(json.dumps(coco))
    return folder

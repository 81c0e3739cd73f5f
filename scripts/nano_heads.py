"""Trains a small Sapiens2 with another head on drawn figures, and leaves it in WORK/sapiens2-HEAD-nano.

python scripts/nano_heads.py pose|normal|pointmap|matting WORK

It prints the metrics on held-out figures after one step, and at the end.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from nano_pictures import CONFIGS, SIDE, draw_jointed_figure
from scipy.ndimage import distance_transform_edt, gaussian_filter

import jaxmodels
from jaxmodels.cli import cli
from jaxmodels.models.sapiens2.config import ARCHITECTURES

FOCAL_LENGTH = 192
METRES_FROM_NOSE_TO_HIP = 0.07  # A doll, close enough for its relief to show.
STEPS = 1000
SHUFFLING = {"use_pixel_shuffle": True, "upsample_out_channels": [16, 12, 8], "conv_out_channels": [8]}
SHUFFLING |= {"upsample_kernel_sizes": [3, 3, 3], "conv_kernel_sizes": [3]}
HEADS: dict[str, dict[str, Any]] = {
    "pose": {"upsample_out_channels": [32, 32], "conv_out_channels": [32]},
    "normal": SHUFFLING,
    "pointmap": SHUFFLING | {"scale_conv_out_channels": [16, 8], "scale_final_hidden_sizes": [16, 8]},
    "matting": SHUFFLING,
}


def surface(inside: np.ndarray, joints: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Inflates the outline like a balloon, at the distance that its size implies. Returns its normals and points."""
    bulge = gaussian_filter(4 * np.sqrt(distance_transform_edt(inside)), 1.5)
    down, across = np.gradient(bulge)
    normals = np.dstack([-across, down, np.ones_like(bulge)])
    metres_per_pixel = METRES_FROM_NOSE_TO_HIP / (joints["left_hip"][1] - joints["nose"][1])
    depth = metres_per_pixel * (FOCAL_LENGTH - bulge)
    rows, columns = (np.indices(inside.shape) - (SIDE - 1) / 2) / FOCAL_LENGTH
    points = np.dstack([columns * depth, rows * depth, depth])
    return normals / np.linalg.norm(normals, axis=-1, keepdims=True) * inside[..., None], points * inside[..., None]


def write_figures(head: str, folder: Path, count: int, seed: int) -> list[str]:
    """Returns the keypoints' names."""
    rng = np.random.default_rng(seed)
    people = []
    (folder / "images").mkdir(parents=True)
    for number in range(count):
        picture, mask, joints = draw_jointed_figure(rng)
        picture.save(folder / f"images/{number}.png")
        inside = np.asarray(mask) > 0
        left, top, right, bottom = mask.getbbox()
        if head == "pose":
            # `predict` takes the whole picture for a box unless it is given one.
            box = [left, top, right - left, bottom - top] if seed or number % 3 else [0, 0, SIDE, SIDE]
            keypoints = [value for x, y in joints.values() for value in (x, y, 2)]
            own = {"keypoints": keypoints, "bbox": box, "area": int(inside.sum())}
            people.append({"id": number, "image_id": number, "category_id": 1, **own})
            continue
        normals, points = surface(inside, joints)
        kind, values = {"normal": ("normals", normals), "pointmap": ("pointmaps", points)}.get(head, ("alphas", inside))
        (folder / kind).mkdir(exist_ok=True)
        np.save(folder / kind / f"{number}.npy", values.astype(np.float32))
    if people:
        images = [{"id": number, "file_name": f"{number}.png"} for number in range(count)]
        categories = [{"id": 1, "name": "person", "keypoints": list(joints)}]
        coco = {"images": images, "annotations": people, "categories": categories}
        (folder / "keypoints.json").write_text(json.dumps(coco))
    return list(joints)


def main(head: str, work: Path) -> None:
    data, held_out, blank = (work / f"{head}-{name}" for name in ("figures", "held-out", "blank"))
    write_figures(head, held_out, 100, seed=1)
    names = write_figures(head, data, 600, seed=0)
    if head == "pose":
        data = data / "keypoints.json"
        held_out = held_out / "keypoints.json"
    config = CONFIGS["sapiens2"] | {"architectures": [ARCHITECTURES[head]], "head_config": HEADS[head]}
    config["id2label"] = dict(enumerate(names if head == "pose" else "RGBA" if head == "matting" else "xyz"))
    blank.mkdir()
    (blank / "config.json").write_text(json.dumps({"model_type": "sapiens2", **config}))
    (blank / "preprocessor_config.json").write_text(json.dumps({"keypoint_heatmap_sigma": 1.5}))
    settings = {"from_scratch": True, "save_every": STEPS, "learning_rate": 5e-3, "dtype": "float32"}
    for steps, model in ((1, work / f"{head}-start"), (STEPS, work / f"sapiens2-{head}-nano")):
        run = jaxmodels.finetune(blank, data=data, out=work / f"{head}-run-{steps}", steps=steps, **settings)
        jaxmodels.export(run.out, to="safetensors", out=model, dtype="bfloat16")
        cli(["eval", "--ckpt", str(model), "--data", str(held_out)], standalone_mode=False)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

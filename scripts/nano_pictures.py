"""Trains sapiens2-nano or unitok-nano on drawn figures, scores it on others, and leaves it in WORK/FAMILY-nano.

python scripts/nano_pictures.py sapiens2|unitok WORK
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

import jaxmodels
from jaxmodels.cli import cli

CLASSES = ("Background", "Hair", "Face", "Upper_Clothing", "Arm", "Lower_Clothing", "Shoe")
SKINS = ((246, 208, 177), (224, 172, 125), (176, 120, 76), (125, 80, 50))
SIDE = 192
CONFIGS: dict[str, dict[str, Any]] = {
    "sapiens2": {
        **{"image_size": [64, 64], "patch_size": 8, "num_register_tokens": 2},
        **{"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3},
        "head_config": {"upsample_out_channels": [32, 16, 16], "conv_out_channels": [16]},
        "id2label": dict(enumerate(CLASSES)),
        "architectures": ["Sapiens2ForSemanticSegmentation"],
    },
    "unitok": {
        **{"image_size": 64, "hidden_size": 64, "intermediate_size": 96, "head_size": 16, "embedding_size": 16},
        **{"outer_channels": 12, "inner_channels": 24, "latent_size": 32, "num_codebooks": 8, "codebook_size": 256},
        **{f"{side}_{stage}layers": 1 for side in ("encoder", "decoder") for stage in ("outer_", "inner_", "")},
        **{"text_vocab_size": 8, "text_context": 4, "text_hidden_size": 16, "text_intermediate_size": 16},
        "text_layers": 1,
    },
}
STEPS = {"sapiens2": 1500, "unitok": 2500}


def draw_figure(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """A cartoon person against sky and ground, and the mask."""
    return draw_jointed_figure(rng)[:2]


def draw_jointed_figure(rng: np.random.Generator) -> tuple[Image.Image, Image.Image, dict[str, np.ndarray]]:
    sky, ground = (tuple(rng.integers(170, 250, 3)) for _ in range(2))
    picture = Image.new("RGB", (SIDE, SIDE), sky)
    mask = Image.new("L", (SIDE, SIDE))
    ImageDraw.Draw(picture).rectangle((0, rng.uniform(0.6, 0.8) * SIDE, SIDE, SIDE), ground)
    colours = {name: tuple(rng.integers(20, 70 if name in ("Hair", "Shoe") else 220, 3)) for name in CLASSES}
    colours["Face"] = colours["Arm"] = SKINS[rng.integers(len(SKINS))]
    unit = rng.uniform(0.085, 0.1) * SIDE
    centre = rng.uniform((0.4, 0.47), (0.6, 0.53)) * SIDE

    def stroke(part: str, start: np.ndarray, end: np.ndarray, radius: float) -> None:
        ends = [tuple(centre + unit * np.asarray(point)) for point in (start, end)]
        for image, fill in ((picture, colours[part]), (mask, CLASSES.index(part))):
            ImageDraw.Draw(image).line(ends, fill, round(2 * radius * unit))
            for point in ends:
                ImageDraw.Draw(image).circle(point, radius * unit, fill)

    joints = {"nose": np.array([0, -3])}
    for side, name in ((-1, "right"), (1, "left")):
        foot = np.array([side * rng.uniform(0.6, 1.8), 3.8])
        shoulder = np.array([side, -1.7])
        angle = rng.uniform(-0.7, 1.1)
        hip = np.array([side * 0.5, 0.8])
        hand = shoulder + 2.6 * np.array([side * np.cos(angle), np.sin(angle)])
        joints |= {f"{name}_shoulder": shoulder, f"{name}_wrist": hand, f"{name}_hip": hip, f"{name}_ankle": foot}
        stroke("Lower_Clothing", hip, foot, 0.55)
        stroke("Shoe", foot + np.array([0, 0.3]), foot + np.array([side * 0.6, 0.3]), 0.45)
        stroke("Arm", shoulder, hand, 0.4)
    stroke("Upper_Clothing", np.array([0, -1.3]), np.array([0, 0.2]), 1.15)
    stroke("Hair", np.array([0, -3.6]), np.array([0, -3.4]), 1.1)
    stroke("Face", np.array([0, -3.1]), np.array([0, -3.0]), 0.85)
    return picture, mask, {name: centre + unit * point for name, point in joints.items()}


def write_figures(folder: Path, count: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    for number in range(count):
        for kind, image in zip(("images", "masks"), draw_figure(rng), strict=True):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            image.save(folder / kind / f"{number}.png")


def main(family: str, work: Path) -> None:
    if not (work / "figures").exists():
        write_figures(work / "figures", 2000, seed=0)
        write_figures(work / "held-out", 100, seed=1)
    (blank := work / family).mkdir(exist_ok=True)
    (blank / "config.json").write_text(json.dumps({"model_type": family, **CONFIGS[family]}))
    settings = {"steps": STEPS[family], "save_every": 1000, "learning_rate": 3e-3, "dtype": "float32"}
    run = jaxmodels.finetune(blank, data=work / "figures", out=work / f"{family}-run", from_scratch=True, **settings)
    model = str(work / f"{family}-nano")
    cli(
        ["export", "--ckpt", run.out, "--to", "safetensors", "--dtype", "bfloat16", "--out", model],
        standalone_mode=False,
    )
    cli(["eval", "--ckpt", model, "--data", str(work / "held-out")])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

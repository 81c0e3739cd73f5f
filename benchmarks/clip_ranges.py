"""Measures what training under `--quant fake` wins back of the accuracy that int8 costs. Needs scikit-learn.

python -m benchmarks.clip_ranges [SEEDS]

Int8 costs `gemma4-nano` nothing, so its vision tower is first given an outlier channel, as large transformers have.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import jaxmodels
from jaxmodels.checkpoint.read.variables import ArraySource
from jaxmodels.checkpoint.write.save import save
from jaxmodels.layers.specs import Quant
from jaxmodels.layers.variables import named_variables
from jaxmodels.quantization.calibrate import calibrate, range_holders

OUTLIER_FACTOR = 256
CALIBRATION_ROWS = 32
HELD_OUT_ROWS = 300
"""The last pictures, which `gemma4-nano` has never been trained on."""
PROMPT = "Which digit is this? Answer with the digit alone."
SETTINGS = {"train": "vision", "steps": 200, "batch_size": 16, "learning_rate": 1e-3, "dtype": "float32"}


def digit_rows() -> list[dict]:
    digits = load_digits()
    pictures = np.rint(255 - digits.images * 255 / 16).astype(np.uint8)
    return [
        {"image": Image.fromarray(picture), "prompt": PROMPT, "answer": str(digit)}
        for picture, digit in zip(pictures, digits.target, strict=True)
    ]


def save_with_outliers(rows: list[dict], out: Path) -> None:
    """Makes each norm's first channel larger, and the weights that read it as much smaller. Then it calibrates anew."""
    runner = jaxmodels.load("gemma4-nano", dtype="float32")._runner
    block = runner.module.vision_encoder.transformer.stacked_layers.block
    for norm in (block.pre_attention_norm, block.pre_ffw_norm):
        norm.scale[:, 0] *= OUTLIER_FACTOR
    for einsum in (block.attn.q_einsum, block.attn.kv_einsum, block.mlp.gating_einsum):
        (input_axis,) = einsum.input_axes()["w"]
        later_axes = [slice(None)] * (-input_axis - 1)
        einsum.w[..., 0, *later_axes] /= OUTLIER_FACTOR

    for einsum in range_holders(runner.module, "vision").values():
        einsum.add_ranges()  # Infinite ones, which calibration replaces.
    calibrate(runner.module, [runner.prepare_media("image", row["image"]) for row in rows])
    sources = {name: ArraySource(np.asarray(each[...])) for name, each in named_variables(runner.module).items()}
    save(runner.checkpoint, sources, "safetensors", out)


def accuracy(checkpoint: Path, quant: Quant, rows: list[dict]) -> float:
    model = jaxmodels.load(checkpoint, dtype="float32", quant=quant)
    scores = jaxmodels.evaluate(model, "exact-match", data=rows, batch_size=32, max_new_tokens=2)
    return scores["metrics"]["exact_match"]["value"]


def main(work: Path, seeds: int) -> None:
    rows = digit_rows()
    training = rows[:-HELD_OUT_ROWS]
    held_out = rows[-HELD_OUT_ROWS:]
    base = work / "outliers"
    save_with_outliers(training[:CALIBRATION_ROWS], base)

    def report(name: str, checkpoints: list[Path], own_quant: Quant) -> None:
        cells = [
            ", ".join(f"{100 * accuracy(checkpoint, quant, held_out):.1f}" for checkpoint in checkpoints)
            for quant in (own_quant, "int8")
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("| training | % right as validated | % right in int8 |\n| --- | --- | --- |")
    report("none", [base], "clamp")
    recipes = {
        "clamp": {"quant": "clamp"},
        "fake": {"quant": "fake"},
        "fake, distilled": {"quant": "fake", "objective": "distill", "teacher": base},
    }
    for name, recipe in recipes.items():
        runs = [work / f"{name} {seed}" for seed in range(seeds)]
        for seed, run in enumerate(runs):
            jaxmodels.finetune(base, data=training, out=run, seed=seed, **SETTINGS, **recipe)
        report(name, runs, recipe["quant"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), int(sys.argv[1]) if len(sys.argv) > 1 else 3)

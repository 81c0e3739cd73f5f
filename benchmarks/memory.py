"""Peak resident memory of loading a checkpoint, and of generating from an image and a 30 s clip, beside its weights.

python -m benchmarks.memory FOLDER
"""

import json
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image

from benchmarks.entrants import run_process
from jaxmodels.checkpoint.read.opening import open_checkpoint


def main(folder: Path) -> None:
    checkpoint = open_checkpoint(folder)
    tensors = [checkpoint.tensors[link.name] for link in checkpoint.present if not link.unused]
    weights = sum(tensor.size * min(tensor.dtype.itemsize, 2) for tensor in tensors)
    report: dict[str, Any] = {"jax": version("jax"), "weights_gb": round(weights / 1e9, 2)}
    with tempfile.TemporaryDirectory() as scratch:
        image = Path(scratch, "image.png")
        clip = Path(scratch, "clip.wav")
        rng = np.random.default_rng(0)
        Image.fromarray(rng.integers(0, 256, (768, 768, 3), np.uint8)).save(image)
        soundfile.write(clip, rng.normal(0, 0.1, 30 * 16_000), 16_000)
        prompt = ["--prompt", "Describe both.", "--image", image, "--audio", clip, "--max-new-tokens", "16"]
        jobs = {
            "load": ["-c", "import sys, jaxmodels; jaxmodels.load(sys.argv[1])", folder],
            "generate": ["-m", "jaxmodels", "generate", "--ckpt", folder, *prompt],
        }
        for name, arguments in jobs.items():
            peak = run_process(sys.executable, *arguments, cache=scratch).peak_bytes
            report[name] = {"peak_gb": round(peak / 1e9, 2), "over_weights": round(peak / weights, 2)}
    print(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

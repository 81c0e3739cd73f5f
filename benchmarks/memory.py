"""Peak resident memory of loading a checkpoint, and of generating from an image and a 30 s clip, beside its weights.

python benchmarks/memory.py FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from jaxmodels.weights.opening import open_checkpoint


def measure(*arguments: str | Path) -> tuple[float, float]:
    """Peak gigabytes and seconds of a Python process that starts with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.monotonic(), os.environ | {"JAXMODELS_CACHE": cache}
        process = subprocess.Popen([sys.executable, *arguments], stdout=sys.stderr, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed with status {status}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, time.monotonic() - start


def main(folder: str) -> None:
    checkpoint = open_checkpoint(folder)
    tensors = [checkpoint.tensors[link.name] for link in checkpoint.present if not link.dead]
    weights = sum(tensor.size * min(tensor.dtype.itemsize, 2) for tensor in tensors) / 1e9
    report = {"jax": version("jax"), "weights_gb": round(weights, 2)}
    with tempfile.TemporaryDirectory() as scratch:
        image, clip, rng = Path(scratch, "image.png"), Path(scratch, "clip.wav"), np.random.default_rng(0)
        Image.fromarray(rng.integers(0, 256, (768, 768, 3), np.uint8)).save(image)
        soundfile.write(clip, rng.normal(0, 0.1, 30 * 16_000), 16_000)
        prompt = ["--prompt", "Describe both.", "--image", image, "--audio", clip, "--max-new-tokens", "16"]
        jobs = {
            "load": ["-c", "import sys, jaxmodels; jaxmodels.load(sys.argv[1])", folder],
            "generate": ["-m", "jaxmodels", "generate", "--ckpt", folder, *prompt],
        }
        for name, arguments in jobs.items():
            peak, seconds = measure(*arguments)
            report[name] = {
                "peak_gb": round(peak, 2),
                "over_weights": round(peak / weights, 2),
                "seconds": round(seconds),
            }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])

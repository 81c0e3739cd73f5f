"""Run in the references' environment: saves Sapiens2's logits in transformers or PEFT, or weights as MLX reads them."""

import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers
from PIL import Image

for job in json.loads(sys.argv[1]):
    if "mlx" in job:
        packing = json.loads(Path(job["mlx"], "config.json").read_text())["quantization"]
        tensors, metadata = mx.load(f"{job['mlx']}/model.safetensors", return_metadata=True)
        assert metadata["format"] == "mlx"
        modules = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
        pieces = {name: [tensors[f"{name}.{end}"] for end in ("weight", "scales", "biases")] for name in modules}
        np.savez(
            job["out"], **{f"{name}.weight": np.array(mx.dequantize(*each, **packing)) for name, each in pieces.items()}
        )
        continue
    if "adapter" in job:
        model = peft.AutoPeftModel.from_pretrained(job["adapter"], dtype=torch.float32)
    else:
        auto = transformers.Sapiens2ForSemanticSegmentation
        model, found = auto.from_pretrained(job["model"], dtype=torch.float32, output_loading_info=True)
        assert not any(found.values()), found
    inputs = transformers.AutoImageProcessor.from_pretrained(job.get("adapter") or job["model"])(
        Image.open(job["image"]), return_tensors="pt"
    )
    with torch.no_grad():
        np.savez(job["out"], logits=model.eval()(**inputs).logits[0].permute(1, 2, 0))

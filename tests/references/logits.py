"""Run in the references' environment: saves the logits of folders in transformers or PEFT."""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
from record import PROMPTS, inputs_for

for job in json.loads(sys.argv[1]):
    multimodal = (Path(job["model"]) / "processor_config.json").exists()
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model, found = auto.from_pretrained(job["model"], dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"] and not found["mismatched_keys"], found
    if "adapter" in job:
        model = peft.PeftModel.from_pretrained(model, job["adapter"])
    processor = transformers.AutoProcessor.from_pretrained(job["model"])
    if multimodal:
        processor.image_processor = transformers.AutoImageProcessor.from_pretrained(job["model"], backend="pil")
    inputs = inputs_for(processor, *PROMPTS["media" if multimodal else "text"])
    with torch.no_grad():
        np.savez(job["out"], logits=model.eval()(**inputs).logits[0])

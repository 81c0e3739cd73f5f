"""Run in the references' environment: saves the ids and logits that a folder with new tokens gives for a text.

A job with `lora` first makes its folder with PEFT, on the `base` with these `tokens` added.
"""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def make_adapter(job):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["base"])
    tokenizer.add_tokens(job["tokens"])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["base"], dtype=torch.float32)
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **job["lora"]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    model.save_pretrained(job["folder"])
    tokenizer.save_pretrained(job["folder"])


def load(folder):
    if Path(folder, "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    is_multimodal = Path(folder, "processor_config.json").exists()
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model, found = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    return model


for job in json.loads(sys.argv[1]):
    if "lora" in job:
        make_adapter(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"])
    ids = tokenizer(job["text"], add_special_tokens=False).input_ids
    with torch.no_grad():
        logits = load(job["folder"]).eval()(input_ids=torch.tensor([ids])).logits[0]
    np.savez(job["out"], ids=ids, logits=logits, text=tokenizer.decode(ids, skip_special_tokens=True))

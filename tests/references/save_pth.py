"""Run in the references' environment: saves safetensors weights as UniTok's training script does."""

import collections
import json
import sys

import torch
from safetensors.torch import load_file

job = json.loads(sys.argv[1])
trainer = {"unitok": collections.OrderedDict(load_file(job["weights"]))}
torch.save({"args": collections.OrderedDict(dtype=torch.bfloat16), "epoch": 1, "trainer": trainer}, job["out"])

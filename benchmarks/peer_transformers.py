"""Each job in transformers on PyTorch, on the same weights: SDPA attention, inference mode and every core."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors import safe_open

from benchmarks.worker import LORA_RANK, PROMPT_TOKENS, Job, Timings, serve, timed, timed_reply, token_ids

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _tower_alone(folder: str, config: Any, prefix: str) -> Any:
    """The whole model would not fit in float32."""
    model = transformers.AutoModel.from_config(config, dtype=torch.float32)
    weights = {}
    for shard in Path(folder).glob("*.safetensors"):
        with safe_open(shard, "pt") as file:
            names = [name for name in file.offset_keys() if name.startswith(prefix)]
            weights |= {name.removeprefix(prefix): file.get_tensor(name) for name in names}
    model.load_state_dict(weights)
    return model


def _tower_and_inputs(job: Job) -> tuple[Any, tuple[torch.Tensor, ...]]:
    folder = job["folder"]
    size = job["size"]
    config = transformers.AutoConfig.from_pretrained(folder)
    if job["kind"] == "audio":
        # Gemma 3n's mask marks the padding, and Gemma 4's the clip.
        mask = torch.full((1, 100 * size), config.model_type == "gemma4")
        return _tower_alone(folder, config.audio_config, "model.audio_tower."), (torch.randn(*mask.shape, 128), mask)
    pixels = torch.rand(1, 3, *size)
    if config.model_type == "sapiens2":
        return transformers.AutoModel.from_pretrained(folder, dtype=torch.float32), (pixels,)
    if config.model_type.startswith("qwen"):
        grid = torch.tensor([[1, size[0] // 16, size[1] // 16]])
        return _tower_alone(folder, config.vision_config, "model.visual."), (torch.rand(grid.prod(), 1536), grid)
    model = _tower_alone(folder, config.vision_config, "model.vision_tower.")
    if config.model_type == "gemma3n":
        return model, (pixels,)
    prepared = transformers.Gemma4ImageProcessor()(pixels, do_rescale=False, return_tensors="pt")
    return model, (prepared.pixel_values, prepared.image_position_ids)


def tower(job: Job) -> Timings:
    model, inputs = _tower_and_inputs(job)
    model = model.eval().to(DEVICE)
    inputs = tuple(each.to(DEVICE) for each in inputs)
    with torch.inference_mode():
        return {"tower": timed(lambda: model(*inputs).last_hidden_state.cpu(), job)}


def _language_model(job: Job) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(job["folder"], dtype=job["dtype"]).to(DEVICE)


@torch.inference_mode()
def reply(job: Job) -> Timings:
    model = _language_model(job)
    ids = torch.tensor([token_ids(PROMPT_TOKENS)], device=DEVICE)

    def generate(tick: Callable[[], None]) -> None:
        # A streamer is first handed the prompt.
        streamer = SimpleNamespace(put=lambda tokens: tokens.numel() == 1 and tick(), end=lambda: None)
        model.generate(ids, max_new_tokens=1 + job["new_tokens"], do_sample=False, eos_token_id=None, streamer=streamer)

    return timed_reply(generate, job)


def lora(job: Job) -> Timings:
    import peft

    base = _language_model(job)
    # The projections that jaxmodels adapts by default, which are the decoder's.
    linears = (name for name, module in base.named_modules() if isinstance(module, torch.nn.Linear))
    targets = [name for name in linears if not re.search(r"lm_head|vision|audio", name)]
    model = peft.get_peft_model(base, peft.LoraConfig(r=LORA_RANK, target_modules=targets)).train()
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, 2e-4, fused=True)
    ids = torch.tensor([token_ids(job["tokens"])], device=DEVICE)
    labels = ids.clone()
    labels[:, : -round(job["scored"] * job["tokens"])] = -100

    def step() -> float:
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return {"step": timed(step, job)}


if __name__ == "__main__":
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    serve({work.__name__: work for work in (tower, reply, lora)}, "transformers", "torch", "peft")

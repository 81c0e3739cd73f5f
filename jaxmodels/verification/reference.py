"""Runs a checkpoint in transformers, and saves what each part and layer gives.

It is run as a script, so it needs neither JAX nor the rest of this package: python reference.py JOB
"""

import json
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

_ROWS_KEPT = 12
_TEXT_TOKENS = 600
# transformers' modules for each part. Others stay unloaded, since a whole model in float32 may not fit in memory.
_MODULES = {
    "decoder": ("model.language_model", "lm_head"),
    "vision": ("model.vision_tower", "model.embed_vision", "model.visual"),
    "audio": ("model.audio_tower", "model.embed_audio"),
}
_HEAD_OUTPUTS = ("logits", "heatmaps", "normals", "pointmaps", "foregrounds", "alphas")
_LAYER = re.compile(r"(.*\.)?(layers?|conformer|blocks|blocks\.\d+)\.\d+")


def _load(job: dict[str, Any], part: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(job["folder"])
    if config.model_type == "sapiens2":
        kind = getattr(transformers, job["head_class"] if "head" in job["parts"] else "Sapiens2Model")
    elif hasattr(config, "text_config"):
        kind = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    else:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # Gemma 3n's decoder embeds the towers' ids with their embedders.
    kept = {*_MODULES[part], *(f"model.embed_{each}" for each in job["held"] if part == "decoder")}
    build = kind.__init__

    def build_part(model: Any, *arguments: Any, **keywords: Any) -> None:
        build(model, *arguments, **keywords)
        present = dict(model.named_modules())
        for name in (name for names in _MODULES.values() for name in names if name in present.keys() - kept):
            model.set_submodule(name, torch.nn.Module())
        model.all_tied_weights_keys = model.all_tied_weights_keys if part == "decoder" else {}

    with mock.patch.object(kind, "__init__", build_part):
        model, found = kind.from_pretrained(
            job["folder"], dtype=job["dtype"], output_loading_info=True, use_kernels=False
        )
    if missing := sorted(found["missing_keys"]):
        sys.exit(f"transformers finds no {missing[0]} in {job['folder']}, so it would make one up.")
    return model.eval()


def _decoder(model: Any, job: dict[str, Any], saved: dict[str, Any]) -> tuple[Any, Any]:
    text = model.config.get_text_config()
    ids = list(range(3, min(text.vocab_size, 200)))
    if job["text"]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(job["folder"])
        ids = tokenizer.encode(job["text"], add_special_tokens=False)
        turn = {"role": "user", "content": job["text"]}
        if job["chat"]:
            ids = tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_dict=False)
        saved["prompt"] = ids
    saved["decoder/ids"] = ids = ids[: min(_TEXT_TOKENS, text.max_position_embeddings)]
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits, slice(None)


def _vision(model: Any, job: dict[str, Any], saved: dict[str, Any]) -> tuple[Any, Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(job["processor"])
    inputs = processor(Image.open(job["image"]), return_tensors="pt").to(model.dtype)
    rows = slice(None)
    if model.config.model_type == "sapiens2":
        backbone = model.model if "head" in job["parts"] else model
        backbone.register_forward_hook(lambda _, __, output: saved.update(tokens=output.last_hidden_state))
        output = model(**inputs)
        if maps := [output[name] for name in _HEAD_OUTPUTS if name in output]:
            scales = [output.scales[..., None, None].expand_as(maps[0][:, :1])] if "scales" in output else []
            _keep(saved, "head/output", torch.cat(maps + scales, 1).permute(0, 2, 3, 1))
        return saved.pop("tokens"), rows
    if model.config.model_type == "gemma3n":
        # timm counts resolutions but then picks stages, which differ where a stage has no stride, as in gemma3n-nano.
        tower = model.model.vision_tower.timm_model
        tower.msfa_indices = [each + len(tower.blocks) + 1 - len(tower.feature_info) for each in tower.msfa_indices]
    inputs.pop("num_soft_tokens_per_image", None)
    if "image_position_ids" in inputs:
        # jaxmodels orders Gemma 4's patches by the square that they are pooled into.
        x, y = inputs.image_position_ids[0].T.numpy()
        side = model.config.vision_config.pooling_kernel_size
        order = np.lexsort((x, y, x // side, y // side))
        rows = order[x[order] >= 0]
    return model.model.get_image_features(**inputs, return_dict=True).pooler_output[0], rows


def _audio(model: Any, job: dict[str, Any], saved: dict[str, Any]) -> tuple[Any, Any]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(job["processor"])
    inputs = extractor([np.load(job["audio"])], return_tensors="pt").to(model.dtype)
    valid = inputs.input_features_mask.bool()
    mask = ~valid if model.config.model_type == "gemma3n" else valid
    features = model.model.get_audio_features(inputs.input_features, mask, return_dict=True).pooler_output[0]
    return features[:-1], slice(int(valid.sum()) // 4)  # The last token may be padding.


def _keep(saved: dict[str, Any], name: str, values: Any, rows: Any = slice(None)) -> None:
    """Keeps a few evenly spaced tokens, with their numbers."""
    tokens = values.reshape(-1, values.shape[-1])[rows]
    saved[f"{name}/rows"] = numbers = np.unique(np.linspace(0, len(tokens) - 1, _ROWS_KEPT).astype(int))
    saved[name] = tokens[numbers].float().numpy()


@torch.no_grad()
def _trace(job: dict[str, Any], part: str, saved: dict[str, Any]) -> None:
    model = _load(job, part)
    outputs = {}
    for name, module in model.named_modules():
        if _LAYER.fullmatch(name) and not isinstance(module, torch.nn.Sequential) and "scale_head" not in name:
            module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
    output, rows = {"decoder": _decoder, "vision": _vision, "audio": _audio}[part](model, job, saved)
    saved[f"{part}/layers"] = list(outputs)
    for name, each in outputs.items():
        values = each[0] if isinstance(each, tuple) else each
        _keep(saved, f"{part}/{name}", values.permute(0, 2, 3, 1) if "timm_model" in name else values, rows)
    _keep(saved, f"{part}/output", output)


def _allow_stages_that_end_in_attention() -> None:
    """Patches timm, which cannot tell the width of such a stage of gemma3n-nano. This touches no arithmetic."""
    timm_blocks = import_module("timm.models._efficientnet_blocks")
    timm_blocks.MobileAttention.feature_info = lambda block, _: {"module": "", "num_chs": block.norm.weight.numel()}


def main(job: dict[str, Any]) -> None:
    transformers.logging.set_verbosity_error()
    _allow_stages_that_end_in_attention()
    saved: dict[str, Any] = {"version": transformers.__version__}
    for part in (part for part in job["parts"] if part != "head"):
        _trace(job, part, saved)
    with Path(job["out"]).open("wb") as file:
        np.savez_compressed(file, **saved)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

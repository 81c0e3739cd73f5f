"""Runs a checkpoint in transformers, and saves what each part and layer gives.

It is run as a script, so it needs neither JAX nor the rest of this package: python reference.py REQUEST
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


def _load(request: dict[str, Any], part: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(request["folder"])
    if config.model_type == "sapiens2":
        model_class = getattr(transformers, request["head_class"] if "head" in request["parts"] else "Sapiens2Model")
    elif hasattr(config, "text_config"):
        model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    else:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # Gemma 3n's decoder embeds the towers' ids with their embedders.
    kept = set(_MODULES[part])
    if part == "decoder":
        kept |= {f"model.embed_{stored_part}" for stored_part in request["held"]}
    unwanted = [name for names in _MODULES.values() for name in names if name not in kept]
    build = model_class.__init__

    def build_part(model: Any, *arguments: Any, **keywords: Any) -> None:
        build(model, *arguments, **keywords)
        present = dict(model.named_modules())
        for name in unwanted:
            if name in present:
                model.set_submodule(name, torch.nn.Module())
        if part != "decoder":
            model.all_tied_weights_keys = {}

    with mock.patch.object(model_class, "__init__", build_part):
        model, loading_info = model_class.from_pretrained(
            request["folder"], dtype=request["dtype"], output_loading_info=True, use_kernels=False
        )
    if missing := sorted(loading_info["missing_keys"]):
        sys.exit(f"transformers finds no {missing[0]} in {request['folder']}, so it would make one up.")
    return model.eval()


def _decoder(model: Any, request: dict[str, Any], saved: dict[str, Any]) -> tuple[Any, Any]:
    text = model.config.get_text_config()
    ids = list(range(3, min(text.vocab_size, 200)))
    if request["text"]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(request["folder"])
        ids = tokenizer.encode(request["text"], add_special_tokens=False)
        turn = {"role": "user", "content": request["text"]}
        if request["chat"]:
            ids = tokenizer.apply_chat_template([turn], add_generation_prompt=True, return_dict=False)
        saved["prompt"] = ids
    ids = ids[: min(_TEXT_TOKENS, text.max_position_embeddings)]
    saved["decoder/ids"] = ids
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits, slice(None)


def _vision(model: Any, request: dict[str, Any], saved: dict[str, Any]) -> tuple[Any, Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(request["processor"])
    inputs = processor(Image.open(request["image"]), return_tensors="pt").to(model.dtype)
    rows = slice(None)
    if model.config.model_type == "sapiens2":
        backbone = model.model if "head" in request["parts"] else model
        backbone.register_forward_hook(lambda _, __, output: saved.update(tokens=output.last_hidden_state))
        output = model(**inputs)
        if maps := [output[name] for name in _HEAD_OUTPUTS if name in output]:
            scales = [output.scales[..., None, None].expand_as(maps[0][:, :1])] if "scales" in output else []
            _keep(saved, "head/output", torch.cat(maps + scales, 1).permute(0, 2, 3, 1))
        return saved.pop("tokens"), rows
    if model.config.model_type == "gemma3n":
        # timm counts resolutions but then picks stages, which differ where a stage has no stride, as in gemma3n-nano.
        tower = model.model.vision_tower.timm_model
        shift = len(tower.blocks) + 1 - len(tower.feature_info)
        tower.msfa_indices = [index + shift for index in tower.msfa_indices]
    inputs.pop("num_soft_tokens_per_image", None)
    if "image_position_ids" in inputs:
        # jaxmodels orders Gemma 4's patches by the square that they are pooled into.
        x, y = inputs.image_position_ids[0].T.numpy()
        side = model.config.vision_config.pooling_kernel_size
        order = np.lexsort((x, y, x // side, y // side))
        rows = order[x[order] >= 0]
    return model.model.get_image_features(**inputs, return_dict=True).pooler_output[0], rows


def _audio(model: Any, request: dict[str, Any], saved: dict[str, Any]) -> tuple[Any, Any]:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(request["processor"])
    inputs = extractor([np.load(request["audio"])], return_tensors="pt").to(model.dtype)
    valid = inputs.input_features_mask.bool()
    mask = ~valid if model.config.model_type == "gemma3n" else valid
    features = model.model.get_audio_features(inputs.input_features, mask, return_dict=True).pooler_output[0]
    return features[:-1], slice(int(valid.sum()) // 4)  # The last token may be padding.


def _keep(saved: dict[str, Any], name: str, values: Any, rows: Any = slice(None)) -> None:
    """Keeps a few evenly spaced tokens, with their numbers."""
    tokens = values.reshape(-1, values.shape[-1])[rows]
    numbers = np.unique(np.linspace(0, len(tokens) - 1, _ROWS_KEPT).astype(int))
    saved[f"{name}/rows"] = numbers
    saved[name] = tokens[numbers].float().numpy()


@torch.no_grad()
def _trace(request: dict[str, Any], part: str, saved: dict[str, Any]) -> None:
    model = _load(request, part)
    outputs = {}
    for name, module in model.named_modules():
        if _LAYER.fullmatch(name) and not isinstance(module, torch.nn.Sequential) and "scale_head" not in name:
            module.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
    run_part = {"decoder": _decoder, "vision": _vision, "audio": _audio}[part]
    output, rows = run_part(model, request, saved)
    saved[f"{part}/layers"] = list(outputs)
    for name, layer_output in outputs.items():
        values = layer_output[0] if isinstance(layer_output, tuple) else layer_output
        _keep(saved, f"{part}/{name}", values.permute(0, 2, 3, 1) if "timm_model" in name else values, rows)
    _keep(saved, f"{part}/output", output)


def _allow_stages_that_end_in_attention() -> None:
    """Patches timm, which cannot tell the width of such a stage of gemma3n-nano. This touches no arithmetic."""
    timm_blocks = import_module("timm.models._efficientnet_blocks")
    timm_blocks.MobileAttention.feature_info = lambda block, _: {"module": "", "num_chs": block.norm.weight.numel()}


def main(request: dict[str, Any]) -> None:
    transformers.logging.set_verbosity_error()
    _allow_stages_that_end_in_attention()
    saved: dict[str, Any] = {"version": transformers.__version__}
    for part in request["parts"]:
        if part != "head":  # It runs with the vision part.
            _trace(request, part, saved)
    with Path(request["out"]).open("wb") as file:
        np.savez_compressed(file, **saved)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

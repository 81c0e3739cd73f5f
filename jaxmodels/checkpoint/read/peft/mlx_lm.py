"""Presents a LoRA adapter from mlx-lm as one from PEFT."""

import re
from collections.abc import Mapping

from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.settings import Settings

_FUSE = "Merge it into its base with `mlx_lm.fuse`, and give the result."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[ab])")


def is_from_mlx_lm(config: Settings) -> bool:
    return "peft_type" not in config and "lora_parameters" in config


def peft_config(config: Settings) -> Settings:
    kind = config.text("fine_tune_type", "lora")
    if kind != "lora" or config.flag("use_dora", False):
        raise InputError(
            f"{config.source}: this is a {kind.replace('lora', 'dora')} fine-tune, and no plain LoRA. {_FUSE}"
        )
    lora = config.section("lora_parameters")
    values = {
        "peft_type": "LORA",
        "base_model_name_or_path": config.text("model", ""),
        "r": lora.integer("rank"),
        "lora_alpha": lora.number("scale") * lora.integer("rank"),
    }
    return Settings(values, config.source)


def peft_tensors(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """mlx-lm multiplies from the other side, so each factor is the transpose of PEFT's."""
    factors = {}
    for name, tensor in tensors.items():
        factor = _FACTOR.fullmatch(name)
        # Its adapter on an embedding matrix also changes a tied head, which PEFT's does not.
        if not factor or len(tensor.shape) != 2 or "embed_tokens" in name:
            raise InputError(f"{tensor.file} holds {name}, which is no LoRA factor of a plain projection. {_FUSE}")
        module = factor["module"].removeprefix("language_model.")
        factors[f"{module}.lora_{factor['side'].upper()}.weight"] = _transposed(tensor)
    return factors


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.shape[::-1], tensor.dtype, tensor.file, lambda start, stop: tensor.read().T[start:stop])

"""A fine-tuned model for transformers: merged, or as a PEFT adapter."""

import math
from pathlib import Path

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.files import written_whole
from jaxmodels.formats import safetensors
from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.layers.specs import ADAPTER
from jaxmodels.progress import log
from jaxmodels.weights.adapters import plain_weights
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.for_transformers import peft_base, peft_task
from jaxmodels.weights.input_files import json_files, processor_files, tokenizer_files, write_files
from jaxmodels.weights.load import plan_module, quantizable_weights
from jaxmodels.weights.save import require_new_folder, save, table_for
from jaxmodels.weights.variables import FLOAT32, Source


def merged_variables(checkpoint: Checkpoint) -> dict[str, Source]:
    """Float weights, with any adapters folded in."""
    module, sources = plan_module(checkpoint, checkpoint.parts, int8=False)
    axes = {path: owner.input_axes()[name] for path, owner, name in quantizable_weights(module)}
    return plain_weights(sources, axes, BFLOAT16)


def known_to_transformers(checkpoint: Checkpoint) -> set[str]:
    return {link.variable for link in table_for(checkpoint, "safetensors")}


def export_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None) -> int:
    written = save_merged(checkpoint, out, dtype)
    _warn_of_limits(checkpoint)
    return written


def save_merged(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None) -> int:
    """Float32 unless told otherwise, because bfloat16 would round away much of what a short run has changed."""
    dtype = dtype or (FLOAT32 if checkpoint.run else None)
    sources = merged_variables(checkpoint)
    if sources.keys() - known_to_transformers(checkpoint):
        log.warning("transformers will ignore this model's clip ranges. They are written, and jaxmodels reads them.")
    return len(save(checkpoint, sources | checkpoint.dead_variables(), "safetensors", out, dtype))


def export_peft(checkpoint: Checkpoint, out: Path) -> int:
    require_new_folder(out)
    sources, tensors, targets = checkpoint.variables(checkpoint.parts), {}, []
    family = checkpoint.family
    if not family.in_transformers:
        raise InputError(f"transformers has no {family.name} model for PEFT to adapt. Use --to safetensors.")
    for link in (family.peft_table or family.schemes["safetensors"].table)(checkpoint.whole_config):
        module, _, leaf = link.variable.rpartition(".")
        if leaf not in ("w", "kernel") or f"{module}.{ADAPTER[0]}" not in sources:
            continue
        if len(link.index) < link.stacks:
            raise InputError(f"PEFT cannot hold the adapters on {module}. Use --to safetensors.")
        if math.prod(link.stored_shape[2:]) > 1 or link.within:
            raise InputError(f"PEFT has no module for the adapter on {module}. Use --to safetensors.")
        layer, piece = link.index[: link.stacks], link.index[link.stacks :]
        down, up, gain = (sources[f"{module}.{name}"].read(FLOAT32)[(*layer, ...)] for name in ADAPTER)  # type: ignore[arg-type]
        rank, spatial = down.shape[-1], link.stored_shape[2:]
        targets.append(link.name.removesuffix(".weight"))
        # Fused projections share the first factor, of which each gets a copy.
        factors = {"A": down.reshape(-1, rank).T, "B": np.moveaxis(up, 0, len(piece))[piece].reshape(rank, -1).T}
        for letter, factor in factors.items():
            name = f"base_model.model.{targets[-1]}.lora_{letter}.weight"
            tensors[name] = np.ascontiguousarray(factor).reshape(*factor.shape, *spatial)
    if not tensors:
        raise InputError(f"{checkpoint.name} has no LoRA adapters. Use --to safetensors, or train with --lora-rank.")
    if checkpoint.run.section("settings").values.get("classes"):
        raise InputError(f"{checkpoint.name} has new classes, which an adapter cannot hold. Use --to safetensors.")
    if checkpoint.run.flag("calibrated", False) or checkpoint.is_int8:
        log.warning("An adapter holds no clip ranges or int8 weights, so PEFT will run this one without them.")
    config = {
        "peft_type": "LORA",
        **peft_task(checkpoint),
        **peft_base(checkpoint),
        "r": rank,
        "lora_alpha": round(float(gain) * rank, 4),
        "target_modules": targets,
    }
    _warn_of_limits(checkpoint)
    files = _adapters_tokenizer(checkpoint) | processor_files(checkpoint) | json_files({"adapter_config.json": config})
    with written_whole(out) as scratch:
        scratch.mkdir()
        safetensors.write_file(scratch / "adapter_model.safetensors", tensors)
        write_files(scratch, files)
    return len(tensors)


def _adapters_tokenizer(checkpoint: Checkpoint) -> dict[str, bytes]:
    if not checkpoint.family.generates:
        return {}
    files = tokenizer_files(checkpoint)
    if checkpoint.tokenizer_file and checkpoint.tokenizer.has(checkpoint.whole_config.decoder.vocabulary):
        log.warning(
            "The tokenizer has more tokens than the model, to which PEFT would add random embeddings. "
            'So it is in a folder of its own: load it with subfolder="tokenizer".'
        )
        return {f"tokenizer/{name}": content for name, content in files.items()}
    return files


def _warn_of_limits(checkpoint: Checkpoint) -> None:
    if limit := checkpoint.family.transformers_limit(checkpoint.processor(checkpoint.parts)):
        log.warning(limit)

"""Exports a checkpoint's LoRA adapters for PEFT."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import module_and_sources
from jaxmodels.checkpoint.read.opening import BASE_PREFIX, open_base
from jaxmodels.checkpoint.read.peft.contents import EMBEDDING, HEAD, PREFIX, Adapter, Whole
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.checkpoint.sidecars import PEFT_FILE
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.checkpoint.write.export import warn_of_limits, why_transformers_cannot_open
from jaxmodels.checkpoint.write.save import require_new_folder, stored_tensors
from jaxmodels.checkpoint.write.sidecars import (
    generation_settings,
    json_files,
    processor_files,
    tokenizer_files,
    write_files,
)
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import atomic_write
from jaxmodels.formats import PEFT_WEIGHTS, safetensors
from jaxmodels.layers.specs import LORA_A, LORA_MASK, LORA_NAMES, Quant
from jaxmodels.layers.variables import named
from jaxmodels.models.tables.links import Link
from jaxmodels.progress import log
from jaxmodels.remote import is_url


def export_peft(checkpoint: Checkpoint, out: Path, dtype: np.dtype | None = None, quant: Quant | None = None) -> int:
    require_new_folder(out)
    if dtype is not None and dtype != FLOAT32:
        log.warning("An adapter is small, and is written in float32 whatever --dtype says.")
    if not checkpoint.family.in_transformers:
        raise InputError(f"transformers has no {checkpoint.family.name} model for PEFT to adapt. Use --to safetensors.")
    sources = checkpoint.variables(checkpoint.parts)
    links = checkpoint.family.module_table(checkpoint.full_config)
    adapters = {link.name.removesuffix(".weight"): each for link in links if (each := _factors_of(link, sources))}
    adapters |= _untrained_factors(checkpoint.adapter) if checkpoint.adapter else {}
    if not adapters:
        raise InputError(f"{checkpoint.name} has no LoRA adapters. Use --to safetensors, or train with --lora-rank.")
    history = _history(checkpoint)
    saved = _saved_modules(checkpoint, history)
    if any(each.run.flag("calibrated", False) for each in history) or checkpoint.quantized_type:
        log.warning("An adapter holds no clip ranges or quantised weights, so PEFT will run this one without them.")
    if checkpoint.choose_quant(quant) == "int4" and not checkpoint.quantized_type:
        raise InputError(
            f"{checkpoint.name} was trained on its base's weights rounded to four bits, and PEFT would apply it to the "
            "unrounded ones, with other results. Use --to safetensors, or add --quant clamp to accept that."
        )
    config = {"peft_type": "LORA", **_task_keys(checkpoint), **_base_keys(history[-1]), **_size_keys(adapters)}
    tensors = {f"{name}.lora_A.weight": each.a for name, each in adapters.items()}
    tensors |= {f"{name}.lora_B.weight": each.b for name, each in adapters.items()}
    if checkpoint.adapter and saved:
        config["modules_to_save"] = sorted({each.module for each in saved if each.module})
        config["ensure_weight_tying"] = checkpoint.adapter.config.keeps_head_tied
        whole_links = [each.link for each in saved]
        if config["ensure_weight_tying"] and any(link.variable == EMBEDDING for link in whole_links):
            # PEFT asks for both ends of a tied table.
            whole_links += [link.replace(variable=EMBEDDING) for link in links if link.variable == HEAD and link.unused]
        wholes = stored_tensors(whole_links, sources, FLOAT32, lambda size: None)
        tensors |= {name: each.read() for name, each in wholes.items()}
    warn_of_limits(checkpoint)
    files = _adapters_tokenizer(checkpoint) | processor_files(checkpoint) | json_files({PEFT_FILE: config})
    if checkpoint.default_thinking is not None:
        files |= json_files({"generation_config.json": generation_settings(checkpoint)})
    with atomic_write(out) as scratch:
        scratch.mkdir()
        safetensors.write_file(scratch / PEFT_WEIGHTS[0], {PREFIX + name: each for name, each in tensors.items()})
        write_files(scratch, files)
    return len(tensors)


class _Factors(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    alpha: float


def _factors_of(link: Link, sources: Mapping[str, VariableSource]) -> _Factors | None:
    """Returns the adapter of one of transformers' modules, which may be one layer or one fused half of an `Einsum`."""
    module, _, leaf = link.variable.rpartition(".")
    if leaf not in ("w", "kernel") or f"{module}.{LORA_A}" not in sources:
        return None
    if len(link.index) < link.stacks:
        raise InputError(f"PEFT cannot hold the adapters on {module}. Use --to safetensors.")
    if math.prod(link.stored_shape[2:]) > 1 or link.within:
        raise InputError(f"PEFT has no module for the adapter on {module}. Use --to safetensors.")
    layer = link.index[: link.stacks]
    half = link.index[link.stacks :]

    def read(name: str) -> np.ndarray:
        return sources[f"{module}.{name}"].read(FLOAT32)[layer]

    down, up, gain = map(read, LORA_NAMES)
    of_half: Any = (slice(None), *half)
    used = read(LORA_MASK)[of_half].ravel() > 0 if f"{module}.{LORA_MASK}" in sources else np.ones(len(up), bool)
    if not (rank := int(used.sum())):
        return None
    # Without a mask, fused projections share the first factor, of which each gets a copy.
    matrices = down[..., used].reshape(-1, rank).T, up[of_half][used].reshape(rank, -1).T
    a, b = (np.ascontiguousarray(each).reshape(*each.shape, *link.stored_shape[2:]) for each in matrices)
    return _Factors(a, b, float(gain) * rank)


def _untrained_factors(adapter: Adapter) -> dict[str, _Factors]:
    """Returns the factors that were merged into their weights on loading, which go out as they came in."""
    merged = (each for each in adapter.factors if not (each.on_projection or each.of_embedding))
    return {
        each.link.name.removesuffix(".weight"): _Factors(each.a.read(), each.b.read(), each.gain * each.rank)
        for each in merged
    }


def _size_keys(adapters: Mapping[str, _Factors]) -> dict[str, Any]:
    """Returns the commonest rank and alpha, and those of the modules that have others."""
    keys: dict[str, Any] = {"target_modules": [*adapters]}
    ranks: dict[str, float] = {name: len(each.a) for name, each in adapters.items()}
    alphas = {name: float(f"{each.alpha:.7g}") for name, each in adapters.items()}
    for key, pattern, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        keys[key] = statistics.mode(values.values())
        keys[pattern] = {name: value for name, value in values.items() if value != keys[key]}
    return keys


def _history(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Returns the checkpoint, and each earlier one whose adapters it went on from, back to the one that began them."""
    if checkpoint.run.flag("continues_adapters", False):
        return [checkpoint, *_history(open_base(checkpoint.run, checkpoint.settings, weights=False))]
    return [checkpoint]


def _saved_modules(checkpoint: Checkpoint, history: list[Checkpoint]) -> list[Whole]:
    """Returns the tensors of `modules_to_save`, and refuses any other change to the base, which would be lost."""
    if any(each.run.section("settings").values.get("classes") for each in history):
        raise InputError(f"{checkpoint.name} has new classes, which an adapter cannot hold. Use --to safetensors.")
    saved = list[Whole]()
    lost = list[str]()
    if adapter := checkpoint.adapter:
        saved = [each for each in adapter.wholes if each.module]
        lost = [each.link.name for each in adapter.wholes if not each.module]
        lost += [each.link.name for each in adapter.factors if each.of_embedding]
    if runs := [each for each in history if each.run]:
        weights = named(module_and_sources(checkpoint, checkpoint.parts)[0], nnx.Param)
        trained = {link.variable for run in runs for link in run.table if not link.name.startswith(BASE_PREFIX)}
        trained -= {each.link.variable for each in saved}
        lost += sorted(name for name in trained & weights.keys() if not name.endswith(LORA_NAMES))
    if lost:
        raise InputError(
            f"{checkpoint.name} also changes {first_few(lost)}, which would be lost. Use --to safetensors."
        )
    return saved


def _adapters_tokenizer(checkpoint: Checkpoint) -> dict[str, bytes]:
    if not checkpoint.family.generates:
        return {}
    files = tokenizer_files(checkpoint)
    if checkpoint.tokenizer_file and checkpoint.tokenizer.has(checkpoint.decoder_config.vocab_size):
        log.warning(
            "The tokenizer has more tokens than the model, to which PEFT would add random embeddings. "
            'So it is in a folder of its own: load it with subfolder="tokenizer".'
        )
        return {f"tokenizer/{name}": content for name, content in files.items()}
    return files


def _base_keys(first: Checkpoint) -> dict[str, Any]:
    """Returns the keys of adapter_config.json from which PEFT's auto classes load the model under the adapters."""
    name = first.unadapted.origin if first.unadapted else first.run.values.get("base")
    keys: dict[str, Any] = {"base_model_name_or_path": name, "revision": None}
    if name is None:
        log.warning("%s does not say which model it adapts. Give that to PeftModel.from_pretrained.", first.name)
        return keys
    base = None if is_url(name) else first.unadapted or open_base(first.run, first.settings, weights=False)
    if why := why_transformers_cannot_open(base) if base else "is behind a URL":
        log.warning(
            "transformers cannot open the adapter's base, %s, which %s. Run `jaxmodels export --ckpt %s --config %s "
            "--to safetensors --out FOLDER`, and make that folder `base_model_name_or_path` in adapter_config.json.",
            *(name, why, name, first.settings.source),
        )
    elif base and (name in releases() or Path(name).exists()):
        keys["base_model_name_or_path"] = str(base.sidecars.folder.absolute())
    else:
        repository, _, commit = name.partition("@")
        keys = {"base_model_name_or_path": repository, "revision": commit or None}
    return keys


def _task_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the keys that choose the base's class. PEFT heeds `auto_mapping` only where there is no task."""
    if kind := checkpoint.family.peft_classes.get(checkpoint.task or checkpoint.settings.text("model_type")):
        return {"task_type": None, "auto_mapping": {"base_model_class": kind, "parent_library": "transformers"}}
    return {"task_type": "CAUSAL_LM"}

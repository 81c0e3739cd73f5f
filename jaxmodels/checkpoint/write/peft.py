"""Exports a checkpoint's LoRA adapters for PEFT."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import module_and_sources
from jaxmodels.checkpoint.read.opening import BASE_PREFIX, open_base
from jaxmodels.checkpoint.read.peft.contents import EMBEDDING, HEAD, PREFIX, TOKEN_ROWS_SUFFIX, Adapter, Whole
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.checkpoint.read.vocabulary import text_token_count
from jaxmodels.checkpoint.sidecars import PEFT_FILE
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.checkpoint.write.compatibility import warn_of_limits, why_transformers_cannot_open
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
from jaxmodels.layers.specs import LORA_A, LORA_MASK, LORA_NAMES, TOKEN_ROWS, Quant, token_row_names
from jaxmodels.layers.variables import named
from jaxmodels.models.tables.links import Link
from jaxmodels.progress import log
from jaxmodels.remote import is_url


def export_peft(checkpoint: Checkpoint, out: Path, quant: Quant | None = None) -> int:
    require_new_folder(out)
    if not checkpoint.family.in_transformers:
        raise InputError(f"transformers has no {checkpoint.family.name} model for PEFT to adapt. Use --to safetensors.")
    checkpoint.refuse_if_shipped("PEFT would leave that rounding out", "Use --to gguf, or --to safetensors.")
    sources = checkpoint.variables(checkpoint.parts)
    links = checkpoint.family.module_table(checkpoint.full_config)
    adapters = {link.name.removesuffix(".weight"): factors for link in links if (factors := factors_of(link, sources))}
    if checkpoint.adapter:
        adapters |= _untrained_factors(checkpoint.adapter)
    if not adapters:
        raise InputError(f"{checkpoint.name} has no LoRA adapters. Use --to safetensors, or train with --lora-rank.")
    history = history_of(checkpoint)
    saved = saved_modules(checkpoint, history)
    if any(model.run.flag("calibrated", False) for model in history) or checkpoint.quantized_type:
        log.warning("An adapter holds no clip ranges or quantised weights, so PEFT will run this one without them.")
    require_stored_base(checkpoint, quant, "PEFT")
    config = {"peft_type": "LORA", **_task_keys(checkpoint), **_base_keys(history[-1]), **_size_keys(adapters)}
    tensors = {f"{name}.lora_A.weight": factors.a for name, factors in adapters.items()}
    tensors |= {f"{name}.lora_B.weight": factors.b for name, factors in adapters.items()}
    if checkpoint.adapter and saved:
        config["modules_to_save"] = sorted({whole.module for whole in saved if whole.module})
        config["ensure_weight_tying"] = checkpoint.adapter.config.keeps_head_tied
        whole_links = [whole.link for whole in saved]
        if config["ensure_weight_tying"] and any(link.variable == EMBEDDING for link in whole_links):
            # PEFT asks for both ends of a tied embedding matrix.
            whole_links += [link.replace(variable=EMBEDDING) for link in links if link.variable == HEAD and link.unused]
        wholes = stored_tensors(whole_links, sources, FLOAT32, lambda size: None)
        tensors |= {name: tensor.read() for name, tensor in wholes.items()}
    if tokens := _trained_tokens(links, sources):
        _check_tokens(checkpoint, history, tokens, {*adapters, *(whole.module for whole in saved)})
        config["trainable_token_indices"] = {module: trained.ids for module, trained in tokens.items()}
        tensors |= {module + TOKEN_ROWS_SUFFIX: trained.rows for module, trained in tokens.items()}
    warn_of_limits(checkpoint)
    files = _adapters_tokenizer(checkpoint) | processor_files(checkpoint) | json_files({PEFT_FILE: config})
    if checkpoint.default_thinking is not None:
        files |= json_files({"generation_config.json": generation_settings(checkpoint)})
    with atomic_write(out) as scratch:
        scratch.mkdir()
        safetensors.write_file(scratch / PEFT_WEIGHTS[0], {PREFIX + name: array for name, array in tensors.items()})
        write_files(scratch, files)
    return len(tensors)


def require_stored_base(checkpoint: Checkpoint, quant: Quant | None, library: str) -> None:
    if checkpoint.choose_quant(quant) == "int4" and not checkpoint.quantized_type:
        raise InputError(
            f"{checkpoint.name} was trained on its base's weights rounded to four bits, and {library} would apply it "
            "to the unrounded ones, with other results. Export the merged model, or add --quant clamp to accept that."
        )


class Factors(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    alpha: float


def factors_of(link: Link, sources: Mapping[str, VariableSource]) -> Factors | None:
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

    down, up, scaling = (read(name) for name in LORA_NAMES)
    of_half: Any = (slice(None), *half)
    has_mask = f"{module}.{LORA_MASK}" in sources
    used = read(LORA_MASK)[of_half].ravel() > 0 if has_mask else np.ones(len(up), bool)
    rank = int(used.sum())
    if not rank:
        return None

    def as_stored(matrix: np.ndarray) -> np.ndarray:
        """Adds the axes of size 1 that a pointwise convolution's kernel has."""
        return np.ascontiguousarray(matrix).reshape(matrix.shape + link.stored_shape[2:])

    # Without a mask, fused projections share the first factor, of which each gets a copy.
    a = as_stored(down[..., used].reshape(-1, rank).T)
    b = as_stored(up[of_half][used].reshape(rank, -1).T)
    return Factors(a, b, float(scaling) * rank)


def _untrained_factors(adapter: Adapter) -> dict[str, Factors]:
    """Returns the factors that were merged into their weights on loading, which go out as they came in."""
    untrained = {}
    for factors in adapter.factors:
        if not (factors.on_projection or factors.of_embedding):
            module = factors.link.name.removesuffix(".weight")
            untrained[module] = Factors(factors.a.read(), factors.b.read(), factors.scaling * factors.rank)
    return untrained


class _Tokens(NamedTuple):
    ids: list[int]
    rows: np.ndarray


def _trained_tokens(links: list[Link], sources: Mapping[str, VariableSource]) -> dict[str, _Tokens]:
    """Returns the new tokens' rows in each of transformers' modules that has some."""
    tokens = {}
    for link in links:
        rows_name, ids_name = token_row_names(link.variable)
        if rows_name in sources:
            ids = sources[ids_name].read(FLOAT32).astype(int).tolist()
            rows = sources[rows_name].read(FLOAT32).reshape(len(ids), -1)
            tokens[link.name.removesuffix(".weight")] = _Tokens(ids, rows)
    return tokens


def _check_tokens(
    checkpoint: Checkpoint, history: list[Checkpoint], tokens: Mapping[str, _Tokens], changed_modules: set[str | None]
) -> None:
    if doubled := sorted(tokens.keys() & changed_modules):
        raise InputError(
            f"{checkpoint.name} has new tokens in {doubled[0]} and other changes to it, and PEFT holds only one of the "
            "two. Use --to safetensors."
        )
    vocab_size = checkpoint.decoder_config.vocab_size
    base_configs = [model.run.section("base_config") for model in history if "base_config" in model.run]
    if not base_configs:
        return
    first_model = replace(checkpoint, settings=base_configs[-1])
    if first_model.decoder_config.vocab_size == vocab_size:
        return
    if checkpoint.tokenizer.has(text_token_count(checkpoint)):
        raise InputError(
            f"The new tokens of {checkpoint.name} have moved the ids of its base's last tokens, which an adapter "
            "cannot do. Use --to safetensors."
        )
    log.warning(
        "The new tokens have grown the vocabulary. PEFT's auto classes see to that. Before PeftModel.from_pretrained, "
        "call resize_token_embeddings(%d) on the base.",
        vocab_size,
    )


def _size_keys(adapters: Mapping[str, Factors]) -> dict[str, Any]:
    """Returns the commonest rank and alpha, and those of the modules that have others."""
    keys: dict[str, Any] = {"target_modules": list(adapters)}
    ranks: dict[str, float] = {name: len(factors.a) for name, factors in adapters.items()}
    alphas = {name: float(f"{factors.alpha:.7g}") for name, factors in adapters.items()}
    for key, pattern, values in (("r", "rank_pattern", ranks), ("lora_alpha", "alpha_pattern", alphas)):
        keys[key] = statistics.mode(values.values())
        keys[pattern] = {name: value for name, value in values.items() if value != keys[key]}
    return keys


def history_of(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Returns the checkpoint, and each earlier one whose adapters it went on from, back to the one that began them."""
    if checkpoint.run.flag("continues_adapters", False):
        return [checkpoint, *history_of(open_base(checkpoint.run, checkpoint.settings, weights=False))]
    return [checkpoint]


def saved_modules(checkpoint: Checkpoint, history: list[Checkpoint]) -> list[Whole]:
    """Returns the tensors of `modules_to_save`, and refuses any other change to the base, which would be lost."""
    if any(model.run.section("settings").values.get("classes") for model in history):
        raise InputError(f"{checkpoint.name} has new classes, which an adapter cannot hold. Use --to safetensors.")
    saved: list[Whole] = []
    lost: list[str] = []
    if adapter := checkpoint.adapter:
        saved = [whole for whole in adapter.wholes if whole.module]
        lost = [whole.link.name for whole in adapter.wholes if not whole.module]
        lost += [factors.link.name for factors in adapter.factors if factors.of_embedding]
    if runs := [model for model in history if model.run]:
        module, _ = module_and_sources(checkpoint, checkpoint.parts)
        weights = named(module, nnx.Param)
        trained = {link.variable for run in runs for link in run.table if not link.name.startswith(BASE_PREFIX)}
        trained -= {whole.link.variable for whole in saved}
        lost += sorted(name for name in trained & weights.keys() if not name.endswith((*LORA_NAMES, TOKEN_ROWS)))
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
    base = None
    why: str | None = "is behind a URL"
    if not is_url(name):
        base = first.unadapted or open_base(first.run, first.settings, weights=False)
        why = why_transformers_cannot_open(base)
    if why:
        log.warning(
            "transformers cannot open the adapter's base, %s, which %s. Run `jaxmodels export --ckpt %s --config %s "
            "--to safetensors --out FOLDER`, and make that folder `base_model_name_or_path` in adapter_config.json.",
            name,
            why,
            name,
            first.settings.source,
        )
    elif base and (name in releases() or Path(name).exists()):
        keys["base_model_name_or_path"] = str(base.sidecars.folder.absolute())
        log.info("%s names the base by its folder here. Before you share it, put the base's hub id there.", PEFT_FILE)
    else:
        repository, _, commit = name.partition("@")
        keys = {"base_model_name_or_path": repository, "revision": commit or None}
    return keys


def _task_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the keys that choose the base's class. PEFT heeds `auto_mapping` only where there is no task."""
    if model_class := checkpoint.family.peft_classes.get(checkpoint.task or checkpoint.settings.text("model_type")):
        return {"task_type": None, "auto_mapping": {"base_model_class": model_class, "parent_library": "transformers"}}
    return {"task_type": "CAUSAL_LM"}

"""LoRA in a run: which projections get adapters, their first values, and their dropout.

`layers/projection/lora.py` has what an adapter computes.
"""

import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource, VariableSource
from jaxmodels.errors import InputError, first_few
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.specs import LORA_A, LORA_B, LORA_MASK, LORA_NAMES, LORA_SCALING, TOKEN_ROWS
from jaxmodels.layers.variables import named
from jaxmodels.models.tables.links import Link
from jaxmodels.progress import log
from jaxmodels.training.config.training import LoRAConfig, TrainingConfig
from jaxmodels.training.parts import part_of_variables


class Adapters(NamedTuple):
    factors: dict[str, str]
    """The name of each A and B to train, with the part of the model that it belongs to."""
    first_values: dict[str, VariableSource]
    """Those of the variables of the new adapters."""


class _Target(NamedTuple):
    einsum: Einsum
    links: list[Link]
    """Its layers and fused halves to adapt, where that is only some of them."""


def add_adapters(
    checkpoint: Checkpoint, module: nnx.Module, config: TrainingConfig, stored: Mapping[str, VariableSource]
) -> Adapters:
    """Gives each targeted projection an adapter, unless it has one among the `stored` variables."""
    part_of = part_of_variables(checkpoint, config.weights.parts)
    adapters = Adapters({}, {})
    for path, target in _targets(checkpoint, module, part_of, config.lora).items():
        if scaling := stored.get(f"{path}.{LORA_SCALING}"):
            _check_alpha(scaling, config.lora)
        else:
            adapters.first_values.update(_new_adapter(path, target, config.lora, config.seed))
        part = part_of[f"{path}.{target.einsum.weight_name}"]
        adapters.factors.update({f"{path}.{LORA_A}": part, f"{path}.{LORA_B}": part})
    return adapters


def existing_adapters(checkpoint: Checkpoint) -> tuple[list[str], int]:
    """Returns the parts of a model that have adapters, new tokens or PEFT's saved modules, and the adapters' rank."""
    factors = [link for link in checkpoint.present if link.variable.endswith(LORA_A)]
    parts = [link.part for link in factors]
    parts += [link.part for link in checkpoint.present if link.variable.endswith(TOKEN_ROWS)]
    if peft := checkpoint.adapter:
        parts += [link.part for link in checkpoint.present if link.variable in peft.saved]
        return parts, peft.config.rank
    return parts, factors[0].shape[-1]


def set_dropout(module: nnx.Module, trained: Collection[str], rate: float, key: jax.Array) -> None:
    """Turns on dropout in the adapters that are trained, each with a key of its own."""
    einsums = (einsum for path, einsum in named(module, Einsum).items() if f"{path}.{LORA_A}" in trained)
    for number, einsum in enumerate(einsums):
        einsum.set_lora_dropout(rate, jax.random.fold_in(key, number))


def _new_adapter(path: str, target: _Target, lora: LoRAConfig, seed: int) -> dict[str, VariableSource]:
    """A is uniform, as in PEFT, and B is zero, so the model starts out unchanged."""
    einsum = target.einsum
    mask = _mask(target, lora.rank) if target.links else None
    einsum.add_lora(lora.rank, () if mask is None else mask.shape)
    limit = math.prod(einsum.input_shape) ** -0.5
    rng = np.random.default_rng([seed, zlib.crc32(path.encode())])
    scaling = (lora.alpha or lora.rank) / lora.rank
    arrays = {
        LORA_A: rng.uniform(-limit, limit, einsum.lora_a.shape).astype(np.float32),
        LORA_B: np.zeros(einsum.lora_b.shape, np.float32),
        LORA_SCALING: np.full(einsum.stack_shape, scaling, np.float32),
    }
    if mask is not None:
        arrays[LORA_MASK] = mask
    return {f"{path}.{name}": ArraySource(array) for name, array in arrays.items()}


def _check_alpha(stored_scaling: VariableSource, lora: LoRAConfig) -> None:
    if lora.alpha is None:
        return
    alpha = float(stored_scaling.read(FLOAT32).max()) * lora.rank
    if not math.isclose(alpha, lora.alpha, rel_tol=1e-4):
        raise InputError(f"The adapters that are trained on have an alpha of {alpha:g}. Leave out --lora-alpha.")


def _mask(target: _Target, rank: int) -> np.ndarray:
    """Returns the mask of B that leaves out every layer and fused half but the target's."""
    stack_shape = target.einsum.stack_shape
    output_shape = target.einsum.output_shape
    stack_axes = len(stack_shape)
    fused_axes = len(target.links[0].index) - stack_axes
    other_axes = len(output_shape) - fused_axes
    mask = np.zeros((*stack_shape, rank, *output_shape[:fused_axes], *[1] * other_axes), np.float32)
    for link in target.links:
        index: Any = (*link.index[:stack_axes], slice(None), *link.index[stack_axes:])
        mask[index] = 1
    return mask


def _targets(
    checkpoint: Checkpoint, module: nnx.Module, variables: Collection[str], lora: LoRAConfig
) -> dict[str, _Target]:
    """Returns the projections to adapt, of those whose weights are among the `variables`."""
    einsums = {
        path: einsum for path, einsum in named(module, Einsum).items() if f"{path}.{einsum.weight_name}" in variables
    }
    adapted = {_owner(link) for link in checkpoint.present if link.variable.endswith(LORA_NAMES)}
    defaults = {path for path, einsum in einsums.items() if einsum.default_lora_target}
    if lora.targets:
        chosen = _named_targets(checkpoint, einsums, defaults, lora)
        _require_masks(checkpoint, sorted(path for path, links in chosen.items() if links and path in adapted))
    else:
        # A model that has adapters goes on with just those.
        chosen = {path: [] for path in (adapted & einsums.keys()) or defaults}
    if frozen := adapted - chosen.keys():
        log.warning(
            "%d of the model's adapters are outside --train or --lora-targets, and stay as they are.", len(frozen)
        )
    return {path: _Target(einsum, chosen[path]) for path, einsum in einsums.items() if path in chosen}


def _named_targets(
    checkpoint: Checkpoint, paths: Collection[str], defaults: set[str], lora: LoRAConfig
) -> dict[str, list[Link]]:
    """Reads `--lora-targets`. A projection that it names only in part gets the links of those parts."""
    peft_links = _links_by_peft_name(checkpoint, paths)
    whole: set[str] = set()
    peft_names: set[str] = set()
    for target in lora.targets:
        matched_paths = defaults if target == "all-linear" else {path for path in paths if _matches(target, path)}
        matched_peft_names = {name for name in peft_links if _matches(target, name)}
        if matched_paths:
            whole |= matched_paths
        elif matched_peft_names:
            peft_names |= matched_peft_names
        else:
            raise InputError(
                f"No projection in the trained parts matches '{target}'. Choose from {_choices(paths)}, or from "
                f"PEFT's names: all-linear, {_choices(peft_links)}."
            )
    has_unnamed_part = {_owner(link) for name, link in peft_links.items() if name not in peft_names}
    chosen: dict[str, list[Link]] = {path: [] for path in whole}
    for name in peft_names:
        link = peft_links[name]
        path = _owner(link)
        links = chosen.setdefault(path, [])
        if lora.adapts_only_named and path in has_unnamed_part and path not in whole:
            links.append(link)
    return chosen


def _require_masks(checkpoint: Checkpoint, paths: Collection[str]) -> None:
    """Fused projections share an adapter's A, so an existing adapter trains as a whole or not at all."""
    masked = {_owner(link) for link in checkpoint.present if link.variable.endswith(LORA_MASK)}
    if shared := [path for path in paths if path not in masked]:
        raise InputError(
            f"The model's adapter on {first_few(shared, 2)} also covers a projection that --lora-targets leaves out. "
            "Name that one too, or merge the adapters with `export --to safetensors`, and train that."
        )


def _links_by_peft_name(checkpoint: Checkpoint, paths: Collection[str]) -> dict[str, Link]:
    """Maps the names of transformers' modules to their links in these projections. Several may be fused into one."""
    links = checkpoint.family.module_table(checkpoint.full_config)
    weights = (link for link in links if link.variable.endswith((".w", ".kernel")) and _owner(link) in paths)
    return {link.name.removesuffix(".weight"): link for link in weights}


def _owner(link: Link) -> str:
    """Returns the path of the module that holds the link's variable."""
    return link.variable.rpartition(".")[0]


def _matches(target: str, path: str) -> bool:
    return f".{target}." in f".{path}."


def _choices(paths: Iterable[str]) -> str:
    """Lists the last word of each path. In Gemma 4's towers that is always `linear`, so the word before it counts."""
    words = {re.sub(r"(?<=_proj)\.linear$", "", path).rpartition(".")[2] for path in paths}
    return ", ".join(sorted(word for word in words if not word.isdigit()))

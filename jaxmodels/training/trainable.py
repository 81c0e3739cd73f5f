"""Which variables a run trains, and where each variable's first value comes from."""

import math
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import announce_weight_types, module_and_sources
from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource, VariableSource
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.tensor import is_float
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.specs import LORA_A, LORA_B, LORA_MASK, LORA_NAMES, LORA_SCALING
from jaxmodels.layers.stacked import StackedLayers
from jaxmodels.layers.variables import Constant, dtype_of, named, named_variables
from jaxmodels.models.tables.links import Link
from jaxmodels.progress import log
from jaxmodels.training.recipe import Recipe


class _Target(NamedTuple):
    einsum: Einsum
    links: list[Link]
    """Its layers and fused halves to adapt, where that is only some of them."""


@dataclass(frozen=True)
class TrainableModel:
    module: Any
    """An abstract module, with shapes and no values. The step fills a copy of it."""
    sources: dict[str, VariableSource]
    trained: dict[str, str]
    """The part that each trained variable belongs to."""
    dtypes: dict[str, np.dtype]

    @property
    def constants(self) -> list[str]:
        """Clip ranges and adapter gains, which are saved with the trained weights."""
        return list(named(self.module, Constant))

    def summary(self) -> str:
        variables = named_variables(self.module)
        sizes = dict.fromkeys(self.trained.values(), 0)
        for name, part in self.trained.items():
            sizes[part] += variables[name].size
        adapters = sum(name.endswith(LORA_A) for name in self.trained)
        what = f"adapters on {adapters} projections" if adapters else "weights"
        total = sum(variable.size for variable in variables.values())
        return f"{what} of {', '.join(f'{part} ({size:,})' for part, size in sizes.items())}, out of {total:,} values"


def make_trainable(checkpoint: Checkpoint, recipe: Recipe, overrides: Mapping[str, VariableSource]) -> TrainableModel:
    """Chooses the variables to train, and adds any adapters. `overrides` add to or replace the checkpoint's sources."""
    if checkpoint.quantized_type and not recipe.lora_rank:
        raise InputError(
            f"{checkpoint.name} is {checkpoint.quantized_type}, which cannot be trained. "
            "Add --lora-rank, or give the float model."
        )
    packed = bool(recipe.lora_rank)  # Only then do the weights stay as they are.
    module, sources = module_and_sources(checkpoint, checkpoint.parts, recipe.quant, overrides, keep_quantized=packed)
    announce_weight_types(checkpoint, module, recipe.quant, packed)
    parts = {link.variable: link.part for link in checkpoint.table if link.part in recipe.train}
    if recipe.lora_rank:
        trained: dict[str, str] = {}
        for path, (einsum, links) in _targets(checkpoint, module, parts, recipe).items():
            sources |= _adapter(path, einsum, links, recipe, sources)
            trained |= dict.fromkeys(
                (f"{path}.{factor}" for factor in (LORA_A, LORA_B)), parts[f"{path}.{einsum.weight_name}"]
            )
        trained |= _saved_modules(checkpoint, module, parts)
    else:
        trained = {name: parts[name] for name in named(module, nnx.Param) if name in parts}
    trained |= {link.variable: link.part for link in checkpoint.table if link.variable in checkpoint.new_variables}
    if not trained:
        raise InputError(f"The {' and '.join(recipe.train)} part has no projection to adapt. Leave out --lora-rank.")
    if recipe.lora_rank and (idle := set(recipe.train) - set(trained.values())) and not recipe.lora_targets:
        log.warning("The %s has no projection to adapt, so it stays as it is.", " and ".join(sorted(idle)))
    for path, stack in named(module, StackedLayers).items():
        stack.is_trained = any(name.startswith(f"{path}.") for name in trained)
    compute = np.dtype(recipe.dtype)
    dtypes = {
        name: FLOAT32 if name in trained else dtype_of(each, compute) for name, each in named_variables(module).items()
    }
    return TrainableModel(module, sources, trained, dtypes)


def add_adapters(checkpoint: Checkpoint, module: Any, recipe: Recipe) -> dict[str, VariableSource]:
    """Gives a module that has none the adapters of the recipe, and returns their first values."""
    parts = {link.variable for link in checkpoint.table if link.part in recipe.train}
    if not (targets := _targets(checkpoint, module, parts, recipe)):
        raise InputError(f"The {' and '.join(recipe.train)} part has no projection to adapt. Choose another.")
    return {name: each for path in targets for name, each in _adapter(path, *targets[path], recipe, {}).items()}


def _saved_modules(checkpoint: Checkpoint, module: Any, parts: Mapping[str, str]) -> dict[str, str]:
    """Returns the parts of the variables that a PEFT adapter's `modules_to_save` names, which train in full."""
    if not (adapter := checkpoint.adapter):
        return {}
    floats = {name for name, each in named(module, nnx.Param).items() if is_float(each.dtype)}
    trained = {name: parts[name] for name in sorted(adapter.saved & floats & parts.keys())}
    changed = [each.link for each in adapter.wholes] + [each.link for each in adapter.factors if not each.on_projection]
    if kept := [link.name for link in changed if link.variable not in trained]:
        log.warning("The adapter's changes to %s apply, but are not trained further.", first_few(kept))
    return trained


def _targets(checkpoint: Checkpoint, module: Any, parts: Collection[str], recipe: Recipe) -> dict[str, _Target]:
    """Returns the projections to adapt. By default a model that has adapters goes on with just those."""
    einsums = {path: each for path, each in named(module, Einsum).items() if f"{path}.{each.weight_name}" in parts}
    adapted = {link.variable.rpartition(".")[0] for link in checkpoint.present if link.variable.endswith(LORA_NAMES)}
    usual = {path for path, einsum in einsums.items() if einsum.default_lora_target}
    chosen = set() if recipe.lora_targets else adapted & einsums.keys() or usual
    peft_names = _peft_names(checkpoint, einsums)
    by_peft_name = set[str]()
    for target in recipe.lora_targets:
        if found := usual if target == "all-linear" else {path for path in einsums if _names_it(target, path)}:
            chosen |= found
        elif found := {name for name in peft_names if _names_it(target, name)}:
            by_peft_name |= found
        else:
            own, theirs = (", ".join(_last_words(names)) for names in (einsums, peft_names))
            raise InputError(
                f"No projection in the trained parts matches '{target}'. Choose from {own}, or from PEFT's names: "
                f"all-linear, {theirs}."
            )
    added = {_owner(peft_names[name]) for name in by_peft_name} - chosen
    partly = {_owner(link) for name, link in peft_names.items() if name not in by_peft_name} & added
    named_links: dict[str, list[Link]] = {}
    for link in (peft_names[name] for name in by_peft_name if recipe.adapts_only_named):
        if _owner(link) in partly:
            named_links.setdefault(_owner(link), []).append(link)
    if whole := sorted(named_links.keys() & adapted):
        _require_masks(checkpoint, whole)
    if frozen := adapted - chosen - added:
        log.warning(
            "%d of the model's adapters are outside --train or --lora-targets, and stay as they are.", len(frozen)
        )
    return {path: _Target(einsums[path], named_links.get(path, [])) for path in einsums if path in chosen | added}


def _require_masks(checkpoint: Checkpoint, paths: Collection[str]) -> None:
    """Fused projections share an adapter's first factor, so an existing adapter trains as a whole or not at all."""
    masked = {_owner(link) for link in checkpoint.present if link.variable.endswith(LORA_MASK)}
    if shared := [path for path in paths if path not in masked]:
        raise InputError(
            f"The model's adapter on {first_few(shared, 2)} also covers a projection that --lora-targets leaves out. "
            "Name that one too, or merge the adapters with `export --to safetensors`, and train that."
        )


def _peft_names(checkpoint: Checkpoint, paths: Collection[str]) -> dict[str, Link]:
    """Maps the names of transformers' modules to their links in these projections. Several may be fused into one."""
    links = checkpoint.family.module_table(checkpoint.full_config)
    weights = (link for link in links if link.variable.endswith((".w", ".kernel")) and _owner(link) in paths)
    return {link.name.removesuffix(".weight"): link for link in weights}


def _owner(link: Link) -> str:
    return link.variable.rpartition(".")[0]


def _names_it(target: str, path: str) -> bool:
    return f".{target}." in f".{path}."


def _last_words(paths: Iterable[str]) -> list[str]:
    """Gemma 4's towers wrap each projection in a module of their own, whose inner one is always `linear`."""
    words = {re.sub(r"(?<=_proj)\.linear$", "", path).rpartition(".")[2] for path in paths}
    return sorted(word for word in words if not word.isdigit())


def _adapter(
    path: str, einsum: Einsum, links: list[Link], recipe: Recipe, sources: Mapping[str, VariableSource]
) -> dict[str, VariableSource]:
    """Returns the first values of a new adapter, or nothing where the checkpoint has one."""
    if stored := sources.get(f"{path}.{LORA_SCALING}"):
        alpha = float(stored.read(FLOAT32).max()) * recipe.lora_rank if recipe.lora_alpha else 0
        if not math.isclose(alpha, recipe.lora_alpha or 0, rel_tol=1e-4):
            raise InputError(f"The adapters that are trained on have an alpha of {alpha:g}. Leave out --lora-alpha.")
        return {}
    mask = _mask(einsum, links, recipe.lora_rank) if links else None
    einsum.add_lora(recipe.lora_rank, () if mask is None else mask.shape)
    down, up, gain = (getattr(einsum, name).shape for name in LORA_NAMES)
    limit = math.prod(down[len(gain) : -1]) ** -0.5
    values = (
        np.random.default_rng([recipe.seed, zlib.crc32(path.encode())]).uniform(-limit, limit, down).astype(np.float32),
        np.zeros(up, np.float32),
        np.full(gain, (recipe.lora_alpha or recipe.lora_rank) / recipe.lora_rank, np.float32),
    )
    arrays = dict(zip(LORA_NAMES, values, strict=True)) | ({} if mask is None else {LORA_MASK: mask})
    return {f"{path}.{name}": ArraySource(each) for name, each in arrays.items()}


def _mask(einsum: Einsum, links: list[Link], rank: int) -> np.ndarray:
    """Returns the mask of the second factor that leaves out every layer and fused half but those of the links."""
    stacks = len(einsum.stack_shape)
    halves = einsum.output_shape[: len(links[0].index) - stacks]
    mask = np.zeros((*einsum.stack_shape, rank, *halves, *[1] * (len(einsum.output_shape) - len(halves))), np.float32)
    for link in links:
        index: Any = (*link.index[:stacks], slice(None), *link.index[stacks:])
        mask[index] = 1
    return mask

"""Makes one checkpoint of a base and an adapter. The adapter's variables are linked as a run's are."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.peft.contents import EMBEDDING, HEAD, Adapter, Factors, Whole, matched
from jaxmodels.checkpoint.read.peft.head import with_head_settled, with_saved_vocabulary
from jaxmodels.checkpoint.read.peft.variables import changed_variable, lora_variables
from jaxmodels.checkpoint.read.quantized import dequantized_source, stored_type
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource, stored_variables
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.layers.projection.weight_types import array_names
from jaxmodels.models.tables.links import Link, WeightTable, native
from jaxmodels.settings import Settings

OWN_PREFIX = "adapter/"

Change = TypeVar("Change", Factors, Whole)


def with_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    family = base.family
    if not family.in_transformers:
        raise InputError(f"transformers has no {family.name} model, so PEFT has no adapters for {base.name}.")
    if base.has_adapters:
        raise InputError(f"{base.name} has LoRA adapters already. Merge them with `export --to safetensors` first.")
    base.check()
    settings = with_saved_vocabulary(base.settings, base.full_config, adapter)
    named = [link for link in family.module_table(family.read_config(settings)) if link.part in base.parts]
    settings, adapter, untied = with_head_settled(settings, named, matched(adapter, named, base.name))
    # Of two copies of a tensor, the one of `modules_to_save` is the one that PEFT runs.
    latest = {each.link.name: each for each in sorted(adapter.wholes, key=lambda each: bool(each.module))}
    adapter = replace(adapter, wholes=[*latest.values()])
    _check_shapes(base, adapter, named)

    # A stored copy of a tied head would no longer be one.
    table = [link for link in base.table if not (link.unused and link.variable == HEAD)]
    if untied:
        table += [link.replace(variable=link.variable.replace(EMBEDDING, HEAD)) for link in table if _is_table(link)]
    sources: dict[str, VariableSource] = dict(stored_variables(table, base.tensors))
    wholes = _by_variable(adapter.wholes)
    merged = _by_variable(f for f in adapter.factors if not f.on_projection)
    variables: dict[str, tuple[Link, LazyTensor]] = {}
    replaced = set[str]()
    for name in dict.fromkeys([*wholes, *merged]):
        floats, arrays = _as_floats(name, sources)
        tensor = changed_variable(None if _cover(wholes[name]) else floats, wholes[name], merged[name])
        link = wholes[name][0].link if wholes[name] else merged[name][0].link
        variables[name] = native([link])[0].replace(unused=False, default=None), tensor
        replaced.update(arrays)
    for group in _by_variable(each for each in adapter.factors if each.on_projection).values():
        lora = lora_variables(group)
        variables |= {each: (Link(each, lora[each].shape, each, part=group[0].link.part), lora[each]) for each in lora}

    table = [link for link in table if link.variable not in replaced]
    tensors = {link.name: each for link in table if (each := base.tensors.get(link.name))}
    # A prefix keeps these names apart from the base's, which may be the same.
    table += [link.replace(name=OWN_PREFIX + name) for name, (link, _) in variables.items()]
    tensors |= {OWN_PREFIX + name: tensor for name, (_, tensor) in variables.items()}
    saved = frozenset(name for name, group in wholes.items() if _cover([each for each in group if each.module]))
    return replace(
        base,
        stored=replace(base.stored, tensors=tensors),
        settings=settings,
        table=table,
        run=Settings(),
        origin=f"{base.origin}+{adapter.origin}",
        adapter=replace(adapter, saved=saved),
        unadapted=base,
        finely_tuned=base.finely_tuned | {name for name in merged if merged[name]},
    )


def _check_shapes(base: Checkpoint, adapter: Adapter, named: WeightTable) -> None:
    for each in adapter.wholes:
        if not each.link.fits(each.tensor.shape):
            raise InputError(
                f"{each.tensor.file}: tensor {each.link.name} has shape {list(each.tensor.shape)}, not "
                f"{list(each.link.stored_shape)}. Check that {base.name} is the adapter's base. If it was resized for "
                "training, merge the adapter with PEFT's `merge_and_unload`, and give the result."
            )
    shapes = {link.variable: link.shape for link in base.table if not link.unused}
    saved = {each.link.variable for each in adapter.wholes}
    for link in named:
        if link.variable in {EMBEDDING, HEAD} - saved and shapes.get(link.variable, link.shape) != link.shape:
            raise InputError(
                f"{adapter.origin} changes the size of the vocabulary, but lacks {link.name}. Save it again with "
                "`save_embedding_layers=True`."
            )


def _is_table(link: Link) -> bool:
    """Tells whether the link is of the token table, or of its scales."""
    return link.variable.startswith(EMBEDDING)


def _by_variable(changes: Iterable[Change]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for each in changes:
        groups[each.link.variable].append(each)
    return groups


def _cover(wholes: list[Whole]) -> bool:
    """Tells whether these tensors are all the layers and fused halves of their variable."""
    places = {each.link.index for each in wholes}
    return bool(wholes) and len(places) == math.prod(wholes[0].link.shape[: len(wholes[0].link.index)])


def _as_floats(name: str, sources: dict[str, VariableSource]) -> tuple[VariableSource | None, list[str]]:
    """Returns the base's variable, and the names of all the arrays that it is stored as."""
    if weight_type := stored_type(name, sources):
        arrays = array_names(weight_type, name)
        return dequantized_source(weight_type, [sources[each] for each in arrays], FLOAT32), arrays
    return sources.get(name), [name]

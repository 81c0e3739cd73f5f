"""Makes one checkpoint of a base and an adapter. The adapter's variables are linked as a run's are."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.peft.contents import EMBEDDING, HEAD, Adapter, Factors, Whole, matched
from jaxmodels.checkpoint.read.peft.head import with_head_settled, with_saved_vocabulary
from jaxmodels.checkpoint.read.peft.tokens import token_variables, with_room_for_trained_tokens, without_tied_copy
from jaxmodels.checkpoint.read.peft.variables import changed_variable, lora_variables
from jaxmodels.checkpoint.read.quantized import as_floats
from jaxmodels.checkpoint.read.variables import VariableSource, stored_variables
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.models.tables.links import Link, WeightTable, native
from jaxmodels.settings import Settings

ADAPTER_PREFIX = "adapter/"

Change = TypeVar("Change", Factors, Whole)


def with_adapter(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    family = base.family
    if not family.in_transformers:
        raise InputError(f"transformers has no {family.name} model, so PEFT has no adapters for {base.name}.")
    if base.has_adapters:
        raise InputError(f"{base.name} has LoRA adapters already. Merge them with `export --to safetensors` first.")
    base.check()
    unadapted = base
    settings = with_saved_vocabulary(base.settings, base.full_config, adapter)
    if settings == base.settings:
        base = with_room_for_trained_tokens(base, adapter)
        settings = base.settings
    module_links = [link for link in family.module_table(family.read_config(settings)) if link.part in base.parts]
    adapter = matched(adapter, module_links, base.name)
    settings, adapter, is_untied = with_head_settled(settings, module_links, adapter)
    adapter = _without_copies(adapter)
    _check_shapes(base, adapter, module_links)

    # A stored copy of a tied head would no longer be one.
    table = [link for link in base.table if not (link.unused and link.variable == HEAD)]
    if is_untied:
        # These are the links of the embedding matrix and of any scales.
        embedding_links = [link for link in table if link.variable.startswith(EMBEDDING)]
        table += [link.replace(variable=link.variable.replace(EMBEDDING, HEAD)) for link in embedding_links]
    sources: dict[str, VariableSource] = dict(stored_variables(table, base.tensors))
    wholes = _by_variable(adapter.wholes)
    merged = _by_variable(factors for factors in adapter.factors if not factors.on_projection)
    variables: dict[str, tuple[Link, LazyTensor]] = {}
    replaced: set[str] = set()
    for name in dict.fromkeys([*wholes, *merged]):
        floats, arrays = as_floats(name, sources)
        tensor = changed_variable(None if _cover(wholes[name]) else floats, wholes[name], merged[name])
        link = wholes[name][0].link if wholes[name] else merged[name][0].link
        variables[name] = native([link])[0].replace(unused=False, default=None), tensor
        replaced.update(arrays)
    for group in _by_variable(factors for factors in adapter.factors if factors.on_projection).values():
        for name, tensor in lora_variables(group).items():
            variables[name] = Link(name, tensor.shape, name, part=group[0].link.part), tensor
    for tokens in without_tied_copy(adapter.tokens):
        for name, tensor in token_variables(adapter, tokens, is_untied).items():
            variables[name] = Link(name, tensor.shape, name, part=tokens.link.part), tensor

    table = [link for link in table if link.variable not in replaced]
    tensors = {link.name: base.tensors[link.name] for link in table if link.name in base.tensors}
    for name, (link, tensor) in variables.items():
        # A prefix keeps these names apart from the base's, which may be the same.
        table.append(link.replace(name=ADAPTER_PREFIX + name))
        tensors[ADAPTER_PREFIX + name] = tensor
    trained_wholes = _by_variable(whole for whole in adapter.wholes if whole.module)
    saved = frozenset(name for name, group in trained_wholes.items() if _cover(group))
    return replace(
        base,
        stored=replace(base.stored, tensors=tensors),
        settings=settings,
        table=table,
        run=Settings(),
        origin=f"{base.origin}+{adapter.origin}",
        adapter=replace(adapter, saved=saved),
        unadapted=unadapted,
        finely_tuned=base.finely_tuned | {name for name in merged if merged[name]},
    )


def _check_shapes(base: Checkpoint, adapter: Adapter, module_links: WeightTable) -> None:
    for whole in adapter.wholes:
        if not whole.link.fits(whole.tensor.shape):
            raise InputError(
                f"{whole.tensor.file}: tensor {whole.link.name} has shape {list(whole.tensor.shape)}, not "
                f"{list(whole.link.stored_shape)}. Check that {base.name} is the adapter's base. If it was resized for "
                "training, merge the adapter with PEFT's `merge_and_unload`, and give the result."
            )
    shapes = {link.variable: link.shape for link in base.table if not link.unused}
    saved = {whole.link.variable for whole in adapter.wholes}
    for link in module_links:
        if link.variable in {EMBEDDING, HEAD} - saved and shapes.get(link.variable, link.shape) != link.shape:
            raise InputError(
                f"{adapter.origin} changes the size of the vocabulary, but lacks {link.name}. Save it again with "
                "`save_embedding_layers=True`."
            )


def _without_copies(adapter: Adapter) -> Adapter:
    """Of two copies of a tensor, keeps the one of `modules_to_save`, which is the one that PEFT runs."""
    saved_modules_last = sorted(adapter.wholes, key=lambda whole: bool(whole.module))
    by_name = {whole.link.name: whole for whole in saved_modules_last}
    return replace(adapter, wholes=list(by_name.values()))


def _by_variable(changes: Iterable[Change]) -> dict[str, list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[change.link.variable].append(change)
    return groups


def _cover(wholes: list[Whole]) -> bool:
    """Tells whether these tensors are all the layers and fused halves of their variable."""
    if not wholes:
        return False
    link = wholes[0].link
    indices = {whole.link.index for whole in wholes}
    return len(indices) == math.prod(link.shape[: len(link.index)])

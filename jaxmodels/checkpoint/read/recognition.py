"""Recognises a model from its config and the headers of its tensors, without JAX."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.gguf import is_text_file, open_text_file
from jaxmodels.checkpoint.sidecars import Sidecars
from jaxmodels.checkpoint.sources.catalogue import released_configs
from jaxmodels.checkpoint.sources.locate import Location
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats import mlx, quantized_exports
from jaxmodels.formats.tensor import BFLOAT16, TensorSet, header_only
from jaxmodels.models import FAMILIES, supported_formats
from jaxmodels.models.common.family import Family
from jaxmodels.models.tables.extras import stored_extras, with_extras
from jaxmodels.models.tables.links import native
from jaxmodels.settings import Settings


def recognise(
    name: str, location: Location, sidecars: Sidecars, settings: Settings, described: bool, tower: str | None
) -> Checkpoint:
    """Finds the family and naming scheme that account best for the tensors, and the size unless it is `described`."""
    families: Iterable[Family] = FAMILIES
    if described:
        if settings.section("quantization").text("mode", "affine") != "affine":
            settings.section("quantization").refuse("mode", f'"affine". {mlx.NOT_AFFINE[:-1]}')
        family_of(settings).read_config(settings)  # A bad config is refused before the weights are downloaded.
        families = (family_of(settings),)
    only = "|".join(pattern for family in families if (pattern := family.tower_names.get(tower or "")))
    stored = _open_tensors(name, location, settings, only)
    if is_text_file(stored):
        return open_text_file(name, stored, sidecars, settings, location.origin)

    def readings(settings: Settings) -> Iterator[Checkpoint]:
        """Yields the checkpoint as each of the family's naming schemes would read it."""
        family = family_of(settings)
        for scheme in family.schemes_for(stored):
            adapted = scheme.adapt(settings if described else settings.updated(scheme.sizes))
            table = scheme.table(family.read_config(adapted))
            table = with_extras(table, stored_extras(table, stored.tensors))
            stored_format = "mlx" if scheme.format == "mlx" else stored.format
            rearranged = replace(stored, tensors=scheme.rearrange(stored.tensors), format=stored_format)
            yield Checkpoint(name, rearranged, sidecars, family, adapted, table, scheme.ignored, location.origin)

    if described:
        return _best_scheme(name, stored, settings, readings(settings))
    released = (reading for file in released_configs() for reading in readings(Settings.read(file)))
    return _matching_release(name, stored, released)


def _open_tensors(name: str, location: Location, settings: Settings, only: str) -> TensorSet:
    """Opens the tensors whose names match `only`, or all of them if none does."""
    stored = location.tensors(only)
    if stored.format == "safetensors":
        stored = quantized_exports.expanded(stored, settings.section("quantization_config"))
    if any(".lora_A." in tensor_name for tensor_name in stored.tensors):
        raise InputError(
            f"{name} holds a PEFT adapter's tensors among its own. Save the adapter with PEFT's "
            "`save_pretrained`, and give that folder."
        )
    if not only:
        return stored
    matching = {key: tensor for key, tensor in stored.tensors.items() if re.search(only, key)}
    return replace(stored, tensors=matching) if matching else stored


def _best_scheme(name: str, stored: TensorSet, settings: Settings, readings: Iterable[Checkpoint]) -> Checkpoint:
    family = family_of(settings)
    best = max(readings, key=lambda reading: len(reading.present), default=None)
    if best and best.parts:
        return best
    if best:
        best.refuse_renamed_tensors()
    elif all(scheme.format != stored.format for scheme in family.schemes.values()):
        raise InputError(f"{name} is {stored.format}, which this family is not read from. {supported_formats()}")
    raise InputError(
        f"{name} holds {first_few(stored.tensors) or 'no tensors'}, but {settings.source} describes "
        f"a {family.name} model, which has no such tensors. Give the right config with --config."
    )


def _mismatches(reading: Checkpoint) -> int:
    return len(reading.misshapen) + len(reading.unexpected) + len(reading.missing)


def _matching_release(name: str, stored: TensorSet, readings: Iterable[Checkpoint]) -> Checkpoint:
    """Returns the first reading that matches exactly, or else one that nearly does."""
    candidates = []
    unreadable = None
    for reading in readings:
        try:
            if not reading.parts:
                continue
            if not _mismatches(reading):
                return reading
            candidates.append(reading)
        except InputError as error:  # MLX's quantised weights cannot even be listed as a size that they are not.
            unreadable = unreadable or error
    if unreadable and not candidates:
        raise unreadable
    nearest = min(candidates, key=_mismatches, default=None)
    # A few wrong tensors mean a damaged copy of a released size, for which `check` has the better message.
    if nearest and len(nearest.misshapen) + len(nearest.unexpected) <= len(stored.tensors) // 20:
        return nearest
    if stored.format == "gguf" and not candidates:
        raise InputError(f"{name} holds the towers of a model that is not read from GGUF. {supported_formats()}")
    raise InputError(
        f"{name} has no config.json, and its tensors ({first_few(stored.tensors, 2)}) match no supported release "
        f"({', '.join(file.stem for file in released_configs())}). For another size, give its config with --config."
    )


def blank_model(name: str, sidecars: Sidecars, settings: Settings, origin: str) -> Checkpoint:
    """Returns the whole model that the settings describe, with no values."""
    family = family_of(settings)
    whole_table = native(family.schemes["safetensors"].table(family.read_config(settings)))
    table = [link for link in whole_table if not link.unused]
    tensors = {link.name: header_only(link.shape, BFLOAT16, settings.source) for link in table}
    return Checkpoint(name, TensorSet("blank", tensors), sidecars, family, settings, table, None, origin)


def family_of(settings: Settings) -> Family:
    families = {model_type: family for family in FAMILIES for model_type in family.model_types}
    settings.require_one_of("model_type", *families)
    return families[settings.text("model_type")]

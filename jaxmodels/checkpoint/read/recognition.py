"""Recognises a model from its config and the headers of its tensors, without JAX."""

import re
from collections.abc import Iterator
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
    only = "|".join(names for family in FAMILIES if (names := family.tower_names.get(tower or "")))
    if described:
        if settings.section("quantization").text("mode", "affine") != "affine":
            settings.section("quantization").refuse("mode", f'"affine". {mlx.NOT_AFFINE[:-1]}')
        family_of(settings).read_config(settings)
        only = family_of(settings).tower_names.get(tower or "", "")
    stored = location.tensors(only)
    if stored.format == "safetensors":
        stored = quantized_exports.expanded(stored, settings.section("quantization_config"))
    if any(".lora_A." in name for name in stored.tensors):
        raise InputError(
            f"{name} holds a PEFT adapter's tensors among its own. Save the adapter with PEFT's "
            "`save_pretrained`, and give that folder."
        )
    if only and (wanted := {name: each for name, each in stored.tensors.items() if re.search(only, name)}):
        stored = replace(stored, tensors=wanted)
    if is_text_file(stored):
        return open_text_file(name, stored, sidecars, settings, location.origin)

    def readings(settings: Settings) -> Iterator[Checkpoint]:
        family = family_of(settings)
        for scheme in family.schemes_for(stored):
            adapted = scheme.adapt(settings if described else settings.updated(scheme.sizes))
            table = scheme.table(family.read_config(adapted))
            table = with_extras(table, stored_extras(table, stored.tensors))
            found = replace(stored, tensors=scheme.rearrange(stored.tensors))
            found = replace(found, format="mlx") if scheme.format == "mlx" else found
            yield Checkpoint(name, found, sidecars, family, adapted, table, scheme.ignored, location.origin)

    if described:
        best = max(readings(settings), key=lambda reading: len(reading.present), default=None)
        formats = dict.fromkeys(scheme.format for scheme in family_of(settings).schemes.values())
        if best is None and stored.format not in formats:
            raise InputError(f"{name} is {stored.format}, which this family is not read from. {supported_formats()}")
        if best is None or not best.parts:
            if best:
                best.refuse_renamed_tensors()
            raise InputError(
                f"{name} holds {first_few(stored.tensors) or 'no tensors'}, but {settings.source} describes "
                f"a {family_of(settings).name} model, which has no such tensors. Give the right config with --config."
            )
        return best

    def errors(reading: Checkpoint) -> int:
        return len(reading.misshapen) + len(reading.unexpected) + len(reading.missing)

    candidates = []
    unreadable = None
    for reading in (each for file in released_configs() for each in readings(Settings.read(file))):
        try:
            if reading.parts and not errors(reading):
                return reading
        except InputError as error:  # Packed weights cannot even be listed as a size that they are not.
            unreadable = unreadable or error
        else:
            candidates += [reading] if reading.parts else []
    if unreadable and not candidates:
        raise unreadable
    nearest = min(candidates, key=errors, default=None)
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
    table = [
        link for link in native(family.schemes["safetensors"].table(family.read_config(settings))) if not link.unused
    ]
    tensors = {link.name: header_only(link.shape, BFLOAT16, settings.source) for link in table}
    return Checkpoint(name, TensorSet("blank", tensors), sidecars, family, settings, table, None, origin)


def family_of(settings: Settings) -> Family:
    families = {model_type: family for family in FAMILIES for model_type in family.model_types}
    settings.require_one_of("model_type", *families)
    return families[settings.text("model_type")]

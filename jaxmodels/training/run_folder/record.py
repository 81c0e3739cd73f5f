"""A run's record of what it began with, against which a job is compared before it may resume."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_blank
from jaxmodels.files import atomic_write
from jaxmodels.formats import RUN_FILE
from jaxmodels.settings import Settings
from jaxmodels.training.code_fingerprints import Fingerprint, are_alike
from jaxmodels.training.recipe import Recipe

RUN_VERSION = 3
_SAMPLE_TEXT = "Another vocabulary would number these 9 words differently.\n"


def model_notes(model: Checkpoint) -> dict[str, Any]:
    """Returns the keys of a record from which the run's first model is opened again."""
    if model.adapter and (
        base := model.unadapted
    ):  # An adapter may untie the head or add tokens, and so differ in config.
        return {
            "base": base.origin,
            "adapter": model.adapter.origin,
            "base_config": base.settings.values,
            "continues_adapters": True,
        }
    return {"base": model.origin, "continues_adapters": model.has_adapters}


def write_record(folder: Path, notes: dict[str, Any], settings: dict[str, Any]) -> None:
    _write(folder, {"run_version": RUN_VERSION, **notes, "settings": settings})


def note_code(folder: Path, code: dict[str, Fingerprint], names: dict[str, Any]) -> None:
    """Replaces what the record says of the user's own code, and the settings that name it."""
    record = dict(Settings.read(folder / RUN_FILE).values)
    if record.get("code", {}) != code or changed_settings(Settings(record), names):
        _write(folder, record | {"code": code, "settings": record["settings"] | names})


def _write(folder: Path, record: dict[str, Any]) -> None:
    with atomic_write(folder / RUN_FILE) as scratch:
        scratch.write_text(json.dumps(record, indent=2) + "\n")


def changed_code(record: Settings, code: dict[str, Fingerprint]) -> list[str]:
    """Lists the user's own functions that have changed. One for which the record has no fingerprint may be any."""
    began = record.section("code").values
    return [name for name in code if name in began and not are_alike(began[name], code[name])]


def changed_settings(record: Settings, settings: dict[str, Any]) -> list[str]:
    """Lists the settings that have changed. One that the record lacks is newer than the run, and had its default."""
    defaults = {each.name: each.default for each in dataclasses.fields(Recipe) if each.default != dataclasses.MISSING}
    began, now = json.loads(json.dumps([defaults | dict(record.section("settings").values), settings]))
    changed = (key for key in now if began.get(key) != now[key])
    return [f"{key} was {began.get(key, 'not recorded')} and is now {now[key]}" for key in changed]


def changed_model(record: Settings, model: Checkpoint, folder: Path | None) -> list[str]:
    """Compares the model with the record, and with the copies of its small files that the run's folder holds."""
    changes = [] if model.is_base_of(record) else ["weights"]
    if folder:
        began = _description(open_blank(folder), model)
        now = _description(model, model)
        changes += [name for name in now if began[name] != now[name]]
    if not changes:
        return []
    base = (
        " with ".join(record.text(key) for key in ("base", "adapter") if key in record) or "the one that it began with"
    )
    return [f"the model is no longer {base} as it was, since its {' and '.join(changes)} changed"]


def _description(checkpoint: Checkpoint, model: Checkpoint) -> dict[str, Any]:
    """Describes a model by its parsed files, since another spelling of the same settings is no change."""
    tokenizer = checkpoint.tokenizer if checkpoint.tokenizer_file else None
    processor = vars(checkpoint.processor(model.parts))
    return {
        "config": checkpoint.full_config,
        "processor settings": {key: value for key, value in processor.items() if not isinstance(value, Settings)},
        "tokenizer": tokenizer and tokenizer.encode(_SAMPLE_TEXT),
        "chat template": tokenizer and tokenizer.template and tokenizer.template.text,
    }

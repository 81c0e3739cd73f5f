"""A run's record of what it began with, against which a job is compared before it may resume."""

import json
import uuid
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_blank
from jaxmodels.checkpoint.sources.locate import STEP_OF_A_RUN
from jaxmodels.files import atomic_write
from jaxmodels.formats import RUN_FILE
from jaxmodels.progress import log
from jaxmodels.settings import Settings
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.optimizer import name_of_optimizer
from jaxmodels.training.resuming import recorded_command
from jaxmodels.training.run_folder.code_fingerprints import Fingerprint, are_alike, of_optimizer

RUN_VERSION = 3
EXTENDABLE = ("steps", "epochs", "learning_rate", "schedule", "warmup_steps", "padding")
"""The settings that `--resume` may change. None of them changes the optimiser's state or the order of the rows."""
_LIBRARIES = ("jaxmodels", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint")
_SAMPLE_TEXT = "Another vocabulary would number these 9 words differently.\n"


@dataclass(frozen=True)
class JobRecord:
    """What a job brings, to be recorded if the run is new, and else compared with the record."""

    settings: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    """What a run had whose record lacks a setting, since the setting is newer than the run."""
    code: dict[str, Fingerprint] = field(default_factory=dict)
    """The fingerprints of the user's own rewards, loss and optimiser."""
    code_may_differ: bool = False
    may_extend: bool = False
    """Whether it may change the settings that are `EXTENDABLE`."""
    command: dict[str, Any] = field(default_factory=dict)
    """The rest of its keywords, for a later `--resume`."""

    @classmethod
    def of(cls, objective: Objective) -> Self:
        config = objective.config
        settings = config.recorded() | objective.recorded_settings()
        code: dict[str, Fingerprint] = dict(objective.code_fingerprints())
        if optimizer := config.optimizer.custom:
            settings["optimizer"] = name_of_optimizer(optimizer)
            code["optimizer"] = of_optimizer(optimizer)
        if config.epochs:  # These two are known only once the data has been counted.
            del settings["steps"], settings["warmup_steps"]
        return cls(
            settings,
            config.recorded_defaults(),
            code,
            code_may_differ=config.job.allow_changed_code,
            may_extend=config.job.resume is not None,
            command=recorded_command(config, model_notes(objective.checkpoint)),
        )

    def with_data(self, config: TrainingConfig, fingerprint: str) -> Self:
        added: dict[str, Any] = {
            "steps": config.steps,
            "warmup_steps": config.optimizer.warmup_steps,
            "data": fingerprint,
        }
        added["padding"] = config.batch.padding
        return replace(self, settings=self.settings | added)


def model_notes(model: Checkpoint) -> dict[str, Any]:
    """Returns the keys of a record from which the run's first model is opened again."""
    base = model.unadapted
    if model.adapter and base:  # An adapter may untie the head or add tokens, and so differ in config.
        return {
            "base": _pinned(base),
            "adapter": model.adapter.origin,
            "base_config": base.settings.values,
            "continues_adapters": True,
        }
    notes: dict[str, Any] = {"base": _pinned(model), "continues_adapters": model.has_adapters}
    if model.base and model.family.generates:  # New tokens may have grown its vocabulary.
        notes["base_config"] = model.base.settings.values
    return notes


def _pinned(model: Checkpoint) -> str:
    """Names a run by its step, since its last step changes if it is extended."""
    if not model.steps:
        return model.origin
    step_of_a_run = STEP_OF_A_RUN.fullmatch(model.origin)
    run = step_of_a_run["run"] if step_of_a_run else model.origin.rstrip("/")
    return f"{run}/checkpoints/{model.steps['step']}"


def note_job(folder: Path, job: JobRecord, step: int) -> None:
    """Adds a job that starts after this step to the record: its command, its libraries, and any extension."""
    record = dict(Settings.read(folder / RUN_FILE).values)
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    earlier_versions = record.get("versions", versions)
    if changed := [name for name in versions if earlier_versions.get(name) != versions[name]]:
        changes = ", ".join(f"{name} {earlier_versions.get(name)} is now {versions[name]}" for name in changed)
        log.info("Since the run's last job, %s. Its losses may differ by rounding.", changes)
    extension = {key: job.settings[key] for key in EXTENDABLE}
    if changed_settings(Settings(record), extension, job.defaults):
        before = {key: record["settings"].get(key, job.defaults[key]) for key in EXTENDABLE}
        record["extensions"] = [*record.get("extensions", []), {"step": step, "before": before}]
        record["settings"] = record["settings"] | extension
    record.setdefault("id", uuid.uuid4().hex)
    _write(folder, record | {"command": job.command, "versions": versions})


def write_record(folder: Path, notes: dict[str, Any], settings: dict[str, Any]) -> None:
    _write(folder, {"run_version": RUN_VERSION, **notes, "settings": settings})


def note_code(folder: Path, code: dict[str, Fingerprint], names: dict[str, Any]) -> None:
    """Replaces what the record says of the user's own code, and the settings that name it."""
    record = dict(Settings.read(folder / RUN_FILE).values)
    if record.get("code", {}) != code or changed_settings(Settings(record), names, {"reward": ()}):
        _write(folder, record | {"code": code, "settings": record["settings"] | names})


def _write(folder: Path, record: dict[str, Any]) -> None:
    with atomic_write(folder / RUN_FILE) as scratch:
        scratch.write_text(json.dumps(record, indent=2) + "\n")


def changed_code(record: Settings, code: dict[str, Fingerprint]) -> list[str]:
    """Lists the user's own functions that have changed. One for which the record has no fingerprint may be any."""
    began = record.section("code").values
    return [name for name in code if name in began and not are_alike(began[name], code[name])]


def changed_settings(record: Settings, settings: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    # Through JSON, so that a tuple equals the list that it was stored as.
    began = json.loads(json.dumps(defaults | dict(record.section("settings").values)))
    now = json.loads(json.dumps(settings))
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
    origins = [record.text(key) for key in ("base", "adapter") if key in record]
    base = " with ".join(origins) or "the one that it began with"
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

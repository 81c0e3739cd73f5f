"""Writes an export's model card.

People publish it, so it takes only numbers and words from known lists, and never a path, a file's name or a row.
"""

import contextlib
import re
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import ModelCard, ModelCardData

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_base
from jaxmodels.checkpoint.sources.catalogue import Release, releases, terms
from jaxmodels.checkpoint.sources.locate import HUB_ID
from jaxmodels.checkpoint.write.export import Exported
from jaxmodels.errors import InputError
from jaxmodels.exporting.gap import Gap
from jaxmodels.training.run_folder.metrics_log import logged_steps

CARD_FILE = "README.md"
_TEMPLATE = Path(__file__).with_name("card.jinja")
_SETTINGS = (
    *("objective", "train", "lora_rank", "lora_alpha", "lora_dropout", "steps", "epochs", "batch_size"),
    *("sequence_length", "learning_rate", "schedule", "warmup_steps", "weight_decay", "beta", "dtype", "quant"),
    *("ship", "from_scratch"),
)
# A score with a slash in its name is that of one file, or of a function of the user's.
_SCORE = re.compile(r"loss|validation_\w+")
_HUB_LICENCES = {"Apache 2.0": "apache-2.0", "Gemma Terms of Use, gated": "gemma"}
_LIBRARIES = {"safetensors": "transformers", "peft": "peft", "gguf": "gguf", "gguf-lora": "gguf"}


class _Base(NamedTuple):
    repository: str | None = None
    commit: str | None = None
    bundled_name: str | None = None
    licence: str | None = None
    hub_licence: str | None = None


def model_card(exported: Exported, to: str, commands: list[str], gap: Gap | None, *, is_weighed: bool) -> ModelCard:
    model = exported.model
    base = _base_of(model)
    is_tuned = bool(model.run or model.adapter)
    relation = None
    if to in ("peft", "gguf-lora"):
        relation = "adapter"
    elif is_tuned:
        relation = "finetune"
    elif exported.gguf_type:
        relation = "quantized"
    data = ModelCardData(
        base_model=base.repository,
        base_model_relation=relation if base.repository else None,
        library_name=_LIBRARIES[to] if model.family.in_transformers else "jaxmodels",
        license=base.hub_licence,
        pipeline_tag="text-generation" if model.parts == ["decoder"] else None,
        tags=["jaxmodels"],
    )
    settings = model.run.section("settings").values
    return ModelCard.from_template(
        data,
        template_path=str(_TEMPLATE),
        family=model.family.name,
        version=metadata.version("jaxmodels"),
        base=base,
        terms=terms(base.repository or model.family.name) if not base.bundled_name else None,
        is_tuned=is_tuned,
        to=to,
        gguf_type=exported.gguf_type,
        is_weighed=is_weighed,
        commands=commands,
        in_transformers=model.family.in_transformers,
        step=model.steps.get("step"),
        settings={key: _in_words(settings[key]) for key in _SETTINGS if settings.get(key)},
        scores=_scores(model),
        gap=gap,
    )


def _in_words(value: Any) -> str:
    return ", ".join(value) if isinstance(value, list) else str(value)


def _scores(model: Checkpoint) -> dict[str, float]:
    """Returns what the run logged at the step that these weights are from."""
    with contextlib.suppress(OSError):
        for logged in logged_steps(model.sidecars.folder) if model.steps else ():
            if logged["step"] == model.steps["step"]:
                return {key: value for key, value in logged.items() if _SCORE.fullmatch(key) and type(value) is float}
    return {}


def _base_of(model: Checkpoint) -> _Base:
    """Follows runs and adapters back to the model that the first began with."""
    if model.unadapted:
        return _base_of(model.unadapted)
    if model.run.section("settings").values.get("from_scratch"):
        return _Base(licence="none: it was trained from random weights")
    origin = model.run.text("base", "") if model.run else model.origin
    if origin in releases():
        return _of_release(origin, releases()[origin])
    if HUB_ID.fullmatch(origin):
        repository, _, commit = origin.partition("@")
        return _of_repository(repository)._replace(commit=commit or None)
    if not model.run:
        return _from_its_card(model.sidecars.folder / CARD_FILE)
    try:
        return _base_of(open_base(model.run, model.settings, weights=False))
    except InputError:  # A run that has trained every weight outlives its base.
        return _Base()


def _of_release(name: str, release: Release) -> _Base:
    hub_licence = _HUB_LICENCES.get(release.licence, "other")
    return _Base(release.repository or None, None, name if release.folder else None, release.licence, hub_licence)


def _of_repository(repository: str) -> _Base:
    known = (_of_release(name, release) for name, release in releases().items() if release.repository == repository)
    return next(known, _Base(repository))


def _from_its_card(file: Path) -> _Base:
    """A card's `base_model` may be someone's folder, so only a release is taken from it."""
    if not file.is_file():
        return _Base()
    try:
        data = ModelCard.load(file, ignore_metadata_errors=True).data.to_dict()
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return _Base()
    licence = data.get("license")
    if not (isinstance(licence, str) and re.fullmatch(r"[a-z0-9.-]+", licence)):
        return _Base()
    repositories = [release.repository for release in releases().values() if release.repository]
    is_ours = "jaxmodels" in data.get("tags", ())
    repository = data["base_model"] if is_ours and data.get("base_model") in repositories else None
    return _Base(repository, licence=licence, hub_licence=licence)

"""`--resume`: what a run's record keeps of its command, and the config that is made from that again."""

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.files import parse_json
from jaxmodels.formats import RUN_FILE
from jaxmodels.remote import RemotePath, is_url
from jaxmodels.settings import Settings
from jaxmodels.training.config.training import OptimizerConfig, TrainingConfig

_DESCRIBED = ("teacher", "lpips", "palette", "reward", "loss", "optimizer")
"""The settings of which a record's `settings` has only a name or a digest."""
_PATHS = ("config", "tokenizer", "data", "validation_data", "teacher", "palette")
_FUNCTIONS = ("reward", "validation_metric")
_OF_ONE_JOB = ("out", "resume", "profile", "allow_changed_code", "callbacks")
# A flag on the left replaces the recorded ones on its right.
_REPLACES = {
    "steps": ("epochs",),
    "epochs": ("steps",),
    "mesh": ("pmap",),
    "pmap": ("mesh",),
    "ckpt": ("config", "tokenizer", "adapter"),
}


def config_of_job(keywords: Mapping[str, Any]) -> TrainingConfig:
    """Builds the config of `finetune`. With `resume`, the run's record gives whatever the keywords leave out."""
    TrainingConfig.refuse_unknown(keywords)
    given = {keyword: value for keyword, value in keywords.items() if value is not None}
    if "resume" in given:
        given = _with_recorded(given, os.fspath(given["resume"]))
    if missing := [f"--{keyword}" for keyword in ("ckpt", "data", "out") if keyword not in given]:
        raise InputError(f"A run needs {' and '.join(missing)}. Give that, or --resume RUN to go on with a run.")
    return TrainingConfig.of(**given)


def recorded_command(config: TrainingConfig, model_notes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keywords that `settings` lacks, with paths that hold from any folder. A Python object gives null."""
    keywords = config.source.as_keywords() | config.data.as_keywords() | config.job.as_keywords()
    settings = config.recorded()
    keywords |= {keyword: settings[keyword] for keyword in _DESCRIBED}
    keywords |= {"ckpt": model_notes["base"], "adapter": model_notes.get("adapter")}
    return {
        keyword: _as_json(keyword, value)
        for keyword, value in keywords.items()
        if keyword not in _OF_ONE_JOB and not _is_absent(value)
    }


def _with_recorded(given: dict[str, Any], run: str) -> dict[str, Any]:
    if "out" in given and _absolute(given["out"]).rstrip("/") != _absolute(run).rstrip("/"):
        raise InputError(
            f"--resume goes on in {run} itself, so leave out --out. For a new run from its weights, give --ckpt {run}."
        )
    record = _read_record(run)
    settings = record.section("settings").values
    if "steps" not in settings:
        raise InputError(f"{run} was written by `model.save`, and has no optimiser. Train on with --ckpt {run}.")
    recorded = {keyword: settings[keyword] for keyword in TrainingConfig.keywords() & settings.keys()}
    for keyword in ("data", *_DESCRIBED):
        recorded.pop(keyword, None)
    if settings.get("epochs"):
        del recorded["steps"]
    if settings.get("optimizer"):  # The user's own takes none of these.
        for keyword, _, _ in OptimizerConfig.own_settings():
            recorded.pop(keyword, None)

    command = dict(record.section("command").values) or _command_of_older_run(record)
    for keyword in given.keys() & _REPLACES.keys():
        for replaced in _REPLACES[keyword]:
            recorded.pop(replaced, None)
            command.pop(replaced, None)
    if absent := [keyword for keyword, value in command.items() if value is None and keyword not in given]:
        raise InputError(
            f"{run} has no record of its {' and '.join(absent)}, which only its first command or program had. Give "
            f"{'that' if len(absent) == 1 else 'those'} again beside --resume."
        )
    return recorded | command | given | {"out": run}


def _command_of_older_run(record: Settings) -> dict[str, Any]:
    """A record without a `command` names its model, and has only digests of the rest."""
    settings = record.section("settings").values
    command = {"ckpt": record.values.get("base"), "data": None}
    if "adapter" in record:
        command["adapter"] = record.text("adapter")
    # Its palette is recorded by its content, in a form that no keyword takes.
    return command | {keyword: None for keyword in _DESCRIBED if settings.get(keyword)}


def _read_record(run: str) -> Settings:
    if is_url(run):
        content = RemotePath(run).read(RUN_FILE)
        if content:
            return Settings(parse_json(content.decode(), f"{run}/{RUN_FILE}"), f"{run}/{RUN_FILE}")
    elif (file := Path(run, RUN_FILE).expanduser()).is_file():
        return Settings.read(file)
    raise InputError(f"{run} is no run's folder, since it has no {RUN_FILE}. Give --resume the --out of a run.")


def _is_absent(value: Any) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def _as_json(keyword: str, value: Any) -> Any:
    """Rows that a program holds are not copied into the record, so they too give None."""
    try:
        if keyword in _FUNCTIONS:
            return [_absolute_function(name) for name in value]
        if keyword == "validation_data" and type(value) is dict:
            return {name: _absolute_paths(source) for name, source in value.items()}
        if keyword in _PATHS and not (keyword == "palette" and isinstance(value, Mapping)):
            return _absolute_paths(value)
        return json.loads(json.dumps(value))
    except TypeError:
        return None


def _absolute_paths(value: Any) -> Any:
    """Raises `TypeError` for anything but a path or a list of them."""
    if isinstance(value, list | tuple):
        return [_absolute_paths(item) for item in value]
    return _absolute(value)


def _absolute(location: Any) -> str:
    """Leaves a URL, a hub id or a short name as it is."""
    name = os.fspath(location)
    path = Path(name).expanduser()
    is_local = "://" not in name and (path.exists() or glob.has_magic(name))
    return str(path.absolute()) if is_local else name


def _absolute_function(name: Any) -> str:
    file, colon, function = os.fspath(name).rpartition(":")
    return f"{_absolute(file)}{colon}{function}" if file.endswith(".py") else name

"""An adapter's folder: its config and tensors, and the sidecars that take the place of its base's."""

from dataclasses import replace
from pathlib import Path

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.peft import mlx_lm
from jaxmodels.checkpoint.read.peft.config import AdapterConfig
from jaxmodels.checkpoint.read.peft.contents import Adapter
from jaxmodels.checkpoint.sidecars import (
    PEFT_FILE,
    PROCESSOR_FILES,
    Sidecars,
    cached_folder,
    tokenizer_file_name,
)
from jaxmodels.checkpoint.sources.locate import Location
from jaxmodels.errors import InputError
from jaxmodels.formats import PEFT_WEIGHTS, RUN_FILE, read_tensors
from jaxmodels.inputs.text.template import ChatTemplate
from jaxmodels.settings import Settings

_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", *PROCESSOR_FILES)


def holds_adapter(location: Location) -> bool:
    return not {PEFT_FILE, *PEFT_WEIGHTS}.isdisjoint(location.names)


def holds_model(location: Location) -> bool:
    """Tells whether a whole model lies beside the adapter. Some trainers leave just a config.json there."""
    names = {name for name in location.names if not name.endswith(PEFT_WEIGHTS)}
    return "config.json" in names and any(name.endswith(".safetensors") for name in names)


def read_adapter(location: Location) -> Adapter:
    names = location.names
    if RUN_FILE in names:
        raise InputError(f"{location.origin} is a run, which knows its own base. Give it as --ckpt.")
    if not holds_adapter(location):
        raise InputError(f"{location.origin} is no PEFT adapter. Give the folder that holds {PEFT_FILE}.")
    if not (location.folder / PEFT_FILE).is_file():
        raise InputError(f"{location.origin} has a PEFT adapter's weights, but no {PEFT_FILE}. Copy that beside them.")
    settings = Settings.read(location.folder / PEFT_FILE)
    is_mlx = mlx_lm.is_from_mlx_lm(settings)
    config = AdapterConfig(mlx_lm.peft_config(settings) if is_mlx else settings)
    if location.is_file and PEFT_FILE in names:
        raise InputError(f"{location.origin} is only an adapter's config. Give its folder.")
    file = next((name for name in PEFT_WEIGHTS if name in names), None)
    if not file:
        raise InputError(f"{location.origin} has {PEFT_FILE}, but no {' or '.join(PEFT_WEIGHTS)}. Copy that beside it.")
    tensors = read_tensors(location.fetch(file)).tensors
    return Adapter(location.origin, config, mlx_lm.peft_tensors(tensors) if is_mlx else tensors)


def with_sidecars_of(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Lays the adapter's tokenizer, chat template and settings over the base's. It may have any of them alone."""
    # `export` puts a tokenizer there if PEFT must not find it.
    subfolder = folder / "tokenizer"
    sidecars = Sidecars(folder, subfolder if subfolder.is_dir() else None)
    tokenizer = sidecars.tokenizer_file()
    template = ChatTemplate.find(sidecars.tokenizer or folder)
    if not (tokenizer or template or any(sidecars.find(name) for name in _SETTINGS_FILES)):
        return checkpoint
    paths = {name: sidecars.find(name) or checkpoint.sidecars.find(name) for name in _SETTINGS_FILES}
    if tokenizer := tokenizer or checkpoint.tokenizer_file:
        paths[tokenizer_file_name(is_sentencepiece=tokenizer.suffix == ".model")] = tokenizer
    files = {name: path.read_bytes() for name, path in paths.items() if path}
    if not template and checkpoint.tokenizer_file:
        template = ChatTemplate.find(checkpoint.tokenizer_file.parent)
    if template:
        files["chat_template.jinja"] = template.text.encode()
    return replace(checkpoint, sidecars=replace(checkpoint.sidecars, tokenizer=cached_folder(files)))

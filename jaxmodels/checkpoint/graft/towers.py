"""Attaches towers to a text-only export. Its own tensors are never read, so they may be quantised in any way."""

import json
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxmodels.checkpoint.graft.config import grafted_config, with_exclusions
from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.recognition import family_of
from jaxmodels.checkpoint.sidecars import PROCESSOR_FILES, TOKENIZER_FILES, Sidecars, tokenizer_file_name
from jaxmodels.checkpoint.sources.locate import PathLike, local_copy, locate
from jaxmodels.checkpoint.write.save import require_new_folder, stored_tensors
from jaxmodels.errors import InputError
from jaxmodels.files import atomic_write
from jaxmodels.formats import WEIGHT_SUFFIXES, safetensors
from jaxmodels.formats.tensor import LazyTensor, TensorSet
from jaxmodels.inputs.media import TOWERS
from jaxmodels.inputs.text.template import ChatTemplate
from jaxmodels.inputs.text.tokenizer import shared_length
from jaxmodels.models.tables.extras import with_extras
from jaxmodels.models.tables.links import WeightTable
from jaxmodels.progress import log, progress
from jaxmodels.settings import Settings

_MODELOPT_FILE = "hf_quant_config.json"


def graft(text: PathLike, tower: Checkpoint, out: Path, config: PathLike | None = None) -> dict[str, Any]:
    """Writes the grafted checkpoint and returns its record. `config` stands in for the export's config.json."""
    require_new_folder(out)
    location = locate(text, weights=True)
    parts = [part for part in tower.parts if part in TOWERS]
    settings = Settings.read(local_copy(config) if config else location.folder / "config.json")
    grafted = _checked_config(settings, tower, parts)
    export = location.tensors("")
    if export.format != "safetensors":
        raise InputError(
            f"{text} is {export.format}. Give a safetensors export, such as `convert --to safetensors` writes."
        )
    rename = _nested_name if any(name.startswith("model.layers.") for name in export.tensors) else str
    renamed = replace(export, tensors={rename(name): tensor for name, tensor in export.tensors.items()})
    links, tensors = _tower_tensors(tower, parts, grafted, renamed)
    part = next(link.part for link in links)

    shards = sorted({Path(tensor.file) for tensor in export.tensors.values()})
    shard_count = len(shards) + 1
    new_names = {shard: safetensors.shard_name(number, shard_count) for number, shard in enumerate(shards, 1)}
    tower_shard = safetensors.shard_name(shard_count, shard_count)
    record = {
        "source_model": tower.name,
        "visual_tensor_prefix": _common_prefix(tensors),
        "visual_output_shard": tower_shard,
        "source_shards": sorted(
            {Path(tower.tensors[link.name].file).name for link in tower.present if link.part in parts}
        ),
        "renamed_shards": {shard.name: name for shard, name in new_names.items()},
        "visual_tensor_count": len(tensors),
    }
    weight_map = {name: new_names[Path(tensor.file)] for name, tensor in renamed.tensors.items()}
    weight_map |= dict.fromkeys(tensors, tower_shard)
    size = sum(tensor.nbytes for tensor in (*export.tensors.values(), *tensors.values()))
    metadata = Settings.read_if_present(location.folder / safetensors.INDEX).section("metadata")
    index = {
        "metadata": metadata.updated({"total_size": size}, without=["total_parameters"]).values,
        "weight_map": weight_map,
    }
    modules = [
        link.name.removesuffix(".weight")
        for link in links
        if link.name.endswith(".weight") and len(link.stored_shape) > 1
    ]
    sidecars = _sidecar_contents(location.folder, grafted, tower, modules, rename)
    sidecars |= {safetensors.INDEX: index, f"{part}.graft.json": record}

    with atomic_write(out) as scratch:
        scratch.mkdir()
        _bring_shards(new_names, scratch, rename)
        safetensors.write_file(scratch / tower_shard, {name: tensor.read() for name, tensor in tensors.items()})
        for name, content in sidecars.items():
            if isinstance(content, Path):
                shutil.copyfile(content, scratch / name)
            elif isinstance(content, str):
                (scratch / name).write_text(content)
            else:
                (scratch / name).write_text(json.dumps(content, indent=2) + "\n")
    return record


def _common_prefix(names: Iterable[str]) -> str:
    paths = [name.split(".") for name in names]
    return ".".join(paths[0][: shared_length(*paths)]) + "."


def _nested_name(name: str) -> str:
    return re.sub(r"^model\.(?=layers|norm|embed_tokens|per_layer|altup)", "model.language_model.", name)


def _checked_config(text: Settings, tower: Checkpoint, parts: list[str]) -> Settings:
    family = family_of(text)
    if family is not tower.family or not parts:
        held = f"the {' and '.join(tower.parts)} of a {tower.family.name} model"
        raise InputError(f"{tower.name} holds {held}. Give --tower a checkpoint with a tower of {family.name}.")
    grafted = grafted_config(family, text, tower.settings, parts)
    hidden_size = grafted.section("text_config").integer("hidden_size")
    if hidden_size != tower.language_config.hidden_size:
        raise InputError(
            f"The tower of {tower.name} gives tokens of width {tower.language_config.hidden_size}, and the decoder of "
            f"{text.source} has width {hidden_size}. Give the tower of the same size of model."
        )
    return grafted


def _tower_tensors(
    tower: Checkpoint, parts: list[str], grafted: Settings, export: TensorSet
) -> tuple[WeightTable, dict[str, LazyTensor]]:
    """Returns the tower tensors that the export lacks, named and laid out as its own tensors are."""
    schemes = tower.family.schemes_for(export)
    table = schemes[0].table(tower.family.read_config(grafted)) if schemes else []
    export_parts = {link.part for link in table if link.name in export.tensors}
    if "decoder" not in export_parts:
        raise InputError(f"The export beside {grafted.source} holds no {tower.family.name} decoder. Check --ckpt.")
    if not (lacking := [part for part in parts if part not in export_parts]):
        raise InputError(
            f"The export beside {grafted.source} has a {' and '.join(parts)} tower already. Use it as it is."
        )
    if tower.quantized_type or tower.has_adapters:
        raise InputError(f"{tower.name} is quantised or has adapters. Give what `export --to safetensors` makes of it.")
    sources = tower.variables(lacking)
    links = with_extras(table, {name: source.shape for name, source in sources.items()})
    links = [link for link in links if link.variable in sources]
    return links, stored_tensors(links, sources, None, lambda size: None)


def _sidecar_contents(
    folder: Path, grafted: Settings, tower: Checkpoint, modules: list[str], rename: Callable[[str], str]
) -> dict[str, Any]:
    """Returns the sidecars to write, each as a path to copy, a text or a JSON value."""
    files: dict[str, Any] = {
        file.name: file
        for file in folder.iterdir()
        if file.is_file() and not file.name.startswith(".") and file.suffix.lower() not in WEIGHT_SUFFIXES
    }
    config = dict(grafted.values)
    files["config.json"] = config
    quantization = grafted.section("quantization_config")
    # MLX quantises only what has scales, and its settings name no method.
    if quantization and "quantization" not in grafted:
        config["quantization_config"] = with_exclusions(quantization, modules, rename)
    if modelopt := Settings.read_if_present(folder / _MODELOPT_FILE):
        mended = with_exclusions(modelopt.section("quantization"), modules, rename, "exclude_modules")
        files[_MODELOPT_FILE] = {**modelopt.values, "quantization": mended}

    if tower_files := {name: file for name in PROCESSOR_FILES if (file := tower.sidecars.find(name))}:
        files = {name: file for name, file in files.items() if name not in PROCESSOR_FILES} | tower_files
    settings = (tower.sidecars if tower_files else Sidecars(folder)).processor_settings()
    files |= tower.family.make_processor(tower.family.read_config(grafted), settings).files()

    tokenizer = tower.sidecars.tokenizer_file()
    if tokenizer and not files.keys() & TOKENIZER_FILES:
        files[tokenizer_file_name(tower.tokenizer.is_sentencepiece)] = tokenizer
        files |= {file.name: file for file in tokenizer.parent.glob("tokenizer_config.json")}
        log.warning("The export had no tokenizer, so it has been given %s.", tokenizer)
    if not _shows_pictures(ChatTemplate.find(folder)):
        template = ChatTemplate.find(tokenizer.parent if tokenizer else tower.sidecars.folder)
        files["chat_template.jinja"] = (
            template.text if template and _shows_pictures(template) else tower.family.default_template
        )
        log.warning("The export had no chat template that shows pictures, so it has been given one.")
    return files


def _shows_pictures(template: ChatTemplate | None) -> bool:
    """A template for strings alone fails, drops the picture, or prints the list of the message's parts."""
    if template is None:
        return False
    text = {"type": "text", "text": "Hi"}
    try:
        with_picture = template.render([{"role": "user", "content": [{"type": "image"}, text]}])
        without_picture = template.render([{"role": "user", "content": [text]}])
    except InputError:
        return False
    return with_picture != without_picture and "'type'" not in without_picture


def _bring_shards(shards: dict[Path, str], folder: Path, rename: Callable[[str], str]) -> None:
    if rename is _nested_name:
        log.warning(
            "Beside a tower, transformers finds the decoder only under model.language_model. The shards are copied "
            "with those names in their headers; their tensors' bytes stay the same."
        )
    with progress("Linking or copying", len(shards), "shard") as bar:
        for shard, name in shards.items():
            if rename is _nested_name:
                safetensors.copy_renamed(shard, folder / name, rename)
            else:
                try:
                    (folder / name).hardlink_to(shard.resolve())
                except OSError:
                    shutil.copyfile(shard, folder / name)
            bar.update()

"""Opens a GGUF text file as one model, with the tokenizer inside it and the `mmproj` beside it."""

import re
from dataclasses import replace
from pathlib import Path

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.sidecars import Sidecars, cached_folder
from jaxmodels.errors import InputError
from jaxmodels.formats import gguf, read_tensors
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.inputs.text.gguf_tokenizer import tokenizer_files
from jaxmodels.models import FAMILIES, supported_formats
from jaxmodels.models.common.family import Family, GgufFormat, Tensors
from jaxmodels.models.common.gguf import SUPPRESSED_IDS
from jaxmodels.progress import log
from jaxmodels.settings import Settings


def is_text_file(stored: TensorSet) -> bool:
    return stored.metadata.get(gguf.ARCHITECTURE, gguf.TOWERS_ARCHITECTURE) != gguf.TOWERS_ARCHITECTURE


def open_text_file(name: str, stored: TensorSet, sidecars: Sidecars, beside: Settings, origin: str) -> Checkpoint:
    """Opens the file, which describes the decoder. The config `beside` it, if there is one, describes the towers."""
    if not stored.tensors:
        raise InputError(f"{name} holds a vocabulary and no weights. Give the model's own GGUF file.")
    file = Path(next(iter(stored.tensors.values())).file)
    metadata = Settings(stored.metadata, str(file))
    architecture = metadata.text(gguf.ARCHITECTURE)
    family = _family_of(architecture)
    gguf_format = family.gguf if family else None
    if family is None or gguf_format is None:
        raise InputError(f"{file} is a {architecture} model in GGUF, which is not supported. {supported_formats()}")
    towers = _towers_beside(file, gguf_format, metadata.integer(f"{architecture}.embedding_length"))
    tensors = _decoder_tensors(stored.tensors, metadata, architecture) | towers.tensors
    settings = gguf_format.read_settings(Settings({**towers.metadata, **stored.metadata}, str(file)), tensors, beside)
    config = family.read_config(settings)
    if not sidecars.tokenizer:
        try:
            markers = gguf_format.marker_tokens(config)
            generation = sidecars.generation_settings()
            if SUPPRESSED_IDS in metadata:
                generation = generation.updated({"suppress_tokens": metadata.list_of(SUPPRESSED_IDS, int)})
            files = tokenizer_files(metadata, markers, generation, family.default_template)
            sidecars = replace(sidecars, tokenizer=cached_folder(files))
        except InputError as error:
            log.warning("The file's own tokenizer cannot be used. %s", error)
    stored = replace(stored, tensors=gguf_format.read_tensors(config, tensors))
    table = gguf_format.adapt_table(gguf_format.table(config), stored.tensors)
    return Checkpoint(name, stored, sidecars, family, settings, table, gguf_format.ignored, origin)


def _family_of(architecture: str) -> Family | None:
    for family in FAMILIES:
        if family.gguf and architecture in (family.gguf.architecture, family.gguf.experts_architecture):
            return family
    return None


def _decoder_tensors(tensors: Tensors, metadata: Settings, architecture: str) -> Tensors:
    """Leaves out the towers that Ollama's converter puts in the text file, under names of its own."""
    if f"{architecture}.vision.block_count" not in metadata:
        return tensors
    log.warning("The towers inside %s are not read. Put llama.cpp's mmproj beside it for them.", metadata.source)
    return {name: tensor for name, tensor in tensors.items() if not re.match(r"(v|a|mm)\.", name)}


def _towers_beside(file: Path, gguf_format: GgufFormat, hidden_size: int) -> TensorSet:
    """Returns this model's largest `mmproj` in the folder, which is the most exact."""
    candidates = (
        path for path in file.parent.iterdir() if "mmproj" in path.name.lower() and path.suffix.lower() == ".gguf"
    )
    if gguf_format.write_towers:
        for path in sorted(candidates, key=lambda path: -path.stat().st_size):
            stored = read_tensors(path)
            if is_text_file(stored) or not gguf_format.owns_mmproj(stored.metadata):
                continue
            if all(value == hidden_size for key, value in stored.metadata.items() if key.endswith("projection_dim")):
                log.info("The towers come from %s.", path)
                return stored
            log.warning("%s is for a model of another width than %s, so it is not used.", path, file.name)
    return TensorSet("gguf", {})

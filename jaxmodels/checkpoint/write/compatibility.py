"""What transformers can make of a checkpoint: whether it opens it, and what it ignores."""

from pathlib import Path

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.write.save import table_for
from jaxmodels.errors import InputError
from jaxmodels.formats import safetensors
from jaxmodels.progress import log
from jaxmodels.settings import Settings


def known_to_transformers(checkpoint: Checkpoint) -> set[str]:
    return {link.variable for link in table_for(checkpoint, "safetensors")}


def warn_of_limits(checkpoint: Checkpoint) -> None:
    if limit := checkpoint.family.transformers_limit(checkpoint.processor(checkpoint.parts)):
        log.warning(limit)


def why_transformers_cannot_open(checkpoint: Checkpoint) -> str | None:
    """Says why transformers could not open the checkpoint where it lies, in words that follow its name."""
    folder = checkpoint.sidecars.folder
    if checkpoint.run:
        return "is a fine-tuning run"
    if checkpoint.adapter:
        return "has an adapter"
    if checkpoint.stored.format != "safetensors":
        return f"is in {checkpoint.stored.format} format"
    is_mlx = any(tensor.dtype == "uint32" for tensor in checkpoint.stored.tensors.values())
    if checkpoint.quantized_type or checkpoint.stored.is_expanded or is_mlx:
        return "is quantised"
    files = {Path(tensor.file).name for tensor in checkpoint.stored.tensors.values()}
    index = folder / safetensors.INDEX
    is_single_file = files == {safetensors.SINGLE_FILE}
    if not is_single_file and not (index.is_file() and files <= set(safetensors.shard_names(index))):
        return "has neither a model.safetensors nor an index"
    return None if _has_own_config(checkpoint) else "has no config.json that describes it"


def _has_own_config(checkpoint: Checkpoint) -> bool:
    file = checkpoint.sidecars.folder / "config.json"
    if checkpoint.settings.source == str(file):
        return True
    try:
        return checkpoint.family.read_config(Settings.read(file)) == checkpoint.full_config
    except InputError:
        return False

"""Whether transformers can open a checkpoint where it lies, and what PEFT must be told to find a run's base."""

from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.formats import safetensors
from jaxmodels.progress import log
from jaxmodels.settings import Settings
from jaxmodels.weights.catalogue import releases
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.locate import is_url
from jaxmodels.weights.opening import open_checkpoint


def obstacle(checkpoint: Checkpoint) -> str | None:
    """Why transformers would not find this model in the checkpoint's folder, to follow its name in a sentence."""
    folder = checkpoint.sidecars.folder
    if checkpoint.run:
        return "is a fine-tuning run"
    if checkpoint.stored.format != "safetensors":
        return f"is in {checkpoint.stored.format} format"
    if checkpoint.is_int8 or any(tensor.dtype == "uint32" for tensor in checkpoint.stored.tensors.values()):
        return "is quantised"
    files, index = {Path(tensor.file).name for tensor in checkpoint.stored.tensors.values()}, folder / safetensors.INDEX
    if files != {"model.safetensors"} and not (index.is_file() and files <= {*safetensors.shard_names(index)}):
        return "has neither a model.safetensors nor an index"
    return None if _has_own_config(checkpoint) else "has no config.json that describes it"


def _has_own_config(checkpoint: Checkpoint) -> bool:
    file = checkpoint.sidecars.folder / "config.json"
    if checkpoint.settings.source == str(file):
        return True
    try:
        return checkpoint.family.read_config(Settings.read(file)) == checkpoint.whole_config
    except InputError:
        return False


def peft_base(run: Checkpoint) -> dict[str, Any]:
    """The keys of adapter_config.json from which PEFT's auto classes load the model that the run began with."""
    name = run.run.values.get("base")
    keys: dict[str, Any] = {"base_model_name_or_path": name, "revision": None}
    if name is None:
        log.warning("%s does not say which model it adapts. Give that to PeftModel.from_pretrained.", run.name)
        return keys
    base = None if is_url(name) else open_checkpoint(name, run.settings.source, weights=False)
    if why := obstacle(base) if base else "is behind a URL":
        log.warning(
            "transformers cannot open the adapter's base, %s, which %s. Run `jaxmodels export --ckpt %s --config %s "
            "--to safetensors --out FOLDER`, and make that folder `base_model_name_or_path` in adapter_config.json.",
            *(name, why, name, run.settings.source),
        )
    elif base and (name in releases() or Path(name).exists()):
        keys["base_model_name_or_path"] = str(base.sidecars.folder.absolute())
    else:
        repository, _, commit = name.partition("@")
        keys = {"base_model_name_or_path": repository, "revision": commit or None}
    return keys


def peft_task(checkpoint: Checkpoint) -> dict[str, Any]:
    """The keys that choose the base's class. PEFT heeds `auto_mapping` only where there is no task."""
    if kind := checkpoint.family.peft_classes.get(checkpoint.settings.text("model_type")):
        return {"task_type": None, "auto_mapping": {"base_model_class": kind, "parent_library": "transformers"}}
    return {"task_type": "CAUSAL_LM"}

"""Finds and opens a checkpoint's tokenizer, which may be beside it, in DeepMind's bucket or on the hub."""

from pathlib import Path

from jaxmodels.checkpoint.sidecars import Sidecars
from jaxmodels.checkpoint.sources.locate import tokenizer_of_bucket, tokenizer_of_hub
from jaxmodels.errors import InputError
from jaxmodels.inputs.text.tokenizer import Tokenizer
from jaxmodels.models.common.family import Family


def find_tokenizer(checkpoint_name: str, sidecars: Sidecars, family: Family) -> Path | None:
    """Returns the tokenizer file that came with the checkpoint or with --tokenizer."""
    return sidecars.tokenizer_file() or tokenizer_of_bucket(checkpoint_name, family.name)


def open_tokenizer(file: Path | None, checkpoint_name: str, sidecars: Sidecars, family: Family) -> Tokenizer:
    """Opens the file. Without one, it downloads the family's default tokenizer, if there is such."""
    if file is None and family.default_tokenizer and not sidecars.tokenizer:
        file = tokenizer_of_hub(family.default_tokenizer)
    if file is None:
        raise InputError(
            f"{sidecars.tokenizer or checkpoint_name} has no tokenizer.json or tokenizer.model. "
            "Give the model's tokenizer, or its folder, with --tokenizer."
        )
    return Tokenizer(file, starts_with_bos=family.starts_with_bos, sentencepiece_template=family.default_template)

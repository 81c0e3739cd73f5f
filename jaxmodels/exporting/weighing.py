"""Runs a model on the user's data, to find how much each input of its decoder's projections matters."""

from typing import cast

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.errors import InputError
from jaxmodels.exporting.loading import dtype_for, require_memory, unload
from jaxmodels.exporting.samples import Sample
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import DecodeSession
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.variables import named
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.progress import progress
from jaxmodels.quantization.importance import by_weight, importance_from, importance_observer

_TOKENS = 8192


def weigh_inputs(checkpoint: Checkpoint, sample: Sample) -> dict[str, np.ndarray]:
    dtype = dtype_for(checkpoint)
    parts = sample.parts_of(checkpoint)
    try:
        require_memory(checkpoint, parts, dtype)
    except InputError as error:
        raise InputError(f"{error} Leave out --data, or export on a larger machine.") from error
    runner = Runner(checkpoint, dtype, parts)
    try:
        prompts = sample.prompts(runner, _TOKENS)
        paths = [path for path in named(runner.module, Einsum) if path.startswith("layer_")]
        observer = importance_observer(runner.module, paths)
        lengths = [len(prompt.token_ids) for prompt in prompts]
        with progress("Weighing the inputs", sum(lengths), "token") as bar:
            for prompt, length in zip(prompts, lengths, strict=True):
                session = DecodeSession(cast(LanguageModel, observer.module), 1)
                session.reserve(max(lengths))
                session.score([prompt])
                bar.update(length)
        return by_weight(importance_from(observer, runner.module), runner.module)
    finally:
        unload(runner.module)

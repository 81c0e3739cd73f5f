"""The public `Batch` and `token_logprobs`."""

from jax import Array

from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.errors import InputError
from jaxmodels.models.common.batches import check_batch, with_row_axis
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import on_weights_mesh
from jaxmodels.training.objectives.forward import target_logprobs

Batch = TokenBatch

_on_its_mesh = on_weights_mesh(target_logprobs)


def token_logprobs(module: LanguageModel, batch: Batch) -> Array:
    """Returns the log-probability of each of the batch's targets, [rows, length], and 0 outside `batch.mask`.

    It runs the towers too, never holds all the logits, and works under `jit`, `grad` and `vmap`. The head and the last
    layers run only on the targets.
    """
    check_batch(language_model(module).config, batch)
    # The caller may have changed the targets since the places were listed.
    rows = with_row_axis(batch._replace(target_places=None))
    return _on_its_mesh(module, rows).reshape(batch.targets.shape)


def language_model(module: object) -> LanguageModel:
    if not isinstance(module, LanguageModel):
        raise InputError(f"This is a {type(module).__name__}. Give the `module` of a language model.")
    return module

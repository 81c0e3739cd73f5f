"""Which type each tensor of a quantised GGUF file has. The writer and `finetune --ship` both ask here."""

import re

from jaxmodels.errors import first_few
from jaxmodels.formats.gguf import BLOCK_SIZE
from jaxmodels.models.common.family import Tensors
from jaxmodels.progress import log

# These lose the most when they are rounded, so they keep eight bits.
_SENSITIVE = ("token_embd.weight", "output.weight", "per_layer_model_proj.weight")


def block_types(tensors: Tensors, float32_names: str, block_type: str | None) -> dict[str, str]:
    """Returns the type of each matrix to quantise."""
    if block_type is None:
        return {}
    matrices = [
        name for name, tensor in tensors.items() if len(tensor.shape) > 1 and not re.search(float32_names, name)
    ]
    if uneven := [name for name in matrices if tensors[name].shape[-1] % BLOCK_SIZE]:
        names = "all the matrices" if uneven == matrices else first_few(uneven)
        log.warning("The rows of %s are no multiple of %d long, so they stay float.", names, BLOCK_SIZE)
    return {name: "Q8_0" if name in _SENSITIVE else block_type for name in matrices if name not in uneven}

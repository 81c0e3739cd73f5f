"""The names under which `Model.save` stores the heads that a user has added, among a run's other tensors."""

from collections.abc import Mapping
from dataclasses import replace

from jaxmodels.formats.tensor import LazyTensor, TensorSet

UserHeads = Mapping[str, Mapping[str, LazyTensor]]
"""Each head's tensors, by their paths in the module, which start with the head's name."""

PREFIX = "user_heads."
FORMAT_VERSION = 3


def split_user_heads(stored: TensorSet) -> tuple[TensorSet, UserHeads]:
    """Returns the model's own tensors, and the heads."""
    heads: dict[str, dict[str, LazyTensor]] = {}
    own = {}
    for name, tensor in stored.tensors.items():
        if name.startswith(PREFIX):
            path = name.removeprefix(PREFIX)
            heads.setdefault(path.partition(".")[0], {})[path] = tensor
        else:
            own[name] = tensor
    return replace(stored, tensors=own), heads

"""Accounts for each tensor of an adapter, by the link of the weight that it changes."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from jaxmodels.checkpoint.read.peft.config import MERGE_IN_PEFT, AdapterConfig
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.tensor import LazyTensor, is_float
from jaxmodels.models.tables.links import Link, WeightTable
from jaxmodels.progress import log

PREFIX = "base_model.model."
EMBEDDING = "embedder.input_embedding"
HEAD = "head.w"
TOKEN_MATRICES = (EMBEDDING, "embedder.per_layer_embeddings", HEAD)
"""The variables that have a row for each token."""
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
"""Whatever its name says, such a tensor holds the rows themselves."""

_FACTOR = re.compile(r"(?P<module>.+)\.(?P<kind>lora_[AB]\.weight|lora_embedding_[AB])")
# The attributes in which PEFT's wrappers keep a module, or their copy of it.
_WRAPPER = re.compile(r"\.(token_adapter\.base_layer|base_layer|original_module|modules_to_save)(?=\.)")


@dataclass(frozen=True)
class Factors:
    """The LoRA of one of transformers' modules, which adds `scaling * b @ a` to the tensor that `link` names."""

    link: Link
    a: LazyTensor
    b: LazyTensor
    scaling: float
    of_embedding: bool
    """Whether the module is an embedding matrix, for which `b @ a` is transposed."""

    @property
    def rank(self) -> int:
        return self.a.shape[0]

    @property
    def on_projection(self) -> bool:
        """Whether the weight is an `Einsum`'s, which can keep an adapter beside it."""
        return is_projection(self.link)


@dataclass(frozen=True)
class Whole:
    """A tensor that takes the place of the base's."""

    link: Link
    tensor: LazyTensor
    module: str | None
    """The module of `modules_to_save` that it belongs to, named as in `link`. Without one, PEFT does not train it."""


@dataclass(frozen=True)
class TrainedTokens:
    """The rows that take the place of those at the `ids`, in the matrix that `link` names."""

    link: Link
    rows: LazyTensor
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Adapter:
    origin: str
    config: AdapterConfig
    tensors: dict[str, LazyTensor]
    factors: list[Factors] = field(default_factory=list)
    wholes: list[Whole] = field(default_factory=list)
    tokens: list[TrainedTokens] = field(default_factory=list)
    saved: frozenset[str] = frozenset()
    """The variables that `modules_to_save` covers whole."""


def is_projection(link: Link) -> bool:
    """Tells a matrix from a convolution's kernel, which has further axes."""
    return link.variable.endswith((".w", ".kernel")) and not any(link.layout.groups[2:])


def matched(adapter: Adapter, table: WeightTable, model: str) -> Adapter:
    """Fills in `factors`, `wholes` and `tokens`, or refuses a tensor by name. The table names transformers' modules."""
    links = {_in_any_class(link.name): link for link in table}
    pairs: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    wholes = []
    tokens = []
    unknown = []
    unread = []
    for stored, tensor in sorted(adapter.tensors.items()):
        name = _WRAPPER.sub("", stored.removeprefix(PREFIX))
        factor = _FACTOR.fullmatch(name)
        has_token_rows = name.endswith(TOKEN_ROWS_SUFFIX)
        owner = factor["module"] if factor else name.removesuffix(TOKEN_ROWS_SUFFIX)
        link = links.get(_in_any_class(f"{owner}.weight" if factor or has_token_rows else name))
        if link is None or (has_token_rows and link.variable not in TOKEN_MATRICES):
            unknown.append(stored)
        elif not is_float(tensor.dtype):
            raise InputError(f"{tensor.file}: tensor {stored} is {tensor.dtype}. Save the adapter in a float type.")
        elif link.unused and link.variable != HEAD:
            unread.append(stored)
        elif has_token_rows:
            tokens.append(TrainedTokens(link, tensor, adapter.config.trained_tokens(owner)))
        elif factor:
            pairs[owner][factor["kind"]] = tensor
        else:
            module = None if ".original_module." in stored else adapter.config.saved_module(name)
            if module:
                # The link may spell the module's path for another of transformers' classes than the adapter does.
                within_module = name.removeprefix(module)
                module = link.name.removesuffix(within_module)
            wholes.append(Whole(link, tensor, module))
    if unknown:
        raise InputError(
            f"{adapter.origin} holds {first_few(unknown)}, for which {model} has no place. Check that this is the "
            f"adapter's base, with all its parts. If so, the adapter is of a kind that is not read. {MERGE_IN_PEFT}"
        )
    if unread:
        log.warning("Nothing reads %s, since those layers share another's keys and values.", first_few(unread, 2))
    factors = [
        _factors(adapter, module, pair, links[_in_any_class(f"{module}.weight")], model)
        for module, pair in pairs.items()
    ]
    if not factors:
        raise InputError(f"{adapter.origin} holds no LoRA factors that {model} would use. Save the adapter again.")
    if adapter.config.settings.values.get("trainable_token_indices") and not tokens:
        raise InputError(f"{adapter.origin} lacks the rows of its `trainable_token_indices`. Save the adapter again.")
    return replace(adapter, factors=factors, wholes=wholes, tokens=tokens)


def _in_any_class(name: str) -> str:
    """transformers' multimodal classes keep the decoder one module deeper than its text-only ones."""
    return name.replace("model.language_model.", "model.", 1)


def _factors(adapter: Adapter, module: str, pair: dict[str, LazyTensor], link: Link, model: str) -> Factors:
    config = adapter.config
    of_embedding = any("embedding" in kind for kind in pair)
    kinds = ("lora_embedding_A", "lora_embedding_B") if of_embedding else ("lora_A.weight", "lora_B.weight")
    if absent := [kind for kind in kinds if kind not in pair]:
        raise InputError(f"{adapter.origin} lacks the tensor {module}.{absent[0]}. Download or copy it again.")
    if not config.targets(module):
        raise InputError(
            f"{adapter.origin} holds factors for {module}, but `target_modules`, `exclude_modules`, `modules_to_save` "
            f"or `layers_to_transform` leaves that out. Check that {config.settings.source} is this adapter's."
        )
    if of_embedding and config.keeps_head_tied:
        raise InputError(
            f"{adapter.origin} has `ensure_weight_tying` with LoRA on {module}, which is not read. {MERGE_IN_PEFT}"
        )
    rank = config.rank_of(module)
    outputs, *inputs = link.stored_shape[::-1] if of_embedding else link.stored_shape
    expected_shapes = [[rank, *inputs], [outputs, rank]]
    for kind, expected in zip(kinds, expected_shapes, strict=True):
        shape = pair[kind].shape
        # A convolution's factors may have further axes of size 1.
        if list(shape[:2]) != expected[:2] or math.prod(shape) != math.prod(expected):
            raise InputError(
                f"{pair[kind].file}: tensor {module}.{kind} has shape {list(shape)}, not {expected}. Check "
                f"that {model} is the adapter's base, and `r` and `rank_pattern` in {config.settings.source}."
            )
    return Factors(link, pair[kinds[0]], pair[kinds[1]], config.scaling_of(module), of_embedding)

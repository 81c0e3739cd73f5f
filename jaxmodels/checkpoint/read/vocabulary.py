"""The matrices that have a row for each token: how they grow, and how the rows of new tokens go into them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.peft.contents import HEAD, TOKEN_MATRICES
from jaxmodels.checkpoint.read.variables import FLOAT32, Region, VariableSource, spans_of
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES, array_names
from jaxmodels.layers.specs import token_row_names
from jaxmodels.models.common.config import GemmaDecoderConfig
from jaxmodels.settings import Settings

_ARRAYS_BY_TOKEN = {
    array
    for matrix in TOKEN_MATRICES
    for weight_type in QUANTIZED_TYPES.values()
    for array in array_names(weight_type, matrix)
}


def text_token_count(checkpoint: Checkpoint) -> int:
    """How many ids have a row in every matrix. Gemma 3n's later ones belong to its towers."""
    decoder = checkpoint.decoder_config
    if isinstance(decoder, GemmaDecoderConfig) and decoder.per_layer_shape[-1]:
        return min(decoder.vocab_size, decoder.per_layer_shape[0])
    return decoder.vocab_size


def with_room_for_tokens(checkpoint: Checkpoint, count: int) -> Checkpoint:
    """Inserts `count` rows after those of the text tokens. They copy the row before, until others take their place.

    A stored copy of a tied head is dropped, since it would lack the new tokens' rows.
    """
    first_id = text_token_count(checkpoint)
    table = []
    tensors = dict(checkpoint.tensors)
    for link in checkpoint.table:
        if link.unused and link.variable == HEAD:
            tensors.pop(link.name, None)
            continue
        if count and link.variable in _ARRAYS_BY_TOKEN:
            old_rows = np.insert(np.arange(link.shape[0]), first_id, [first_id - 1] * count)
            link = link.replace(shape=(len(old_rows), *link.shape[1:]))
            if link.name in tensors:
                tensors[link.name] = tensors[link.name].with_rows(old_rows)
        table.append(link)
    settings = _grown_settings(checkpoint, first_id, count) if count else checkpoint.settings
    return replace(checkpoint, stored=replace(checkpoint.stored, tensors=tensors), table=table, settings=settings)


def with_text_settings(settings: Settings, values: dict[str, Any]) -> Settings:
    """Changes the decoder's settings, wherever the config keeps them."""
    if "text_config" not in settings:
        return settings.updated(values)
    outer = {key: value for key, value in values.items() if key in settings or key == "tie_word_embeddings"}
    return settings.updated(outer | {"text_config": settings.section("text_config").updated(values).values})


def _grown_settings(checkpoint: Checkpoint, first_id: int, count: int) -> Settings:
    def with_ids_moved(values: Mapping[str, Any]) -> dict[str, Any]:
        moved = dict(values)
        for key, value in values.items():
            if isinstance(value, dict):
                moved[key] = with_ids_moved(value)
            elif key.endswith(("_token_id", "vocab_offset")) and isinstance(value, int) and value >= first_id:
                moved[key] = value + count
        return moved

    decoder = checkpoint.decoder_config
    sizes = {"vocab_size": decoder.vocab_size + count}
    if isinstance(decoder, GemmaDecoderConfig):
        sizes["vocab_size_per_layer_input"] = decoder.per_layer_shape[0] + count
    return with_text_settings(checkpoint.settings.updated(with_ids_moved(checkpoint.settings.values)), sizes)


class WithRows:
    """A float matrix, with other `rows` in place of its own at the `ids`."""

    def __init__(self, matrix: VariableSource, rows: VariableSource, ids: VariableSource) -> None:
        self._matrix = matrix
        self._rows = rows
        self._ids = ids
        self.shape = matrix.shape
        self.dtype = matrix.dtype

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        values = self._matrix.read(dtype, region)
        span = spans_of(self.shape, region)[0]
        ids = self._ids.read(FLOAT32).astype(int)
        in_region = (ids >= span.start) & (ids < span.stop)
        if in_region.any():
            rows = self._rows.read(FLOAT32, (slice(None), *region[1:]))
            values[ids[in_region] - span.start] = rows[in_region]
        return values


def with_token_rows(name: str, matrix: VariableSource, sources: Mapping[str, VariableSource]) -> VariableSource:
    """Returns the float matrix of this name, with any rows that the sources hold beside it put in."""
    rows_name, ids_name = token_row_names(name)
    return WithRows(matrix, sources[rows_name], sources[ids_name]) if rows_name in sources else matrix

"""Gives a language model the tokens of `--add-tokens`: their ids, a tokenizer that has them, and their first rows."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.peft.contents import TOKEN_MATRICES
from jaxmodels.checkpoint.read.quantized import as_floats
from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource, Region, VariableSource
from jaxmodels.checkpoint.read.vocabulary import WithRows, text_token_count, with_room_for_tokens, with_token_rows
from jaxmodels.checkpoint.sidecars import FORMAT_FILE, SIDECAR_FILES, TOKENIZER_FILES, cached_folder
from jaxmodels.errors import InputError
from jaxmodels.formats import RUN_FILE
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.inputs.text.new_tokens import TokenizerEditor, check_new_tokens, check_round_trip
from jaxmodels.layers.specs import token_row_names
from jaxmodels.models.tables.links import Link

_PREFIX = "tokens/"
"""It keeps the names of the new tensors apart from the checkpoint's own."""


def with_new_tokens(checkpoint: Checkpoint, tokens: Sequence[str], *, rows_apart: bool) -> Checkpoint:
    """With `rows_apart`, the new rows are variables of their own, which can train while the matrices are frozen."""
    if not checkpoint.family.generates:
        raise InputError(f"A {checkpoint.family.name} model is no language model. Leave out --add-tokens.")
    checkpoint.require("decoder")
    checkpoint.check()
    check_new_tokens(checkpoint.tokenizer, tokens)

    editor = TokenizerEditor(checkpoint.tokenizer)
    row_count = text_token_count(checkpoint)
    spare_ids = editor.spare_ids(row_count)[: len(tokens)]
    growth = len(tokens) - len(spare_ids)
    ids = dict(zip(tokens, [*spare_ids, *range(row_count, row_count + growth)], strict=True))
    editor.make_room(row_count, growth)
    editor.add(ids)
    sidecars = replace(checkpoint.sidecars, tokenizer=_tokenizer_folder(checkpoint, editor.files()))
    model = replace(with_room_for_tokens(checkpoint, growth), sidecars=sidecars, base=checkpoint)
    check_round_trip(model.tokenizer, ids)

    spellings = {ids[token]: checkpoint.tokenizer.encode(token, start=False) for token in tokens}
    return _with_variables(model, _first_values(model, spellings, rows_apart))


def _tokenizer_folder(checkpoint: Checkpoint, changed_files: dict[str, bytes]) -> Path:
    """The sidecars beside a tokenizer come before the checkpoint's own, so they go with it."""
    names = [name for name in SIDECAR_FILES if name not in (FORMAT_FILE, RUN_FILE, *TOKENIZER_FILES)]
    paths = [checkpoint.tokenizer.file.with_name(name) for name in names]
    return cached_folder({path.name: path.read_bytes() for path in paths if path.is_file()} | changed_files)


def _first_values(model: Checkpoint, spellings: Mapping[int, list[int]], rows_apart: bool) -> dict[str, VariableSource]:
    sources: dict[str, VariableSource] = dict(model.variables(["decoder"]))
    variables: dict[str, VariableSource] = {}
    for name in TOKEN_MATRICES:
        matrix, _ = as_floats(name, sources)
        if matrix is None:
            continue
        rows_name, ids_name = token_row_names(name)
        # The tokens that an earlier run added stay in the one variable. Each is its own spelling.
        earlier_ids = sources[ids_name].read(FLOAT32).astype(int).tolist() if ids_name in sources else []
        all_spellings = {token_id: [token_id] for token_id in earlier_ids} | dict(spellings)
        rows = _MeanRows(with_token_rows(name, matrix, sources), list(all_spellings.values()))
        ids = ArraySource(np.array(list(all_spellings), FLOAT32))
        if rows_apart:
            variables |= {rows_name: rows, ids_name: ids}
        else:
            variables[name] = WithRows(matrix, rows, ids)
    return variables


class _MeanRows:
    """For each spelling, the mean of its tokens' rows. Nothing is read before they are, since `plan` has no values."""

    dtype = FLOAT32

    def __init__(self, matrix: VariableSource, spellings: list[list[int]]) -> None:
        self._matrix = matrix
        self._spellings = spellings
        self.shape = (len(spellings), *matrix.shape[1:])

    @functools.cached_property
    def _means(self) -> np.ndarray:
        @functools.cache
        def row(token_id: int) -> np.ndarray:
            return self._matrix.read(FLOAT32, (slice(token_id, token_id + 1),))[0]

        return np.stack([np.mean([row(token_id) for token_id in spelling], axis=0) for spelling in self._spellings])

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        return self._means[region].astype(dtype)


def _with_variables(model: Checkpoint, variables: Mapping[str, VariableSource]) -> Checkpoint:
    table = [link for link in model.table if link.variable not in variables]
    replaced = {link.name for link in model.table if link.variable in variables}
    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in replaced}
    for name, source in variables.items():
        table.append(Link(name, source.shape, _PREFIX + name, part="decoder"))
        tensors[_PREFIX + name] = _as_tensor(source, model.name)
    return replace(model, stored=replace(model.stored, tensors=tensors), table=table)


def _as_tensor(source: VariableSource, file: str) -> LazyTensor:
    return LazyTensor(source.shape, FLOAT32, file, lambda start, stop: source.read(FLOAT32, (slice(start, stop),)))

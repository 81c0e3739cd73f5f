"""The variables of a run with `--ship`, read as its GGUF file holds them."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from jaxmodels.checkpoint.gguf_types import block_types
from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, Region, VariableSource, aligned_zeros, spans_of
from jaxmodels.formats.gguf import BLOCK_SIZE
from jaxmodels.formats.gguf_blocks import dequantize, quantize
from jaxmodels.formats.tensor import LazyTensor, Shape, row_blocks
from jaxmodels.layers.projection.shipping import Rounding, exact_change
from jaxmodels.layers.specs import LORA_A, LORA_MASK, LORA_NAMES, TOKEN_ROWS
from jaxmodels.models.tables.links import Link


def file_roundings(checkpoint: Checkpoint, ship: str, variables: Container[str]) -> dict[str, Rounding]:
    """Returns how a file of this type rounds each of the `variables` that it does round.

    The family's own writer is given tensors of column numbers, and shows which it keeps and where it puts their values.
    """
    gguf_format = checkpoint.family.gguf
    assert gguf_format
    config = checkpoint.full_config
    links = [link for link in gguf_format.table(config) if link.part == "decoder" and link.variable in variables]
    if not links:
        return {}
    _, written = gguf_format.write_text(config, {link.name: _column_numbers(link) for link in links})
    types = block_types(written, gguf_format.float32_names, ship.upper())
    by_origin = {written[name].file: (block_type, _row_order(written[name])) for name, block_type in types.items()}
    roundings = {}
    for link in links:
        if link.name in by_origin:
            block_type, order = by_origin[link.name]
            axes = tuple(axis - len(link.piece_shape) for axis in link.layout.groups[-1])
            roundings[link.variable] = Rounding(block_type, axes, order)
    return roundings | {
        name + TOKEN_ROWS: rounding for name, rounding in roundings.items() if name + TOKEN_ROWS in variables
    }


def _column_numbers(link: Link) -> LazyTensor:
    shape = link.stored_shape

    def read_rows(start: int, stop: int) -> np.ndarray:
        return np.broadcast_to(np.arange(shape[-1], dtype=FLOAT32), (stop - start, *shape[1:]))

    return LazyTensor(shape, FLOAT32, link.name, read_rows)


def _row_order(column_numbers: LazyTensor) -> tuple[int, ...] | None:
    """Moving whole blocks changes no value, and so needs no order."""
    order = column_numbers.read_flat(0, column_numbers.shape[-1]).astype(int)
    blocks = order.reshape(-1, BLOCK_SIZE)
    keeps_blocks = np.array_equal(blocks, blocks[:, :1] // BLOCK_SIZE * BLOCK_SIZE + np.arange(BLOCK_SIZE))
    return None if keeps_blocks else tuple(order.tolist())


@dataclass(frozen=True)
class Shipped:
    """A weight with any adapter merged into it, rounded as it is read by the library that writes the file."""

    weight: VariableSource
    adapter: tuple[VariableSource, ...]
    mask: VariableSource | None
    rounding: Rounding
    leaves_rounding_to_writer: bool = False
    """The writer needs the values before rounding, since rounding them twice could move a scale."""

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    @property
    def dtype(self) -> np.dtype:
        return FLOAT32

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        spans = spans_of(self.shape, region)
        wanted = [slice(span.start, span.stop) for span in spans]
        within = [slice(None)] * len(spans)
        for axis in self.rounding.axes:  # Only whole rows of the file can be rounded.
            within[axis] = wanted[axis]
            wanted[axis] = slice(None)
        first_axis_has_blocks = -len(spans) in self.rounding.axes
        result = aligned_zeros(tuple(map(len, spans)), dtype)
        start = 0
        for rows in [slice(None)] if first_axis_has_blocks else row_blocks(spans[0], self.shape):
            values = self._merged((rows, *wanted[1:]))
            values = (values if self.leaves_rounding_to_writer else self._rounded(values))[tuple(within)]
            result[start : start + len(values)] = values
            start += len(values)
        return result

    def _merged(self, region: Region) -> np.ndarray:
        weight = self.weight.read(FLOAT32, region)
        if not self.adapter:
            return weight
        a, b, scaling = self.adapter
        stacks = region[: len(scaling.shape)]
        outputs = [region[axis] for axis in range(len(stacks) - len(region), 0) if axis not in self.rounding.axes]
        of_b = (*stacks, slice(None), *outputs)
        masked_b = b.read(FLOAT32, of_b)
        if self.mask:
            masked_b = masked_b * np.broadcast_to(self.mask.read(FLOAT32), b.shape)[of_b]
        change = exact_change(a.read(FLOAT32, stacks), masked_b, scaling.read(FLOAT32, stacks), self.rounding.axes)
        return weight + change

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        block_type = self.rounding.block_type
        blocks = self.rounding.in_blocks(values).swapaxes(-1, -2)
        rounded = dequantize(quantize(blocks.reshape(-1, BLOCK_SIZE), block_type), block_type)
        return self.rounding.from_blocks(rounded.reshape(blocks.shape).swapaxes(-1, -2), values.shape)


def has_adapter(weight_name: str, variables: Container[str]) -> bool:
    return f"{weight_name.rpartition('.')[0]}.{LORA_A}" in variables


def shipped_sources(
    sources: Mapping[str, VariableSource], roundings: Mapping[str, Rounding]
) -> dict[str, VariableSource]:
    """Returns the sources with these weights rounded, and without the adapters that have gone into them."""
    shipped = dict(sources)
    for name, rounding in roundings.items():
        owner = name.rpartition(".")[0]
        adapter = tuple(shipped.pop(f"{owner}.{piece}") for piece in LORA_NAMES) if has_adapter(name, sources) else ()
        mask = shipped.pop(f"{owner}.{LORA_MASK}", None)
        shipped[name] = Shipped(sources[name], adapter, mask, rounding)
    return shipped


def for_the_writer(sources: Mapping[str, VariableSource]) -> dict[str, VariableSource]:
    return {
        name: replace(source, leaves_rounding_to_writer=True) if isinstance(source, Shipped) else source
        for name, source in sources.items()
    }

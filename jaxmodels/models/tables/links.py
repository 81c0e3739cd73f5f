"""Weight tables: which stored tensor holds which piece of which variable, and in what layout.

A table is data and runs both ways, so loading, `inspect` and `convert` cannot disagree.
"""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxmodels.formats.tensor import Shape


@dataclass(frozen=True)
class Layout:
    """How a piece of a variable becomes its stored tensor: the axes are put in `order`, then merged into `groups`."""

    order: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]


@functools.cache
def parse_layout(text: str, rank: int) -> Layout:
    """Reads "NDH -> (NH)D". A 1 on the right adds an axis, and an empty text changes nothing."""
    if not text:
        return Layout(tuple(range(rank)), tuple((axis,) for axis in range(rank)))
    letters, stored = text.split(" -> ")
    stored_axes = re.findall(r"\(\w+\)|\w", stored)
    groups = tuple(tuple(letters.index(letter) for letter in stored_axis.strip("(1)")) for stored_axis in stored_axes)
    return Layout(sum(groups, ()), groups)


@dataclass(frozen=True)
class Link:
    """One stored tensor, which holds `variable[index]`."""

    variable: str
    shape: Shape
    """The shape of the whole variable."""
    name: str
    layout_text: str = ""
    index: tuple[int, ...] = ()
    stacks: int = 0
    """How many of the variable's leading axes count layers."""
    part: str = ""
    unused: bool = False
    """Whether nothing reads it, although some checkpoints carry it."""
    default: tuple[float, ...] | None = None
    """The values, for a tensor that some releases lack."""
    keep_dtype: bool = False
    """Whether a conversion to another dtype leaves it alone."""
    limit: float | None = None
    """A magnitude to which the values are clipped on reading."""
    shift: float = 0.0
    """What is added to the values on reading."""
    within: Shape = ()
    """The stored tensor's shape, if several links share it."""
    offset: int = 0
    """How many of that tensor's values come before this link's."""

    @property
    def piece_shape(self) -> Shape:
        return self.shape[len(self.index) :]

    @property
    def layout(self) -> Layout:
        return parse_layout(self.layout_text, len(self.piece_shape))

    @property
    def stored_piece_shape(self) -> Shape:
        piece = self.piece_shape
        return tuple(math.prod(piece[axis] for axis in group) for group in self.layout.groups)

    @property
    def stored_shape(self) -> Shape:
        return self.within or self.stored_piece_shape

    def replace(self, **changes: Any) -> "Link":
        """As `dataclasses.replace`, but quick enough for `inspect` to try every released size."""
        copy = object.__new__(Link)
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def fits(self, shape: Shape) -> bool:
        """Compares shapes without their axes of length 1, which writers differ in and which move no value."""
        return [size for size in shape if size != 1] == [size for size in self.stored_shape if size != 1]


WeightTable = list[Link]

TRANSPOSED = "IO -> OI"
CONVOLUTION = "HWIO -> OIHW"


def link(variable: str, shape: Shape, names: str | Sequence[str], layout: str = "") -> WeightTable:
    """Links a variable to a stored tensor. Several names split the variable along its first axis."""
    if isinstance(names, str):
        return [Link(variable, shape, names, layout)]
    return [Link(variable, shape, name, layout, (row,)) for row, name in enumerate(names)]


def norms(features: int, **names: str) -> WeightTable:
    """Links each norm of a module to the stored module that holds its `weight`."""
    return [Link(f"{module}.scale", (features,), f"{name}.weight") for module, name in names.items()]


def with_bias(weight: WeightTable, shape: Shape, layout: str = "") -> WeightTable:
    """Adds the bias of a projection, a convolution or a norm, named and split as its weight is."""
    module = weight[0].variable.rpartition(".")[0]
    names = [row.name.removesuffix("weight") + "bias" for row in weight]
    return weight + link(f"{module}.bias", shape, names if weight[0].index else names[0], layout)


def layer_norms(features: int, **names: str) -> WeightTable:
    table = []
    for norm in norms(features, **names):
        table += with_bias([norm], (features,))
    return table


def convolution(module: str, name: str, shape: Shape, layout: str = CONVOLUTION) -> WeightTable:
    """Links a kernel [height, width, inputs, outputs] with its bias."""
    return with_bias(link(f"{module}.kernel", shape, f"{name}.weight", layout), shape[-1:])


def linear(module: str, name: str, inputs: int, outputs: int, layout: str = TRANSPOSED) -> WeightTable:
    """Links a plain projection [inputs, outputs] with its bias."""
    return with_bias(link(f"{module}.w", (inputs, outputs), f"{name}.weight", layout), (outputs,))


def joined(name: str, table: WeightTable, *, new_axis: bool = False) -> WeightTable:
    """Stores the links one after another in one tensor, along its first axis or along a new one."""
    first_shape = table[0].stored_piece_shape
    joined_shape = (
        (len(table), *first_shape) if new_axis else (sum(row.stored_piece_shape[0] for row in table), *first_shape[1:])
    )
    offsets = itertools.accumulate((math.prod(row.stored_piece_shape) for row in table), initial=0)
    return [
        row.replace(name=name, within=joined_shape, offset=offset) for row, offset in zip(table, offsets, strict=False)
    ]


def under(module: str, prefix: str, table: Iterable[Link]) -> WeightTable:
    """Puts the variables under `module` and the stored names under `prefix`. Either may be empty."""
    return [row.replace(variable=_prefixed(module, row.variable), name=_prefixed(prefix, row.name)) for row in table]


def stacked(module: str, layers: Sequence[WeightTable]) -> WeightTable:
    """Puts each layer's tensors in one row of the variables of a `StackedLayers`."""
    return [
        row.replace(
            variable=f"{module}.block.{row.variable}",
            shape=(len(layers), *row.shape),
            index=(i, *row.index),
            stacks=row.stacks + 1,
        )
        for i, layer in enumerate(layers)
        for row in layer
    ]


def in_part(part: str, table: WeightTable) -> WeightTable:
    return [row.replace(part=part) for row in table]


def unused(table: WeightTable, when: bool = True) -> WeightTable:
    return [row.replace(unused=True) for row in table] if when else table


def renamed(table: WeightTable, rename: Callable[[str], str]) -> WeightTable:
    return [row.replace(name=rename(row.name)) for row in table]


def substituting(rules: Sequence[tuple[str, str]]) -> Callable[[str], str]:
    """Returns a function that renames by regular expressions, applied in order."""
    patterns = [(re.compile(pattern), replacement) for pattern, replacement in rules]

    def rename(name: str) -> str:
        for pattern, replacement in patterns:
            if pattern.search(name):  # Searching first is quicker, since most rules do not match.
                name = pattern.sub(replacement, name)
        return name

    return rename


def native(table: WeightTable) -> WeightTable:
    """Returns the table of the native format, which stores each variable whole under its own path."""
    whole = {"layout_text": "", "index": (), "within": (), "offset": 0, "shift": 0.0}
    by_variable = {row.variable: row for row in table}
    return [row.replace(name=variable, **whole) for variable, row in by_variable.items()]


def _prefixed(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name

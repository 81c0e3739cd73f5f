"""Loads Gemma's per-layer table into the host's memory, without passing it through a device."""

import weakref
from collections.abc import Mapping

import jax

from jaxmodels.checkpoint.read.variables import VariableSource
from jaxmodels.layers.projection.embedder import PER_LAYER_TABLE, GemmaEmbedder
from jaxmodels.layers.projection.host_table import HostTable
from jaxmodels.layers.projection.weight_types import Weight
from jaxmodels.progress import elapsed_time


def move_table_to_host(
    embedder: GemmaEmbedder, abstract: Mapping[str, jax.ShapeDtypeStruct], sources: Mapping[str, VariableSource]
) -> HostTable:
    """Takes the per-layer table out of an abstract embedder's variables, and reads nothing yet.

    `abstract` has its `table_arrays` in their order, under the names of their sources.
    """
    weight_type = embedder.weight_type(PER_LAYER_TABLE)
    table_sources = {name: sources[name] for name in abstract}

    def read() -> Weight:
        return weight_type(*(source.read(abstract[name].dtype) for name, source in table_sources.items()))

    table = HostTable(next(iter(abstract)), weight_type(*abstract.values()), read)
    embedder.use_host_table(table)
    return table


def load_table(table: HostTable, owner: object) -> None:
    """Reads a table into the host's memory, where it stays as long as its `owner` lives."""
    with elapsed_time("Loading the per-layer table"):
        table.load()
    weakref.finalize(owner, table.release)

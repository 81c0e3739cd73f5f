"""Keeps frozen weights off a chip that is short of memory: idle towers, and Gemma's per-layer table.

This is chosen before anything is loaded, since loading alone may overflow the chip. So it goes by the model's sizes,
where `fitting.py` asks the compiler.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.host_tables import move_table_to_host
from jaxmodels.checkpoint.read.variables import VariableSource
from jaxmodels.inputs.media import TOWER_OF, TOWERS
from jaxmodels.layers.projection.embedder import GemmaEmbedder, embedder_with_table
from jaxmodels.layers.projection.host_table import HostTable
from jaxmodels.layers.projection.weight_types import Weight
from jaxmodels.layers.variables import Constant, named, named_variables
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import Devices, bytes_per_device
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.tokens import TokenObjective
from jaxmodels.training.reference import name_among
from jaxmodels.training.run_data import RunData
from jaxmodels.training.step.train_step import AnyBatch, Arrays, BatchWithRows, TrainStep

# A step's working memory, in units of one hidden state for each token and layer. The figures are on the high side,
# since weights that stay on the chip when they should not make a run fail.
_WITHOUT_REMAT = 48
_BESIDE_LAYER_INPUTS = 4
_FOR_TOWERS = 5
# For the logits, the attention scores, the compiled code and fragmentation.
_SPARE_BYTES = 3 << 30


@dataclass(frozen=True)
class Workload:
    """What a run's data asks of a language model."""

    length: int
    """The tokens in a sequence."""
    media_kinds: frozenset[str]
    is_streamed: bool = False
    """Any later row of a stream may bring media of another kind."""

    @classmethod
    def of(cls, objective: Objective, data: RunData) -> Self | None:
        if not isinstance(objective, TokenObjective):
            return None
        sources = data.batches, *data.validation.values()
        kinds = frozenset(kind for source in sources for kind in source.dataset.media_kinds)
        return cls(objective.length_of(data.batches.dataset), kinds, data.is_streamed)

    @property
    def idle_towers(self) -> list[str]:
        used = {TOWER_OF[kind] for kind in self.media_kinds}
        return [] if self.is_streamed else [tower for tower in TOWERS if tower not in used]


class Offloading:
    """Takes weights out of a step's modules and its frozen arrays. No result depends on it, and nothing stored does."""

    def __init__(self, step: TrainStep, frozen: Arrays, sources: Mapping[str, VariableSource]) -> None:
        """The `frozen` arrays are abstract. It starts with everything on the chip."""
        self.step = step
        self.frozen = frozen
        self.towers: list[str] = []
        """The parts whose encoders are not loaded."""
        self.tables: dict[str, HostTable] = {}
        """Those on the host, by their names among the frozen arrays. A reference may have one of its own."""
        self._whole_module = step.module
        self._all_frozen = frozen
        self._sources = sources
        self._embedder_of: dict[str, GemmaEmbedder] = {}

    def fit(self, workload: Workload, free_bytes: int, devices: Devices) -> None:
        """Chooses what to leave out. `free_bytes` is what a chip would have left with all the weights on it.

        Idle towers cost a step nothing to leave out, so they go even where that only allows less remat. A table's rows
        must be sent for each batch and each sampled token, so it goes only where the step might not fit at all.
        """
        module = self.step.module
        objective = self.step.objective
        if not isinstance(module, LanguageModel) or not isinstance(objective, TokenObjective):
            return
        config = objective.config
        decoder = module.decoder_config
        batch_tokens = config.batch.size // devices.batch_shards * objective.sequences_per_row * workload.length
        bytes_per_token = len(decoder.attention) * decoder.hidden_size * np.dtype(config.weights.dtype).itemsize
        unit_bytes = batch_tokens // config.job.accumulate // devices.context_shards * bytes_per_token
        room = free_bytes - _SPARE_BYTES
        if room >= _WITHOUT_REMAT * unit_bytes:
            return
        self.step = replace(self.step, module=nnx.clone(module), reference=nnx.clone(self.step.reference))
        if objective.reads_only_its_batch:
            self._leave_out_towers(workload.idle_towers)
        room += bytes_per_device(self._all_frozen) - bytes_per_device(self.frozen)
        streams = getattr(decoder, "streams", 1)  # Each of Gemma 3n's is a part of a layer's input.
        with_full_remat = streams + _BESIDE_LAYER_INPUTS + (_FOR_TOWERS if workload.media_kinds else 0)
        if room < with_full_remat * unit_bytes:
            self._move_tables(batch_tokens)

    @property
    def left_out(self) -> list[str]:
        """Names what is not on the chip, for the user."""
        names = [f"{tower} tower" for tower in self.towers]
        return [*names, "per-layer table"] if self.tables else names

    def with_rows(
        self, batch: AnyBatch, take: Callable[[HostTable, np.ndarray], Weight] = HostTable.gather
    ) -> AnyBatch:
        """Adds the tables' rows for its tokens to a batch on the host. Any other tokens' rows are fetched."""
        objective = self.step.objective
        if not (self.tables and isinstance(objective, TokenObjective) and objective.reads_only_its_batch):
            return batch
        tokens = objective.tokens_of(batch)
        rows = {name: take(table, self._embedder_of[name].ids_in_table(tokens)) for name, table in self.tables.items()}
        return BatchWithRows(batch, rows)

    def add_idle_towers(self, module: nnx.Module) -> None:
        """Gives a filled module the towers that it lacks, which stay on the chip only as long as it lives."""
        for tower in self.towers:
            attribute = _encoder_of(tower)
            encoder = nnx.clone(getattr(self._whole_module, attribute))
            for path, variable in named_variables(encoder).items():
                name = f"{attribute}.{path}"
                values = self._idle_values[name]
                sharding = self._all_frozen[name].sharding
                variable.set_value(jax.make_array_from_callback(values.shape, sharding, values.__getitem__))
            setattr(module, attribute, encoder)

    @functools.cached_property
    def _idle_values(self) -> dict[str, np.ndarray]:
        """A callback may ask for them at every step, and reading them may mean quantising them."""
        prefixes = tuple(f"{_encoder_of(tower)}." for tower in self.towers)
        idle = {name: array for name, array in self._all_frozen.items() if name.startswith(prefixes)}
        return {name: self._sources[name].read(array.dtype) for name, array in idle.items()}

    def _leave_out_towers(self, idle_towers: Iterable[str]) -> None:
        """Only the encoders go. Gemma 3n embeds some ids by the rest of a tower's part, even in text."""
        for tower in idle_towers:
            attribute = _encoder_of(tower)
            if hasattr(self.step.reference, attribute):
                delattr(self.step.reference, attribute)
            encoder = getattr(self.step.module, attribute, None)
            if encoder and all(f"{attribute}.{path}" in self.frozen for path in named_variables(encoder)):
                delattr(self.step.module, attribute)
                self.towers.append(tower)
        self._drop_unused_arrays()

    def _move_tables(self, batch_tokens: int) -> None:
        for module, frozen_name in self._modules():
            embedder = embedder_with_table(module)
            if embedder is None:
                continue
            names = [frozen_name(f"embedder.{name}") for name in embedder.table_arrays]
            if any(name not in self.frozen for name in names):
                continue  # It is trained.
            abstract = {name: self.frozen[name] for name in names}
            table_name = names[0]
            values = abstract[table_name]
            if batch_tokens >= values.sharding.shard_shape(values.shape)[0]:
                continue  # The rows would outweigh a chip's share of the table.
            if table_name in self.tables:
                embedder.use_host_table(self.tables[table_name])
            else:
                self.tables[table_name] = move_table_to_host(embedder, abstract, self._sources)
                self._embedder_of[table_name] = embedder
        self._drop_unused_arrays()

    def _modules(self) -> list[tuple[nnx.Module, Callable[[str], str]]]:
        """Returns the step's modules, each with a function from a variable's path to its name among the arrays."""
        modules: list[tuple[nnx.Module, Callable[[str], str]]] = [(self.step.module, lambda path: path)]
        if self.step.reference is not None:
            modules.append((self.step.reference, functools.partial(name_among, self._all_frozen)))
        return modules

    def _drop_unused_arrays(self) -> None:
        """An idle tower's clip ranges stay, since every checkpoint of the run holds them."""
        used = {frozen_name(path) for module, frozen_name in self._modules() for path in named_variables(module)}
        used |= named(self._whole_module, Constant).keys()
        self.frozen = {name: array for name, array in self.frozen.items() if name in used}


def _encoder_of(tower: str) -> str:
    return f"{tower}_encoder"

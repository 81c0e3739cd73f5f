"""What a user's own training loop needs of a loaded model: adapters, batches, and a way to save it."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from jaxmodels.checkpoint.read import user_heads
from jaxmodels.checkpoint.read.load import module_and_sources, place
from jaxmodels.checkpoint.read.variables import VariableSource
from jaxmodels.checkpoint.write.save import require_new_folder
from jaxmodels.checkpoint.write.sidecars import write_sidecars
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.checking import Findings, check_rows
from jaxmodels.data.examples.tokens import TokenExample, TokenExampleMaker
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources.opening import Data, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.files import atomic_write
from jaxmodels.formats.tensor import row_blocks
from jaxmodels.inference.preprocessing import batch_of_examples
from jaxmodels.inference.runner import Runner
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.embedder import host_table_of
from jaxmodels.layers.variables import named, named_variables, sharding_of
from jaxmodels.models.common.batches import check_batch
from jaxmodels.progress import log, progress
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.lora import add_adapters
from jaxmodels.training.model_defaults import fit_to_model
from jaxmodels.training.parts import PROJECTOR
from jaxmodels.training.run_folder.record import model_notes, write_record
from jaxmodels.training.user_heads import heads_to_save


def add_lora(runner: Runner, **settings: Any) -> None:
    """Takes keywords of `finetune`, so that it adds the very adapters which that would."""
    _refuse_shipped(runner)
    if _adapted_paths(runner.module):
        raise InputError("The model has adapters already. Train those, or merge them with `export` and load that.")
    checkpoint, config = fit_to_model(runner.checkpoint, TrainingConfig.of(steps=1, **settings))
    parts = config.weights.parts
    if not config.lora.rank:
        raise InputError("The rank is 0. Give at least 1.")
    if absent := [part for part in parts if part not in (*runner.parts, PROJECTOR)]:
        raise InputError(f"The {absent[0]} part was not loaded. Add it to the `parts` of `load`.")
    sources = add_adapters(checkpoint, runner.module, config, stored={}).first_values
    if not sources:
        raise InputError(f"The {' and '.join(parts)} part has no projection to adapt. Choose another.")
    mesh = runner.devices.mesh
    variables = {name: variable for name, variable in named_variables(runner.module).items() if name in sources}
    abstract = {
        name: jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding_of(variable, mesh))
        for name, variable in variables.items()
    }
    for name, array in place(sources, abstract).items():
        variables[name].set_value(array)


def _refuse_shipped(runner: Runner) -> None:
    cure = "Train it on with `finetune`, or `export` it and load that."
    runner.checkpoint.refuse_if_shipped("your own loop would leave that rounding out", cure)


def _adapted_paths(module: nnx.Module) -> set[str]:
    return {path for path, einsum in named(module, Einsum).items() if einsum.lora_rank}


class BatchMaker:
    def __init__(self, runner: Runner) -> None:
        runner.require("generate")
        self._runner = runner
        self._told = set[str]()
        self._make = TokenExampleMaker(runner.checkpoint, runner.max_image_tokens)

    def __call__(self, data: Data, length: int | None, options: DataOptions) -> TokenBatch:
        rows = open_rows(data, options)
        findings = Findings()
        read = functools.partial(self._example, length=length)
        checked = check_rows(range(len(rows)), lambda number: read(rows[number]), findings, options.workers)
        examples = [example for _, _, example in checked]
        for note in self._told & findings.notes.keys():  # A loop would repeat them in every step.
            del findings.notes[note]
        self._told |= findings.notes.keys()
        findings.report(rows)
        batch = batch_of_examples(examples, length)
        self._runner.require(*batch.media)
        check_batch(self._runner.module.config, batch)
        return batch

    def _example(self, row: Row, length: int | None) -> tuple[Row, TokenExample]:
        example = self._make(row)
        longest = min(length or np.inf, self._runner.module.decoder_config.max_position_embeddings)
        if not 1 <= example.length - 1 <= longest:
            raise InputError(
                f"{row.place}: it has {example.length} tokens, and a row needs 2 to {longest + 1}. Leave it out, or "
                "raise `length` if the model's context allows."
            )
        return row, example


def save(runner: Runner, out: Path) -> None:
    """Writes the variables that differ from the checkpoint's, as a run of one step, which names that as its base.

    The user's heads are written whole, beside them.
    """
    require_new_folder(out)
    _refuse_shipped(runner)
    if jax.process_count() > 1:
        raise InputError("`save` works on one host. On several, give your loss to `finetune`, which saves from all.")
    checkpoint = runner.checkpoint
    known, sources = module_and_sources(checkpoint, runner.parts, runner.quant, keep_quantized=runner.keep_quantized)
    if table := host_table_of(runner.module):
        known.embedder.use_host_table(table)
    heads = heads_to_save(runner, known)
    in_module = named_variables(runner.module)
    variables = {name: variable for name, variable in in_module.items() if name.partition(".")[0] not in heads}
    adapted = _adapted_paths(runner.module)
    adapter_variables = {name for name in variables if name.rpartition(".lora_")[0] in adapted}
    expected = adapter_variables | named_variables(known).keys()
    if foreign := sorted(variables.keys() ^ expected):
        raise InputError(
            f"The module's {foreign[0]} is not as the model has it, so `load` could not open the result. Leave the "
            "model's own layers in place, and give a head of yours a new attribute, as in `module.classifier`."
        )
    changed = {}
    with progress("Comparing", len(variables), "variable") as bar:
        for name, variable in variables.items():
            if name not in sources or _differs(variable[...], sources[name]):
                changed[name] = np.asarray(variable[...])
            bar.update()
    if not (changed or heads):
        raise InputError(f"The weights are still those of {checkpoint.name}. Update `model.module` before you save it.")
    if broken := [name for name, array in changed.items() if not np.isfinite(array).all()]:
        raise InputError(f"{broken[0]} holds NaN or infinite values, so nothing is saved. Try a lower learning rate.")
    tensors = changed | {user_heads.PREFIX + path: array for head in heads.values() for path, array in head.items()}
    with atomic_write(out) as scratch:
        scratch.mkdir()
        settings = {"quant": runner.quant, "max_image_tokens": runner.max_image_tokens}
        write_record(scratch, model_notes(checkpoint), settings | checkpoint.fingerprints)
        write_sidecars(checkpoint, scratch, format_version=user_heads.FORMAT_VERSION if heads else 1)
        with ocp.CheckpointManager(scratch / "checkpoints") as manager:
            manager.save(1, args=ocp.args.Composite(weights=ocp.args.PyTreeSave(tensors)))
    saved = [f"the head `{name}`" for name in heads] + ([f"{len(changed)} variables"] if changed else [])
    log.info("Saved %s to %s. The rest stays in %s, so keep that.", " and ".join(saved), out, checkpoint.name)


def _differs(array: jax.Array, source: VariableSource) -> bool:
    """Compares a block of rows at a time, since one table can be half of the model."""
    if array.shape != source.shape:
        raise InputError(
            f"A variable has the shape {array.shape}, and not {source.shape}, so `load` could not open it."
        )
    regions = [(rows,) for rows in row_blocks(range(len(array)), array.shape)] if array.ndim else [()]
    return not all(np.array_equal(array[region], source.read(array.dtype, region)) for region in regions)

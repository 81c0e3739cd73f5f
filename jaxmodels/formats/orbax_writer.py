"""Writing Orbax trees a block at a time, because one embedding matrix can be too large to hold twice."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore as ts

from jaxmodels.formats.tensor import LazyTensor

_CHUNK_BYTES = 1 << 24
_COMMIT_BYTES = 1 << 28


class _LazyHandler(ocp.type_handlers.NumpyHandler):
    """Stores a `LazyTensor` as Orbax stores a NumPy array, in chunks of whole rows."""

    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> Sequence[Any]:
        # Every commit adds a copy of the store's index, so there are few. Until one, the values wait in memory.
        transaction = ts.Transaction(atomic=True)
        uncommitted_bytes = 0
        for tensor, info in zip(values, infos, strict=True):
            await info.await_path_creation()
            shape = tensor.shape
            row_bytes = math.prod(tensor.shape[1:]) * tensor.dtype.itemsize
            length = shape[0] if shape else 1
            rows = min(max(_CHUNK_BYTES // row_bytes, 1), length)
            chunk = (rows, *shape[1:]) if shape else ()
            spec = ocp.type_handlers.get_json_tspec_write(info, True, shape, chunk, tensor.dtype, process_index=0)
            array = await ts.open(spec, create=True, context=info.ts_context, transaction=transaction)
            for start in range(0, length, rows):
                stop = min(start + rows, length)
                target = array[start:stop] if shape else array
                await target.write(tensor.read_rows(start, stop).reshape(target.shape))
                uncommitted_bytes += rows * row_bytes
                if uncommitted_bytes > _COMMIT_BYTES:
                    await transaction.commit_async()
                    transaction = ts.Transaction(atomic=True)
                    uncommitted_bytes = 0
                    array = array.with_transaction(transaction)
        await transaction.commit_async()
        return []


def write_tree(folder: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Writes the tensors as a tree, which nests their names at the dots."""
    tree: dict[str, Any] = {}
    for name, tensor in tensors.items():
        *parents, leaf = name.split(".")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[leaf] = tensor
    arrays = jax.Array, ocp.type_handlers.get_type_handler(jax.Array)  # Orbax warns of a registry without them.
    registry = ocp.type_handlers.create_type_handler_registry((LazyTensor, _LazyHandler()), arrays)
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry)) as checkpointer:
        checkpointer.save(folder.resolve(), tree)
    # Orbax's own text names the folder's path, which should not travel with a published model.
    (folder / "commit_success.txt").write_text("Checkpoint commit was successful\n")

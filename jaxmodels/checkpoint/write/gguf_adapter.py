"""Exports a checkpoint's LoRA adapters as GGUF, for llama.cpp's `--lora`."""

import statistics
from pathlib import Path

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.write.gguf import architecture_of, in_file_layout, is_one_file
from jaxmodels.checkpoint.write.peft import factors_of, history_of, require_stored_base, saved_modules
from jaxmodels.checkpoint.write.save import require_new_folder, table_for
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import atomic_write
from jaxmodels.formats import gguf
from jaxmodels.formats.tensor import LazyTensor
from jaxmodels.layers.specs import LORA_A, TOKEN_ROWS, Quant
from jaxmodels.models.common.family import Tensors
from jaxmodels.models.common.gguf import constant
from jaxmodels.models.tables.links import Link, WeightTable

ADAPTER_FILE = "adapter.gguf"
# llama.cpp multiplies by these directly, and so never applies an adapter to them.
_NEVER_ADAPTED = ("per_layer_model_proj.weight", "altup_proj.weight", "altup_unembd_proj.weight")
_USUAL_TARGETS = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"


def export_gguf_adapter(checkpoint: Checkpoint, out: Path, quant: Quant | None = None) -> int:
    require_new_folder(out)
    table = table_for(checkpoint, "gguf")
    if not checkpoint.has_adapters:
        raise InputError(f"{checkpoint.name} has no LoRA adapters. Use --to gguf, or train with --lora-rank.")
    checkpoint.refuse_if_shipped("an adapter would leave that rounding out", "Use --to gguf.")
    _require_only_adapters(checkpoint, table)
    require_stored_base(checkpoint, quant, "llama.cpp")
    sources = checkpoint.variables(checkpoint.parts)
    links = [link for link in table if link.part == "decoder"]
    adapters = {link.name: factors for link in links if (factors := factors_of(link, sources))}
    # A family may put a matrix's rows or columns in another order, which its factors must follow.
    rows, columns = (in_file_layout(checkpoint, _numbered(links, axis)) for axis in (0, -1))
    alpha = statistics.mode(factors.alpha for factors in adapters.values())
    tensors = {}
    for name, factors in adapters.items():
        row_order = rows[name].read()[:, 0].astype(int)
        column_order = columns[name].read_rows(0, 1).ravel().astype(int)
        # The file has one alpha, which llama.cpp divides by each adapter's own rank.
        up = factors.b[row_order] * np.float32(factors.alpha / alpha)
        tensors[f"{name}.lora_a"] = constant(name, factors.a[:, column_order])
        tensors[f"{name}.lora_b"] = constant(name, up)
    metadata = {
        gguf.ARCHITECTURE: architecture_of(checkpoint),
        gguf.TYPE: "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(alpha),
    }
    with atomic_write(out) as scratch:
        if not is_one_file(out):
            scratch.mkdir()
        gguf.write_file(scratch if is_one_file(out) else scratch / ADAPTER_FILE, metadata, tensors)
    return len(tensors)


def _require_only_adapters(checkpoint: Checkpoint, table: WeightTable) -> None:
    """Refuses whatever else the model has learnt, which the file would lose."""
    variables = checkpoint.variables(checkpoint.parts)
    lost = [whole.link.name for whole in saved_modules(checkpoint, history_of(checkpoint))]
    lost += [name for name in variables if name.endswith(TOKEN_ROWS)]
    if checkpoint.adapter:
        lost += [factors.link.name for factors in checkpoint.adapter.factors if not factors.on_projection]
    adaptable = {
        link.variable.rpartition(".")[0]
        for link in table
        if link.part == "decoder" and len(link.stored_shape) == 2 and link.name not in _NEVER_ADAPTED
    }
    adapted = {name.removesuffix(f".{LORA_A}") for name in variables if name.endswith(f".{LORA_A}")}
    if lost := lost + sorted(adapted - adaptable):
        raise InputError(
            f"{checkpoint.name} changes {first_few(lost)}, to which llama.cpp applies no adapter. Use --to gguf for "
            f"the merged model, or train only the decoder, with --lora-targets {_USUAL_TARGETS}."
        )


def _numbered(links: WeightTable, axis: int) -> Tensors:
    """Returns tensors whose values are their own positions along this axis."""

    def numbered(link: Link) -> LazyTensor:
        shape = link.stored_shape
        positions = np.indices(shape, FLOAT32, sparse=True)[axis]
        return constant(link.name, np.broadcast_to(positions, shape))

    return {link.name: numbered(link) for link in links if link.stored_shape}

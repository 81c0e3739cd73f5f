"""Compiles the decoding step for a GPU that need not be there, and sets what it moves against what it must read.

python -m benchmarks.decoding [--ckpt MODEL] [--gpu h100] [--batch 1 32] [--cache 1024 8192]

It needs XLA's GPU compiler, as `plan` does, and prices by the same rules. No figure is measured.
"""

import argparse
import itertools
import json
from typing import Any

import jax
import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import abstract_module
from jaxmodels.checkpoint.read.opening import open_without_weights
from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.inference import cache_passes, passes
from jaxmodels.inference.compilation import FlatModule
from jaxmodels.inference.paged_session import PagedSession
from jaxmodels.inference.session import DecodeSession, RowRequest, page_count
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.projection.embedder import PER_LAYER_TABLE
from jaxmodels.layers.variables import dtype_of, named_variables
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.chips import GPUS
from jaxmodels.parallel.sharding import ONE_DEVICE
from jaxmodels.training.planning import roofline
from jaxmodels.training.planning.gpu_node import GpuNode

# The settings are traced, so one program serves them all, and they only decide which of its branches run.
_PLAIN_REQUEST = {"adjusted": False, "ranked": False}
SETTINGS = {
    "greedy": _PLAIN_REQUEST | {"sampled": False},
    # A top-k of up to 128, such as Gemma's 64, is always settled among the candidates, with any top-p.
    "top-k and top-p": _PLAIN_REQUEST | {"sampled": True, "settled": True},
    "searched": _PLAIN_REQUEST | {"sampled": True, "settled": False},
}


def abstract_decoder(checkpoint: Checkpoint) -> LanguageModel:
    module = abstract_module(checkpoint.family, checkpoint.config(["decoder"]))
    for variable in named_variables(module).values():
        variable.set_value(jax.ShapeDtypeStruct(variable.shape, dtype_of(variable, BFLOAT16)))
    return module


def compile_decoding(module: LanguageModel, batch: int, length: int, device: Any) -> str:
    """As in the engine, a lone row has a whole cache, and a batch has pages."""
    if batch == 1:
        session = DecodeSession(module, batch)
        session.capacity = length
    else:
        session = PagedSession(module, batch, ONE_DEVICE, length, batch * page_count(length))
    inputs = session.decode_inputs({0: RowRequest(0, 1, GenerationSettings())})
    if inputs.page_table is None:
        cache = jax.eval_shape(lambda: module.empty_cache(batch, length))
    else:
        flat = FlatModule.of(module)
        _, cache = cache_passes.empty_pools.jitted.eval_shape(flat, (), inputs.page_table, None, length)
    stop_ids = np.zeros(3, np.int32)
    on_device = jax.sharding.make_single_device_sharding(device)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_device),
        (FlatModule.of(module), cache, inputs, stop_ids),
    )
    # These are the options that `execution` gives on a host with such a device.
    with executing(ExecutionOptions.for_device(device, None), device=None):
        return passes.decode.jitted.lower(*arguments).compile().as_text()


def needed_bytes(module: LanguageModel, batch: int, length: int) -> int:
    """Counts a dense decoder's multiplied weights, and the full cache that each layer reads, its own or another's."""
    looked_up = [PER_LAYER_TABLE] if module.tied_head else [PER_LAYER_TABLE, "input_embedding"]
    weights = [variable for name, variable in named_variables(module).items() if not name.endswith(tuple(looked_up))]
    cache = jax.eval_shape(lambda: module.empty_cache(batch, length))
    specs = module.decoder_config.attention
    read = [cache[spec.kv_source] if own is None else own for own, spec in zip(cache, specs, strict=True)]
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves((weights, read)))


def price_decoding(module: LanguageModel, batch: int, length: int, node: GpuNode) -> dict[str, roofline.Estimate]:
    """Prices a call that makes one token, so the work before its loop counts in full."""
    program = compile_decoding(module, batch, length, node.devices()[0])
    return {name: roofline.estimate(program, node.gpu, 1, conditions) for name, conditions in SETTINGS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ckpt", default="gemma4", help="a model without experts")
    parser.add_argument("--config", help="a config.json in place of the model's, such as one with fewer layers")
    parser.add_argument("--gpu", default="h100", choices=GPUS)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32], help="powers of two")
    parser.add_argument("--cache", type=int, nargs="+", default=[1024, 8192], help="the KV cache's lengths")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    module = abstract_decoder(open_without_weights(arguments.ckpt, arguments.config, None, blank=True))
    for batch, length in itertools.product(arguments.batch, arguments.cache):
        needed = needed_bytes(module, batch, length)
        for name, estimate in price_decoding(module, batch, length, GpuNode(arguments.gpu, 1)).items():
            result = {
                "batch": batch,
                "cache": length,
                "sampling": name,
                "needed_gb": round(needed / 1e9, 2),
                "moved_gb": round(estimate.bytes / 1e9, 2),
                "ratio": round(estimate.bytes / needed, 3),
                "kernels": estimate.kernels,
                "estimated_ms": round(1000 * estimate.seconds, 2),
            }
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()

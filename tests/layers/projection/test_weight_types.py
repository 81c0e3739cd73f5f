"""A new weight type needs only its own class, to be saved, loaded, run and exported."""

from typing import Any, NamedTuple

import numpy as np

import jaxmodels
from jaxmodels.checkpoint.read.load import module_and_sources
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import ArraySource
from jaxmodels.checkpoint.write.save import save
from jaxmodels.layers import backend
from jaxmodels.layers.projection.quantizable import quantizable_weights
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from tests.support import error, folder_of, tiny


class Int16Weight(NamedTuple):
    values: Any
    step: Any

    @staticmethod
    def array_specs(shape, input_axes):
        return [(shape, "int16"), ((1,) * len(shape), "float32")]

    def project(self, x, input_letters, weight_letters, dtype="float32"):
        return backend.project(x, self.dequantize(), input_letters, weight_letters, dtype)

    def rows(self, index):
        return self.dequantize()[index]

    def dequantize(self):
        return self.values * self.step


def test_a_registered_type_goes_through_a_checkpoint(monkeypatch, run, tmp_path):
    monkeypatch.setitem(QUANTIZED_TYPES, "int16", Int16Weight)
    checkpoint = open_checkpoint(folder_of("llama"))
    module, sources = module_and_sources(checkpoint, checkpoint.parts)
    for path, _, _ in quantizable_weights(module):
        floats = sources[path].read(np.dtype(np.float32))
        step = np.abs(floats).max(keepdims=True) / 32767
        sources |= {path: ArraySource(np.rint(floats / step).astype(np.int16)), f"{path}_step": ArraySource(step)}
    save(checkpoint, sources, "orbax", out := tmp_path / "int16")

    tokens, loaded = np.arange(3, 12)[None], jaxmodels.load(out, dtype="float32").module
    assert loaded.layer_0.mlp.linear.w.dtype == loaded.embedder.input_embedding.dtype == np.int16
    assert 0 < error(loaded(tokens), tiny("llama").module(tokens)) < 1e-3
    run("convert", "--ckpt", out, "--to", "safetensors", "--out", tmp_path / "no").assert_refused("is int16")
    run("export", "--ckpt", out, "--to", "safetensors", "--dtype", "float32", "--out", tmp_path / "floats")
    assert error(jaxmodels.load(tmp_path / "floats", dtype="float32").module(tokens), loaded(tokens)) < 1e-5

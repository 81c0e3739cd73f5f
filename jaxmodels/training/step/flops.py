"""Counts the model FLOPs that a batch needs, for utilisation. Padding, skipped work and remat do not count."""

import functools
import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.media_groups import kind_of
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.layers.costs import matmul_flops
from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.specs import LORA_A, AttentionSpec
from jaxmodels.layers.variables import named
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.training.rollouts.generator import ScoredReplies
from jaxmodels.training.step.train_step import AnyBatch, Arrays, TrainStep

# One dense pass, whose matmuls can all be seen.
_PLAIN = ExecutionOptions(remat="none", kernels=False, attention_scores=1 << 60)


class FlopCounter:
    """A decoder is counted from its sizes and the batch's tokens, and a tower by tracing it on one frame."""

    def __init__(self, step: TrainStep, weights: Arrays, frozen: Arrays) -> None:
        """The arrays may be abstract."""
        self._step = replace(step, roundings={})  # Merging the decoder's adapters is no part of a tower's work.
        self._weights = weights
        self._frozen = frozen
        self._traced: dict[Any, int] = {}
        self._decoders: list[_DecoderFlops] = []
        if isinstance(step.module, LanguageModel):
            self._decoders.append(_DecoderFlops(step.module, step.objective.checkpoint, weights))
            if reference := step.objective.reference:
                assert isinstance(step.reference, LanguageModel)
                self._decoders.append(_DecoderFlops(step.reference, reference, ()))

    def __call__(self, batch: AnyBatch) -> float:
        """Takes a batch on the host, whose first axis is its rows."""
        if not self._decoders:
            return float(batch.size) * self._of_one("picture", self._picture_loss, batch)
        sequences = batch.sequences if isinstance(batch, ScoredReplies) else batch
        total = sum(decoder(sequences) for decoder in self._decoders)
        for group, arrays in sequences.media.items():
            frame_numbers = sequences.soft_token_indices[group][..., 0].reshape(len(sequences.tokens), -1)
            frames = (frame_numbers.max(axis=1) + 1).sum()
            encode = functools.partial(self._tower_sum, kind_of(group))
            total += float(frames) * self._of_one(group, encode, [array[0] for array in arrays])
        return total

    def _of_one(self, name: str, function: Callable[..., jax.Array], inputs: Any) -> int:
        """Counts a function and its gradient for the first entry of the inputs."""
        first = jax.tree.map(lambda array: jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype), inputs)
        key = name, *jax.tree.leaves(first)
        if key not in self._traced:
            with executing(_PLAIN):
                self._traced[key] = matmul_flops(jax.value_and_grad(function), self._weights, self._frozen, first)
        return self._traced[key]

    def _picture_loss(self, weights: Arrays, frozen: Arrays, batch: AnyBatch) -> jax.Array:
        return self._step.loss(self._step.filled(weights, frozen), frozen, batch, axis=None).total

    def _tower_sum(self, kind: str, weights: Arrays, frozen: Arrays, arrays: list[jax.Array]) -> jax.Array:
        modules = self._step.filled(weights, frozen), self._step.filled_reference(frozen)
        return jnp.array([module.encode(kind, *arrays).sum(dtype=jnp.float32) for module in modules if module]).sum()


class _DecoderFlops:
    def __init__(self, module: LanguageModel, checkpoint: Checkpoint, trained: Collection[str]) -> None:
        self._module = module
        self._is_trained = bool(trained)
        config = module.decoder_config
        self._per_token = 0.0
        self._per_target = 0.0
        decoder_variables = {link.variable for link in checkpoint.table if link.part == "decoder"}
        for path, einsum in named(module, Einsum).items():
            weight = f"{path}.{einsum.weight_name}"
            if weight not in decoder_variables:
                continue
            inputs = math.prod(einsum.input_shape)
            outputs = math.prod(einsum.output_shape)
            flops = self._matmul(inputs * outputs, weight in trained)
            flops += self._matmul((inputs + outputs) * einsum.lora_rank, f"{path}.{LORA_A}" in trained)
            if einsum.stack_shape and config.experts:
                flops *= config.experts.top_k
            if self._needs_only_targets(path):
                self._per_target += flops
            else:
                self._per_token += flops
        if module.tied_head:
            self._per_target += self._matmul(
                config.vocab_size * config.hidden_size, "embedder.input_embedding" in trained
            )

    def __call__(self, batch: TokenBatch) -> float:
        positions = np.asarray(batch.positions, np.int64)
        real = positions[positions >= 0]
        scored = positions[batch.mask]
        total = self._per_token * len(real) + self._per_target * len(scored)
        for index, spec in enumerate(self._module.decoder_config.attention):
            queries = real if index < self._module.trunk_depth else scored
            if isinstance(spec, AttentionSpec):
                pairs = np.minimum(queries + 1, spec.window or np.inf).sum()
                multiply_adds = 2 * pairs * spec.heads * spec.head_dim
            else:  # The delta rule reads its state twice and writes it once.
                multiply_adds = 3 * len(queries) * spec.value_heads * spec.key_size * spec.value_size
            total += self._matmul(multiply_adds, self._is_trained)
        return float(total)

    def _matmul(self, multiply_adds: float, both_operands_learn: bool) -> float:
        """Each operand that needs a gradient costs what the forward pass does."""
        passes = 1 + int(self._is_trained) + int(both_operands_learn)
        return 2 * multiply_adds * passes

    def _needs_only_targets(self, path: str) -> bool:
        if layer := re.match(r"layer_(\d+)\.", path):
            return int(layer[1]) >= self._module.trunk_depth and not path.endswith((".kv_einsum", ".k_einsum"))
        return path.partition(".")[0] in self._module.after_layers

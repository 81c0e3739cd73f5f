"""Measures how far an export's predictions are from those of the model that it came from.

The two models are never loaded together. The first leaves behind its last hidden states and its head, from which its
logits are made again beside the second's, a few tokens at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_base
from jaxmodels.exporting.loading import dtype_for, require_memory, unload
from jaxmodels.exporting.samples import Sample
from jaxmodels.inference.compilation import BatchedJit, FlatModule
from jaxmodels.inference.passes import Chunk
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inference.towers import require_finite
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.layers.loss import logprobs_from_logits
from jaxmodels.models.common.language_model import Cache, LanguageModel
from jaxmodels.progress import progress

_HEAD_VARIABLES = ("head.", "embedder.input_embedding")
_TOKENS_AT_ONCE = 64
_UNROUNDED = "the run's weights before rounding"


@dataclass(frozen=True)
class Gap:
    source: str
    """What the export is compared with."""
    data: str
    tokens: int
    kl: float
    """The mean over tokens of KL(source || export), in nats, on the whole vocabulary."""
    top_token_agreement: float
    source_perplexity: float
    perplexity: float
    dtype: str
    """What both models computed in."""

    @property
    def remark(self) -> str:
        if self.source != _UNROUNDED:
            return ""
        return "The file is the very model that was trained and validated, so this is no loss from the run's scores."

    def __str__(self) -> str:
        return (
            f"Against {self.source}, on {self.tokens:,} tokens of {self.data}:\n"
            f"KL {self.kl:.3g}, {self.top_token_agreement:.1%} of top tokens agree, "
            f"and perplexity goes from {self.source_perplexity:.2f} to {self.perplexity:.2f}.\n{self.remark}"
        ).strip()


class _States(NamedTuple):
    hidden: np.ndarray  # [T, D]
    targets: np.ndarray  # [T]


def _source_of(model: Checkpoint, gguf_type: str | None) -> tuple[Checkpoint, str]:
    """A run with `--ship` is its file, so the gap worth knowing is from the floats that it stands for."""
    if not model.ship or model.ship.upper() != gguf_type:
        return model, "the model that it came from"
    settings = model.run.section("settings")
    if settings.values.get("teacher") == f"weights {settings.text('weights')}":
        return open_base(model.run, model.settings, weights=True), "the model that it was distilled from"
    unrounded = model.run.updated({"settings": settings.updated({}, without=["ship"]).values})
    return replace(model, run=unrounded), _UNROUNDED


def measure_gap(
    model: Checkpoint, written: Checkpoint, sample: Sample, tokens: int, gguf_type: str | None = None
) -> Gap:
    source, source_name = _source_of(model, gguf_type)
    dtype = dtype_for(source)
    parts = sample.parts_of(source)
    require_memory(source, parts, dtype)
    first = Runner(source, dtype, parts)
    prompts = sample.prompts(first, tokens)
    first_states = _read(first.module, prompts, "Running the source")
    unload(first.module, keep=_HEAD_VARIABLES)
    require_memory(written, parts, dtype)
    second = Runner(written, dtype, parts)
    second_states = _read(second.module, prompts, "Running the export")
    unload(second.module, keep=_HEAD_VARIABLES)

    heads = [FlatModule.of(runner.module) for runner in (first, second)]
    count = len(first_states.targets)
    columns = []
    with progress("Comparing", count, "token") as bar:
        for start in range(0, count, _TOKENS_AT_ONCE):
            # The last block repeats a token, so that one shape is compiled.
            places = np.arange(start, start + _TOKENS_AT_ONCE).clip(max=count - 1)
            hidden = [states.hidden[places] for states in (first_states, second_states)]
            columns.append(np.asarray(_compare(heads, hidden, first_states.targets[places]), np.float64))
            bar.update(min(_TOKENS_AT_ONCE, count - start))
    by_token = require_finite(np.concatenate(columns, axis=1)[:, :count], "logits")
    kl, agreement, source_loss, loss = by_token.mean(axis=1).tolist()
    perplexities = math.exp(source_loss), math.exp(loss)
    return Gap(source_name, sample.name, count, max(kl, 0.0), agreement, *perplexities, dtype.name)


@BatchedJit
def _hidden_states(module: LanguageModel, cache: Cache, chunk: Chunk, _: None) -> tuple[Array, Cache]:
    hidden, cache = module.hidden_states(chunk.tokens, chunk.positions, chunk.soft, cache)
    return hidden, cache


class _Reading(DecodeSession):
    def states(self, prompt: Prompt) -> list[_States]:
        """Prefills the prompt, and returns the states from which its tokens of text are predicted."""
        pieces = []
        for chunk in self._chunks([prompt], [len(prompt.token_ids) - 1]):
            is_scored = chunk.targets >= 0
            pieces.append(_States(self._run(_hidden_states, chunk)[is_scored], chunk.targets[is_scored]))
        return pieces


def _read(module: LanguageModel, prompts: Sequence[Prompt], label: str) -> _States:
    lengths = [len(prompt.token_ids) for prompt in prompts]
    pieces = []
    with progress(label, sum(lengths), "token") as bar:
        for prompt, length in zip(prompts, lengths, strict=True):
            session = _Reading(module, 1)
            session.reserve(max(lengths))
            pieces += session.states(prompt)
            bar.update(length)
    return _States(*map(np.concatenate, zip(*pieces, strict=True)))


@jax.jit
def _compare(heads: list[FlatModule], hidden: list[Array], targets: Array) -> Array:
    """Returns [4, T]: the KL, whether the top tokens agree, and each model's loss."""
    first, second = (
        jax.nn.log_softmax(head.rebuild(head.arrays).logits(states)) for head, states in zip(heads, hidden, strict=True)
    )
    kl = (jnp.exp(first) * (first - second)).sum(axis=-1)
    agrees = first.argmax(axis=-1) == second.argmax(axis=-1)
    return jnp.stack([kl, agrees, -logprobs_from_logits(first, targets), -logprobs_from_logits(second, targets)])

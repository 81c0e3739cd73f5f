"""Distillation: the divergence between a teacher's next-token distribution and the student's, at each target."""

import functools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_checkpoint, open_without_weights
from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.examples.tokens import TokenExampleMaker
from jaxmodels.data.index import IndexedDataset
from jaxmodels.errors import InputError
from jaxmodels.layers.chunks import sum_tokens
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.training.config.objectives import DistillationConfig
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.forward import logits_at, targets_of
from jaxmodels.training.objectives.next_token import NextTokenObjective


class DistillationObjective(NextTokenObjective):
    @functools.cached_property
    def reference(self) -> Checkpoint:
        """The teacher."""
        name = self.own_config(DistillationConfig).teacher
        source = self.config.source
        if not name:
            raise InputError("--objective distill needs a --teacher. Give it as you would a --ckpt.")
        if not self.reads_weights:
            teacher = open_without_weights(name, None, None, blank=False)
        elif name == os.fspath(source.checkpoint):
            teacher = open_checkpoint(name, source.config, source.tokenizer)
        else:
            teacher = open_checkpoint(name)
        teacher.parts_for("generate")
        return teacher

    @property
    def learns_from_itself(self) -> bool:
        if not self.reads_weights:
            return self.reference.origin == self.checkpoint.origin
        return self.reference.fingerprints == self.checkpoint.fingerprints

    def recorded_settings(self) -> dict[str, Any]:
        """The teacher's name may change when the run resumes, but not its weights."""
        return {"teacher": f"weights {self.reference.fingerprints['weights']}"}

    @property
    def _vocab_sizes(self) -> tuple[int, int]:
        """The sizes of one family may pad their embedding matrices to different lengths."""
        return self.checkpoint.decoder_config.vocab_size, self.reference.decoder_config.vocab_size

    def example_maker(self) -> TokenExampleMaker:
        teacher = self.reference
        shared_size = min(self._vocab_sizes)
        for token_id in range(max(self._vocab_sizes)):
            token = _token(self.checkpoint, token_id)
            if token and (token != _token(teacher, token_id) or token_id >= shared_size):
                raise InputError(
                    f"The teacher {teacher.name} has another vocabulary: its token {token_id} is not the student's "
                    f"{token!r}. Give a teacher with the same tokenizer, or train on its replies from "
                    "`generate --data`."
                )
        return super().example_maker()

    def batch_source(self, dataset: IndexedDataset, seed: int) -> PackedSequences:
        source = super().batch_source(dataset, seed)
        teacher = self.reference
        context = teacher.decoder_config.max_position_embeddings
        if source.length > context:
            raise InputError(f"The teacher's context is {context} tokens. Give a --sequence-length of at most that.")
        for kind in dataset.media_kinds:
            teacher.parts_for(kind)
            row = next(row for row, shape_id in enumerate(dataset.shape_ids) if kind in dataset.index.shapes[shape_id])
            self._check_media(dataset, row)
        return source

    def _check_media(self, dataset: IndexedDataset, row: int) -> None:
        """Both models read one batch, so they must prepare media alike."""
        make_example = TokenExampleMaker(self.reference, self.config.batch.max_image_tokens)
        teacher_media = make_example(dataset.row(row)).media
        for medium, teachers in zip(dataset.example(row).media, teacher_media, strict=True):
            if medium.expansion != teachers.expansion or not medium.same_content(teachers):
                raise InputError(
                    f"The teacher {self.reference.name} prepares each {medium.kind} otherwise than the student. Give "
                    "one of the same family and processor settings, or set the same budget with --max-image-tokens."
                )

    def loss(self, module: LanguageModel, batch: TokenBatch, context: LossContext) -> Loss:
        distill = self.own_config(DistillationConfig)
        vocab_size = min(self._vocab_sizes)
        targets = targets_of(batch)
        both = [logits_at(targets, model, batch) for model in (module, context.reference)]

        def of_chunk(ids: Array, *sources: Array) -> tuple[Array, Array]:
            student, teacher = (
                jax.nn.log_softmax(logits.of_chunk(source)[..., :vocab_size] / distill.temperature)
                for logits, source in zip(both, sources, strict=True)
            )
            agree = student.argmax(axis=-1) == teacher.argmax(axis=-1)
            return jnp.where(ids >= 0, _divergence(student, teacher, distill.beta), 0), (ids >= 0) & agree

        sources = (logits.source for logits in both)
        divergence, agreement = sum_tokens(of_chunk, targets.ids, *sources, needed_columns=targets.needed_columns)
        return Loss(divergence, {"agreement": agreement})


def _token(model: Checkpoint, token_id: int) -> str | None:
    return model.tokenizer.token(token_id) if model.tokenizer.has(token_id) else None


def _divergence(student: Array, teacher: Array, beta: float) -> Array:
    """Takes log-probabilities. A beta of 0 is the forward KL, 1 the reverse, and any other the generalised JSD."""

    def kl(p: Array, q: Array) -> Array:
        return (jnp.exp(p) * (p - q)).sum(axis=-1)

    if beta == 0:
        return kl(teacher, student)
    if beta == 1:
        return kl(student, teacher)
    mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)

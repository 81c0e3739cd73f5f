"""Distillation: the divergence between a teacher's next-token distribution and the student's, at each target."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.examples.tokens import TokenExampleMaker
from jaxmodels.data.index import IndexedDataset
from jaxmodels.errors import InputError
from jaxmodels.layers.chunks import sum_tokens
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.forward import logits_at, targets_of
from jaxmodels.training.objectives.next_token import NextTokenObjective


class DistillationObjective(NextTokenObjective):
    @property
    def reference(self) -> Checkpoint:
        if (teacher := self.ingredients.teacher) is None:
            raise InputError("--objective distill needs a --teacher. Give it as you would a --ckpt.")
        teacher.parts_for("generate")
        return teacher

    @property
    def _vocabulary(self) -> int:
        """The sizes of one family may pad their tables to different lengths."""
        return min(each.decoder_config.vocab_size for each in (self.checkpoint, self.reference))

    def example_maker(self) -> TokenExampleMaker:
        teacher = self.reference
        models = (self.checkpoint, self.reference)
        for number in range(max(each.decoder_config.vocab_size for each in models)):
            own, theirs = (each.tokenizer.has(number) and each.tokenizer.token(number) for each in models)
            if own and (own != theirs or number >= self._vocabulary):
                raise InputError(
                    f"The teacher {teacher.name} has another vocabulary: its token {number} is not the student's "
                    f"{own!r}. Give a teacher with the same tokenizer, or train on its replies from `generate --data`."
                )
        return super().example_maker()

    def batch_source(self, dataset: IndexedDataset, seed: int) -> PackedSequences:
        source = super().batch_source(dataset, seed)
        teacher = self.reference
        if source.length > (context := teacher.decoder_config.max_position_embeddings):
            raise InputError(f"The teacher's context is {context} tokens. Give a --sequence-length of at most that.")
        for kind in dataset.media_kinds:
            teacher.parts_for(kind)
            row = next(row for row, each in enumerate(dataset.shape_ids) if kind in dataset.index.shapes[each])
            self._check_media(dataset, row)
        return source

    def _check_media(self, dataset: IndexedDataset, row: int) -> None:
        """Both models read one batch, so they must prepare media alike."""
        own = dataset.example(row).media
        theirs = TokenExampleMaker(self.reference, self.recipe.max_image_tokens)(dataset.row(row)).media
        for one, other in zip(own, theirs, strict=True):
            if one.expansion != other.expansion or not all(map(np.array_equal, one.arrays, other.arrays)):
                raise InputError(
                    f"The teacher {self.reference.name} prepares each {one.kind} otherwise than the student. Give one "
                    "of the same family and processor settings, or set the same budget with --max-image-tokens."
                )

    def loss(self, module: LanguageModel, batch: TokenBatch, context: LossContext) -> Loss:
        temperature = self.recipe.temperature
        beta = self.recipe.beta
        assert temperature and beta is not None
        targets = targets_of(batch)
        both = [logits_at(targets, model, batch) for model in (module, context.reference)]

        def of_chunk(ids: Array, *sources: Array) -> tuple[Array, Array]:
            student, teacher = (
                jax.nn.log_softmax(logits.of_chunk(source)[..., : self._vocabulary] / temperature)
                for logits, source in zip(both, sources, strict=True)
            )
            agree = student.argmax(axis=-1) == teacher.argmax(axis=-1)
            return jnp.where(ids >= 0, _divergence(student, teacher, beta), 0), (ids >= 0) & agree

        sources = (logits.source for logits in both)
        divergence, agreement = sum_tokens(of_chunk, targets.ids, *sources, needed=targets.needed)
        return Loss(divergence, {"agreement": agreement})


def _divergence(student: Array, teacher: Array, beta: float) -> Array:
    """Takes log-probabilities. A beta of 0 is the forward KL, 1 the reverse, and any other the generalised JSD."""

    def kl(p: Array, q: Array) -> Array:
        return (jnp.exp(p) * (p - q)).sum(axis=-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)

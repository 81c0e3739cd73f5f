"""UniTok's objective: reconstruction, LPIPS, the quantiser's loss and, where pictures have captions, CLIP's loss."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.pictures import PictureBatch, PictureExample, ShuffledPictures
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import first_few
from jaxmodels.layers.backend import MASKED, contract
from jaxmodels.models.unitok.config import UniTokConfig
from jaxmodels.models.unitok.model import UniTok
from jaxmodels.parallel.sharding import constrain
from jaxmodels.progress import log
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.objectives.base import Loss, LossContext, Objective
from jaxmodels.training.objectives.lpips import WHERE_FROM, LpipsWeights
from jaxmodels.training.reference import ReferenceModel

_L1_WEIGHT = 0.2


class ReconstructionObjective(Objective[PictureBatch]):
    def __init__(self, checkpoint: Checkpoint, config: TrainingConfig, reads_weights: bool = True) -> None:
        super().__init__(checkpoint, config, reads_weights)
        self._processor = checkpoint.processor(checkpoint.parts)
        files = config.reconstruction.lpips
        self._lpips = LpipsWeights(files) if files else None

    def recorded_settings(self) -> dict[str, Any]:
        """The files may move when the run resumes, but their weights may not change."""
        return {"lpips": f"weights {self._lpips.fingerprint()}"} if self._lpips else {}

    def loss_network(self) -> ReferenceModel | None:
        return self._lpips.network() if self._lpips else None

    def announce(self) -> None:
        if self._lpips and self._lpips.unused:
            log.info("Of the --lpips files, the perceptual term does not need %s.", first_few(self._lpips.unused))
        if not self._lpips and self.config.weights.parts != ("text",):
            log.warning(
                "The loss has no perceptual term, so the rebuilt pictures may grow blurred. To prevent that, start "
                "the run with --lpips. %s",
                WHERE_FROM,
            )

    def example_maker(self) -> Callable[[Row], PictureExample]:
        return self._example

    def batch_source(self, dataset: IndexedDataset, seed: int) -> ShuffledPictures:
        return ShuffledPictures(dataset, self._padding(captions=bool(dataset.has_text.any())), seed)

    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[PictureBatch, str]:
        return self._padding(captions="text" in self.checkpoint.uses).as_real(), "one picture"

    def target_count(self, batch: PictureBatch) -> Array:
        return batch.size

    def loss(self, module: UniTok, batch: PictureBatch, context: LossContext) -> Loss:
        quantizer = module.quantizer
        pieces, losses = quantizer.straight_through(quantizer.pieces(module.vision_encoder(batch.pixels)))
        features = quantizer.features(pieces)
        rebuilt = module.decoder(features)
        metrics = {}
        errors = rebuilt - batch.pixels
        losses += (_L1_WEIGHT * jnp.abs(errors) + jnp.square(errors)).mean(axis=(1, 2, 3))
        if lpips := context.reference:
            distances = lpips(rebuilt, batch.pixels)
            losses += distances
            metrics["lpips"] = jnp.where(batch.real, distances, 0).sum()
        if batch.captions is not None:
            losses += _contrastive_losses(module, quantizer.embedding(features), batch.captions, context.axis)
        return Loss(jnp.where(batch.real, losses, 0).sum(), metrics)

    def _example(self, row: Row) -> PictureExample:
        image = row.medium("image")
        text = row.first_text("caption" if "caption" in row else "text")
        row.finish()
        with row.blamed():
            picture = self._processor.prepare("image", image)
            caption = None
            if text:
                self.checkpoint.require("text")
                caption = self._processor.text(text, self.checkpoint.tokenizer).arrays[0][0]
            return PictureExample((picture,), caption=caption)

    def _padding(self, *, captions: bool) -> PictureBatch:
        config = self.checkpoint.full_config
        assert isinstance(config, UniTokConfig) and config.text
        no_caption = np.zeros((1, config.text.max_position_embeddings), np.int32)
        return PictureBatch.padding_row(self._processor, captions=no_caption if captions else None)


def _contrastive_losses(module: UniTok, images: Array, captions: Array, axis: str | None) -> Array:
    """Each picture must pick its caption from those of the whole batch, and each caption its picture."""

    def gathered(x: Array) -> Array:
        return jax.lax.all_gather(x, axis, tiled=True) if axis else constrain(x, None)

    images = constrain(images)
    texts = constrain(module.encode_text(captions))
    captioned = captions.any(axis=1)
    scale = jnp.exp(jnp.clip(module.logit_scale[...], 0, math.log(100)))

    def log_partition(queries: Array, candidates: Array) -> Array:
        logits = scale * contract("BE,CE->BC", queries, gathered(candidates))
        return jax.nn.logsumexp(jnp.where(gathered(captioned), logits, MASKED), axis=1)

    losses = (log_partition(images, texts) + log_partition(texts, images)) / 2 - scale * (images * texts).sum(axis=1)
    return jnp.where(captioned, losses, 0)

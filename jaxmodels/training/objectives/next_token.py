"""Supervised fine-tuning of a language model: cross-entropy on the next token of a reply or a text."""

from collections.abc import Mapping

from jax import Array

from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.examples.tokens import TokenExampleMaker
from jaxmodels.data.index import IndexedDataset
from jaxmodels.layers.chunks import sum_tokens
from jaxmodels.layers.experts import load_balancing_loss
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.models.common.targets import LazyLogits
from jaxmodels.training.config.objectives import SFTConfig
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.forward import run_trunk, targets_of
from jaxmodels.training.objectives.tokens import TokenObjective


class NextTokenObjective(TokenObjective[TokenBatch]):
    def example_maker(self) -> TokenExampleMaker:
        return TokenExampleMaker(self.checkpoint, self.config.batch.max_image_tokens)

    def batch_source(self, dataset: IndexedDataset, seed: int) -> PackedSequences:
        batch = self.config.batch
        bos_id = self.checkpoint.tokenizer.bos_id
        limits = {"image": batch.images, "audio": batch.clips}
        most_frames = {kind: count for kind, count in limits.items() if count is not None}
        return PackedSequences(dataset, self.length_of(dataset), batch.pack, seed, bos_id, most_frames)

    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[TokenBatch, str]:
        return self.largest_sequence(media, scored)

    def target_count(self, batch: TokenBatch) -> Array:
        return batch.mask.sum()

    def loss(self, module: LanguageModel, batch: TokenBatch, context: LossContext) -> Loss:
        sft = self.config.objective
        load_balancing = sft.load_balancing if isinstance(sft, SFTConfig) else None
        targets = targets_of(batch)
        # The load of the experts counts every token, in the last layer too.
        trunk = run_trunk(module, batch, all_layers=bool(load_balancing))
        logits = LazyLogits.of(module, trunk, targets)

        def of_chunk(source: Array, ids: Array) -> tuple[Array, None]:
            return -logits.logprobs(source, ids), None

        cross_entropy, _ = sum_tokens(of_chunk, logits.source, targets.ids, needed_columns=targets.needed_columns)
        if not load_balancing:
            return Loss(cross_entropy, {})
        # The step divides every sum by the count of targets.
        imbalance = load_balancing_loss(trunk.expert_loads) * self.target_count(batch)
        metrics = {"cross_entropy": cross_entropy, "load_balancing_loss": imbalance}
        return Loss(cross_entropy + load_balancing * imbalance, metrics)

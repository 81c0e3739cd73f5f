"""What the objectives of language models share: the length of their sequences, and how a row is shown."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmodels.data.batches.target_room import room_for
from jaxmodels.data.batches.token_batch import TokenBatch, empty_batch, padded_length
from jaxmodels.data.examples.preview import previews_of
from jaxmodels.data.examples.shapes import media_shapes
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.index import IndexedDataset
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.training.objectives.base import BatchT, Objective

_DEFAULT_LENGTH = 2048
_PREVIEW_CHARACTERS = 2000


class TokenObjective(Objective[BatchT]):
    sequences_per_row = 1
    reads_only_its_batch = True
    """Whether the loss runs its models on just the batch's own tokens and media, so that the host knows their needs."""

    def tokens_of(self, batch: Any) -> np.ndarray:
        return batch.tokens

    @property
    def longest_allowed(self) -> int:
        wanted = self.config.batch.sequence_length
        context = self.checkpoint.decoder_config.max_position_embeddings
        if wanted and wanted > context:
            raise InputError(f"--sequence-length is {wanted}. Give at most the model's context, {context}.")
        return wanted or min(_DEFAULT_LENGTH, context)

    def length_for(self, inputs: int) -> int:
        """Returns the sequences' length for rows of up to this many tokens."""
        if self.config.batch.sequence_length:
            return self.longest_allowed
        return min(padded_length(inputs), self.longest_allowed)

    def length_of(self, dataset: IndexedDataset) -> int:
        if dataset.is_window:
            return self.longest_allowed
        # A conversation that is too long is left out, so it must not lengthen the others' sequences.
        kept = np.delete(dataset.lengths, self.too_long(dataset))
        lengths = kept if len(kept) else dataset.lengths
        return self.length_for(int(lengths.max()) - 1)

    def too_long(self, dataset: IndexedDataset) -> np.ndarray:
        return np.flatnonzero(~dataset.has_text & (dataset.lengths - 1 > self.longest_allowed))

    def shown(self, example: Any) -> Mapping[str, TokenExample]:
        """Returns the sequences that an example stands for, by name."""
        return {"": example}

    def preview(self, dataset: IndexedDataset) -> str:
        number = int(np.argmax(dataset.lengths > 0))
        previews = previews_of(dataset.row(number), self.shown(dataset.example(number)), self.checkpoint.tokenizer)
        return "\n".join(preview.as_text(_PREVIEW_CHARACTERS) for preview in previews)

    def largest_sequence(self, media: Mapping[str, int], scored: float) -> tuple[TokenBatch, str]:
        parts = self.checkpoint.parts
        length = self.longest_allowed
        processor = self.checkpoint.processor(parts)
        if self.config.batch.max_image_tokens:
            processor.set_max_image_tokens(self.config.batch.max_image_tokens)
        kinds = [kind for kind, count in media.items() if TOWER_OF[kind] in parts for _ in range(count)]
        row = empty_batch(1, length, media_shapes([processor.largest(kind) for kind in kinds]))
        count = max(round(scored * length), 1)
        row.positions[:] = np.arange(length)
        row.targets[:, -count:] = 0
        for group, arrays in row.media.items():  # A frame counts as real where a position refers to it.
            frames = min(arrays[0].shape[1], length)
            row.soft_token_indices[group][:, :frames, 0] = np.arange(frames)
            row.soft_token_indices[group][:, :frames, 1] = 0
        content = f"{length} tokens, of which {count} are scored, with {', '.join(kinds) or 'no media'}"
        return row.with_target_places(room_for(count, length)), content

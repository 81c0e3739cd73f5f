"""Makes the batches of a run folder of version 1, so that such a run resumes with the losses that it would have had.

New runs never come here. Nothing in this file may change what it yields, even where that is now known to be wrong:
text has no end token, media beside `messages` are left out, and rows with media are not packed.
"""

import bisect
import functools
import hashlib
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.base import BatchSource, local_numbers
from jaxmodels.data.batches.bins import Piece, pieces_of
from jaxmodels.data.batches.token_batch import Span, TokenBatch, collate
from jaxmodels.data.examples.shapes import MediaShapes, widen
from jaxmodels.data.examples.tokens import TokenExample, TokenExampleMaker
from jaxmodels.data.index import Example, IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.data.sources import files
from jaxmodels.data.sources.base import SpooledSource, digest_of
from jaxmodels.data.sources.opening import Data, Rows, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF, TOWERS
from jaxmodels.inputs.prompt import Message, Prompt, content_parts, user_turn
from jaxmodels.inputs.text.tokenizer import shared_length
from jaxmodels.progress import log
from jaxmodels.settings import Settings
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.next_token import NextTokenObjective

_PICTURE_COLUMNS = ("image", "mask", "caption")


def batch_source(objective: Objective, data: Data, options: DataOptions, seed: int, pack: bool) -> BatchSource:
    rows = _open_rows(data, options)
    if isinstance(objective, NextTokenObjective):
        dataset = _Dataset.checked(rows, _ExampleMaker(objective.checkpoint))
        length = objective.length_for(int(dataset.lengths.max()) - 1)
        return _Sequences(dataset, length, pack, seed)

    def picture_example(row: Row) -> Example:
        values = {column: row.values.get(column) for column in _PICTURE_COLUMNS}
        return objective.example_maker()(replace(row, values=values))

    return objective.batch_source(_Dataset.checked(rows, picture_example), seed)


def _open_rows(data: Data, options: DataOptions) -> Rows:
    paths = data if isinstance(data, list | tuple) and data else [data]
    path = paths[-1]
    if not isinstance(path, str | os.PathLike) or options.split or options.subset or options.columns.pairs:
        raise InputError("This run began with one data file and no options for it. Give the same to resume it.")
    if len(paths) > 1:
        log.warning("This run began by reading only the last --data, %s, and goes on that way.", path)
    folder = Path(path).expanduser()
    if folder.is_dir():
        return _Rows([SpooledSource(files.picture_records(folder), str(path), str(folder))], options)
    return _Rows(open_rows(path, options).sources, options)


class _Rows(Rows):
    """Rows with the file's own columns, none of them renamed."""

    def __getitem__(self, number: int) -> Row:
        row = super().__getitem__(number)
        _, values = self.sources[0].read(number)
        return replace(row, values=values)


class _Dataset(IndexedDataset):
    """A data set with the fingerprint that version 1 wrote into run.json."""

    @property
    def fingerprint(self) -> str:
        digest = digest_of(self.rows[number].values for number in range(len(self.rows)))
        return hashlib.sha256(digest + self.lengths.tobytes()).hexdigest()[:16]


class _ExampleMaker:
    """Tokenises a row, and finds each reply by comparing the tokens of the conversation's prefixes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._maker = TokenExampleMaker(checkpoint)
        self._builder = self._maker.builder

    def __call__(self, row: Row) -> TokenExample:
        fields = Settings(row.values, row.place)
        with row.blamed():
            if "text" in fields and "messages" not in fields:
                prompt = self._builder.raw([user_turn(fields.text("text"))])
                return self._maker.checked_example(prompt, np.ones(len(prompt.token_ids), bool), is_text=True)
            turns = [self._maker.with_decoded_media(_with_local_media(row, message)) for message in _messages(fields)]
            prompt = self._prompt(turns, await_reply=False)
            scored = np.zeros(len(prompt.token_ids), bool)
            for index in range(1, len(turns)):
                if turns[index]["role"] == "assistant":
                    scored[self._reply_span(turns[: index + 1], prompt.token_ids)] = True
            return self._maker.checked_example(prompt, scored, is_text=False)

    def _prompt(self, turns: list[Turn], *, await_reply: bool) -> Prompt:
        builder = self._builder
        messages = [turn | {"content": _template_content(turn["content"])} for turn in turns]
        text = builder.template.render(messages, add_generation_prompt=await_reply, **builder.tokenizer.special_tokens)
        text, media = builder.expand(text, builder.media(turns))
        return builder.tokenize(text, media)

    def _reply_span(self, turns: list[Turn], ids: tuple[int, ...]) -> slice:
        """Finds the last of `turns` among the `ids` of the whole conversation."""
        stop_ids = self._checkpoint.stop_ids
        start = shared_length(self._prompt(turns[:-1], await_reply=True).token_ids, ids)
        prefix = self._prompt(turns, await_reply=False).token_ids
        end = max((index + 1 for index in range(start, len(prefix)) if prefix[index] in stop_ids), default=len(prefix))
        if prefix[:end] != ids[:end]:  # The template rewrites a reply once another turn follows it.
            end = next((index + 1 for index in range(start, len(ids)) if ids[index] in stop_ids), len(ids))
        return slice(start, end)


def _messages(fields: Settings) -> Sequence[Message]:
    if messages := fields.list_of("messages", dict, []):
        return messages
    prompt = fields.text("prompt")
    media = {kind: fields.list_of(kind, str, []) for kind in TOWER_OF}
    return [user_turn(prompt, **media), {"role": "assistant", "content": fields.text("answer")}]


def _with_local_media(row: Row, message: Message) -> Turn:
    parts = []
    for part in content_parts(message):
        kind = part["type"]
        if kind != "text":
            part = {"type": kind, kind: row.fetch(row.folder, str(part[kind]))}
        parts.append(part)
    return {**message, "content": parts}


def _template_content(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return [part if part["type"] == "text" else {"type": part["type"]} for part in parts]


@dataclass(frozen=True)
class _Epoch:
    pieces: np.ndarray
    bounds: list[int]
    """Where each sequence starts among the pieces, and where the last ends."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def sequence(self, index: int) -> np.ndarray:
        return self.pieces[self.bounds[index] : self.bounds[index + 1]]


class _Sequences:
    """The `BatchSource` for tokens.

    Each epoch shuffles the pieces, and packs neighbours that fit together, so epochs differ in length.
    """

    unit = "tokens"

    def __init__(self, dataset: IndexedDataset, length: int, pack: bool, seed: int) -> None:
        self.dataset = dataset
        self._length = length
        self._seed = seed
        self._media_shapes = _largest_media_shapes(dataset)
        self._pack = pack and not self._media_shapes
        self._pieces = pieces_of(dataset, length)
        self._epoch = functools.lru_cache(2)(self._pack_epoch)
        self._epoch_starts = [0]
        """The number of each epoch's first sequence, as far as the series has been read."""
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return f"{self.per_epoch} sequences of {self._length} tokens"

    @property
    def per_epoch(self) -> int:
        return len(self._epoch(0))

    @property
    def idle_parts(self) -> set[str]:
        return set(TOWERS) - {TOWER_OF[kind] for kind in self._media_shapes}

    def seen_after(self, count: int) -> np.ndarray:
        """Version 1 kept no account of the pieces that it had seen."""
        return np.zeros(0, np.int64)

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> TokenBatch:
        sequences = [[] if number is None else self._sequence(number) for number in local_numbers(numbers, local)]
        examples = self.dataset.examples([piece.row for pieces in sequences for piece in pieces])
        groups = {kind: kind for kind in self._media_shapes}
        spans = [
            [Span(examples[piece.row], piece.start, piece.inputs, groups) for piece in pieces] for pieces in sequences
        ]
        return collate(spans, self._length, self._media_shapes).with_target_places(self._length)

    def _sequence(self, number: int) -> list[Piece]:
        with self._lock:
            starts = self._epoch_starts
            while starts[-1] <= number:
                last_epoch = len(starts) - 1
                starts.append(starts[-1] + len(self._epoch(last_epoch)))
            epoch = bisect.bisect_right(starts, number) - 1
            pieces = self._epoch(epoch).sequence(number - starts[epoch])
        return [Piece(*piece) for piece in pieces.tolist()]

    def _pack_epoch(self, epoch: int) -> _Epoch:
        pieces = np.random.default_rng([self._seed, epoch]).permutation(self._pieces)
        _, _, sizes = pieces.T
        starts = []
        room = 0
        for index, size in enumerate(sizes.tolist()):
            if size > room or not self._pack:
                starts.append(index)
                room = self._length
            room -= size
        return _Epoch(pieces, [*starts, len(pieces)])


def _largest_media_shapes(dataset: IndexedDataset) -> MediaShapes:
    """Every sequence is padded to the largest media of any row."""
    largest: MediaShapes = {}
    for shape_id in np.unique(dataset.shape_ids).tolist():
        widen(largest, dataset.index.shapes[shape_id])
    return dict(sorted(largest.items()))

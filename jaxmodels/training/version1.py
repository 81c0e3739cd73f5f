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
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.data.batches.base import BatchSource
from jaxmodels.data.batches.media_groups import MediaGroups
from jaxmodels.data.batches.packing import PackedSequences, Piece, pieces_of
from jaxmodels.data.examples.shapes import MediaShapes
from jaxmodels.data.examples.tokens import TokenExample, TokenExampleMaker
from jaxmodels.data.index import Example, IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.data.sources import files
from jaxmodels.data.sources.base import DataOptions, SpooledSource, digest_of
from jaxmodels.data.sources.opening import Data, Rows, open_rows
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Message, Prompt, content_parts, user_turn
from jaxmodels.inputs.text.tokenizer import shared_length
from jaxmodels.progress import log
from jaxmodels.settings import Settings
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.next_token import NextTokenObjective

_PICTURE_COLUMNS = ("image", "mask", "caption")


def batch_source(objective: Objective, data: Data, options: DataOptions, seed: int, pack: bool) -> BatchSource:
    *unread, path = data if isinstance(data, list | tuple) and data else [data]
    if not isinstance(path, str | os.PathLike) or options.split or options.subset or options.columns.pairs:
        raise InputError("This run began with one data file and no options for it. Give the same to resume it.")
    if unread:
        log.warning("This run began by reading only the last --data, %s, and goes on that way.", path)
    if (folder := Path(path).expanduser()).is_dir():
        rows = _Rows([SpooledSource(files.picture_records(folder), str(path), str(folder))], options)
    else:
        rows = _Rows(open_rows(path, options).tables, options)
    if not isinstance(objective, NextTokenObjective):

        def picture(row: Row) -> Example:
            return objective.example_maker()(
                replace(row, values={key: row.values.get(key) for key in _PICTURE_COLUMNS})
            )

        return objective.batch_source(_Dataset.checked(rows, picture), seed)
    dataset = _Dataset.checked(rows, _ExampleMaker(objective.checkpoint))
    return _Sequences(dataset, objective.length_for(int(dataset.lengths.max()) - 1), pack, seed)


class _Rows(Rows):
    def __getitem__(self, number: int) -> Row:
        return replace(super().__getitem__(number), values=self.tables[0].read(number)[1])


class _Dataset(IndexedDataset):
    @property
    def fingerprint(self) -> str:
        digest = digest_of(self.rows[number].values for number in range(len(self.rows)))
        return hashlib.sha256(digest + self.lengths.tobytes()).hexdigest()[:16]


class _ExampleMaker(TokenExampleMaker):
    def __call__(self, row: Row) -> TokenExample:
        fields = Settings(row.values, row.place)
        with row.blamed():
            if "text" in fields and "messages" not in fields:
                prompt = self.builder.raw([user_turn(fields.text("text"))])
                return self._example(prompt, np.ones(len(prompt.token_ids), bool), True)
            messages = fields.list_of("messages", dict, []) or [
                user_turn(fields.text("prompt"), **{kind: fields.list_of(kind, str, []) for kind in TOWER_OF}),
                {"role": "assistant", "content": fields.text("answer")},
            ]
            turns = [self.with_decoded_media(self._located(row, message)) for message in messages]
            whole = self._prompt(turns, False)
            scored = np.zeros(len(whole.token_ids), bool)
            for index in (index for index in range(1, len(turns)) if turns[index]["role"] == "assistant"):
                scored[self._reply_span(turns[: index + 1], whole.token_ids)] = True
            return self._example(whole, scored, False)

    def _located(self, row: Row, message: Message) -> Turn:
        def located(part: Any) -> Any:
            kind = part["type"]
            return part if kind == "text" else {"type": kind, kind: row.fetch(row.folder, str(part[kind]))}

        return {**message, "content": [*map(located, content_parts(message))]}

    def _prompt(self, turns: list[Turn], await_reply: bool) -> Prompt:
        def content(parts: list[Any]) -> Any:
            if all(part["type"] == "text" for part in parts):
                return "".join(part["text"] for part in parts)
            return [part if part["type"] == "text" else {"type": part["type"]} for part in parts]

        given = [turn | {"content": content(turn["content"])} for turn in turns]
        text = self.builder.template.render(given, add_generation_prompt=await_reply, **self.tokenizer.special_tokens)
        return self.builder.tokenize(*self.builder.expand(text, self.builder.media(turns)))

    def _reply_span(self, turns: list[Turn], ids: tuple[int, ...]) -> slice:
        start = shared_length(self._prompt(turns[:-1], True).token_ids, ids)
        so_far = self._prompt(turns, False).token_ids
        stops = self.checkpoint.stop_ids
        end = max((at + 1 for at in range(start, len(so_far)) if so_far[at] in stops), default=len(so_far))
        if so_far[:end] != ids[:end]:
            end = next((at + 1 for at in range(start, len(ids)) if ids[at] in stops), len(ids))
        return slice(start, end)


class _Sequences(PackedSequences):
    """Each epoch shuffles the pieces, and packs neighbours that fit together, so epochs differ in length."""

    def __init__(self, dataset: IndexedDataset, length: int, pack: bool, seed: int) -> None:
        self.dataset = dataset
        self.length = length
        self._bos_id = None
        self._seed = seed
        self._groups = MediaGroups(dataset.index.shapes, dataset.shape_ids, set_outliers_apart=False)
        self._pack = pack and not self._groups.names
        self._pieces = pieces_of(dataset, length)
        self._epoch = functools.lru_cache(2)(self._layout)
        self._epoch_starts = [0]
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return f"{self.per_epoch} sequences of {self.length} tokens"

    @property
    def per_epoch(self) -> int:
        return len(self._epoch(0)[1]) - 1

    def __getitem__(self, number: int) -> list[Piece]:
        with self._lock:
            while (last := self._epoch_starts[-1]) <= number:
                self._epoch_starts.append(last + len(self._epoch(len(self._epoch_starts) - 1)[1]) - 1)
            epoch = bisect.bisect_right(self._epoch_starts, number) - 1
            pieces, bounds = self._epoch(epoch)
            index = number - self._epoch_starts[epoch]
        return [Piece(*piece) for piece in pieces[bounds[index] : bounds[index + 1]].tolist()]

    def _layout(self, epoch: int) -> tuple[np.ndarray, list[int]]:
        pieces = np.random.default_rng([self._seed, epoch]).permutation(self._pieces)
        bounds = []
        room = 0
        for index, inputs in enumerate(pieces[:, 2].tolist()):
            if inputs > room or not self._pack:
                bounds.append(index)
                room = self.length
            room -= inputs
        return pieces, [*bounds, len(pieces)]

    def _target_room(self, numbers: Sequence[int | None]) -> int:
        return self.length

    def _media_shapes(self, numbers: Sequence[int | None]) -> MediaShapes:
        return self._groups.shapes(self._groups.frames.max(axis=0), with_outliers=False)

"""Prepares a user's inputs, one or a list of them, and pads them into a batch of arrays."""

import dataclasses
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxmodels.data.batches.token_batch import Span, TokenBatch, collate, padded_length
from jaxmodels.data.examples.shapes import MediaShapes, media_shapes, widen
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.workers import DEFAULT_WORKERS, prefetched
from jaxmodels.errors import InputError
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.media import TOWER_OF, Media
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.models.common.batches import MediaBatch
from jaxmodels.progress import progress

Prepared = TypeVar("Prepared")

_ALL_TOKENS = np.iinfo(np.int32).max


class Sources(NamedTuple):
    """What the user has given under one keyword, such as `image`."""

    kind: str
    items: Sequence[Any]
    are_many: bool
    """Whether they came as a list, even of one."""
    file: Path | None = None
    """The file whose lines they are, if any."""

    @classmethod
    def chosen_from(cls, **given: Any) -> Self:
        kinds = [kind for kind, source in given.items() if source is not None]
        if "prompt" in kinds and len(kinds) > 1:
            raise InputError("A prompt's media go inside its messages, as parts of their content. Give `prompt` alone.")
        if len(kinds) != 1:
            raise InputError(f"Give exactly one of {', '.join(given)}, with an input or a list of them.")
        (kind,) = kinds
        source = given[kind]
        if isinstance(source, Iterator) and not isinstance(source, io.IOBase):  # Such as what `Path.glob` returns.
            source = list(source)
        if not _is_list_of_inputs(kind, source):
            return cls(kind, [source], are_many=False)
        if not len(source):
            raise InputError(f"The list for `{kind}` is empty. Give at least one input.")
        return cls(kind, source, are_many=True)

    def prepared(self, prepare: Callable[[Any], Prepared], order: Iterable[int] | None = None) -> Iterator[Prepared]:
        """Prepares the inputs in threads, a little ahead of the reader. An error names the input that has caused it."""

        def prepare_item(index: int) -> Prepared:
            try:
                return prepare(self.items[index])
            except InputError as error:
                if not self.are_many:
                    raise
                place = f"{self.file}, line {index + 1}" if self.file else f"{self.kind}[{index}]"
                raise InputError(f"{place}: {error}") from error

        indices = range(len(self.items)) if order is None else order
        # A video's decoder has threads and a progress bar of its own, and its frames take much memory.
        if self.kind == "video" or len(self.items) == 1:
            return map(prepare_item, indices)
        return prefetched(prepare_item, indices, DEFAULT_WORKERS)


def _is_list_of_inputs(kind: str, source: Any) -> bool:
    """Tells a list from the single inputs that are sequences too: a clip's pair, a conversation and a picture."""
    if hasattr(source, "ndim"):
        are_names = isinstance(source, np.ndarray) and source.ndim == 1 and source.dtype.kind in "UO"
        return are_names or (kind == "image" and source.ndim == 4)
    if isinstance(source, str | bytes) or not isinstance(source, Sequence):
        return False
    if kind == "audio":
        return not (len(source) == 2 and isinstance(source[1], int | float | np.number))
    return not (kind == "prompt" and source and isinstance(source[0], Mapping))


def preprocess(runner: Runner, sources: Sources, length: int | None) -> MediaBatch | TokenBatch:
    kind = sources.kind
    if length is not None and not (isinstance(length, int | np.integer) and length > 0):
        raise InputError(f"`length` is {length!r}. Give a positive whole number.")
    if kind == "prompt" or (kind == "text" and runner.checkpoint.family.generates):
        runner.require("generate")
        prompts = _all_prepared(sources, lambda source: _prompt_within(runner, source, length, raw=kind == "text"))
        return batch_of_examples([_example_of(prompt) for prompt in prompts], length)
    runner.require(kind)
    if length is not None:
        raise InputError("`length` is for a language model's `text` or `prompt`. Leave it out.")
    return _media_batch(_all_prepared(sources, lambda source: runner.prepare_media(kind, source)))


def _all_prepared(sources: Sources, prepare: Callable[[Any], Prepared]) -> list[Prepared]:
    prepared = []
    with progress("Preparing", len(sources.items), "input", hidden=not sources.are_many) as bar:
        for item in sources.prepared(prepare):
            prepared.append(item)
            bar.update()
    return prepared


def _prompt_within(runner: Runner, source: Any, length: int | None, *, raw: bool) -> Prompt:
    prompt = runner.prompt_to_read(source, raw=raw)
    if length is not None and len(prompt.token_ids) > length:
        raise InputError(f"It has {len(prompt.token_ids)} tokens, and `length` is {length}. Shorten it, or raise that.")
    return prompt


def _example_of(prompt: Prompt) -> TokenExample:
    """Adds a token that is never scored, since an example's last one is no input."""
    scored = np.ones(len(prompt.token_ids) + 1, bool)
    scored[[0, *prompt.placeholders, -1]] = False
    return TokenExample(dataclasses.replace(prompt, token_ids=(*prompt.token_ids, 0)), scored, has_text=False)


def batch_of_examples(examples: Sequence[TokenExample], length: int | None) -> TokenBatch:
    """Gives each example a row. By default, the longest one sets the length."""
    shapes: MediaShapes = {}
    for example in examples:
        widen(shapes, media_shapes(example.media))
    length = length or padded_length(max(example.length for example in examples) - 1)
    group_of_kind = {kind: kind for kind in TOWER_OF}
    return collate([[Span.whole(example, group_of_kind)] for example in examples], length, shapes)


def _media_batch(media: Sequence[Media]) -> MediaBatch:
    kind = media[0].kind
    values, *layout = (_padded_stack(arrays) for arrays in zip(*(medium.arrays for medium in media), strict=True))
    counts = [np.full(len(medium.arrays[0]), medium.soft_tokens or _ALL_TOKENS, np.int32) for medium in media]
    batch = MediaBatch(kind, values, tuple(layout), _padded_stack(counts))
    return batch if kind == "video" else jax.tree.map(lambda array: array[:, 0], batch)


def _padded_stack(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Pads with zeros, as a batch for training does, which each tower takes for no input."""
    shape = np.max([array.shape for array in arrays], axis=0)
    stack = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for row, array in zip(stack, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stack
